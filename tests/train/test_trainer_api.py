"""Hooks, evaluators and threads, as a program that imports Durax meets them."""

import json
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import durax
from durax.logging import read_events
from tests.helpers import ROOT, losses, read_lines, start_durax, start_job, tiny_arguments
from tests.trainers import (
    AtStep,
    Watcher,
    assert_same,
    saved_steps,
    scripted,
    tiny_trainer,
    warnings_in,
)


class Counter(durax.Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer, status):
        self.steps.append(status.step)

    def state_dict(self):
        return {"steps": self.steps, "last": np.int64(self.steps[-1])}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def fail(trainer):
    raise RuntimeError("out of ink")


def test_hooks_come_in_the_documented_order(tmp_path):
    # 512 targets are two steps of 8 rows of 32.
    (text := tmp_path / "text.txt").write_text("a" * 511)
    (held_out := tmp_path / "held_out.txt").write_text("b" * 511)
    data = {"dataset_type": "files", "train_files": text, "eval_files": held_out}
    saves = {"checkpoint_period": 2, "async_checkpointing": False}
    watcher = Watcher()
    with tiny_trainer(tmp_path, watcher, steps=4, eval_interval=4, **data, **saves) as trainer:
        assert trainer.status.state == "ready"
        result = trainer.fit()
    calls = [
        (hook, status.checkpoint.step if hook == "checkpoint" else status.step)
        for hook, status in watcher.calls
    ]
    assert calls.index(("checkpoint", 2)) > calls.index(("epoch_end", 2))
    calls.remove(("checkpoint", 2))  # it may come some steps after its save
    assert calls == [
        ("fit_start", 0),
        ("step_end", 1),
        ("step_end", 2),
        ("epoch_end", 2),
        ("step_end", 3),
        ("step_end", 4),
        ("eval_end", 4),
        ("epoch_end", 4),
        ("checkpoint", 4),
        ("fit_end", 4),
    ]
    assert [status.epoch for status in watcher.statuses("step_end")] == [0.5, 1, 1.5, 2]
    assert watcher.series("learning/loss") == list(losses(trainer.run_dir).values())
    last = watcher.calls[-1][1]
    assert (last.state, last.reason, last.metrics) == ("finished", "completed", result.metrics)
    assert last.checkpoint.metrics["eval/avg_loss"] == result.metrics["eval/avg_loss"]
    assert Path(last.checkpoint.path, "durax.json").is_file()


def test_evaluators_are_logged_and_can_be_monitored(tmp_path, caplog):
    seen = {}

    def weights(trainer):
        seen[trainer.step] = trainer.get_params()
        return {"step": np.float32(trainer.step)}

    evaluators = scripted(1.0, 3.0, 2.0, interval=2) | {"weights": weights, "broken": fail}
    ranking = {"monitor_metric": "eval/script/score", "monitor_mode": "max"}
    with tiny_trainer(
        tmp_path, evaluators=evaluators, eval_interval=2, checkpoint_keep_best=1, **ranking
    ) as trainer:
        result = trainer.fit()
        assert_same(seen[6], trainer.get_params())
        assert trainer.evaluate()["eval/avg_loss"] == result.metrics["eval/avg_loss"]
    lines = read_lines(f"{trainer.run_dir}/metrics.jsonl")
    assert [line.get("eval/script/score") for line in lines] == [None, 1, None, 3, None, 2]
    assert [line.get("eval/weights/step") for line in lines] == [None, 2, None, 4, None, 6]
    assert saved_steps(trainer.run_dir) == [4, 6]
    (warning,) = warnings_in(caplog)
    assert "broken" in warning.message


def test_a_misspelt_monitored_metric_is_named_after_a_save(tmp_path):
    settings = {"monitor_metric": "eval/script/scor", "early_stopping_patience": 1}
    settings |= {"monitor_mode": "min"}
    with (
        tiny_trainer(tmp_path, evaluators=scripted(1.0), eval_interval=1, **settings) as trainer,
        pytest.raises(durax.ConfigError, match=r"monitor_metric=.*eval/script/score"),
    ):
        trainer.fit()
    assert saved_steps(trainer.run_dir) == [1]


def test_a_misspelt_monitored_metric_is_named_without_evaluations_too(tmp_path):
    with (
        tiny_trainer(tmp_path, monitor_metric="my_loss", checkpoint_keep_best=1) as trainer,
        pytest.raises(durax.ConfigError, match=r"monitor_metric=my_loss .*learning/loss"),
    ):
        trainer.fit()


def test_a_metrics_file_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(durax.ConfigError, match=r"metrics_file=.*can be written"):
        tiny_trainer(tmp_path, metrics_file=tmp_path)


def test_a_namesake_of_a_built_in_callback_is_stored_under_its_own_name(tmp_path):
    # Only process 0 has the built-in ones, so a name that counted them would differ elsewhere.
    with tiny_trainer(tmp_path, type("Progress", (Counter,), {})(), steps=2) as trainer:
        trainer.fit()
    manifest = json.loads(Path(trainer.status.checkpoint.path, "durax.json").read_text())
    assert manifest["progress"]["callbacks"]["Progress"]["steps"] == [1, 2]


def test_a_failing_callback_is_logged_once_and_the_run_goes_on(tmp_path, caplog):
    class Broken(durax.Callback):
        def on_step_end(self, trainer, status):
            fail(trainer)

    watcher = Watcher()
    with tiny_trainer(tmp_path, Broken(), watcher) as trainer:
        assert trainer.fit().reason == "completed"
    assert len(watcher.statuses("step_end")) == 6
    assert len(warnings_in(caplog)) == 1
    assert "Broken.on_step_end" in caplog.text
    assert 'raise RuntimeError("out of ink")' in caplog.text


def test_a_critical_callback_saves_the_run_and_propagates(tmp_path):
    watcher = Watcher()
    with tiny_trainer(tmp_path, AtStep(2, fail, critical=True), watcher, steps=50) as trainer:
        with pytest.raises(RuntimeError, match="out of ink"):
            trainer.fit()
        assert 2 <= trainer.step <= 5
        assert saved_steps(trainer.run_dir) == [trainer.step]
        assert [(s.state, s.reason) for s in watcher.statuses("fit_end")] == [("failed", "error")]
        assert read_events(trainer.run_dir)[-1]["error"] == "out of ink"
        assert trainer.fit(steps=1).reason == "steps"


def test_a_requested_stop_and_callback_state_carry_over_a_restart(tmp_path):
    first, second = Counter(), Counter()
    second.steps = [-1]
    stop = AtStep(3, durax.Trainer.request_stop)
    with tiny_trainer(tmp_path, first, second, stop, steps=10) as trainer:
        result, weights = trainer.fit(), trainer.get_params()
    assert result.reason == "stop_requested"
    assert 3 <= result.step <= 6
    assert saved_steps(trainer.run_dir) == [result.step]
    first, second = Counter(), Counter()
    with tiny_trainer(tmp_path, Watcher(), first, second, steps=10) as trainer:
        assert_same(trainer.get_params(), weights)
        assert trainer.fit().reason == "completed"
    assert first.steps == list(range(1, 11))
    assert second.steps == [-1, *range(1, 11)]


def test_fit_runs_in_one_thread_and_is_stopped_from_another(tmp_path):
    handlers = logging.getLogger().handlers[:], signal.getsignal(signal.SIGINT)
    training = threading.Event()
    announce = AtStep(2, lambda trainer: training.set())
    with ThreadPoolExecutor(1) as pool, tiny_trainer(tmp_path, announce, steps=10**6) as trainer:
        fit = pool.submit(trainer.fit)
        assert training.wait(300)
        assert trainer.status.state == "training"
        for refused in (trainer.fit, trainer.get_params):
            with pytest.raises(durax.DuraxError, match="another thread is in fit"):
                refused()
        trainer.request_stop()
        latest = trainer.status.step
        result = fit.result(300)
        assert (result.reason, trainer.status.state) == ("stop_requested", "stopped")
        assert result.step <= latest + 3
        assert saved_steps(trainer.run_dir) == [result.step]
        assert trainer.fit(steps=2).step == result.step + 2
    assert (logging.getLogger().handlers, signal.getsignal(signal.SIGINT)) == handlers
    with pytest.raises(durax.DuraxError, match="closed"):
        trainer.fit()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("no_such_module:Class", "No module named 'no_such_module'"),
        ("tests.trainers:Missing", "has no attribute 'Missing'"),
        ("tests.trainers:AtStep", "needs no arguments"),
        ("builtins:dict", "subclass of durax.Callback"),
    ],
)
def test_a_callback_that_cannot_be_made_is_named(tmp_path, name, problem):
    with pytest.raises(durax.ConfigError, match=problem):
        tiny_trainer(tmp_path, callbacks=[name])


@pytest.mark.parametrize("given", [Counter, print])
def test_what_is_no_callback_is_refused(tmp_path, given):
    with pytest.raises(durax.InputError, match=r"instance of durax\.Callback"):
        tiny_trainer(tmp_path, given)


@pytest.mark.slow
def test_the_command_finds_a_callback_in_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import durax\n"
        "class Shout(durax.Callback):\n"
        "    def on_fit_end(self, trainer, status):\n"
        "        print('ended at', status.step)\n"
    )
    arguments = tiny_arguments(tmp_path, callbacks="[mine:Shout]")
    # Like the installed `durax` script, this Python doesn't search the working folder by itself.
    process = start_durax("train", *arguments, cwd=tmp_path, env={"PYTHONSAFEPATH": "1"})
    output, log = process.communicate(timeout=600)
    assert (process.returncode, output) == (0, "ended at 6\n"), log


@pytest.mark.slow
def test_a_stop_on_one_host_stops_both_and_only_the_first_reports_progress(tmp_path):
    callbacks = "[tests.trainers:StopsInProcessOne,tests.trainers:FailsInProcessOne]"
    settings = {"steps": 1000, "log_period": 1, "enable_tensorboard": True, "status_port": 0}
    job = start_job("train", *tiny_arguments(tmp_path, callbacks=callbacks, **settings), cwd=ROOT)
    outputs, logs = zip(*(process.communicate(timeout=600) for process in job), strict=True)
    assert [process.returncode for process in job] == [0, 0], logs
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["reason"] == "stop_requested"
    assert 5 <= first["step"] <= 8
    assert saved_steps(tmp_path / "default") == [first["step"]]
    assert len(list(tmp_path.glob("default/tensorboard/*"))) == 1
    assert ["step 1/1000" in log for log in logs] == [True, False]
    assert [log.count("FailsInProcessOne.on_step_end") for log in logs] == [0, 1]
    (warning,) = (line for line in logs[1].splitlines() if "FailsInProcessOne." in line)
    assert "process 1" in warning
