"""Several fits with new weights in between, as a federated client makes them."""

import copy
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import durax
from tests.helpers import ROOT, losses
from tests.trainers import AtStep, Watcher, assert_same, tiny_trainer

# Everything that a round has to carry on: moments, schedule, data, dropout keys and loss scale.
HALF = {"dtype": "float16", "loss_scale_growth_interval": 4, "dropout_rate": 0.1, "steps": 30}
ROUND = """
import sys
from tests.train.test_trainer_rounds import HALF, tiny_trainer
with tiny_trainer(sys.argv[1], **HALF) as trainer:
    trainer.set_params(trainer.get_params())
    trainer.fit(steps=10)
"""


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    watcher = Watcher()
    with tiny_trainer(tmp_path_factory.mktemp("straight"), watcher, **HALF) as trainer:
        trainer.fit()
        return watcher, trainer.get_params()


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    with tiny_trainer(tmp_path_factory.mktemp("rounds"), steps=1000) as trainer:
        trainer.fit(steps=2)
        yield trainer


def test_three_rounds_equal_thirty_steps_and_compile_nothing(straight, tmp_path, caplog):
    watcher = Watcher()
    with tiny_trainer(tmp_path, watcher, **HALF) as trainer:
        results = [trainer.fit(steps=10)]
        with jax.log_compiles():
            for _ in range(2):
                trainer.set_params(trainer.get_params())
                results.append(trainer.fit(steps=10))
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 1)(0)
            assert "Compiling" in caplog.text
        assert_same(trainer.get_params(), straight[1])
    assert [(r.step, r.reason) for r in results] == [
        (10, "steps"),
        (20, "steps"),
        (30, "completed"),
    ]
    assert len(set(watcher.series("learning/loss_scale"))) > 1
    for metric in ("loss", "loss_scale", "current_learning_rate"):
        assert watcher.series(f"learning/{metric}") == straight[0].series(f"learning/{metric}")


@pytest.mark.slow
def test_so_do_three_rounds_in_three_processes(straight, tmp_path):
    for _ in range(3):
        subprocess.run([sys.executable, "-c", ROUND, tmp_path], cwd=ROOT, check=True, timeout=600)
    assert list(losses(tmp_path / "default").values()) == straight[0].series("learning/loss")
    with tiny_trainer(tmp_path, **HALF) as trainer:
        assert_same(trainer.get_params(), straight[1])


def test_params_are_copies_both_ways(trainer):
    before = trainer.get_params()
    kept = copy.deepcopy(before)
    trainer.set_params(before)
    trainer.fit(steps=1)
    assert_same(before, kept)
    halved = jax.tree.map(lambda array: np.float64(array) / 2, kept)
    trainer.set_params(halved)
    given = jax.tree.map(np.float32, halved)
    trainer.set_params(given)
    for array in jax.tree.leaves((given, trainer.get_params())):
        array[...] = 0
    assert_same(trainer.get_params(), halved)


def test_reset_optimizer_forgets_the_moments(trainer):
    def update_in_rates(reset_optimizer):
        before = trainer.get_params()
        trainer.set_params(before, reset_optimizer)
        rate = trainer.fit(steps=1).metrics["learning/current_learning_rate"]
        changes = jax.tree.map(np.subtract, trainer.get_params(), before)
        return (
            np.median(np.abs(np.concatenate([c.ravel() for c in jax.tree.leaves(changes)]))) / rate
        )

    # Adam's first update moves every weight by the rate; later ones average noisy gradients.
    assert update_in_rates(reset_optimizer=False) < 0.7
    assert update_in_rates(reset_optimizer=True) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda group, name: group.pop(name), "{} is missing"),
        (lambda group, name: group.update({f"{name}s": group[name]}), "the model has no {}s"),
        (lambda group, name: group.update({name: group[name][None]}), r"{} has shape \(1, "),
        (lambda group, name: group.update({name: np.int32(group[name])}), "{} holds int32"),
        (lambda group, name: group[name].fill(np.nan), "{} holds a non-finite number"),
        (
            lambda group, name: group.update({name: np.full(group[name].shape, 1e300)}),
            "{} holds a non-finite number",
        ),
    ],
)
def test_wrong_params_are_refused_by_name_and_change_nothing(trainer, spoil, problem):
    before = trainer.get_params()
    group = params = jax.tree.map(np.zeros_like, before)
    *parents, name = (part.key for part in jax.tree.leaves_with_path(params)[-1][0])
    for parent in parents:
        group = group[parent]
    spoil(group, name)
    with pytest.raises(durax.InputError, match=problem.format("/".join([*parents, name]))):
        trainer.set_params(params, reset_optimizer=True)
    assert_same(trainer.get_params(), before)


@pytest.mark.parametrize("steps", [-1, 1.5])
def test_a_round_is_a_whole_number_of_steps(trainer, steps):
    with pytest.raises(durax.InputError, match="whole number"):
        trainer.fit(steps=steps)


def test_weights_cannot_change_during_a_fit_and_an_empty_fit_saves_them(tmp_path):
    meddler = AtStep(6, lambda trainer: trainer.set_params(trainer.get_params()), critical=True)
    with tiny_trainer(tmp_path, meddler) as trainer:
        with pytest.raises(durax.DuraxError, match="during a fit"):
            trainer.fit()
        average = jax.tree.map(lambda array: array / 2, trainer.get_params())
        trainer.set_params(average)
        assert trainer.fit(steps=0).step == 6
        assert trainer.status.checkpoint.metrics == {}  # the old weights' scores are void
    with tiny_trainer(tmp_path) as trainer:
        assert_same(trainer.get_params(), average)


def once_in(hook, action):
    actions, callback = [action], durax.Callback()
    setattr(callback, hook, lambda trainer, status: actions and actions.pop()(trainer))
    return callback


@pytest.mark.parametrize(
    ("hook", "endings"),
    [
        ("on_checkpoint", [(2, "stop_requested"), (4, "steps")]),
        ("on_fit_end", [(2, "steps"), (2, "stop_requested")]),
    ],
)
def test_a_request_after_a_rounds_last_step_is_not_lost(tmp_path, hook, endings):
    with tiny_trainer(tmp_path, once_in(hook, durax.Trainer.request_stop)) as trainer:
        results = [trainer.fit(steps=2) for _ in range(2)]
    assert [(result.step, result.reason) for result in results] == endings


def test_a_signal_after_a_rounds_last_step_is_not_lost(tmp_path):
    hooks = "on_checkpoint", "on_fit_end"
    in_save, later = (once_in(hook, lambda _: signal.raise_signal(signal.SIGINT)) for hook in hooks)
    with tiny_trainer(tmp_path, in_save) as trainer, pytest.raises(durax.Preempted, match="step 2"):
        trainer.fit(steps=2)
    heard = []
    before = signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    try:
        with tiny_trainer(tmp_path, later) as trainer:
            assert trainer.fit(steps=2).step == 4
    finally:
        signal.signal(signal.SIGINT, before)
    assert heard == [signal.SIGINT]
