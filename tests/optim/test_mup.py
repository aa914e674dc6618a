"""The coordinate check: under muP, a few updates change the activations alike at any width."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from durax.data.batch import Batch
from durax.model import Model
from durax.model.params import ParamLayout, by_name
from durax.optim.rules import Adam, Muon, mup_factor
from tests.steps import Driver, configure, on_host, packed_batch

BASE, WIDE = 32, 256
OPTIMIZERS = {
    "adamw": {},
    "muon": {"opt_type": "muon"},
    "muon_with_rms": {"opt_type": "muon", "muon_consistent_rms": 0.2},
}


@functools.cache
def changes(optimizer, width, base):
    """How far three updates move the targets' logits, and how far the layers' part of them does.

    The other logits also hold noise from the head's first weights, which fades with the width.
    """
    sizes = {"base_emb_dim": width, "base_mlp_dim": 2 * width, "base_num_decoder_layers": 1}
    sizes |= dict.fromkeys(("base_num_query_heads", "base_num_kv_heads"), width // 8)
    driver = Driver(global_batch_size=2, mup_base_emb_dim=base, **sizes, **OPTIMIZERS[optimizer])
    rows = Batch(*(x[:2] for x in packed_batch(0)))
    before = on_host(driver.start()["params"])
    after = on_host(driver.run(driver.start(before), [rows] * 3, rate=1e-3)[0]["params"])

    @jax.jit
    def mean_logit(params):
        logits = driver.step.model.logits(params, rows.inputs)
        return jnp.take_along_axis(logits, rows.targets[..., None], -1).mean()

    only_layers = before | {"layers": after["layers"]}
    return np.array([mean_logit(params) - mean_logit(before) for params in (after, only_layers)])


@pytest.mark.parametrize(
    "optimizer", ["adamw", "muon_with_rms", pytest.param("muon", marks=pytest.mark.long)]
)
def test_updates_move_the_logits_as_far_at_eight_times_the_width(optimizer):
    growth = changes(optimizer, WIDE, BASE) / changes(optimizer, BASE, BASE)
    assert ((growth > 0.7) & (growth < 1.4)).all(), growth


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "muon_with_rms"])
def test_without_mup_they_grow_with_the_width(optimizer):
    growth = changes(optimizer, WIDE, None) / changes(optimizer, BASE, BASE)
    assert (growth > 2.5).all(), growth


def test_a_matrix_with_a_fixed_side_is_scaled_by_the_side_that_grows():
    config = configure()[0].optimizer
    router = ParamLayout(("embed", "choices"), "matrix", 1, 1), (128, 8)
    from_latent = ParamLayout(("latent", "heads"), "matrix", 1, 1), (16, 128)
    assert [mup_factor(Adam(config), *each, 4) for each in (router, from_latent)] == [1 / 4, 1]
    # Muon's own scale follows a wide matrix's outputs, but not a tall one's inputs.
    assert [mup_factor(Muon(config), *each, 4) for each in (router, from_latent)] == [1 / 2, 1]


def test_adam_s_rate_falls_as_each_real_matrix_s_inputs_grow():
    def matrices(m):
        sizes = {"base_emb_dim": 32 * m, "base_mlp_dim": 64 * m, "base_num_query_heads": 4 * m}
        latents = {"attention_type": "mla", "q_lora_rank": 16, "kv_lora_rank": 16}
        model = Model(*configure(mtp_num_layers=1, base_num_kv_heads=4 * m, **sizes, **latents))
        layouts = by_name(model.layouts)
        shapes = {name: leaf.shape for name, leaf in by_name(model.template).items()}
        return {n: (each, shapes[n]) for n, each in layouts.items() if each.kind == "matrix"}

    def inputs(layout, shape):
        return np.prod(shape[: -layout.output_axes][-layout.input_axes :])

    base, wide, adam = matrices(1), matrices(4), Adam(configure()[0].optimizer)
    found = {name: mup_factor(adam, *each, 4) for name, each in wide.items()}
    assert found == {name: inputs(*base[name]) / inputs(*wide[name]) for name in wide}
    assert found["layers/attention/kv_up/kernel"] == 1
