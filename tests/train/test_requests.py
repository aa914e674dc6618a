"""What a program hears of a run's events, adds to its metrics, and asks it to do."""

import pytest

import durax
from durax import background
from durax.logging import read_events
from tests.helpers import losses, read_lines
from tests.trainers import AtStep, Watcher, events, saved_steps, tiny_trainer, warnings_in


class Listener(durax.Callback):
    def __init__(self):
        self.heard = []

    def on_fit_start(self, trainer, status):
        self.heard.append("fit_start")

    def on_event(self, trainer, event):
        self.heard.append(event)

    def on_fit_end(self, trainer, status):
        self.heard.append("fit_end")


def from_another_thread(work, *arguments):
    background.submit("test", work, *arguments).result()


def lines_with(run_dir, metric):
    return [line for line in read_lines(f"{run_dir}/metrics.jsonl") if metric in line]


def test_on_event_gets_every_line_of_the_log_once(tmp_path):
    settings = {"checkpoint_period": 1, "max_num_checkpoints_to_keep": 1}
    first, second = Listener(), Listener()
    with tiny_trainer(tmp_path, first, **settings) as trainer:
        trainer.fit(3)
    with tiny_trainer(tmp_path, second, **settings) as trainer:
        trainer.fit()
    heard = [event for event in first.heard + second.heard if not isinstance(event, str)]
    assert sorted(heard, key=lambda event: event["time"]) == sorted(
        read_events(trainer.run_dir), key=lambda event: event["time"]
    )
    order = [each if isinstance(each, str) else each["event_type"] for each in second.heard]
    assert order[:3] == ["fit_start", "restore", "run_start"]
    assert order.index("run_end") < order.index("fit_end")
    assert {"commit", "delete"} <= set(order)


def test_an_error_in_on_event_is_handled_like_any_hooks(tmp_path, caplog):
    class Broken(durax.Callback):
        def on_event(self, trainer, event):
            raise RuntimeError("out of ink")

    with tiny_trainer(tmp_path, broken := Broken()) as trainer:
        assert trainer.fit(2).step == 2
        assert len(warnings_in(caplog)) == 1
        broken.critical = True
        with pytest.raises(RuntimeError, match="out of ink"):
            trainer.fit()
    assert saved_steps(trainer.run_dir)[-1] == trainer.step < 6


def test_logged_metrics_belong_to_the_latest_step(tmp_path):
    callbacks = (
        AtStep(2, lambda trainer: trainer.log({"mine/value": 2})),
        AtStep(3, lambda trainer: from_another_thread(trainer.log, {"mine/value": 3})),
    )
    with tiny_trainer(tmp_path, *callbacks) as trainer:
        trainer.fit()
        trainer.log({"mine/value": float("nan")})
        lines = lines_with(trainer.run_dir, "mine/value")
        for name in ("learning/loss", "step", 3):
            with pytest.raises(durax.InputError, match="a name of your own"):
                trainer.log({name: 1.0})
        with pytest.raises(durax.InputError, match="mine/list should be one number"):
            trainer.log({"mine/list": [1, 2]})
    found = [(line["step"], line["mine/value"], "learning/loss" in line) for line in lines]
    assert found == [(2, 2, True), (3, 3, True), (6, None, False)]
    with pytest.raises(durax.DuraxError, match="closed"):
        trainer.log({"mine/value": 1.0})


def test_a_requested_save_is_made_once(tmp_path):
    asks = AtStep(2, lambda trainer: from_another_thread(trainer.request_save))
    with tiny_trainer(tmp_path, asks, steps=8) as trainer:
        trainer.fit(5)
        trainer.request_save()  # this step is saved already
        trainer.fit()
    saves = [(event["step"], event["reasons"]) for event in events(trainer.run_dir, "save")]
    assert saves == [(3, ["request"]), (5, ["completion"]), (8, ["completion"])]


def test_extra_evaluations_change_neither_the_stop_nor_the_curve_nor_the_checkpoints(tmp_path):
    class AlwaysAsks(durax.Callback):
        def on_step_end(self, trainer, status):
            from_another_thread(trainer.request_evaluation)

        on_fit_start = on_step_end

    # The extra scores would be the best, and then use up the patience.
    script = {"script": lambda trainer: {"score": {3: 5, 6: 4, 9: 6}.get(trainer.step, 1)}}
    settings = {"steps": 12, "eval_interval": 3, "early_stopping_patience": 1}
    settings |= {"monitor_metric": "eval/script/score", "monitor_mode": "min"}
    outcomes, watcher = [], Watcher()
    for name, callbacks in ("plain", []), ("asked", [AlwaysAsks(), watcher]):
        settings |= {"run_name": name, "checkpoint_keep_best": 1}
        with tiny_trainer(tmp_path, *callbacks, evaluators=script, **settings) as trainer:
            result = trainer.fit()
        run_dir = trainer.run_dir
        outcomes.append((result.reason, result.step, saved_steps(run_dir), losses(run_dir)))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][:3] == ("early_stopping", 9, [6, 9])
    scores = [
        (line["step"], line["eval/script/score"])
        for line in lines_with(run_dir, "eval/script/score")
    ]
    assert [step for step, _ in scores] == [0, 2, 3, 5, 6, 8, 9]
    assert [
        (s.step, s.metrics["eval/script/score"]) for s in watcher.statuses("eval_end")
    ] == scores


def test_a_run_without_regular_evaluations_can_ask_for_one(tmp_path):
    def ask(trainer):
        trainer.request_evaluation()
        trainer.request_save()

    evaluators = {"mine": lambda trainer: {"step": trainer.step}}
    with tiny_trainer(tmp_path, AtStep(2, ask), evaluators=evaluators) as trainer:
        trainer.fit()
    [line] = lines_with(trainer.run_dir, "eval/mine/step")
    assert line["step"] == line["eval/mine/step"] == 3 and "learning/loss" in line
    assert saved_steps(trainer.run_dir) == [3, 6]


def test_a_request_that_cannot_be_met_is_refused(tmp_path):
    with tiny_trainer(tmp_path, enable_checkpointing=False) as trainer:
        with pytest.raises(durax.ConfigError, match="enable_checkpointing"):
            trainer.request_save()
        with pytest.raises(durax.ConfigError, match="nothing is held out"):
            trainer.request_evaluation()
