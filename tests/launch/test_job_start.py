"""What a job does before it trains: unpack the user's modules, and set up its network."""

import random
import subprocess
import sys

import pytest

from tests.launch.support import (
    CLUSTER,
    container_of,
    jobset_for,
    launch,
    stand_in,
    xpk_command_for,
)

FILES = {
    "my_model.py": "import json, my_layers\nfrom lab.parts import norm\nMine = norm.SIZE",
    "my_layers.py": "open('imported', 'w').close()",
    "lab/__init__.py": "",
    "lab/sizes.py": "SIZE = 7",
    "lab/parts/norm.py": "from ..sizes import SIZE",
    "my_checks.py": "def check(): ...",
    "lab/unused.py": "",
    "secrets.txt": "",
}
PLUG_INS = {
    "model_factory": "my_model:Mine",
    "optimizer_factory": "optax:lion",
    "evaluators": ["my_checks:check"],
}
COMMANDS = {
    "jobset": lambda **settings: container_of(jobset_for(**settings))["command"][-1],
    "xpk": lambda **settings: xpk_command_for(**settings)[-1].removeprefix("--command="),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize("launcher", COMMANDS)
def test_the_job_gets_the_modules_that_its_plug_ins_import(launcher, project, tmp_path):
    script = COMMANDS[launcher](**PLUG_INS)
    assert not (project / "imported").exists()
    assert script == COMMANDS[launcher](**PLUG_INS)

    (pod := tmp_path / "pod").mkdir()
    run = f'{sys.executable} -B -c "import my_model; print(my_model.Mine)"; echo "$@"'
    env = stand_in(tmp_path, "durax", run)
    printed = subprocess.check_output(["bash", "-c", script], cwd=pod, env=env, text=True)
    assert printed.startswith("7\ntrain ")
    assert "optimizer_factory=optax:lion" in printed
    arrived = {str(path.relative_to(pod)) for path in pod.rglob("*") if path.is_file()}
    assert arrived == {*FILES, "imported"} - {"lab/unused.py", "secrets.txt"}


def test_modules_too_large_to_send_are_left_to_the_image_only_when_asked(project, capsys):
    (project / "my_layers.py").write_text(f"# {random.Random(0).randbytes(30_000).hex()}")
    launch("jobset", "--dry-run", **CLUSTER, **PLUG_INS, code=2)
    message = capsys.readouterr().err
    assert "my_model.py and the modules that it imports are too large" in message
    assert "launch_send_plugins" in message
    assert "base64" not in COMMANDS["jobset"](**PLUG_INS, launch_send_plugins=False)


@pytest.mark.parametrize(
    ("node", "variable"),
    [
        ("h100-80gb-8", "NCCL_GPUDIRECTTCPX_TX_BINDINGS=eth1:8-21,112-125;eth2"),
        ("h100-mega-80gb-8", "NCCL_FROM=/usr/local/nvidia/lib64/nccl-env-profile.sh"),
        ("b200-8", "NCCL_FROM=/usr/local/gib/scripts/set_nccl_env.sh"),
    ],
)
def test_xpks_gpu_nodes_get_the_variables_of_their_network(node, variable, tmp_path):
    def environment(nodes):
        script = COMMANDS["xpk"](launch_accelerator=node, launch_num_nodes=nodes)
        command = ["bash", "-c", f"source() {{ export NCCL_FROM=$1; }}; {script}"]
        return subprocess.check_output(
            command, env=stand_in(tmp_path, "durax", "env | grep ^NCCL_ || true"), text=True
        )

    assert variable in environment(nodes=2)
    assert variable not in environment(nodes=1)


def test_an_xpk_job_takes_its_secrets_from_the_volume(tmp_path):
    command = ["bash", "-c", COMMANDS["xpk"](launch_volume_claim=f"shared:{tmp_path}")]
    env = stand_in(tmp_path, "durax", 'echo "[$DURAX_ALERTS]"')
    assert subprocess.check_output(command, env=env, text=True) == "[]\n"
    (tmp_path / "durax.env").write_text("DURAX_ALERTS='json://a?b&c'\n")
    assert subprocess.check_output(command, env=env, text=True) == "[json://a?b&c]\n"
