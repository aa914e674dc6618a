"""A real Slurm on loopback: munged, slurmctld and a slurmd for each node, all in one folder."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.helpers import free_port
from tests.launch.support import launch, wait_for

NODES = ("gpu-1", "gpu-2", "gpu-3", "gpu-12")

# The daemons listen on the host name's address, and take only requests signed with this key.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
PlugStackConfig={folder}/plugstack.conf
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
KillWait=10
{nodes}
PartitionName=gpu Nodes=ALL Default=YES
"""


class SlurmCluster:
    def __init__(self, folder):
        self.folder, self._daemons = folder, {}
        host = socket.gethostname()
        address = socket.gethostbyname(host)
        if not address.startswith("127."):
            pytest.skip("Slurm listens on the host name's address, which here isn't loopback")
        node = "NodeName={} NodeHostname={} NodeAddr={} Port={} CPUs=2 RealMemory=1000 Gres=gpu:2"
        nodes = "\n".join(node.format(name, host, address, free_port()) for name in NODES)
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, host=host, address=address, port=free_port(), nodes=nodes)
        )
        # Slurm needs a device file for each GPU, and never opens it.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)

    def start(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.folder}/munge.{name}" for option, name in files.items()]
        self._start("munged", "munged", "--foreground", *options)
        wait_for((self.folder / "munge.socket").exists)
        self._start("slurmctld", "slurmctld", "-D")
        wait_for(lambda: "is UP" in self.ask("scontrol", "ping"))
        for node in NODES:
            self._start(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: self.ask("sinfo", "--noheader", "--format=%t") == "idle")

    def stop(self):
        for node in NODES:
            self.power_off(node)
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()

    def ask(self, *command):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def submit(self, **settings):
        """`durax launch slurm`, from the working folder. Returns the job."""
        earlier = self._job_ids()
        launch("slurm", **settings)
        (job,) = self._job_ids() - earlier
        return Job(self, job)

    def mark_down(self, node):
        """As the controller does once a node has been silent for SlurmdTimeout."""
        self.ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def power_off(self, node):
        """Kill the node's slurmd and all that it has started. The controller isn't told."""
        if daemon := self._daemons.pop(node, None):
            daemon.kill()
            daemon.wait()
        # A slurmstepd leaves its parent, but logs to the node's file.
        log = str(self.folder / f"{node}.log")
        steps = [process for process in _processes() if log in _open_files(process)]
        processes = [member for step in steps for member in _with_descendants(step)]
        # All stop, and children die first: a helper that outlived srun would cancel its step.
        for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes[::-1]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    def _job_ids(self):
        return set(self.ask("squeue", "--noheader", "--states=all", "--format=%i").split())

    def _start(self, name, *command):
        with open(self.folder / f"{name}.out", "w") as out:
            self._daemons[name] = subprocess.Popen(command, stdout=out, stderr=out)


class Job:
    def __init__(self, cluster, id_):
        self._cluster, self.id = cluster, id_

    def __getitem__(self, field):
        """As `scontrol show job` has it, such as JobState or ExitCode."""
        shown = self._cluster.ask("scontrol", "show", "job", self.id)
        return re.search(rf"\b{field}=(.*?)(?= \S+=|\s*$)", shown, re.MULTILINE)[1]

    def log(self):
        path = Path(self["StdOut"])
        return path.read_text() if path.exists() else ""

    def settle(self):
        """Wait until it has ended or is back in the queue, and say which."""

        def state():
            is_waiting = self["Reason"] == "BeginTime"
            now = self["JobState"]
            return (
                now
                if now not in ("RUNNING", "COMPLETING") and (now != "PENDING" or is_waiting)
                else ""
            )

        return wait_for(state, seconds=600)

    def start_now(self):
        """Slurm holds a requeued job back for two minutes. Within a second, nodes refuse it."""
        self._cluster.ask("scontrol", "update", f"JobId={self.id}", "StartTime=now+2")
        wait_for(lambda: self["JobState"] != "PENDING")


@contextlib.contextmanager
def running_slurm():
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Slurm: apt-get install slurm-wlm")
    if os.geteuid():
        pytest.skip("slurmd has to run as root")
    # Not under pytest's folder: a socket's path is short, and munged wants to see it reachable.
    with (
        tempfile.TemporaryDirectory(prefix="slurm-") as name,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(name, 0o711)
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        cluster = SlurmCluster(Path(name))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
            for log in sorted(Path(name).glob("*.log")):  # pytest shows these if the test failed
                print(log.name, *log.read_text().splitlines()[-30:], sep="\n  ")


def _processes():
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _open_files(process):
    with contextlib.suppress(OSError):
        if Path(f"/proc/{process}/comm").read_text() == "slurmstepd\n":
            return [os.path.realpath(link) for link in Path(f"/proc/{process}/fd").iterdir()]
    return []


def _with_descendants(process):
    children = []
    for candidate in _processes():
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{process}\n" in Path(f"/proc/{candidate}/status").read_text():
                children.append(candidate)
    return [process, *(member for child in children for member in _with_descendants(child))]
