"""What each policy keeps and where, and which one `auto` takes."""

import re

import jax
import jax.numpy as jnp
import pytest

from durax.config import load_config
from durax.config.schema import ACTIVATION_KEYS, MESH_AXES
from durax.model import remat
from tests.train.test_step import after_one_update, assert_same_update, make_step

OFFLOADING = {
    "remat_policy": "custom",
    "decoder_layer_input": "offload",
    "query_proj": "offload",
    "context": "offload",
    "mlpwi_0": "device",
    "scan_layers": True,
}


def kept(**settings):
    asked = load_config(**settings).execution
    return remat.SavedActivations.under(asked.remat_policy, asked)


def test_a_fused_product_is_kept_if_any_part_is_and_the_device_wins():
    assert kept(remat_policy="custom") == ((), ())
    assert kept(**OFFLOADING) == (("mlpwi",), ("context", "decoder_layer_input", "qkv_proj"))
    assert kept(**OFFLOADING, key_proj="device").on_device == ("mlpwi", "qkv_proj")
    assert "qkv_proj" not in kept(**OFFLOADING, key_proj="device").on_host


def test_every_key_names_an_activation_that_the_layers_have():
    step = make_step(remat_policy="full")
    with step.model.context():
        rows = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), step.batch_template)
        gradient = jax.grad(lambda params: step.model.loss(params, rows)[0])
        names = set(
            re.findall(r"name\[name=(\w+)\]", str(jax.make_jaxpr(gradient)(step.model.template)))
        )
    for key in ACTIVATION_KEYS:
        (name,) = kept(remat_policy="custom", **{key: "offload"}).on_host
        assert name in names


@pytest.mark.parametrize("settings", [OFFLOADING, {"remat_policy": "minimal_offloaded"}])
def test_offloading_leaves_the_update_as_it_is(settings):
    assert_same_update(after_one_update(**settings), after_one_update())


GPT2 = {"model_name": "gpt2", "max_target_length": 1024, "per_device_batch_size": 64}
LLAMA = {"model_name": "llama3-8b", "max_target_length": 8192, "per_device_batch_size": 1}


@pytest.mark.parametrize(
    ("settings", "mesh", "gigabytes", "policy"),
    [
        (GPT2, {}, 76, "none"),
        (GPT2, {}, 21, "save_dot_with_context_except_mlp"),
        (GPT2, {}, 14, "full"),
        # The same rows and memory, with less and less of the state on each device.
        (LLAMA, {"fsdp": 2, "data": 32}, 76, "full"),
        (LLAMA, {"fsdp": 8, "data": 8}, 76, "minimal_with_context"),
        (LLAMA, {"fsdp": 64}, 76, "none"),
    ],
)
def test_auto_goes_by_the_memory_that_the_state_leaves(settings, mesh, gigabytes, policy):
    shape = dict.fromkeys(MESH_AXES, 1) | mesh
    found = remat.cheapest_that_fits(load_config(**settings), shape, "bfloat16", gigabytes * 1e9)
    assert found == policy


def test_the_estimate_for_delta_net_layers_covers_what_the_backward_pass_is_given():
    widths = {"base_emb_dim": 2048, "base_mlp_dim": 5120, "mixer_pattern": "D"}
    rows = {"max_target_length": 4096, "global_batch_size": 4, "dtype": "bfloat16"}
    step = make_step(remat_policy="none", scan_layers=True, **widths, **rows)

    def residuals(params, batch):
        batch = jax.tree.map(lambda x: x[0], batch)
        return jax.tree.leaves(jax.vjp(lambda p: step.model.loss(p, batch)[0], params)[1])

    with step.model.context():
        arrays = jax.eval_shape(residuals, step.model.template, step.batch_template)
    estimate = sum(remat.layer_bytes(step.config, step.mesh.shape, "bfloat16", "none"))
    # The estimate is for unscanned layers, which keep more than these.
    assert 1 <= estimate / sum(x.size * x.dtype.itemsize for x in arrays) < 1.3
