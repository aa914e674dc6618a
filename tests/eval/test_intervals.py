"""Tasks and evaluators with an interval of their own."""

import pytest

import durax
from tests.eval.support import write_lines
from tests.helpers import read_lines
from tests.trainers import Watcher, saved_steps, tiny_trainer

SUMS = [{"context": f"{n}+1=", "choices": [f"{n + 1}", "x"], "answer": 0} for n in range(4)]


def steps_with(run_dir, metric):
    return [line["step"] for line in read_lines(f"{run_dir}/metrics.jsonl") if metric in line]


def test_each_is_scored_at_its_own_steps_and_all_at_an_end(tmp_path):
    write_lines(tmp_path / "tasks/sums.jsonl", SUMS)
    write_lines(tmp_path / "tasks/first.jsonl", SUMS[:1])
    settings = {"steps": 11, "eval_interval": 4, "eval_intervals": "sums=3,mine=8"}
    settings |= {"eval_tasks": [tmp_path / "tasks"]}
    settings |= {"evaluators": {"mine": lambda trainer: {"step": trainer.step}}}
    watcher, everything = Watcher(), Watcher()
    for steps in 5, None:
        with tiny_trainer(tmp_path, watcher, **settings) as trainer:
            trainer.fit(steps)
    for metric, steps in [
        ("avg_loss", [4, 5, 8, 11]),
        ("first/accuracy", [4, 5, 8, 11]),
        ("sums/accuracy", [3, 5, 6, 9, 11]),
        ("mine/step", [5, 8, 11]),
    ]:
        assert steps_with(trainer.run_dir, f"eval/{metric}") == steps
        # Trackers log what this hook shows them, so it must not repeat older scores.
        shown = [s.step for s in watcher.statuses("eval_end") if f"eval/{metric}" in s.metrics]
        assert shown == steps

    settings |= {"run_name": "always", "eval_interval": 3, "eval_intervals": ""}
    with tiny_trainer(tmp_path, everything, **settings) as trainer:
        trainer.fit(3)
    alone, together = (each.statuses("eval_end")[0].metrics for each in (watcher, everything))
    assert alone["eval/sums/bits_per_byte"] == pytest.approx(together["eval/sums/bits_per_byte"])


def test_patience_and_the_best_checkpoint_go_by_the_monitored_metrics_interval(tmp_path):
    errors = {3: 5.0, 4: 9.0, 6: 1.0, 9: 2.0, 12: 3.0}
    evaluators = {"mine": lambda t: {"error": errors[t.step]}, "rare": lambda t: {"step": t.step}}
    settings = {"steps": 30, "eval_interval": 1, "eval_intervals": {"mine": 3, "rare": 100}}
    settings |= {"monitor_metric": "eval/mine/error", "early_stopping_patience": 2}
    settings |= {"checkpoint_keep_best": 1, "max_num_checkpoints_to_keep": 1}
    for steps in 4, None:
        with tiny_trainer(tmp_path, evaluators=evaluators, **settings) as trainer:
            result = trainer.fit(steps)
    assert (result.step, result.reason) == (12, "early_stopping")
    assert saved_steps(trainer.run_dir) == [6, 12]
    assert result.metrics["eval/rare/step"] == 12  # the last weights get every score


def test_a_more_frequent_evaluator_uses_no_patience_of_the_training_loss(tmp_path):
    settings = {"steps": 20, "eval_interval": 3, "eval_intervals": "mine=1"}
    settings |= {"monitor_metric": "learning/loss", "early_stopping_patience": 1}
    settings |= {"early_stopping_min_delta": 100, "evaluators": {"mine": lambda _: {"one": 1}}}
    with tiny_trainer(tmp_path, **settings) as trainer:
        assert trainer.fit().step == 6


@pytest.mark.parametrize(
    ("intervals", "message"),
    [
        ("mien=5", r"name a task or an evaluator, of \[mine\]"),
        ("mine=0", "steps above 0"),
        ("500", r"such as \[mmlu=5000\]"),
        ("mine=often", "should be a number"),
    ],
)
def test_a_mistaken_interval_is_refused_before_step_1(tmp_path, intervals, message):
    with pytest.raises(durax.ConfigError, match=f"eval_intervals=.*{message}"):
        tiny_trainer(tmp_path, evaluators={"mine": dict}, eval_interval=2, eval_intervals=intervals)
