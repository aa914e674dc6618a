"""Real gcsfuse, in a network namespace where it can reach nothing but the test's own bucket."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.gcsfuse import bucket
from tests.helpers import ROOT
from tests.logging.waiting import wait_until


class Host:
    """One mount of the bucket."""

    def __init__(self, server, folder, options):
        self.folder = folder
        folder.mkdir()
        command = [
            *("nsenter", f"--net=/proc/{server.pid}/ns/net", "gcsfuse", "--foreground"),
            f"--custom-endpoint=http://127.0.0.1:{bucket.PORT}/storage/v1/",
            *("--anonymous-access", "--enable-hns=false", "--implicit-dirs"),
            *options,
        ]
        with open(f"{folder}.log", "w") as log:
            self._gcsfuse = subprocess.Popen(
                [*command, bucket.NAME, folder], stdout=log, stderr=log
            )
        wait_until(folder.is_mount)

    def die(self):
        """Whatever gcsfuse has not uploaded is gone."""
        self._gcsfuse.kill()
        self._gcsfuse.wait()
        subprocess.run(["umount", "--lazy", self.folder], capture_output=True, check=False)

    def start_durax(self, *arguments, mounted_at, env=None):
        """Every host's process finds its own mount at the same path."""
        script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", script, "sh", self.folder, mounted_at]
        return subprocess.Popen(
            [*command, sys.executable, "-m", "durax", *arguments],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
        )


@pytest.fixture
def new_host(tmp_path):
    if not (shutil.which("gcsfuse") and os.path.exists("/dev/fuse") and os.geteuid() == 0):
        pytest.skip("needs gcsfuse, /dev/fuse and root")
    script = 'ip link set lo up && exec "$0" -m tests.gcsfuse.bucket'
    command, hosts = ["unshare", "--net", "sh", "-c", script, sys.executable], []
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"

        def mount(options=("--metadata-cache-ttl-secs=0",)):
            hosts.append(Host(server, tmp_path / f"host{len(hosts)}", options))
            stack.callback(hosts[-1].die)
            return hosts[-1]

        yield mount
