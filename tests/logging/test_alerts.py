"""The real Apprise, against a webhook on loopback."""

import logging
import socket
import subprocess
import sys
import traceback

import pytest

import durax
from durax.logging import EventLog, alerts, batching
from tests.data.corpora import write
from tests.helpers import free_port, tiny_arguments, tiny_config
from tests.logging import webhook as webhooks
from tests.logging.waiting import wait_until
from tests.logging.webhook import SECRET
from tests.trainers import events, tiny_trainer

webhook = webhooks.webhook


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 60)


def event_log(folder, process=0):
    return EventLog(str(folder), "demo", tiny_config(folder).logging, process)


def test_each_occasion_sends_one_short_message(tmp_path, webhook):
    occasions = {
        "divergence": ({"cause": "the loss jumped"}, "the loss jumped"),
        "rollback": ({"from_step": 19}, "step 19"),
        "stall": ({"seconds": 30.2501, "waiting_for": "step 8"}, "30.3 s for step 8"),
        "save_failed": ({"cause": "disk {full}" * 999}, "disk {full}"),
        "recovery": ({"cause": "node_lost", "nodes": 3, "seconds": 4.0}, "on 3 node(s) after 4 s"),
        "straggler": ({"process": 5, "host": "gpu-2", "cause": "data"}, "5 on gpu-2: slow data"),
        "slowdown": ({"seconds": 3.0, "usual_seconds": 2.0}, "3 s, up from 2"),
        "run_end": ({"reason": "completed"}, "Completed"),
    }
    for process in (0, 1):
        log = event_log(tmp_path, process)
        log.emit("commit", 7)
        log.emit("run_end", 7, reason="steps")
        for kind, (fields, _) in occasions.items():
            log.emit(kind, 7, **fields)
        log.close()
    for message, (kind, (_, words)) in zip(webhook.messages, occasions.items(), strict=True):
        assert message["title"].startswith("Durax: demo ")
        assert words in message["message"] and f"{kind} at step 7" in message["message"]
        assert len(message["message"]) < 500 + len(str(tmp_path))


def test_repeats_are_sent_later_as_one(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr(alerts, "FOLD_SECONDS", 1.0)
    log = event_log(tmp_path)
    for step in range(4):
        log.emit("rollback", step, from_step=step + 10)
    wait_until(lambda: len(webhook.messages) == 2)
    log.emit("rollback", 20, from_step=30)
    log.close()
    first, second, last = (message["message"] for message in webhook.messages)
    assert "step 10" in first and "more" not in first
    assert "step 13" in second and "3 more" in second
    assert "step 30" in last and "1 more" in last


def test_a_run_that_diverges_for_good_sends_three_messages(tmp_path, webhook, caplog):
    caplog.set_level(1)
    sums = write(
        tmp_path / "sums.jsonl", [f"{a} + {b} = {a + b}" for a in range(60) for b in range(60)]
    )
    typo = {"name": "typo", "steps": 40, "learning_rate": 3, "warmup_steps_fraction": 0}
    settings = {"phases": [{"name": "fine", "steps": 25}, typo], "enable_tensorboard": True}
    with (
        tiny_trainer(tmp_path, dataset_type="files", train_files=sums, **settings) as trainer,
        pytest.raises(durax.DuraxError, match="diverged"),
    ):
        trainer.fit()
    endings = ["has diverged", "was rolled back", "has failed"]
    assert webhook.titles() == [f"Durax: default {ending}" for ending in endings]
    assert "3 more divergence, 2 more rollback" in webhook.messages[-1]["message"]
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert SECRET.encode() not in b"".join(stored) and SECRET not in caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        {"hardware": "tpu"},
        {"callbacks": "[no_such_module:Class]"},
        {"base_output_directory": "/dev/null/runs"},
        {"dataset_type": "files", "train_files": "no_such_file.txt"},
        {"status_port": 0, "status_allowed_origins": "[no_origin]"},
    ],
    ids=str,
)
def test_a_failure_at_any_stage_of_the_start_sends_one_message(
    tmp_path, webhook, durax_says, mistake
):
    error = durax_says("train", *tiny_arguments(tmp_path, **mistake), code=2)
    assert webhook.titles() == ["Durax: default has failed"]
    assert error.splitlines()[-1].removeprefix("durax: ")[:100] in webhook.messages[0]["message"]


def test_an_attempt_that_a_launcher_restarts_is_not_the_runs_end(tmp_path, webhook, monkeypatch):
    monkeypatch.setenv("DURAX_ATTEMPT", "launch.1")
    log = event_log(tmp_path)
    log.emit_end(1, "error", durax.RetryableError("lost a process"))
    log.emit_end(2, "error", durax.InputError("a bad file"))
    log.will_restart = True
    log.emit_end(3, "stop_requested")
    log.close()
    assert webhook.titles() == ["Durax: demo is restarting", "Durax: demo has failed"]
    assert [end.get("will_restart") for end in events(tmp_path, "run_end")] == [True, None, True]


def test_dead_receivers_hold_up_no_other_and_are_never_shown(
    tmp_path, webhook, monkeypatch, caplog
):
    caplog.set_level(1)
    webhook.refusals = 2
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hangs = f"json://me:{SECRET}@127.0.0.1:{silent.getsockname()[1]}/{SECRET}?rto=600"
        refuses = f"json://127.0.0.1:{free_port()}/{SECRET}"
        monkeypatch.setenv("DURAX_ALERTS", f" {hangs}, {refuses},{webhook.address}\n")
        monkeypatch.setattr(batching, "FLUSH_SECONDS", 0.1)
        # A driver has no JAX, and Python's own exit must not wait for the message either.
        script = (
            "import durax.logging, sys; durax.logging.batching.FLUSH_SECONDS = 0.1;"
            "log = durax.logging.EventLog('.', 'demo', durax.load_config().logging, 0);"
            "log.emit('recovery', 1); import time; time.sleep(1); log.close();"
            "assert 'jax' not in sys.modules"
        )
        subprocess.run(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            check=True,
            timeout=50,
            env={"DURAX_ALERTS": hangs},
        )
        log = event_log(tmp_path)
        log.emit("run_end", 1, reason="completed")
        wait_until(lambda: webhook.messages)
        log.close()
    assert webhook.titles() == ["Durax: demo has finished"]
    assert "address 1 of DURAX_ALERTS hasn't taken" in caplog.text
    assert "could not send an alert to address 3 of DURAX_ALERTS" in caplog.text
    assert SECRET not in caplog.text and "127.0.0.1" not in caplog.text
    logging.getLogger("urllib3.connectionpool").debug("the program's own request")
    assert "the program's own request" in caplog.text


@pytest.mark.parametrize("bad", ["{}", "nosuch://{}", "slack:/{}", "slack://{}", "json://[{}"])
def test_a_bad_address_is_refused_by_its_number(tmp_path, webhook, monkeypatch, caplog, bad):
    caplog.set_level(1)
    monkeypatch.setenv("DURAX_ALERTS", f"{webhook.address} {bad.format(SECRET)}")
    with pytest.raises(durax.InputError, match="address 2 of DURAX_ALERTS") as raised:
        tiny_trainer(tmp_path)
    assert SECRET not in caplog.text + "".join(traceback.format_exception(raised.value))
    assert not (tmp_path / "default").exists()
