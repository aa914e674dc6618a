"""Replicas that train apart, and sync at the end of each period."""

import functools

import jax
import numpy as np
import optax
import pytest

import durax
from durax.data.batch import Batch
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.helpers import tiny_config
from tests.hlo import collectives
from tests.steps import Driver, assert_close, assert_equal, configure, on_host, packed_batch
from tests.stock_models import Bigram, Stock

PERIOD = 3
DILOCO = {"enable_diloco": True, "diloco_sync_period": PERIOD, "base_num_decoder_layers": 1}


@functools.cache
def two_slices():
    return Driver("dcn_diloco=2 fsdp=2", **DILOCO)


def test_it_is_lone_runs_joined_by_nesterov_steps():
    driver, lone = two_slices(), Driver(global_batch_size=8, base_num_decoder_layers=1)
    shared = on_host(lone.start()["params"])
    state, history = driver.run(driver.start(shared), range(2 * PERIOD))

    outer = optax.sgd(0.3, momentum=0.9, nesterov=True)
    momentum, replicas = outer.init(shared), [lone.start(shared) for _ in range(2)]
    for steps in (range(PERIOD), range(PERIOD, 2 * PERIOD)):
        totals = 0
        for index, rows in enumerate((slice(0, 8), slice(8, 16))):
            batches = [Batch(*(x[rows] for x in packed_batch(step))) for step in steps]
            own = lone.step.with_params(replicas[index], filled(lone.step.model.template, shared))
            replicas[index], metrics = lone.run(own, batches)
            totals += metrics["loss"] * metrics["total_weights"]
        assert_close(history["loss"][steps], totals / history["total_weights"][steps], atol=1e-5)
        reached = [on_host(replica["params"]) for replica in replicas]
        gradient = jax.tree.map(lambda old, a, b: old - (a + b) / 2, shared, *reached)
        changes, momentum = jax.jit(outer.update)(gradient, momentum)
        shared = jax.tree.map(np.add, shared, on_host(changes))
    assert_close(state["params"], shared, atol=1e-5)


def assert_only_scalars_cross_between_syncs(driver):
    devices_a_slice = driver.step.mesh.size // 2
    across = [
        collective
        for collective in collectives(driver.compiled.as_text())
        if any(min(group) < devices_a_slice <= max(group) for group in collective.groups)
    ]
    always = [each for each in across if not each.is_conditional]
    assert 0 < sum(each.elements for each in always) <= 16
    at_a_sync = sum(each.elements for each in across if each.is_conditional)
    assert at_a_sync >= driver.step.model.parameter_count / devices_a_slice


def test_slices_exchange_only_scalars_between_syncs():
    assert_only_scalars_cross_between_syncs(two_slices())


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("dcn_data=2 data=2 tensor=2 microbatches=2", {"shard_optimizer_over_data": True}),
        ("dcn_diloco=2 pipeline=2 expert=2", {"num_experts": 4, "base_num_decoder_layers": 2}),
        (
            "dcn_diloco=2 fsdp=4",
            {"weight_dtype": "bfloat16", "ema_decay": 0.9, "dropout_rate": 0.1},
        ),
        ("dcn_diloco=2 fsdp=4", {"model": Stock, "optimizer": optax.lion}),
    ],
)
def test_that_holds_with_other_features(layout, settings):
    driver = Driver(layout, **DILOCO | settings)
    assert_only_scalars_cross_between_syncs(driver)
    losses = driver.run(driver.start(), range(12))[1]["loss"]
    assert losses[-1] < losses[0] - 0.1


def test_it_goes_on_exactly_from_the_middle_of_a_period():
    driver = two_slices()
    state, _ = driver.run(driver.start(), range(PERIOD + 1))
    saved = on_host(state)
    first, second = saved["replicas"]["params"]["head"]["kernel"]
    assert not np.array_equal(first, second)
    later = range(PERIOD + 1, 2 * PERIOD)
    assert_equal(driver.run(driver.place(saved), later), driver.run(state, later))


def test_new_weights_reach_every_replica():
    driver = two_slices()
    state, _ = driver.run(driver.start(), range(PERIOD))
    template = driver.step.model.template
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape), template)
    state = on_host(driver.step.with_params(state, filled(template, ones), reset_optimizer=True))
    assert all((x == 1).all() for x in jax.tree.leaves(state["replicas"]["params"]))
    assert not any(
        x.any() for x in jax.tree.leaves((state["momentum"], state["replicas"]["opt_state"]))
    )
    assert state["step"] == PERIOD


def test_without_an_axis_of_their_own_the_replicas_are_the_slices():
    mesh = TrainStep(*configure("dcn_data=2 data=2", **DILOCO)).mesh
    assert (mesh.shape["diloco"], mesh.shape["data"]) == (2, 2)


@pytest.mark.parametrize("stop", [None, 4])
def test_a_run_ends_with_a_sync(stop, tmp_path):
    def train(name, steps, period):
        settings = DILOCO | {"ici_diloco_parallelism": 2, "diloco_sync_period": period}
        config = tiny_config(tmp_path, run_name=name, steps=5, **settings)
        with durax.Trainer(config, devices=jax.devices()[:2]) as trainer:
            trainer.fit(steps)
            return trainer.get_params()

    train("cut short", stop, period=36)
    assert_close(train("cut short", None, period=36), train("whole", None, period=5), atol=1e-6)


@pytest.mark.parametrize("steps", [PERIOD - 1, PERIOD])
def test_the_moving_average_starts_at_the_first_sync(steps):
    driver = Driver("diloco=2", Bigram, **DILOCO, ema_decay=0.999)
    first = on_host(driver.start())
    state = driver.step.finished(driver.run(driver.place(first), range(steps), rate=0.1)[0], steps)
    assert_close(state["ema"], state["params"], atol=1e-6)
    with pytest.raises(AssertionError):
        assert_close(state["ema"], first["params"], atol=1e-2)


@pytest.mark.parametrize(("layout", "warns"), [("data=2", True), ("diloco=2", False)])
def test_a_lone_replica_is_warned_of(layout, warns, caplog):
    TrainStep(*configure(layout, **DILOCO))
    assert ("has one replica" in caplog.text) == warns
