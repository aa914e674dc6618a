"""Devices add up the weights' gradients in `grad_dtype`, while the weights travel in 16 bits."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

from durax.model import Model
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.steps import Driver, assert_close, configure, on_host, packed_batch

# Activations have an axis that is a multiple of 11, and no weight has.
SETTINGS = {"dtype": "bfloat16", "max_target_length": 88, "attention": "dot_product"}
BIASES = {"attention_bias": True, "attention_output_bias": True, "mlp_bias": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "shared_experts": 1, **BIASES}


class Narrow(nnx.Module):
    """Stock layers that compute in bfloat16, with a head that is tied to the table."""

    def __init__(self, config, rngs):
        options = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.embed = nnx.Embed(config.vocab_size, 32, **options)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, **options)
        self.norm = nnx.LayerNorm(32, **options)
        self.mlp = narrow_mlp(config, rngs)

    def __call__(self, tokens, positions, segment_ids):
        x = self.embed(tokens)
        return self.embed.attend(self.mlp(self.norm(x + self.attention(x))))


def narrow_mlp(config, rngs):
    bias = nnx.initializers.normal(0.1)
    return nnx.Linear(32, 32, dtype=jnp.bfloat16, bias_init=bias, rngs=rngs)


@pytest.fixture(autouse=True)
def without_the_compile_cache():
    """XLA dumps nothing for a program that it finds there."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()


def weight_traffic(folder, layout, **settings):
    """How many numbers of weights and of their gradients move, by collective and by type."""
    # The finished program can't tell, since a CPU widens every bfloat16 collective.
    dump = {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    TrainStep(*configure(layout, **SETTINGS | settings)).lower().compile(dump)
    (partitioned,) = folder.glob("*_update*after_spmd-partitioning*")
    moved = {}
    pattern = r" = (.*?) (all-gather|all-reduce|reduce-scatter)\((?!.*reduce_max)"
    for shapes, kind in re.findall(pattern, partitioned.read_text()):
        for dtype, sizes in re.findall(r"\b(b?f\d+)\[([\d,]+)\]", shapes):
            if (count := math.prod(map(int, sizes.split(",")))) % 11:
                key = "gather" if kind == "all-gather" else "sum", dtype
                moved[key] = moved.get(key, 0) + count
    return moved


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("data=2", BIASES | {"scan_layers": False}),
        slow("fsdp=2 tensor=2 context=2", {"logits_via_embedding": True, "mtp_num_layers": 1}),
        slow("data=2 fsdp=2 microbatches=2", {"quantization": "fp8", "attention_type": "mla"}),
        slow("fsdp=2 expert=2", EXPERTS | {"quantization": "int8"}),
        slow("data=2 fsdp=2", EXPERTS | {"weight_dtype": "bfloat16", "mixer_pattern": "D"}),
        slow("pipeline=2 fsdp=2", {"weight_dtype": "bfloat16", "trainable_position_size": 90}),
        slow("fsdp=2", {"dtype": "float16", "mlp_factory": f"{__name__}:narrow_mlp"}),
        slow("data=2 fsdp=2", {"model_factory": f"{__name__}:Narrow"}),
    ],
    ids=str,
)
def test_no_gradient_is_summed_in_16_bits(tmp_path, layout, settings):
    moved = weight_traffic(tmp_path, layout, **settings)
    assert {dtype for kind, dtype in moved if kind == "sum"} == {"f32"}


@pytest.mark.slow
@pytest.mark.parametrize(("grad_dtype", "summed_in"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_weights_travel_in_16_bits_and_gradients_as_asked(tmp_path, grad_dtype, summed_in):
    # The router and the norms, which travel in float32, are small beside the layers.
    settings = {"grad_dtype": grad_dtype, "vocab_size": 8, "scan_layers": False}
    moved = weight_traffic(tmp_path, "fsdp=2", **EXPERTS | settings)
    assert moved["gather", "f32"] < 0.05 * moved["gather", "bf16"]
    sums = {dtype: count for (kind, dtype), count in moved.items() if kind == "sum"}
    assert sums[summed_in] > 0.95 * sum(sums.values())


@pytest.mark.slow
def test_flax_s_layers_compute_what_they_did():
    def first_step(grad_dtype):
        driver = Driver("data=2", Narrow, dtype="bfloat16", opt_type="sgd", grad_dtype=grad_dtype)
        before = on_host(driver.start())
        after, history = driver.run(driver.place(before), [0], rate=1.0)
        return history["loss"], jax.tree.map(np.subtract, before["params"], after["params"])

    # With grad_dtype=bfloat16 they are Flax's own.
    (loss, changes), (flax_loss, flax_changes) = first_step("float32"), first_step("bfloat16")
    assert_close(loss, flax_loss, rtol=1e-3)
    found, expected = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (changes, flax_changes)
    )
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("grad_dtype", "summed_in"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_the_table_is_gathered_in_16_bits_and_its_gradient_scattered(grad_dtype, summed_in):
    settings = {"grad_dtype": grad_dtype, "vocab_size": 300, "base_emb_dim": 32}
    model = Model(*configure("data=2 fsdp=2 context=2", **SETTINGS | settings))

    def total(params, ids):
        return model._decoder(params).embedding(ids, ids, model.execution).sum(dtype=jnp.float32)

    with model.context():
        ids = jax.ShapeDtypeStruct((4, 88), jnp.int32)
        text = jax.jit(jax.value_and_grad(total)).lower(model.template, ids).as_text()
    pattern = r"(?s)stablehlo\.(all_gather|all_reduce|reduce_scatter).*?-> tensor<(\w+)>"
    assert re.findall(pattern, text) == [
        ("all_gather", "300x32xbf16"),
        ("reduce_scatter", f"300x8x{summed_in}"),
        ("all_reduce", f"300x8x{summed_in}"),  # between the copies
    ]


def test_a_table_whose_width_only_some_axes_divide_has_one_device_s_gradient():
    def gradient(layout):
        model = Model(*configure(layout, base_emb_dim=6))

        def total(params, ids):
            return jnp.sin(model._decoder(params).embedding(ids, ids, model.execution)).sum()

        values = jax.tree.map(lambda leaf: np.arange(leaf.shape[-1]), model.template)
        with model.context():
            return jax.jit(jax.grad(total))(filled(model.template, values), packed_batch(0).inputs)

    assert_close(gradient("fsdp=2 context=2 tensor=2"), gradient(""), rtol=1e-5)
