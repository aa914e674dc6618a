"""Early stopping, the target loss, and the guards against bad updates."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durax
from durax.checkpoint.reading import open_checkpoint
from durax.train.early_stopping import EarlyStopping
from tests.helpers import losses, start_durax, tiny_arguments, tiny_config
from tests.trainers import Watcher, assert_same, saved_steps, scripted, tiny_trainer, warnings_in

EVALUATION = tiny_config("runs", eval_interval=1).evaluation


def scaled(params, factor):
    return jax.tree.map(lambda array: array * factor, params)


@settings(derandomize=True, deadline=None)
@given(
    scores=st.lists(st.integers(0, 8).map(float) | st.just(math.nan), max_size=12),
    patience=st.integers(1, 3),
    min_delta=st.sampled_from([0, 1, 2.5]),
    mode=st.sampled_from(["min", "max"]),
)
def test_patience_counts_evaluations_since_a_real_improvement(scores, patience, min_delta, mode):
    rules = {"early_stopping_patience": patience, "early_stopping_min_delta": min_delta}
    config = EVALUATION.model_copy(update=rules | {"monitor_mode": mode})
    state, to_beat, improved_at = EarlyStopping(), math.inf, -1
    for index, score in enumerate(scores):
        if score < to_beat - min_delta:
            to_beat, improved_at = score, index
        state = state.after(config, {"eval/avg_loss": score if mode == "min" else -score})
        assert bool(state.reason_to_stop(config)) == (index - improved_at >= patience)


def test_early_stopping_survives_a_restart_and_stays_stopped(tmp_path):
    def attempt(steps=None, patience=3):
        with tiny_trainer(
            tmp_path,
            evaluators=scripted(5.0, 4.0, 3.95, 4.5, 3.92, 1.0, 1.0, 1.0, 1.0, 1.0, interval=2),
            steps=20,
            eval_interval=2,
            monitor_metric="eval/script/score",
            monitor_mode="min",
            early_stopping_patience=patience,
            early_stopping_min_delta=0.1,
        ) as trainer:
            result = trainer.fit(steps)
            return result.step, result.reason, max(losses(trainer.run_dir))

    # The round's own evaluation, at step 7, uses up no patience.
    assert attempt(steps=7) == (7, "steps", 7)
    assert attempt() == (10, "early_stopping", 10)
    assert attempt() == (10, "early_stopping", 10)
    assert attempt(patience=5) == (20, "completed", 20)


def test_the_target_loss_ends_the_run_for_good(tmp_path):
    (text := tmp_path / "text.txt").write_text("abc" * 100)
    (held_out := tmp_path / "held_out.txt").write_text("abc" * 99)
    data = {"dataset_type": "files", "train_files": text, "eval_files": held_out}
    watcher, results = Watcher(), []
    for _ in range(2):
        with tiny_trainer(
            tmp_path, watcher, steps=100, eval_interval=3, target_eval_loss=4.0, **data
        ) as trainer:
            results.append(trainer.fit())
            assert trainer.status.seconds_left == 0
    *earlier, last = watcher.statuses("eval_end")
    assert min(s.metrics["eval/avg_loss"] for s in earlier) > 4.0 >= last.metrics["eval/avg_loss"]
    assert [(r.step, r.reason) for r in results] == [(last.step, "target_eval_loss")] * 2
    assert saved_steps(trainer.run_dir) == [last.step]


def test_non_finite_gradients_are_skipped_and_a_streak_ends_the_run(tmp_path, caplog):
    watcher = Watcher()
    saves = {"checkpoint_period": 1, "max_num_checkpoints_to_keep": 1}
    with tiny_trainer(tmp_path, watcher, steps=20, max_nonfinite_steps=3, **saves) as trainer:
        trainer.fit(steps=2)
        good = trainer.get_params()
        trainer.set_params(overflowing := scaled(good, 1e37))
        trainer.fit(steps=2)
        assert_same(trainer.get_params(), overflowing)
        assert saved_steps(trainer.run_dir) == [2, 4]  # the last, without evicting the good one
        trainer.set_params(good)
        trainer.fit(steps=2)
        assert watcher.series("learning/skipped") == [0, 0, 1, 1, 0, 0]
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(trainer.get_params()))
        assert ["step 3" in warning.message for warning in warnings_in(caplog)] == [True]

        good = trainer.get_params()
        trainer.set_params(overflowing)
        with pytest.raises(durax.DuraxError, match="diverged: at step 9, 3 updates") as raised:
            trainer.fit()
        assert (raised.value.exit_code, trainer.status.state) == (1, "failed")
        assert f"move {trainer.run_dir}/checkpoints/6 away" in str(raised.value)
    with tiny_trainer(tmp_path, steps=20, max_nonfinite_steps=3) as trainer:
        assert trainer.step == 6
        assert_same(trainer.get_params(), good)


@pytest.mark.slow
def test_the_command_exits_1_when_the_run_diverges(tmp_path):
    with tiny_trainer(tmp_path, steps=4) as trainer:
        trainer.fit()
    settings = {"steps": 100, "checkpoint_period": 2, "max_num_checkpoints_to_keep": 1}
    process = start_durax("train", *tiny_arguments(tmp_path, learning_rate=1e38, **settings))
    log = process.communicate(timeout=600)[1]
    assert process.returncode == 1, log
    assert "diverged" in log
    assert "Traceback" not in log
    assert open_checkpoint(trainer.run_dir).info.step == 4


@pytest.mark.parametrize("is_on", [True, False])
def test_a_spike_is_skipped_when_asked(tmp_path, is_on):
    watcher = Watcher()
    guard = {"skip_step_on_spikes": True, "skip_step_interval": 16} if is_on else {}
    with tiny_trainer(tmp_path, watcher, steps=20, **guard) as trainer:
        trainer.fit(steps=12)
        calm = trainer.get_params()
        trainer.set_params(spiking := scaled(calm, 4))
        trainer.fit(steps=1)
        unchanged = jax.tree.map(np.array_equal, trainer.get_params(), spiking)
        assert jax.tree.all(unchanged) == is_on
        trainer.set_params(calm)
        trainer.fit(steps=2)
    assert watcher.series("learning/skipped") == [0] * 12 + [is_on, 0, 0]


def test_float16_finds_its_loss_scale_and_follows_float32(tmp_path):
    half, full = Watcher(), Watcher()
    # One batch at a constant rate, so that a skipped step only delays the curve.
    steady = {"reuse_example_batch": True, "warmup_steps_fraction": 0, "steps": 30}
    steady |= {"learning_rate_final_fraction": 1, "max_nonfinite_steps": 2}
    scaling = {"loss_scale_initial": 2**28, "loss_scale_growth_interval": 5}
    with tiny_trainer(tmp_path / "half", half, dtype="float16", **steady, **scaling) as trainer:
        assert trainer.fit().reason == "completed"
    with tiny_trainer(tmp_path / "full", full, **steady) as trainer:
        trainer.fit()
    scales, skipped = half.series("learning/loss_scale"), half.series("learning/skipped")
    assert skipped[:3] == [1, 1, 1]
    expected, good_steps = [2**28], 0
    for overflowed in skipped[:-1]:
        good_steps = 0 if overflowed else good_steps + 1
        expected.append(expected[-1] * (0.5 if overflowed else 2 if good_steps % 5 == 0 else 1))
    assert scales == expected
    assert any(np.diff(scales) > 0)
    applied = np.compress(np.equal(skipped, 0), half.series("learning/loss"))
    assert applied[-1] < applied[0] - 1
    np.testing.assert_allclose(applied, full.series("learning/loss")[: len(applied)], atol=0.02)
