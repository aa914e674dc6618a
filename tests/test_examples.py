import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from durax.checkpoint.reading import open_checkpoint
from tests.helpers import ROOT, losses, tiny_arguments

pytestmark = pytest.mark.slow


def start(example, folder, devices=1, **settings):
    return subprocess.Popen(
        [sys.executable, ROOT / "examples" / example, *tiny_arguments(folder, **settings)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_every_example_has_a_test_here():
    assert {file.name for file in ROOT.glob("examples/*.py")} == {
        "federated.py",
        "own_model.py",
        "service.py",
    }


def test_the_service_streams_the_run_and_saves_it_on_ctrl_c(tmp_path):
    with start("service.py", tmp_path, steps=10**6) as service:
        fifth = next(line for line in service.stdout if " step 5/" in line)
        service.send_signal(signal.SIGINT)
        *_, last_status, farewell = service.stdout.read().splitlines()
    assert service.returncode == 0
    run_dir = tmp_path / "service"
    assert fifth.split() == ["training", "step", "5/1000000", "loss", f"{losses(run_dir)[5]:.4f}"]
    step = open_checkpoint(run_dir).info.step
    assert last_status.split()[:3] == ["stopped", "step", f"{step}/1000000"]
    assert farewell == f"stop_requested at step {step}. The run is in {run_dir}"


def test_the_federated_clients_learn_and_end_with_the_same_weights(tmp_path):
    settings = {"dataset_type": "files", "steps": 50, "eval_interval": 50, "eval_steps": 8}
    process = start("federated.py", tmp_path, **settings)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    rounds = re.findall(r"step (\d+) .* alice (\S+)  bob (\S+)  average (\S+)", output)
    steps, alice, bob, average = zip(*([*map(float, row)] for row in rounds), strict=True)
    assert steps == (10, 20, 30, 40, 50)
    assert alice != bob != average
    assert average[-1] < average[0] - 0.5
    ours, theirs = (open_checkpoint(tmp_path / name).manifest.arrays for name in ("alice", "bob"))
    same = {name for name in ours if ours[name] == theirs[name]}
    assert {name for name in ours if name.startswith("params")} <= same < set(ours)


def test_a_killed_run_of_ones_own_model_resumes_on_any_mesh(tmp_path):
    assert len((ROOT / "examples/own_model.py").read_text().splitlines()) < 40
    settings = {"dataset_type": "files", "steps": 200, "checkpoint_period": 170}

    def finish(folder, **options):
        process = start("own_model.py", tmp_path / folder, **settings | options)
        assert "step 200" in process.communicate(timeout=600)[0]
        run_dir = tmp_path / folder / "own_model"
        return losses(run_dir), open_checkpoint(run_dir).manifest.arrays

    straight, weights = finish("straight")
    assert straight[200] < straight[1] - 2
    hang = {"callbacks": "[tests.train.faults:HangsAtStep180]"}
    with start("own_model.py", tmp_path / "killed", **settings | hang) as process:
        while not (tmp_path / "killed/own_model/checkpoints/170").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    assert finish("killed") == (straight, weights)
    assert finish("moved", devices=2)[0] == pytest.approx(straight, abs=1e-4)
