"""`durax status`, of real runs and of the logs that a kill leaves."""

import json
import subprocess
import sys
import time

import pytest

import durax
from durax import storage
from durax.checkpoint import heartbeat, lock
from durax.cli.main import run_command
from durax.logging import EventLog
from durax.report import status
from durax.report.status import read_status
from tests.helpers import losses, tiny_config
from tests.logging.waiting import wait_until
from tests.trainers import AtStep, tiny_trainer


def fail(trainer):
    raise RuntimeError("out of ink")


def test_a_run_is_followed_from_its_start_to_its_end(tmp_path):
    run_dir, seen = str(tmp_path / "default"), []
    looks = AtStep(4, lambda trainer: seen.append(read_status(run_dir)))
    with tiny_trainer(tmp_path) as trainer:
        assert (read_status(run_dir).state, read_status(run_dir).step) == ("training", 0)
        trainer.fit(2)
    assert read_status(run_dir).state == "stopped"
    with tiny_trainer(tmp_path, looks) as trainer:
        assert (read_status(run_dir).state, read_status(run_dir).step) == ("training", 2)
        trainer.fit()
        assert read_status(run_dir).state == "finished"
    [during], after = seen, read_status(run_dir)
    assert (during.state, during.step, during.last_save_step) == ("training", 3, 2)
    assert during.loss == losses(run_dir)[3] and during.seconds_left > 0
    assert (after.state, after.step, after.total_steps) == ("finished", 6, 6)
    assert (after.loss, after.last_save_step, after.seconds_left) == (losses(run_dir)[6], 6, None)

    assert run_command(["rewind", run_dir, "--to", "2"]) == 0
    after = read_status(run_dir)
    assert (after.state, after.step, after.last_save_step) == ("stopped", 2, 2)
    assert after.loss == losses(run_dir)[2]


def test_the_command_lists_runs_without_jax_and_exits_1_for_a_failed_one(tmp_path, durax_says):
    with tiny_trainer(tmp_path, run_name="good") as trainer:
        trainer.fit()
    fails = AtStep(2, fail, critical=True)
    with tiny_trainer(tmp_path, fails, run_name="bad") as trainer, pytest.raises(RuntimeError):
        trainer.fit()
    (tmp_path / "cache").mkdir()
    script = (
        "import sys; from durax.cli.main import run_command; code = run_command(sys.argv[1:]);"
        "sys.exit(99 if 'jax' in sys.modules else code)"
    )
    command = [sys.executable, "-c", script, "status", "good", "cache", "bad", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1, done.stderr
    runs = [(run["state"], run["step"], run["error"]) for run in json.loads(done.stdout)["runs"]]
    assert runs == [("finished", 6, None), ("failed", 3, "out of ink")]

    line = durax_says("status", tmp_path / "good")
    assert line.startswith("finished") and "step 6/6, loss " in line and "saved step 6" in line
    assert "is not a folder" in durax_says("status", tmp_path / "typo", code=2)
    assert "no run was found" in durax_says("status", tmp_path, code=2)


def test_a_run_that_logs_nothing_lives_as_long_as_its_process(disk_or_bucket, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_BEATS", 0.05)
    run_dir = f"{disk_or_bucket}/default"
    holder = lock.RunLock(run_dir)
    holder.acquire()
    first = read_status(run_dir)
    wait_until(lambda: read_status(run_dir).last_seen > first.last_seen)
    assert first.state == "training"
    left_by_a_kill = storage.read(f"{run_dir}/.heartbeat")
    holder.release()

    storage.write_atomically(f"{run_dir}/.heartbeat", left_by_a_kill)
    assert run_command(["status", run_dir]) == 0
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 100)
    assert read_status(run_dir).state == "dead"
    assert run_command(["status", run_dir]) == 1


def test_an_attempt_that_will_restart_has_failed_only_if_none_follows(tmp_path, monkeypatch):
    monkeypatch.setenv("DURAX_ATTEMPT", "launch.1")
    events = EventLog(str(tmp_path), "demo", tiny_config(tmp_path).logging, 0)
    events.emit("run_start", 0, total_steps=9)
    events.emit_end(0, "error", durax.RetryableError("lost a process"))
    events.close()
    assert read_status(str(tmp_path)).state == "training"
    monkeypatch.setattr(status, "SECONDS_UNTIL_DEAD", 0)
    assert read_status(str(tmp_path)).state == "failed"


def test_a_run_that_paused_to_grow_and_never_came_back_is_dead(tmp_path, monkeypatch):
    events = EventLog(str(tmp_path), "demo", tiny_config(tmp_path).logging, 0)
    events.will_restart = True
    events.emit_end(0, "stop_requested")
    events.close()
    assert read_status(str(tmp_path)).state == "training"
    monkeypatch.setattr(status, "SECONDS_UNTIL_DEAD", 0)
    assert read_status(str(tmp_path)).state == "dead"


@pytest.mark.parametrize(
    ("reason", "state", "code"), [("completed", "finished", 2), ("error", "failed", 1)]
)
def test_a_folder_that_cannot_be_read_hides_no_other_run(
    reason, state, code, tmp_path, capsys, caplog
):
    end = {"event_type": "run_end", "step": 0, "time": time.time(), "reason": reason}
    (tmp_path / "events.jsonl").write_text(json.dumps(end) + "\n")
    assert run_command(["status", str(tmp_path / "queued"), str(tmp_path)]) == code
    assert capsys.readouterr().out.startswith(state)
    assert "queued is not a folder" in caplog.text


def test_the_end_of_a_long_and_torn_log_gives_the_step_and_the_time_left(tmp_path):
    now = time.time()
    start = {"event_type": "run_start", "step": 0, "time": now - 9, "total_steps": 4000}
    (tmp_path / "events.jsonl").write_text(json.dumps(start) + "\n")
    line = {"time": now, "learning/loss": 2.5, "perf/step_time_seconds": 2, "other": "x" * 1000}
    lines = "".join(json.dumps({"step": step} | line) + "\n" for step in range(1, 3001))
    (tmp_path / "metrics.jsonl").write_text(lines + '{"step": 3001, "learn')
    found = read_status(str(tmp_path))
    assert (found.state, found.step, found.loss, found.seconds_left) == (
        "training",
        3000,
        2.5,
        2000,
    )
