"""Which runs have diverged and which haven't, and what a rollback keeps."""

import json
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import durax
from durax.data.datasets import FileData
from durax.train.divergence import Diverged, LossWatch
from durax.train.state import RunState
from tests.data.corpora import write
from tests.helpers import losses, tiny_config
from tests.trainers import AtStep, assert_same, events, saved_steps, tiny_trainer

SUMS = [f"{a} + {b} = {a + b}" for a in range(60) for b in range(60)]


def watch(series):
    watch = LossWatch()
    for step, loss in enumerate(series, 1):
        metrics = {"loss": loss, "nonfinite_streak": 0, "total_weights": 1}
        metrics = {f"learning/{name}": value for name, value in metrics.items()}
        watch = watch.after(step, metrics)
        watch.check(step, metrics, max_nonfinite=10, max_jumped=10)


def healthy_losses(seed=0, first=6.0, last=2.0, noise=0.15):
    curve = last + (first - last) * np.exp(-np.arange(2000) / 100)
    return np.abs(curve + np.random.default_rng(seed).normal(0, noise, 2000))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.floats(3, 12), st.floats(0, 3), st.floats(0, 0.5))
def test_no_noise_on_a_falling_loss_is_divergence(seed, first, last, noise):
    watch(healthy_losses(seed, first, last, noise))


def test_only_a_jump_that_lasts_counts_as_divergence():
    watch(healthy_losses() + 5 * (np.arange(2000) % 500 >= 495))
    with pytest.raises(Diverged) as raised:
        watch(healthy_losses() + 3 * (np.arange(1, 2001) >= 700))
    assert (raised.value.first_step, raised.value.step) == (700, 709)


def test_so_does_a_climb_too_slow_to_be_a_jump():
    with pytest.raises(Diverged) as raised:
        watch(healthy_losses(noise=0.02) + 0.005 * np.maximum(np.arange(2000) - 1000, 0))
    assert raised.value.first_step == pytest.approx(1200, abs=20)


@pytest.fixture
def sums(tmp_path):
    path = write(tmp_path / "sums.jsonl", SUMS)
    return {"dataset_type": "files", "train_files": path}


def test_a_rate_typo_fails_keeps_the_calm_checkpoint_and_can_be_mended(tmp_path, sums):
    def phases(rate):
        typo = {"name": "typo", "steps": 40, "learning_rate": rate, "warmup_steps_fraction": 0}
        return [{"name": "fine", "steps": 25}, typo]

    saves = {"checkpoint_period": 5, "max_num_checkpoints_to_keep": 1}
    with (
        tiny_trainer(tmp_path, phases=phases(3), **saves, **sums) as trainer,
        pytest.raises(durax.DuraxError, match=r"diverged.*max_rollbacks=3") as raised,
    ):
        trainer.fit()
    assert raised.value.exit_code == 1
    assert saved_steps(trainer.run_dir) == [25]
    assert json.loads(Path(trainer.run_dir, "sound.json").read_text())["step"] == 25
    assert len(events(trainer.run_dir, "divergence")) == 4
    assert events(trainer.run_dir, "run_end")[-1]["diverged"]

    with tiny_trainer(tmp_path, phases=phases(3e-3), **saves, **sums) as trainer:
        assert trainer.fit().reason == "completed"
    assert losses(trainer.run_dir)[65] < losses(trainer.run_dir)[25]


def test_a_mended_run_does_not_start_from_the_save_that_the_typo_ruined(tmp_path, sums):
    saves = {"checkpoint_period": 1, "max_num_checkpoints_to_keep": 1, "max_rollbacks": 1, **sums}
    with tiny_trainer(tmp_path, steps=4, **saves) as trainer:
        trainer.fit()
    with (
        tiny_trainer(tmp_path, steps=30, learning_rate=1e38, **saves) as trainer,
        pytest.raises(durax.DuraxError, match="It will go on from step"),
    ):
        trainer.fit()
    with tiny_trainer(tmp_path, steps=30, learning_rate=3e-3, **saves) as trainer:
        assert trainer.fit().reason == "completed"
    assert losses(trainer.run_dir)[30] < losses(trainer.run_dir)[4]


@pytest.mark.parametrize(
    "case",
    [
        {"steps": 40},
        {"steps": 5},
        {"steps": 40, "enable_checkpointing": False},
        {"steps": 40, "enable_data_shuffling": False},
    ],
    ids=["from the first step", "too short to last", "unsaved", "unshuffled"],
)
def test_no_ruined_run_completes(tmp_path, sums, case):
    typo = {"learning_rate": 3, "warmup_steps_fraction": 0, "max_rollbacks": 1}
    with (
        tiny_trainer(tmp_path, **typo, **sums, **case) as trainer,
        pytest.raises(durax.DuraxError, match="diverged"),
    ):
        trainer.fit()
    assert not list(Path(trainer.run_dir).glob("checkpoints/*"))


def other_domain():
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (400, 40))
    return ["".join(map(chr, row)) for row in letters]


def assert_jumped_without_a_rollback(trainer):
    assert trainer.fit().reason == "completed"
    series = np.array(list(losses(trainer.run_dir).values()))
    calm = np.minimum.accumulate(series)
    assert (series > calm + 1).sum() >= 10
    assert not events(trainer.run_dir, "divergence")


def test_a_phases_new_data_is_no_divergence(tmp_path, sums):
    other = write(tmp_path / "other.jsonl", other_domain())
    phases = [{"name": "a", "steps": 50}, {"name": "b", "steps": 20, "train_files": other}]
    with tiny_trainer(tmp_path, phases=phases, learning_rate=1e-2, **sums) as trainer:
        assert_jumped_without_a_rollback(trainer)


def test_nor_is_another_domain_within_an_unshuffled_file(tmp_path):
    path = write(tmp_path / "both.jsonl", [*SUMS[:1000], *other_domain()])
    data = {"dataset_type": "files", "train_files": path, "enable_data_shuffling": False}
    with tiny_trainer(tmp_path, steps=80, learning_rate=1e-2, **data) as trainer:
        assert_jumped_without_a_rollback(trainer)


def test_nor_are_weights_that_were_set_and_they_cost_no_good_checkpoint(tmp_path, sums):
    saves = {"checkpoint_period": 5, "max_num_checkpoints_to_keep": 1}
    with tiny_trainer(tmp_path, steps=60, **saves, **sums) as trainer:
        trainer.fit(40)
        good = trainer.get_params()
        trainer.set_params(jax.tree.map(lambda array: -3 * array, good))
        assert_jumped_without_a_rollback(trainer)
    assert saved_steps(trainer.run_dir)[0] == 40
    again = {"run_name": "again", "load_parameters_path": f"{trainer.run_dir}/checkpoints/40"}
    with tiny_trainer(tmp_path, **again, **sums) as trainer:
        assert_same(trainer.get_params(), good)


@pytest.mark.slow
def test_nor_is_a_diloco_sync(tmp_path, sums):
    diloco = {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 50}
    timid = {"diloco_outer_lr": 0.1, "steps": 80, "learning_rate": 1e-2}
    config = tiny_config(tmp_path, **diloco, **timid, **sums)
    with durax.Trainer(config, devices=jax.devices()[:2]) as trainer:
        assert_jumped_without_a_rollback(trainer)


def poison(monkeypatch, factor, batches=(50,)):
    """The update from each of these batches multiplies the weights, as a wild gradient would."""
    take, advance = FileData.take, RunState.advance

    def marked(data, numbers):
        batch = take(data, numbers)
        batch.inputs[np.isin(numbers // 8 + 1, batches), 0] = 0
        return batch

    def ruining(state, batch):
        is_poison, metrics = not np.asarray(batch.inputs)[0, 0, 0], advance(state, batch)
        if is_poison:
            state.arrays["params"] = jax.tree.map(lambda x: x * factor, state.arrays["params"])
        return metrics

    monkeypatch.setattr(FileData, "take", marked)
    monkeypatch.setattr(RunState, "advance", ruining)


def rollbacks(run_dir):
    return [(event["step"], event["skip"]) for event in events(run_dir, "rollback")]


@pytest.mark.parametrize(("factor", "cause"), [(1e37, "non-finite"), (-3, "jumped")])
def test_a_poisoned_run_rolls_back_and_ends_like_a_clean_one(
    tmp_path, monkeypatch, sums, factor, cause
):
    held_out = write(tmp_path / "held_out.jsonl", SUMS[::7])
    settings = sums | {"checkpoint_period": 10, "max_num_checkpoints_to_keep": 1}
    settings |= {"steps": 100, "eval_interval": 100, "eval_files": held_out}
    with tiny_trainer(tmp_path / "clean", **settings) as trainer:
        clean = trainer.fit().metrics["eval/avg_loss"]

    poison(monkeypatch, factor)
    with tiny_trainer(tmp_path / "whole", **settings) as trainer:
        result, weights = trainer.fit(), trainer.get_params()
    assert result.metrics["eval/avg_loss"] == pytest.approx(clean, rel=0.02)
    assert rollbacks(trainer.run_dir) == [(40, [50, 60])]
    assert cause in events(trainer.run_dir, "rollback")[0]["cause"]

    for steps in 65, None:  # the restart comes after the rollback
        with tiny_trainer(tmp_path / "restarted", **settings) as trainer:
            trainer.fit(steps)
            restarted = trainer.get_params()
    assert_same(restarted, weights)


def test_rollbacks_need_no_save_and_end_at_their_limit(tmp_path, monkeypatch, sums):
    poison(monkeypatch, 1e37, batches=(3, 30))
    with (
        tiny_trainer(
            tmp_path, steps=100, max_rollbacks=1, max_nonfinite_steps=2, **sums
        ) as trainer,
        pytest.raises(durax.DuraxError, match=r"diverged.*max_rollbacks=1"),
    ):
        trainer.fit()
    assert rollbacks(trainer.run_dir) == [(0, [3, 5])]


def test_a_jump_just_before_a_phases_end_is_still_rolled_back(tmp_path, monkeypatch, sums):
    poison(monkeypatch, -3)
    other = write(tmp_path / "other.jsonl", ["1 + 1 = 2"] * 50)
    phases = [{"name": "a", "steps": 54}, {"name": "b", "steps": 10, "train_files": other}]
    with tiny_trainer(tmp_path, phases=phases, checkpoint_period=10, **sums) as trainer:
        assert trainer.fit().reason == "completed"
    assert rollbacks(trainer.run_dir) == [(40, [50, 60])]
    manifest = json.loads(Path(trainer.run_dir, "checkpoints/54/durax.json").read_text())
    assert manifest["reasons"] == ["phase"]


class Brittle(nnx.Module):
    """A row that holds `~` gives NaN."""

    def __init__(self, config, rngs):
        self.logits = nnx.Param(jnp.ones(config.vocab_size))

    def __call__(self, tokens, positions, segment_ids):
        return self.logits[...] + jnp.where(tokens == ord("~"), jnp.nan, 0.0)[..., None]


def brittle_trainer(folder, bad_steps, *callbacks, **settings):
    """Each step takes the next of 200 texts."""
    texts = [("~" if n in bad_steps else chr(40 + n % 80)) * (5 + n % 20) for n in range(1, 200)]
    rows = {"global_batch_size": 1, "packing": False, "enable_data_shuffling": False}
    rules = {"dataset_type": "files", "steps": 16, "max_nonfinite_steps": 1}
    config = tiny_config(folder, **rows | rules | settings)
    return durax.Trainer(config, callbacks, None, jax.devices()[:1], model=Brittle, data=texts)


def preempt(trainer):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("length", [{}, {"steps": -1}, {"steps": 190}], ids=str)
def test_the_skipped_batches_do_not_depend_on_where_the_run_was_saved(tmp_path, length):
    bad = (12, 13) if not length else (150, 151, 154)
    with brittle_trainer(tmp_path / "straight", bad, **length) as straight:
        straight.fit()
        weights = straight.get_params()
    assert len(rollbacks(straight.run_dir)) >= 2

    for step in bad[0] - 8, bad[0] - 3, bad[0] - 2:
        with (
            brittle_trainer(tmp_path / str(step), bad, AtStep(step, preempt), **length) as trainer,
            pytest.raises(durax.Preempted),
        ):
            trainer.fit()
    tiers = {"local_checkpoint_directory": tmp_path / "disk", "local_checkpoint_period": bad[0] - 2}
    for name in bad[0] - 8, bad[0] - 3, bad[0] - 2, "local":
        extra = tiers if name == "local" else {}
        with brittle_trainer(tmp_path / str(name), bad, **length, **extra) as trainer:
            trainer.fit()
            assert_same(trainer.get_params(), weights)
        assert losses(trainer.run_dir) == losses(straight.run_dir)


@pytest.mark.parametrize("first_round", [0, 3])
def test_a_rollback_keeps_the_weights_that_were_set(tmp_path, first_round):
    with brittle_trainer(tmp_path, [8], learning_rate=1e-6) as trainer:
        trainer.fit(first_round)
        trainer.set_params({"logits": np.full(258, 7.0)})
        trainer.fit(10)
        np.testing.assert_allclose(trainer.get_params()["logits"], 7, atol=1e-3)
    assert rollbacks(trainer.run_dir) == [(first_round, [7, 8])]


def test_a_restart_does_not_go_back_behind_them(tmp_path):
    with brittle_trainer(tmp_path, [8], AtStep(6, preempt), learning_rate=1e-6) as trainer:
        trainer.fit(3)
        trainer.set_params({"logits": np.full(258, 7.0)})
        with pytest.raises(durax.Preempted, match="step 7"):
            trainer.fit()
    with brittle_trainer(tmp_path, [8], learning_rate=1e-6) as trainer:
        trainer.fit()
        np.testing.assert_allclose(trainer.get_params()["logits"], 7, atol=1e-3)


class Steps(durax.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, trainer, status):
        self.seen.append(status.step)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("key", ["load_parameters_path", "load_full_state_path"])
def test_a_resumed_run_goes_back_to_its_own_start_which_was_never_saved(tmp_path, key):
    with brittle_trainer(tmp_path, [8], run_name="trunk", learning_rate=1e-6) as trunk:
        trunk.set_params({"logits": np.full(258, 7.0)})
        trunk.fit(2)
    start, steps = {key: trunk.run_dir, "learning_rate": 1e-6}, Steps()
    with brittle_trainer(tmp_path, [8], Steps(), AtStep(6, preempt), **start) as trainer:
        first_step = trainer.step
        with pytest.raises(durax.Preempted, match="step 7"):
            trainer.fit()
    assert saved_steps(trainer.run_dir) == [7]
    with brittle_trainer(tmp_path, [8], steps, **start) as trainer:
        trainer.fit()
        np.testing.assert_allclose(trainer.get_params()["logits"], 7, atol=1e-3)
    assert rollbacks(trainer.run_dir) == [(first_step, [7, 8])]
    assert steps.seen == list(range(first_step + 1, 17))


def test_the_last_step_is_evaluated_when_a_skip_ends_the_data(tmp_path):
    held_out = {"eval_files": write(tmp_path / "a.jsonl", ["abc"]), "eval_interval": 1000}
    with brittle_trainer(tmp_path, [199], steps=-1, checkpoint_period=196, **held_out) as trainer:
        result = trainer.fit()
    assert (result.step, result.reason) == (196, "completed")
    assert "eval/avg_loss" in result.metrics
