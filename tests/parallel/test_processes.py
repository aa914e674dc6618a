"""The real command, as one and as two processes over loopback."""

import shutil
import signal
import threading
import time

import pytest

from durax import background
from durax.checkpoint.reading import find_checkpoints
from durax.logging.json_lines import read_json_lines
from tests.buckets import server_of
from tests.helpers import ROOT, losses, read_lines, start_job, tiny_arguments
from tests.trainers import AtStep, saved_steps, tiny_trainer

pytestmark = pytest.mark.slow
STEPS = 24
DEADLINE = 300


@pytest.fixture
def start(monkeypatch):
    """Start a job, in which `fault` may strike. Whatever is left of it is killed afterwards."""
    started = []

    def start(folder, fault="0 -1 none", processes=2, devices=1, also="", **settings):
        monkeypatch.setenv("FAULT", fault)
        names = ",".join(f"tests.parallel.faults:{name}" for name in ["Disturbs", *also.split()])
        arguments = tiny_arguments(folder, **{"steps": STEPS, "callbacks": f"[{names}]"} | settings)
        job = start_job("train", *arguments, processes=processes, devices=devices, cwd=ROOT)
        started.extend(job)
        return job

    yield start
    for process in started:
        process.kill()
        process.communicate()


def assert_exits(job, *codes):
    # Side by side, since a process whose pipe is full would hold the others up.
    logs = background.parallel_map(lambda process: process.communicate(timeout=DEADLINE)[1], job)
    assert tuple(process.returncode for process in job) == codes, "\n".join(logs)
    return logs


def straight_losses(folder):
    with tiny_trainer(folder, steps=STEPS, run_name="straight") as trainer:
        trainer.fit()
    return losses(folder / "straight")


def test_a_run_moves_between_one_and_two_processes_and_a_signal_to_one_saves_both(tmp_path, start):
    with tiny_trainer(tmp_path, steps=STEPS) as trainer:
        trainer.fit(3)
    job = start(tmp_path, "1 8 SIGTERM", devices=2, ici_tensor_parallelism=2, also="ComesLate")
    logs = assert_exits(job, 143, 143)
    assert "for process 1 at `the meeting`" in logs[0]
    assert "which needs every process" in logs[0]
    first, saved = saved_steps(tmp_path / "default")
    assert first == 3 and 8 <= saved <= 11 and saved == max(losses(tmp_path / "default"))

    # Only process 0's clock counts, so the timed saves can't split the job.
    job = start(tmp_path, "0 18 SIGINT", ici_data_parallelism=2, checkpoint_period_seconds=1e-3)
    assert_exits(job, 130, 130)
    with tiny_trainer(tmp_path, steps=STEPS) as trainer:
        assert 18 <= trainer.step <= 21
        trainer.fit()
    assert losses(tmp_path / "default") == pytest.approx(straight_losses(tmp_path), abs=1e-4)
    events = read_lines(tmp_path / "default/events.jsonl")
    assert any("timer" in event.get("reasons", ()) for event in events)
    assert [event["signal"] for event in events if "signal" in event] == ["SIGTERM", "SIGINT"]


def test_two_processes_resume_and_finish_on_gs(tmp_path, start, gcs_bucket):
    with tiny_trainer(gcs_bucket, steps=STEPS) as trainer:
        trainer.fit(3)
    assert_exits(start(gcs_bucket, checkpoint_period=10, max_num_checkpoints_to_keep=1), 0, 0)
    with tiny_trainer(gcs_bucket, steps=STEPS) as trainer:
        assert trainer.step == STEPS
    lines = read_json_lines(f"{gcs_bucket}/default/metrics.jsonl")
    found = {line["step"]: line["learning/loss"] for line in lines}
    assert found == pytest.approx(straight_losses(tmp_path), abs=1e-4)


def test_metrics_up_to_a_commit_survive_a_kill(start, bucket):
    # The metrics are held up for longer than a save takes, and the kill follows the commit at once.
    requests, committed, job = [], threading.Event(), []

    def strike(request):
        if request.method == "DELETE" and "4.unfinished" in request.path:
            committed.set()
        elif committed.is_set():
            job[0].kill()
            return "refuse"
        elif "metrics" in request.path:
            requests.append(request)
            return "refuse" * (len(requests) < 12)

    server_of(bucket).fault = strike
    job += start(bucket, processes=1, checkpoint_period=4)
    assert_exits(job, -signal.SIGKILL)
    server_of(bucket).reset()
    assert find_checkpoints(f"{bucket}/default") == [f"{bucket}/default/checkpoints/4"]
    lines = read_json_lines(f"{bucket}/default/metrics.jsonl")
    assert [line["step"] for line in lines][:4] == [1, 2, 3, 4]


@pytest.mark.long
def test_training_goes_on_through_minutes_without_the_bucket(bucket):
    outage, seconds = [], 150

    def strike(request):
        if outage and request.time < outage[0] + seconds:
            return ("stall", "throttle", "refuse")[len(server_of(bucket).requests) % 3]

    def note(_):
        outage.append(time.monotonic())

    server_of(bucket).fault = strike
    callbacks = AtStep(2, note), AtStep(STEPS, note)
    with tiny_trainer(bucket, *callbacks, steps=STEPS, checkpoint_period=4) as trainer:
        trainer.fit()
    assert outage[1] < outage[0] + seconds
    assert [path.rpartition("/")[2] for path in find_checkpoints(trainer.run_dir)] == ["4", "24"]
    lines = read_json_lines(f"{trainer.run_dir}/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))


def test_two_processes_resume_from_one_disk_that_has_lost_a_piece(tmp_path, start):
    local = {"local_checkpoint_directory": tmp_path / "local", "local_checkpoint_period": 18}
    settings = local | {"checkpoint_period": 16, "save_checkpoint_on_completion": False}
    assert_exits(start(tmp_path, **settings), 0, 0)
    expected = losses(tmp_path / "default")
    shutil.rmtree(*tmp_path.glob("local/*/process_1"))
    assert_exits(start(tmp_path, **settings), 0, 0)
    events = read_lines(tmp_path / "default/events.jsonl")
    restores = [(e["step"], e.get("local")) for e in events if e["event_type"] == "restore"]
    assert restores == [(18, True)]
    assert losses(tmp_path / "default") == expected


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("what", ["SIGKILL", "SIGSTOP"])
def test_a_dead_or_frozen_process_ends_the_other_with_42(tmp_path, start, what, victim):
    limit = 10
    job = start(
        tmp_path, f"{victim} 9 {what}", checkpoint_period=4, heartbeat_timeout_seconds=limit
    )
    assert job[victim].stdout.readline() == f"{what}\n"
    job[1 - victim].communicate(timeout=3 * limit)  # JAX's own limits are 100 s and more
    assert job[1 - victim].returncode == 42
    job[victim].kill()
    with tiny_trainer(tmp_path, steps=STEPS) as trainer:
        assert trainer.step in (4, 8)


def test_a_write_that_fails_in_one_process_ends_both_with_its_cause(tmp_path, start):
    job = start(tmp_path, "1 9 full", checkpoint_period=4, async_checkpointing=False)
    for log in assert_exits(job, 42, 42):
        assert "File too large" in log and "Traceback" not in log
    tiny_trainer(tmp_path, steps=STEPS).close()
    assert saved_steps(tmp_path / "default") == [4, 8]


def test_an_error_in_one_process_saves_and_ends_both_with_1(tmp_path, start):
    logs = assert_exits(start(tmp_path, "1 5 raise"), 1, 1)
    assert "a bug in one process" in logs[1]
    assert saved_steps(tmp_path / "default") == [max(losses(tmp_path / "default"))]


def test_a_signal_ends_a_process_that_waits_for_the_others_to_join(tmp_path, start):
    waiting, absent = start(tmp_path)
    absent.kill()
    assert any("waiting for the job's other processes" in line for line in waiting.stderr)
    time.sleep(1)
    waiting.terminate()
    assert waiting.wait(timeout=60) == 143


def test_a_second_job_exits_2_and_a_second_signal_exits_at_once(tmp_path, start):
    [process] = start(tmp_path, "0 2 hang", processes=1)
    assert process.stdout.readline() == "hang\n"
    [log] = assert_exits(start(tmp_path, processes=1), 2)
    assert f"another job (process {process.pid} " in log
    process.send_signal(signal.SIGINT)
    time.sleep(1)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert_exits([process], 130)
