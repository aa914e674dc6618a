"""A user's Flax module and Optax transformation in the compiled step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from durax.data.batch import NO_LOSS, has_loss
from durax.errors import ConfigError
from durax.model.params import by_name
from durax.train.step import TrainStep
from tests.steps import VOCAB, Driver, assert_close, assert_equal, configure, on_host, packed_batch
from tests.stock_models import Bigram, Stock


@functools.cache
def stock(layout=""):
    return Driver(layout, model_factory="tests.stock_models:Stock", optimizer_factory="optax:adamw")


@functools.cache
def first_params():
    return on_host(stock().start()["params"])


def test_a_stock_model_trains_as_flax_and_optax_do_by_themselves():
    driver = Driver(model=Bigram, optimizer=optax.lion, gradient_clipping_threshold=0)
    batches = [packed_batch(seed) for seed in range(3)]
    for batch in batches:
        batch.targets[:, :5] = NO_LOSS
    state, history = driver.run(driver.start(), batches, rate=0.01)

    module = Bigram(driver.step.config, nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.lion(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, batch):
        def loss(module):
            logits = module(batch.inputs, batch.positions, batch.segment_ids)
            each = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets % VOCAB)
            return each.mean(where=has_loss(batch))

        value, gradients = nnx.value_and_grad(loss)(module)
        optimizer.update(module, gradients)
        return value

    assert_close(
        history["loss"], np.array([step(module, optimizer, b) for b in batches]), rtol=1e-5
    )
    assert_close(state["params"]["layers"]["1"]["kernel"], module.layers[1].kernel[...], atol=1e-6)
    assert history["total_weights"][0] == (batches[0].segment_ids[:, 5:] != 0).sum()


def test_a_mesh_gives_the_losses_and_statistics_of_one_device():
    alone, meshed = stock(), stock("data=2 fsdp=2 tensor=2")
    expected_state, expected = alone.run(alone.start(first_params()), range(8))
    state, found = meshed.run(meshed.start(first_params()), range(8))
    assert expected["loss"][-1] < expected["loss"][0] - 0.1
    assert_close(found["loss"], expected["loss"], atol=1e-4)
    assert_close(state["params"]["norm"]["var"], expected_state["params"]["norm"]["var"], atol=1e-4)


def test_variables_are_split_by_annotation_or_along_the_largest_axis_that_divides():
    step = TrainStep(*configure("fsdp=4 tensor=2", vocab_size=66), Stock, optax.adamw)
    specs = {name: leaf.sharding.spec for name, leaf in by_name(step.state_template).items()}
    for tree in ("params", "opt_state/optax/0/mu", "opt_state/optax/0/nu"):
        assert specs[f"{tree}/head/kernel"] == PartitionSpec("fsdp", "tensor")
        assert specs[f"{tree}/embed/embedding"] == PartitionSpec(None, "fsdp")  # 66 by 16
        assert specs[f"{tree}/blocks/0/attention/out/kernel"] == PartitionSpec(None, None, "fsdp")
    assert not [name for name in specs if "rngs" in name or name.endswith("mu/norm/mean")]


def test_our_optimizers_tell_a_stock_model_s_matrices_from_the_rest():
    step = TrainStep(*configure(opt_type="muon"), Stock)
    slots = by_name(step.optimizer.template["slots"])
    without_adam = {name[:-3] for name in slots if f"{name[:-3]}/nu" not in slots}
    parts = ("query", "key", "value", "out")
    assert without_adam == {f"blocks/0/attention/{part}/kernel" for part in parts}
    step.lower()


def test_dropout_follows_the_step_and_rests_in_evaluation():
    driver = stock()
    first = on_host(driver.start(first_params()))
    _, history = driver.run(driver.place(first), [0, 0], rate=0)
    assert history["loss"][0] != history["loss"][1]
    _, again = driver.run(driver.place(first | {"step": 1}), [0], rate=0)
    assert again["loss"][0] == history["loss"][1]

    with nnx.use_eager_sharding(False):
        module, rows = Stock(driver.step.config, nnx.Rngs(0)), packed_batch(0)
    module.eval()
    logits = nnx.jit(Stock.__call__)(module, rows.inputs, rows.positions, rows.segment_ids)
    expected = np.take_along_axis(jax.nn.log_softmax(logits), rows.targets[..., None], -1)[..., 0]
    scores, is_greedy = jax.jit(driver.step.model.token_scores)(first["params"], rows)
    assert_close(scores, expected * has_loss(rows), atol=1e-5)
    assert_equal(is_greedy, (logits.argmax(-1) == rows.targets) & has_loss(rows))


def test_buffers_move_with_the_data_but_not_in_a_skipped_step():
    driver = stock()
    state = on_host(driver.run(driver.start(first_params()), [0])[0])
    assert np.abs(state["params"]["norm"]["mean"]).max() > 0.01
    assert_equal(state["params"]["allowed"], np.arange(VOCAB) != 0)
    state["params"]["embed"]["embedding"][0] = np.inf
    after, history = driver.run(driver.place(state), [1])
    assert history["skipped"] == 1
    assert_equal(*((each["params"], each["opt_state"]) for each in (after, state)))


def test_optax_s_adamw_on_our_decoder_is_our_adamw():
    theirs = Driver(optimizer=functools.partial(optax.adamw, b2=0.95, weight_decay=0))
    ours = Driver(adam_weight_decay=0)
    found, expected = (each.run(each.start(), range(5))[1]["loss"] for each in (theirs, ours))
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "factory",
    [
        optax.sgd,
        optax.lamb,
        functools.partial(optax.adafactor, min_dim_size_to_factor=2),
        functools.partial(optax.noisy_sgd, key=0),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2).gradient_transformation(),
        lambda rate: optax.contrib.schedule_free_adamw(rate),
        optax.inject_hyperparams(optax.sgd),
        optax.contrib.muon,
        optax.polyak_sgd,
    ],
)
def test_any_transformation_s_state_is_nested_dicts_of_numbers(factory):
    step = TrainStep(*configure("fsdp=2"), Bigram, factory)
    state = step.lower().out_info[0]["opt_state"]
    assert jax.tree.structure(state) == jax.tree.structure(step.optimizer.template)
    assert all(jnp.issubdtype(leaf.dtype, jnp.number) for leaf in by_name(state).values())


class Flat(Bigram, pytree=False):
    def __call__(self, tokens, positions, segment_ids):
        return self.layers[0](tokens)


class TokensOnly(Bigram, pytree=False):
    def __call__(self, tokens):
        return tokens


def misannotated(config, rngs):
    annotated = nnx.with_partitioning(nnx.initializers.zeros, ("rows", None))
    return nnx.Linear(2, 2, kernel_init=annotated, rngs=rngs)


@pytest.mark.parametrize(
    ("key", "name", "cause"),
    [
        ("model_factory", "no_such_module:Model", "could not import"),
        ("model_factory", "flax.nnx:Linear", r"take \(config, rngs\)"),
        ("model_factory", "builtins:slice", "it gave a slice"),
        ("model_factory", f"{__name__}:Flat", r"\(16, 32, 64\) logits.*gave \(16, 32, 8\)"),
        ("model_factory", f"{__name__}:TokensOnly", r"take \(tokens, positions, segment_ids\)"),
        ("model_factory", f"{__name__}:misannotated", "the axis `rows`"),
        ("optimizer_factory", "optax:loin", "could not import"),
        ("optimizer_factory", "optax:identity", "take the learning rate"),
        ("optimizer_factory", "builtins:abs", "give an Optax transformation"),
        ("optimizer_factory", "optax:lbfgs", "value_fn"),
    ],
)
def test_a_bad_plug_in_is_refused_under_its_key(key, name, cause):
    with pytest.raises(ConfigError, match=f"(?s)^{key}={name}.*{cause}"):
        TrainStep(*configure(**{key: name}))


def test_what_needs_our_own_decoder_or_optimizer_says_so():
    with pytest.raises(ConfigError, match=r"model=Bigram.*pipeline"):
        TrainStep(*configure("pipeline=2"), Bigram)
    with pytest.raises(ConfigError, match=r"optimizer=lion.*mup_base_emb_dim"):
        TrainStep(*configure(mup_base_emb_dim=16), None, optax.lion)


def test_keys_of_our_own_rules_are_refused():
    with pytest.raises(ConfigError, match=r"^adam_weight_decay=0.2 [^,]*: an Optax optimizer"):
        TrainStep(*configure(adam_weight_decay=0.2, learning_rate=0.1), Bigram, optax.lion)


def test_a_stored_rate_follows_the_schedule():
    def stored_twice_over(rate):
        return optax.inject_hyperparams(optax.sgd)(learning_rate=2 * rate)

    optimizer = TrainStep(*configure(learning_rate=1.0), Bigram, stored_twice_over).optimizer
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), optimizer.trainable)
    state, update = optimizer.initial_state(ones), jax.jit(optimizer.update)
    for rate in (0.25, 0.0, 1.0):
        params, state = update(ones, ones, state, rate)
        assert all((leaf == 1 - 2 * rate).all() for leaf in jax.tree.leaves(on_host(params)))


def test_a_rate_stored_in_any_other_way_is_refused():
    def keeps_its_first_rate(rate):
        return optax.GradientTransformation(lambda params: rate, optax.identity().update)

    with pytest.raises(ConfigError, match="can't follow the schedule"):
        TrainStep(*configure(), Bigram, keeps_its_first_rate)


@pytest.mark.parametrize(("key", "value"), [("quantization", "fp8"), ("mtp_num_layers", 1)])
def test_what_acts_inside_our_layers_is_refused(key, value):
    with pytest.raises(ConfigError, match=f"model=Bigram.*{key} needs Durax's own decoder"):
        TrainStep(*configure(**{key: value}), Bigram)


def test_settings_that_a_module_has_to_apply_itself_are_not_passed_over(caplog):
    TrainStep(*configure(dtype="auto"), Bigram)
    assert "your module" not in caplog.text
    TrainStep(*configure(remat_policy="full"), Bigram)
    assert "remat_policy: no effect on your module" in caplog.text
    with pytest.raises(ConfigError, match=r"dtype=bfloat16.*your module doesn't.*dtype=auto"):
        TrainStep(*configure(dtype="bfloat16"), Bigram)
