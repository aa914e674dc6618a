"""What the step keeps besides plain weights: 16 bits, frozen parts, an average, state elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import durax
from durax.errors import ConfigError
from durax.model.params import by_name
from durax.optim.optimizer import Optimizer
from durax.optim.state import StochasticRounding
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.helpers import read_lines
from tests.steps import Driver, assert_close, assert_equal, configure, on_host
from tests.stock_models import Bigram

SHALLOW = {"base_num_decoder_layers": 1}


@functools.cache
def plain():
    return Driver(**SHALLOW)


@functools.cache
def first_params():
    return on_host(plain().start()["params"])


@pytest.mark.parametrize("value", [1 + 3e-4, 1 - 3e-4, -0.0123, 0.0, 2.5])
def test_rounding_picks_a_neighbour_and_is_right_on_average_in_every_place(value):
    def rounded(seed):
        return StochasticRounding(seed)(jnp.full((4, 3), value), jnp.bfloat16)

    draws = np.float64(jax.jit(jax.vmap(rounded))(np.arange(20_000)))
    spacing = float(jnp.spacing(jnp.bfloat16(abs(value) or 1)))
    assert len(np.unique(draws)) == (1 if float(jnp.bfloat16(value)) == value else 2)
    assert np.abs(draws - value).max() < spacing
    assert np.abs(draws.mean(0) - value).max() < 0.015 * spacing


def test_sixteen_bit_weights_learn_as_float32_ones_do():
    found, expected = (
        driver.run(driver.start(first_params()), range(150), rate=3e-4)
        for driver in (Driver(weight_dtype="bfloat16", **SHALLOW), plain())
    )
    assert found[1]["loss"][-10:].mean() == pytest.approx(
        expected[1]["loss"][-10:].mean(), rel=0.01
    )
    found_gain, gain = (
        np.float32(s["params"]["final_norm"]["scale"]) - 1 for s, _ in (found, expected)
    )
    assert gain.mean() > 0.02
    assert found_gain.mean() == pytest.approx(gain.mean(), rel=0.2)


@pytest.mark.long
def test_the_default_model_in_sixteen_bits_comes_within_three_percent(tmp_path):
    def final_loss(weight_dtype):
        settings = {"base_output_directory": tmp_path, "run_name": weight_dtype}
        config = durax.load_config(**settings, weight_dtype=weight_dtype, learning_rate=3e-4)
        with durax.Trainer(config, devices=jax.devices("cpu")[:1]) as trainer:
            trainer.fit()
        return read_lines(f"{trainer.run_dir}/metrics.jsonl")[-1]["eval/avg_loss"]

    found, expected = final_loss("bfloat16"), final_loss("float32")
    print(f"bfloat16 {found:.4f}, float32 {expected:.4f}")
    assert found == pytest.approx(expected, rel=0.03)


def test_rounding_is_the_same_on_any_mesh():
    def updated(layout):
        config, mesh = configure(layout, weight_dtype="bfloat16", opt_type="sgd", **SHALLOW)
        model = TrainStep(config, mesh).model
        optimizer, params = Optimizer(config, model), filled(model.template, first_params())
        with model.context():
            state = optimizer.initial_state(params)
            return jax.jit(optimizer.update)(params, params, state, 2**-10)[0]

    assert_equal(updated("fsdp=4 tensor=2"), updated(""))


def test_the_average_follows_its_formula_and_leaves_the_weights_alone():
    driver = Driver(model=Bigram, ema_decay=0.15)
    state = driver.start()
    expected = on_host(state["params"])
    # Nothing of the random start is left after the first step. From the third, the decay holds.
    for step, share in enumerate([1, 0.9, 0.85]):
        state, _ = driver.run(state, [step], rate=0.1)
        expected = optax.incremental_update(on_host(state["params"]), expected, share)
    assert_close(state["ema"], expected, atol=1e-6)

    without = Driver(model=Bigram)
    earlier, _ = without.run(without.start(), range(3), rate=0.1)
    assert_close(earlier["params"], state["params"], atol=1e-6)
    switched_on = driver.step.with_new_average(earlier)
    assert_equal(switched_on["ema"], earlier["params"])
    driver.run(switched_on, [3])  # which couldn't donate the two if they were one array


@pytest.mark.parametrize("optimizer", [None, optax.lion])
def test_frozen_parameters_stay_and_have_no_state(optimizer):
    driver = Driver(model=Bigram, optimizer=optimizer, trainable_parameters_mask=["1/kernel"])
    before = on_host(driver.start())
    after = by_name(on_host(driver.run(driver.place(before), range(2))[0]["params"]))
    moved = [name for name, old in by_name(before["params"]).items() if (old != after[name]).any()]
    assert moved == ["layers/1/kernel"]
    assert all("1/kernel" in name for name, x in by_name(before["opt_state"]).items() if x.ndim)


@pytest.mark.parametrize("key", ["adamw_mask", "trainable_parameters_mask"])
def test_a_pattern_that_matches_nothing_is_refused(key):
    with pytest.raises(ConfigError, match=f"{key}.*`token_embedder` matches no.*embedding/tokens"):
        TrainStep(*configure(**{key: ["mlp/up", "token_embedder"]}))


def test_float16_gradients_need_the_loss_scale():
    with pytest.raises(ConfigError, match=r"grad_dtype=float16.*underflow"):
        TrainStep(*configure(grad_dtype="float16", dtype="bfloat16"))
    TrainStep(*configure(grad_dtype="float16", dtype="float16"))


def test_state_that_is_split_over_data_and_offloaded_gives_the_same_losses():
    memory = {"shard_optimizer_over_data": True, "optimizer_memory_host_offload": True}
    driver = Driver("data=4 fsdp=2", **memory, **SHALLOW)
    state, found = driver.run(driver.start(first_params()), range(6))
    _, expected = plain().run(plain().start(first_params()), range(6))
    assert_close(found["loss"], expected["loss"], atol=1e-5)
    for slot in jax.tree.leaves(state["opt_state"]["slots"]):
        assert slot.sharding.memory_kind == "pinned_host"
        assert slot.addressable_shards[0].data.size <= slot.size / 4
    analysis = driver.compiled.memory_analysis()
    weights = sum(array.nbytes for array in jax.tree.leaves(first_params()))
    held = analysis.argument_size_in_bytes + analysis.host_argument_size_in_bytes
    assert held == pytest.approx(weights / 2 + 2 * weights / 8, rel=0.06)
