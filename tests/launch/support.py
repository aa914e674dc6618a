"""What the launch tests share: settings, awkward values, and stand-ins for a cluster's programs."""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import tempfile
import time

import pytest
import yaml

from durax.cli.main import run_command
from durax.config import load_config, load_config_from_arguments

CLUSTER = {
    "run_name": "demo",
    "base_output_directory": "gs://bucket/runs",
    "launch_cluster": "pods",
    "launch_project": "my-project",
    "launch_zone": "us-east5-b",
    "launch_image": "example.com/durax:1",
    "launch_accelerator": "v5litepod-16",
    "launch_check_storage": False,  # the bucket is made up
}

AWKWARD = {
    "run_name": 'it\'s "my" $HOME run=1',
    "prompt": " $(touch x) `id` $$ ${PATH} \\x41 \\ {0} %j !! #c: a=b;\n\té 日本 🙂\r\n",
    "train_files": "gs://bucket/a b/*.jsonl,0.7;gs://bucket/[0-9]?.txt,0.3",
    "registry_tags": ["owner=o'neil", 'say "no", twice', "null", "0123"],
    "adamw_mask": [r"^embed\w*$", r"\.(a|b)$"],
    "wandb_run_name": "--help",
    "learning_rate": 1.2345678901234567e-7,
    "global_batch_size": None,
    "packing": False,
    "launch_check_storage": False,
}


def cluster_config(**overrides):
    return load_config(**CLUSTER | overrides)


def gke_config(**overrides):
    """As a pod gets it."""
    return cluster_config(jax_distributed_initialization_timeout=7 * 24 * 3600, **overrides)


def launch(launcher, *options, code=0, **settings):
    """What `durax launch` prints for a file of these settings."""
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        yaml.safe_dump(settings, file, sort_keys=False)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert run_command(["launch", launcher, file.name, *options]) == code
    return printed.getvalue()


def jobset_for(**overrides):
    return yaml.safe_load(launch("jobset", "--dry-run", **CLUSTER | overrides))


def xpk_command_for(**overrides):
    return shlex.split(launch("xpk", "--dry-run", **CLUSTER | overrides))


def slurm_script_for(**settings):
    return launch("slurm", "--dry-run", **settings)


def job_of(manifest):
    (replicated,) = manifest["spec"]["replicatedJobs"]
    return replicated["template"]["spec"]


def pod_of(manifest):
    return job_of(manifest)["template"]["spec"]


def container_of(manifest):
    return next(each for each in pod_of(manifest)["containers"] if "durax" in each["image"])


def installed(program):
    return shutil.which(program) or pytest.skip(f"needs {program}: see .ci/install-launch-tools")


def stand_in(folder, name, script):
    """Write a Bash program, and return an environment that finds it first."""
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / "bin" / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


def values_received(command, folder, program="durax"):
    """Run a job's command, and read the config from the arguments that `program` is given."""
    env = stand_in(folder, program, 'printf "%s\\0" "$@" > "$0.arguments"')
    subprocess.run(command, env=env, cwd=folder, check=True, capture_output=True, timeout=60)
    words = (folder / "bin" / f"{program}.arguments").read_bytes().decode().split("\0")[:-1]
    return load_config_from_arguments(words[words.index("train") + 1 :]).values()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
