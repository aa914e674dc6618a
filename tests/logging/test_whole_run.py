"""The real command, with its folder on the gs:// emulator and its events sent to loopback."""

import json

import pytest

from durax import storage
from durax.cli.main import run_command
from durax.logging import read_events, read_json_lines
from tests import gcs
from tests.helpers import free_port, start_durax, tiny_arguments
from tests.logging import logging_service
from tests.logging.waiting import wait_until

pytestmark = pytest.mark.slow
gcs_bucket, service = gcs.gcs_bucket, logging_service.service


def start_training(folder, endpoint, **settings):
    logging = {"enable_checkpoint_cloud_logger": True, "cloud_logging_endpoint": endpoint}
    return start_durax("train", *tiny_arguments(folder, **logging, **settings))


def finish(process):
    _, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    return log


def report(run_dir, capsys):
    assert run_command(["report", run_dir, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_on_gs_resumes_and_googles_library_reads_its_entries(gcs_bucket, service, capsys):
    pytest.importorskip("ml_goodput_measurement")
    from ml_goodput_measurement import checkpoint_badput_calculator as badput

    settings = {"checkpoint_period": 2, "max_num_checkpoints_to_keep": 2, "eval_interval": 4}
    settings |= {"enable_checkpoint_standard_logger": True, "enable_tensorboard": True}
    logs = [
        finish(start_training(gcs_bucket, service.endpoint, steps=n, **settings)) for n in (4, 6)
    ]

    run_dir = f"{gcs_bucket}/default"
    events = read_events(run_dir)
    logged = [json.loads(line) for line in "".join(logs).splitlines() if line.startswith("{")]
    assert service.payloads == logged == events
    steps = {}
    for event in events:
        steps.setdefault(event["event_type"], []).append(event["step"])
    assert steps == {
        "run_start": [0, 4],
        "compile": [0, 4],
        "save": [2, 4, 6],
        "commit": [2, 4, 6],
        "restore": [4],
        "config_change": [4],
        "delete": [2],
        "run_end": [4, 6],
    }
    lines = read_json_lines(f"{run_dir}/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]

    options = badput.CheckpointLoggerOptions(use_goodput_logger=True)
    calculator = badput.CheckpointBadputCalculator(options)
    calculator.entries = service.payloads
    saves = calculator.calculate_save_operation_checkpoint_manager_blocking_time("persistent")
    restores = calculator.calculate_restore_operation_checkpoint_manager_blocking_time("persistent")
    blocked = sum(event.get("checkpoint_manager_blocking_duration_secs", 0) for event in events)
    assert saves.total_checkpoint_manager_blocking_time == pytest.approx(blocked)
    assert 0 < saves.total_checkpointer_blocking_time <= blocked

    summary = report(run_dir, capsys)
    assert restores.total_checkpoint_manager_time > 0
    assert summary["seconds"]["restoring"] == pytest.approx(
        restores.total_checkpoint_manager_time, abs=1e-3
    )
    assert summary["seconds"]["evaluating"] > 0
    names = set(storage.names(run_dir))
    files = "checkpoints config.yml events.jsonl metrics.jsonl report.html tensorboard"
    assert names == {*files.split(), "kernels.json", "sound.json"}


def test_a_killed_run_is_accounted_for_and_a_dead_service_costs_one_warning(tmp_path, capsys):
    run_dir, dead = str(tmp_path / "default"), f"127.0.0.1:{free_port()}"
    with start_training(tmp_path, dead, steps=10**6, checkpoint_period=10**6) as first:
        try:
            wait_until(lambda: len(read_json_lines(f"{run_dir}/metrics.jsonl")) >= 5, 300)
        finally:
            first.kill()
    lost = len(read_json_lines(f"{run_dir}/metrics.jsonl"))
    log = finish(start_training(tmp_path, dead, steps=3))
    assert log.count("Cloud Logging") == 1

    summary, events = report(run_dir, capsys), read_events(run_dir)
    assert [attempt["reason"] for attempt in summary["attempts"]] == ["killed", "completed"]
    assert (summary["step"], summary["redone_steps"]) == (3, lost)
    assert summary["wall_seconds"] == pytest.approx(events[-1]["time"] - events[0]["started"])
    unspent = {activity for activity, seconds in summary["seconds"].items() if not seconds}
    assert unspent == {"evaluating", "restoring"}
