import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.checkpoint.policy import Policy, Save, Timers
from tests.helpers import tiny_config

METRIC = "eval/avg_loss"
BASE = tiny_config("unused")
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def make_policy(mode="min", **keys):
    evaluation = BASE.evaluation.model_copy(update={"monitor_mode": mode})
    return Policy(BASE.checkpoint.model_copy(update=keys), evaluation)


policies = st.builds(
    make_policy,
    mode=st.sampled_from(["min", "max"]),
    checkpoint_period=st.integers(0, 5),
    checkpoint_period_seconds=st.sampled_from([0, 5, 12, "auto"]),
    checkpoint_backup_period=st.integers(0, 9),
    checkpoint_backup_period_seconds=st.sampled_from([0, 30]),
    checkpoint_keep_best=st.integers(0, 3),
    max_num_checkpoints_to_keep=st.none() | st.integers(1, 3),
)
scores = st.none() | st.sampled_from([math.nan, math.inf, -math.inf]) | st.integers(0, 6).map(float)
# Each step's seconds, and its score if it was evaluated.
runs = st.lists(st.tuples(st.integers(1, 8) | st.just(500), scores), min_size=1, max_size=40)


def play(policy, run):
    """Yield after each step: the time, every save so far, and the steps that are still there."""
    now, timers, written, kept = 0, Timers(0, 0), [], {}
    for step, (seconds, score) in enumerate(run, 1):
        now += seconds
        due = policy.timers_due(timers, now)
        timers = timers.restarted(now, *due)
        metrics = {} if score is None else {METRIC: score}
        if reasons := policy.reasons(step, due, metrics, kept.values()):
            kept[step] = Save(step, reasons, metrics)
            written.append(kept[step])
            for expired in policy.expired(kept.values()):
                del kept[expired]
        yield now, list(written), set(kept)


@seeded
@given(policies, runs)
def test_exactly_the_newest_the_rolling_the_backups_and_the_best_are_kept(policy, run):
    keys, sign = policy.checkpoint, 1 if policy.evaluation.monitor_mode == "min" else -1
    for step, (_, written, kept) in enumerate(play(policy, run), 1):
        rolling = [save.step for save in written if {"period", "timer"} & set(save.reasons)]
        autosaves = [save.step for save in written if "autosave" in save.reasons]
        ranked = sorted(
            (sign * score, at)
            for at, (_, score) in enumerate(run[:step], 1)
            if score is not None and math.isfinite(score)
        )
        assert kept == {
            *(save.step for save in written[-1:]),
            *rolling[::-1][: keys.max_num_checkpoints_to_keep],
            *autosaves[::-1][:2][: keys.max_num_checkpoints_to_keep],
            *(save.step for save in written if "backup" in save.reasons),
            *(at for _, at in ranked[: keys.checkpoint_keep_best]),
        }


@seeded
@given(policies, runs)
def test_a_period_in_steps_saves_its_multiples(policy, run):
    *_, (_, written, _) = play(policy, run)
    period = policy.checkpoint.checkpoint_period
    expected = list(range(period, len(run) + 1, period)) if period else []
    assert [save.step for save in written if "period" in save.reasons] == expected


@seeded
@given(st.integers(1, 30), runs, st.sampled_from(["timer", "backup"]))
def test_a_period_in_seconds_saves_the_first_step_after_it(period, run, reason):
    key = {"timer": "checkpoint_period_seconds", "backup": "checkpoint_backup_period_seconds"}
    last, policy = 0, make_policy(**{"checkpoint_period_seconds": 0, key[reason]: period})
    for step, (now, written, _) in enumerate(play(policy, run), 1):
        saved = [save.reasons for save in written if save.step == step]
        assert saved == ([[reason]] if now - last >= period else [])
        last = now if saved else last


@seeded
@given(st.integers(1, 5), st.integers(1, 12), st.integers(1, 3))
def test_a_good_save_stays_and_moves_on_however_late_the_proof(period, lag, keep):
    policy, kept = make_policy(max_num_checkpoints_to_keep=keep), {}
    for step in range(1, 80):
        if step % period == 0:
            kept[step] = Save(step, ["period"], {})
        for expired in policy.expired(kept.values(), good_step=step - lag):
            del kept[expired]
        assert len(kept) <= keep + 2
        if step >= period + lag:
            assert any(step - 2 * (lag + period) < good <= step - lag for good in kept)


def test_a_phases_end_is_kept_for_good_and_pushes_no_other_out():
    saves = [Save(1, ["period"], {}), Save(2, ["phase"], {}), Save(3, ["phase"], {})]
    policy = make_policy(max_num_checkpoints_to_keep=1)
    assert policy.expired(saves) == []
    assert policy.expired([*saves, Save(4, ["period"], {})]) == [1]


def test_a_step_that_is_due_several_times_has_every_reason():
    periods = {
        "checkpoint_period": 2,
        "checkpoint_period_seconds": 1,
        "checkpoint_backup_period": 4,
    }
    policy = make_policy(**periods, checkpoint_keep_best=1)
    reasons = policy.reasons(4, (True, True), {METRIC: 1.0}, [])
    assert reasons == ["period", "timer", "backup", "best"]


def test_a_best_save_ages_like_a_rolling_one_once_its_rule_is_gone():
    saves = [Save(1, ["best"], {METRIC: 0.0}), Save(2, ["period"], {}), Save(3, ["period"], {})]
    assert make_policy(max_num_checkpoints_to_keep=2).expired(saves) == [1]
    assert make_policy().expired(saves) == []


def test_a_save_with_non_finite_gradients_stays_while_it_is_the_newest_and_evicts_nothing():
    policy = make_policy(max_num_checkpoints_to_keep=1)
    saves = [Save(1, ["period"], {}), Save(2, ["preemption", "nonfinite"], {})]
    assert policy.expired(saves) == []
    assert policy.expired([*saves, Save(3, ["period"], {})]) == [1, 2]


@pytest.mark.parametrize(
    ("setting", "save_seconds", "between_failures", "period"),
    [
        ("auto", 2, None, 900),
        ("auto", 2, 10_000, 200),
        ("auto", math.inf, 10_000, 60),
        ("auto", 2, 100, 60),
        ("auto", 200, 10_000, 900),
        (500, 2, 10_000, 500),
    ],
)
def test_autosaves_follow_the_rate_of_failures(setting, save_seconds, between_failures, period):
    policy = make_policy(checkpoint_period_seconds=setting)
    policy = dataclasses.replace(policy, seconds_between_failures=between_failures)
    due = [policy.timers_due(Timers(0, 0), now, save_seconds)[0] for now in (period - 1, period)]
    assert due == [False, True]
