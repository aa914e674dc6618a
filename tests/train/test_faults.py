"""Outages, hangs, divergence and wrong arithmetic, and what the run makes of each."""

import signal
import threading

import jax
import pytest

import durax
from durax.data.datasets import SyntheticData
from durax.data.held_out import HeldOut
from durax.logging import JsonLinesWriter, json_lines
from durax.logging.json_lines import read_json_lines
from durax.parallel import watchdog
from tests import gcs
from tests.helpers import (
    ROOT,
    losses,
    read_lines,
    run_job,
    start_durax,
    tiny_arguments,
    tiny_config,
)
from tests.logging.webhook import webhook  # noqa: F401
from tests.train.faults import unreadable_from
from tests.trainers import AtStep, assert_same, events, saved_steps, tiny_trainer

gcs_bucket = gcs.gcs_bucket


def train_until_exit(code, folder, callback, processes=2, **settings):
    """The log of each process, all of which must exit with `code`."""
    arguments = tiny_arguments(folder, callbacks=f"[tests.train.faults:{callback}]", **settings)
    return [log for _, log in run_job("train", *arguments, codes=[code] * processes, cwd=ROOT)]


@pytest.mark.slow
def test_an_evaluator_that_fails_in_one_process_harms_no_other(tmp_path):
    names = "fails_in_process_0", "fails_in_process_1_before_scoring", "scores"
    evaluators = f"[{','.join(f'tests.train.faults:{name}' for name in names)}]"
    arguments = tiny_arguments(tmp_path, evaluators=evaluators, eval_interval=3, eval_steps=1)
    for _, log in run_job("train", *arguments, cwd=ROOT):
        assert log.count("raised, and the run goes on") == 1
    last = read_lines(tmp_path / "default/metrics.jsonl")[-1]
    assert [f"eval/{name}/score" in last for name in names] == [True, False, True]
    assert saved_steps(tmp_path / "default") == [6]


def test_a_store_that_stays_away_ends_the_fit_after_a_save(tmp_path, monkeypatch):
    with tiny_trainer(tmp_path, steps=40) as trainer:
        with monkeypatch.context() as patch, pytest.raises(durax.RetryableError, match="is away"):
            patch.setattr(SyntheticData, "take", unreadable_from(row=16 * 8))
            trainer.fit()
        assert saved_steps(trainer.run_dir) == [trainer.step] == [15]
        assert trainer.fit().reason == "completed"
    assert list(losses(trainer.run_dir)) == list(range(1, 41))


def test_a_metrics_file_that_fails_ends_the_fit_after_a_save(tmp_path, monkeypatch):
    def full(writer, record, write=JsonLinesWriter.write):
        if record["step"] == 3 and "learning/loss" in record:
            raise durax.RetryableError("no space left")
        write(writer, record)

    monkeypatch.setattr(JsonLinesWriter, "write", full)
    with tiny_trainer(tmp_path) as trainer, pytest.raises(durax.RetryableError, match="no space"):
        trainer.fit()
    assert saved_steps(trainer.run_dir) == [4]
    monkeypatch.undo()
    with tiny_trainer(tmp_path) as trainer:
        trainer.fit(1)
    assert list(losses(trainer.run_dir)) == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_when_one_process_loses_its_data_both_save_and_ask_for_a_restart(tmp_path):
    logs = train_until_exit(42, tmp_path, "LosesItsDataInTheLastProcess", steps=40)
    assert saved_steps(tmp_path / "default") == [16]
    assert "the token store is away" in logs[1]


@pytest.mark.parametrize("kind", [durax.RetryableError, durax.InputError])
def test_unreadable_held_out_data_ends_the_fit_after_a_save(tmp_path, monkeypatch, kind):
    def unreadable(held_out, numbers):
        raise kind("a shard is damaged")

    with tiny_trainer(tmp_path, steps=4, eval_interval=3, eval_steps=2) as trainer:
        with monkeypatch.context() as patch, pytest.raises(kind, match="is damaged"):
            patch.setattr(HeldOut, "take", unreadable)
            trainer.fit()
        assert saved_steps(trainer.run_dir) == [3]
        assert "eval/avg_loss" not in trainer.status.metrics
        assert "eval/avg_loss" in trainer.fit(0).metrics


@pytest.mark.parametrize("eval_steps", [1, 5])
def test_a_signal_is_heard_while_held_out_data_is_away(tmp_path, monkeypatch, eval_steps):
    is_back, once = threading.Event(), threading.Lock()

    def away(held_out, numbers):
        if once.acquire(blocking=False):
            signal.raise_signal(signal.SIGTERM)
        is_back.wait(120)

    monkeypatch.setattr(HeldOut, "take", away)
    with tiny_trainer(tmp_path, eval_interval=3, eval_steps=eval_steps) as trainer:
        with pytest.raises(durax.Preempted):
            trainer.fit()
        is_back.set()
    assert saved_steps(trainer.run_dir) == [3]


@pytest.mark.slow
def test_when_one_process_loses_its_held_out_data_both_save(tmp_path):
    callback = "LosesItsHeldOutDataInTheLastProcess"
    logs = train_until_exit(42, tmp_path, callback, eval_interval=3, eval_steps=4)
    assert saved_steps(tmp_path / "default") == [3]
    assert all("the token store is away" in log for log in logs)


def test_the_library_only_warns_of_a_hang_and_not_between_fits(tmp_path, monkeypatch, caplog):
    warned, ticked = threading.Event(), threading.Event()

    def hang_until_warned(trainer):
        trainer.events.emit = lambda kind, *a, emit=trainer.events.emit, **fields: (
            emit(kind, *a, **fields),
            kind == "stall" and "step 2" in fields["waiting_for"] and warned.set(),
        )
        monkeypatch.setattr(watchdog, "SECONDS_BEFORE_WARNING", 0.3)
        assert warned.wait(120)
        monkeypatch.undo()

    with tiny_trainer(tmp_path, AtStep(2, hang_until_warned, critical=True)) as trainer:
        assert trainer.fit(3).reason == "steps"
        stalls = len(events(trainer.run_dir, "stall"))
        monkeypatch.setattr(watchdog, "SECONDS_BEFORE_WARNING", 0.01)
        ticked.wait(1)
        assert len(events(trainer.run_dir, "stall")) == stalls > 0
    assert "waiting for step 2 and its callbacks" in caplog.text
    assert "in hang_until_warned" in caplog.text


def test_a_program_that_runs_the_command_keeps_its_signals(tmp_path, durax_says):
    handler = signal.getsignal(signal.SIGTERM)
    durax_says("train", *tiny_arguments(tmp_path, steps=1))
    assert signal.getsignal(signal.SIGTERM) is handler
    assert "signals" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_the_command_saves_a_hung_run_and_exits_42(tmp_path, webhook):  # noqa: F811
    hang = {"callbacks": "[tests.train.faults:HangsAtStepThree]", "step_timeout_seconds": 4}
    evaluation = {"eval_interval": 4, "eval_steps": 1}
    process = start_durax("train", *tiny_arguments(tmp_path, **hang, **evaluation), cwd=ROOT)
    log = process.communicate(timeout=600)[1]
    assert process.returncode == 42, log
    assert "step_timeout_seconds=4" in log and "in on_step_end" in log
    assert saved_steps(tmp_path / "default") == [4]
    before = losses(tmp_path / "default")
    assert list(before) == [1, 2, 3, 4]
    assert events(tmp_path / "default", "stall")
    assert webhook.titles() == ["Durax: default has stalled", "Durax: default has failed"]
    # The restart makes up for step 4's evaluation, and writes that step's line again.
    with tiny_trainer(tmp_path, **evaluation) as trainer:
        assert "eval/avg_loss" in trainer.fit(0).metrics
    assert losses(tmp_path / "default") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "frame"),
    [
        ("HangsWhileLoading", "in open_run"),
        ("HangsWhileChoosingKernels", "in programs_of"),
        ("HangsAtTheEnd", "in on_fit_end"),
    ],
)
def test_a_hang_before_or_after_the_steps_exits_42_too(tmp_path, callback, frame):
    limits = {
        "step_timeout_seconds": 0.2 if "While" in callback else 4,
        "checkpoint_timeout_seconds": 3,
    }
    unsaved = {"enable_checkpointing": False, "callbacks": f"[tests.train.faults:{callback}]"}
    process = start_durax("train", *tiny_arguments(tmp_path, **limits, **unsaved), cwd=ROOT)
    log = process.communicate(timeout=600)[1]
    assert process.returncode == 42, log
    assert "no progress" in log and frame in log
    assert len(events(tmp_path / "default", "run_end")) == 1
    assert events(tmp_path / "default", "stall")


def hang(folder, callback, processes=1, **settings):
    train_until_exit(42, folder, callback, processes, step_timeout_seconds=4, **settings)


@pytest.mark.slow
def test_a_dead_mount_does_not_hold_up_the_exit(tmp_path):
    hang(tmp_path, "BlocksOnEveryLog", checkpoint_timeout_seconds=1)


@pytest.mark.slow
def test_a_blocked_metrics_file_costs_neither_a_step_nor_a_line(tmp_path):
    hang(tmp_path, "BlocksOnItsMetrics", checkpoint_timeout_seconds=10)
    with tiny_trainer(tmp_path) as trainer:
        assert trainer.step == 4
    assert list(losses(tmp_path / "default")) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_hung_runs_last_save_keeps_its_rank(tmp_path):
    settings = {"eval_interval": 3, "eval_steps": 1, "checkpoint_keep_best": 1}
    hang(tmp_path, "HangsAfterAnEvaluation", **settings)
    with tiny_trainer(tmp_path, **settings) as trainer:
        assert "best" in trainer.status.checkpoint.reasons


@pytest.mark.slow
def test_a_process_with_a_longer_limit_joins_the_last_save_of_a_hung_one(tmp_path):
    hang(tmp_path, "HangsAloneBeforeAnEvaluation", 2, eval_interval=3, eval_steps=1)
    assert saved_steps(tmp_path / "default") == [3]


@pytest.mark.slow
def test_a_job_ends_with_no_thread_waiting_for_the_coordinator(tmp_path):
    train_until_exit(0, tmp_path, "ExitsBadlyIfAThreadStillListens", steps=1)


def test_a_local_save_keeps_the_lines_that_a_bucket_has_not_taken(
    tmp_path, gcs_bucket, monkeypatch
):
    tiers = {"local_checkpoint_directory": tmp_path, "local_checkpoint_period": 2}
    with monkeypatch.context() as patch:
        patch.setattr(json_lines, "BUCKET_FLUSH_SECONDS", 0.1)
        gcs.emulator().fault = lambda request: "refuse" * ("metrics" in request.path)
        with pytest.raises(durax.RetryableError), tiny_trainer(gcs_bucket, **tiers) as trainer:
            trainer.fit(2)
    gcs.emulator().fault = lambda request: None
    with tiny_trainer(gcs_bucket, **tiers) as trainer:
        trainer.fit(1)
    lines = read_json_lines(f"{trainer.run_dir}/metrics.jsonl")
    assert {line["step"] for line in lines} == {1, 2, 3}


def test_a_replay_check_changes_nothing_and_catches_a_flipped_bit(tmp_path, monkeypatch):
    def train(name, **settings):
        config = tiny_config(tmp_path, run_name=name, checkpoint_period=2, **settings)
        with durax.Trainer(config, devices=jax.devices()[:2]) as trainer:
            if name == "faulty":
                plant(trainer._state.setup.programs.step)
            trainer.fit()
            return trainer.get_params()

    def plant(compilation):
        update, calls = compilation.result(), iter(range(100))

        def faulty(*arguments):
            state, metrics = update(*arguments)
            if next(calls) == 3:
                kernel = state["params"]["head"]["kernel"]
                state["params"]["head"]["kernel"] = jax.numpy.nextafter(kernel, kernel + 1)
            return state, metrics

        monkeypatch.setattr(compilation, "result", lambda: faulty)

    assert_same(train("checked", replay_check_period=2), train("plain"))
    with pytest.raises(durax.RetryableError, match="two results"):
        train("faulty", replay_check_period=3)
    assert [event["step"] for event in events(tmp_path / "faulty", "replay_mismatch")] == [3]
    assert saved_steps(tmp_path / "faulty") == [2]
