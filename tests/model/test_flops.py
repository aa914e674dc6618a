"""The FLOPs behind MFU, against the products that a traced step really has."""

import dataclasses
import math

import jax
import jax.extend
import numpy as np
import pytest

from durax import load_config
from durax.data.batch import Batch
from tests.model.architectures import MODELS, new_model, outline


def flops_in(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        name, shapes = equation.primitive.name, [v.aval.shape for v in equation.invars]
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(shapes[0][i] for i in summed)
        elif name == "ragged_dot_general":  # each row meets one matrix
            total += 2 * math.prod(shapes[0]) * equation.outvars[0].aval.shape[-1]
        inner = sum(map(flops_in, jax.extend.core.jaxprs_in_params(equation.params)))
        total += inner * (equation.params["length"] if name == "scan" else 1)
    return total


@pytest.mark.parametrize(
    "settings",
    [
        {"mlp_activations": ["gelu"], "logits_via_embedding": True, "scan_layers": True},
        {"num_experts": 4, "num_experts_per_tok": 2, "attention_output_gate": True},
        MODELS["latent"] | {"use_qk_clip": False},
    ],
    ids=["dense", "experts", "latent attention, shared experts and multi-token prediction"],
)
def test_the_count_is_that_of_the_traced_products(settings):
    model, rows, length = new_model(**settings, attention="dot_product", remat_policy="none"), 2, 16
    model.execution = dataclasses.replace(model.execution, grouped_matmul="ragged")
    batch = Batch(*np.ones((4, rows, length), np.int32))
    with model.context():
        traced = jax.make_jaxpr(jax.grad(model.loss, has_aux=True))(model.template, batch)
    # This kernel multiplies by every key, as causal attention does on average at twice the length.
    assert model.flops_per_token(2 * length) == flops_in(traced.jaxpr) / (rows * length)


def test_a_window_counts_the_keys_that_it_shows():
    def attention_flops(window):
        model = new_model(sliding_window_size=window, sliding_window_pattern="L")
        return model.flops_per_token(4096) - model.flops_per_token(1e-9)

    distance = np.arange(4096)[:, None] - np.arange(4096)
    share = ((distance >= 0) & (distance < 1000)).sum() / (distance >= 0).sum()
    assert attention_flops(1000) / attention_flops(4096) == pytest.approx(share, rel=1e-3)


def test_deepseek_v3_multiplies_by_the_37_billion_parameters_that_its_paper_calls_active():
    model = outline(load_config(model_name="deepseek3-671b"))
    assert round(model.flops_per_token(1) / 6e9) == 37


def test_a_delta_net_costs_the_same_at_any_length():
    model = outline(load_config(model_name="qwen3-next-80b-a3b", mixer_pattern="D"))
    assert model.flops_per_token(128) == model.flops_per_token(2**20)


def test_the_parameters_are_those_of_the_stored_arrays():
    model = new_model(**MODELS["hybrid"])
    assert model.parameter_count == sum(leaf.size for leaf in jax.tree.leaves(model.template))
