"""A launched job's own command, as two local processes, through a preemption and a restart."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import TINY, free_port, losses, read_lines, run_job, tiny_arguments
from tests.launch.support import container_of, jobset_for, stand_in, wait_for

pytestmark = pytest.mark.slow

STEPS = 16
SETTINGS = TINY | {
    "run_name": 'it\'s "run" $1=a',
    "steps": STEPS,
    "hardware": "cpu",
    "callbacks": "pause:AtStepFive",
    "launch_num_nodes": 2,
}

# Holds a job in mid-run until the test lets it go, however fast the machine is.
PAUSE = """
import os, pathlib, time
import durax

class AtStepFive(durax.Callback):
    def on_step_end(self, trainer, status):
        if status.step == 5:
            pathlib.Path(f"paused-{trainer.process_index}").write_text(str(os.getpid()))
            while not os.path.exists("go"):
                time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run_job("train", *tiny_arguments(folder, steps=STEPS))
    assert list(losses(folder / "default")) == list(range(1, STEPS + 1))
    return losses(folder / "default")


@pytest.fixture
def start(tmp_path):
    """Starts a job's command in a process group, which ends with the test."""
    (tmp_path / "pause.py").write_text(PAUSE)
    path = stand_in(tmp_path, "durax", f'exec "{sys.executable}" -m durax "$@"')["PATH"]
    machine = {"PATH": path, "PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    started = []

    def start(command, variables):
        env = os.environ | machine | variables
        started.append(subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def paused_process(folder, rank, job):
    def process_id():
        assert job.poll() is None, "the job ended before its pause"
        marker = folder / f"paused-{rank}"
        return marker.exists() and marker.read_text()

    return int(wait_for(process_id, seconds=600))


def check_resumed(folder, uninterrupted):
    run_dir = folder / "runs" / SETTINGS["run_name"]
    events = read_lines(f"{run_dir}/events.jsonl")
    ends = [(each["reason"], each["step"]) for each in events if each["event_type"] == "run_end"]
    starts = [each["step"] for each in events if each["event_type"] == "run_start"]
    assert 5 <= starts[1] < STEPS
    assert ends == [("preempted", starts[1]), ("completed", STEPS)]
    assert losses(run_dir) == uninterrupted


def test_a_jobset_loses_nothing_when_one_pod_is_preempted(tmp_path, start, uninterrupted, capfd):
    manifest = jobset_for(
        base_output_directory=f"{tmp_path}/runs",
        **SETTINGS,
        launch_accelerator="l4-1",
        launch_image="durax:test",
        launch_volume_claim=f"shared:{tmp_path}",
    )
    container = container_of(manifest)

    def start_pods():
        # Kubernetes would resolve the first pod's name, and fill in each pod's index.
        local = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1", "JAX_COORDINATOR_PORT": str(free_port())}
        given = [{e["name"]: e.get("value", rank) for e in container["env"]} for rank in "01"]
        return [start(container["command"], variables | local) for variables in given]

    pods = start_pods()
    paused_process(tmp_path, 1, pods[1])
    pods[1].terminate()
    (tmp_path / "go").touch()
    assert [pod.wait(timeout=600) for pod in pods] == [143, 143]
    assert capfd.readouterr().err.count("exit code 143: it was preempted") == 2
    assert [pod.wait(timeout=600) for pod in start_pods()] == [0, 0]
    check_resumed(tmp_path, uninterrupted)


def paused_tasks(folder, job):
    """Both tasks' process ids, once they hold at step 5."""

    def process_ids():
        assert job["JobState"] in ("PENDING", "RUNNING"), job.log()
        markers = [folder / f"paused-{rank}" for rank in (0, 1)]
        texts = [marker.read_text() for marker in markers if marker.exists()]
        return len(texts) == 2 and all(texts) and [int(text) for text in texts]

    found = wait_for(process_ids, seconds=600)
    for marker in folder.glob("paused-*"):
        marker.unlink()
    return found


@pytest.fixture
def one_device_a_task(tmp_path, monkeypatch):
    (tmp_path / "pause.py").write_text(PAUSE)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


def recoveries(run_dir):
    events = read_lines(f"{run_dir}/events.jsonl")
    return [event for event in events if event["event_type"] == "recovery"]


def test_a_slurm_job_survives_a_killed_task_and_a_requeue(
    slurm, one_device_a_task, tmp_path, uninterrupted
):
    settings = SETTINGS | {"checkpoint_period": 2, "launch_spare_nodes": 1}
    job = slurm.submit(base_output_directory="runs", **settings)
    os.kill(paused_tasks(tmp_path, job)[1], signal.SIGKILL)
    os.kill(paused_tasks(tmp_path, job)[1], signal.SIGTERM)
    assert "starting again on gpu-[1,3]" in job.log()
    (tmp_path / "go").touch()
    assert job.settle() == "PENDING"
    job.start_now()
    assert job.settle() == "COMPLETED", job.log()

    run_dir = tmp_path / "runs" / SETTINGS["run_name"]
    assert losses(run_dir) == uninterrupted
    killed, requeued = recoveries(run_dir)
    assert (killed["cause"], killed["nodes"], requeued["cause"]) == ("process_lost", 2, "requeued")
    assert killed["step"] <= 5 < requeued["step"]
    assert 0 < killed["seconds"] < 600


@pytest.mark.long
def test_a_slurm_job_keeps_its_batch_on_fewer_nodes(
    slurm, one_device_a_task, tmp_path, uninterrupted
):
    # It has saved nothing yet, so only the launcher knows how large the batch was.
    batch = {"global_batch_size": None, "per_device_batch_size": 4}
    job = slurm.submit(base_output_directory="runs", launch_min_nodes=1, **SETTINGS | batch)
    paused_tasks(tmp_path, job)
    slurm.mark_down("gpu-2")
    wait_for(lambda: "starting again" in job.log())
    (tmp_path / "go").touch()
    assert job.settle() == "COMPLETED", job.log()

    run_dir = tmp_path / "runs" / SETTINGS["run_name"]
    assert losses(run_dir) == pytest.approx(uninterrupted, abs=1e-4)
    assert [(each["cause"], each["nodes"]) for each in recoveries(run_dir)] == [("node_lost", 1)]
