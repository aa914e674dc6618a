"""The compiled step, on rows with documents of many lengths and uneven padding."""

import functools
import math

import jax
import numpy as np
import pytest

from durax.data.batch import Batch
from durax.model.remat import SAVED_ACTIVATIONS
from durax.parallel.mesh import create_mesh
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.helpers import tiny_config


def make_step(**settings):
    config = tiny_config("runs", **{"vocab_size": 40, "opt_type": "sgd"} | settings)
    return TrainStep(config, create_mesh(config, jax.devices()[:1]))


def uneven_rows():
    index = np.arange(32)
    tokens = np.random.default_rng(0).integers(0, 40, (8, 33))
    segments = [np.where(index < 32 - 4 * row, 1 + index // (row + 5), 0) for row in range(8)]
    positions = [index % (row + 5) for row in range(8)]
    return Batch(tokens[:, :-1], tokens[:, 1:], np.array(segments), np.array(positions))


@functools.cache
def after_one_update(**settings):
    """The parameters' change at a rate of 1, as one vector, and the metrics."""
    step, random = make_step(**settings), np.random.default_rng(1)
    first = jax.tree.map(lambda leaf: random.normal(0, 0.3, leaf.shape), step.model.template)
    batch = filled(step.batch_template, Batch(*(x.reshape(step.shape) for x in uneven_rows())))
    given = step.initial_state(filled(step.model.template, first))
    state, metrics = step.lower().compile()(given, batch, np.float32(1))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(given["params"])), "not donated"
    changes = jax.tree.map(lambda old, new: (old - np.float32(new)).ravel(), first, state["params"])
    return np.concatenate(jax.tree.leaves(changes)), jax.tree.map(float, metrics)


def assert_same_update(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-6)
    assert found[1] == pytest.approx(expected[1], rel=1e-5)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "load_balance_loss_weight": 0.1}


@pytest.mark.parametrize("model", [{}, EXPERTS | {"dropout_rate": 0.2, "z_loss_multiplier": 0.01}])
def test_accumulation_gives_the_update_of_one_large_batch(model):
    split = after_one_update(gradient_accumulation_steps=4, **model)
    assert_same_update(split, after_one_update(**model))
    assert split[1]["total_weights"] == (uneven_rows().segment_ids != 0).sum()


@pytest.mark.parametrize(
    "execution",
    [
        {"scan_layers": True, "remat_policy": "full"},
        {"remat_policy": "minimal_with_context"},
        {"attention": "dot_product", "scan_layers": True},
    ],
)
def test_execution_settings_leave_the_update_as_it_is(execution):
    assert_same_update(after_one_update(**execution), after_one_update())


def test_a_scan_handles_a_window_pattern_that_does_not_divide_the_depth():
    model = {"base_num_decoder_layers": 5, "sliding_window_size": 3, "sliding_window_pattern": "LG"}
    assert_same_update(after_one_update(scan_layers=True, **model), after_one_update(**model))


def test_clipping_scales_the_gradient_to_the_threshold():
    raw, metrics = after_one_update(gradient_clipping_threshold=0)
    assert np.linalg.norm(raw) == pytest.approx(metrics["raw_grad_norm"], rel=1e-4)
    clipped, metrics = after_one_update(gradient_clipping_threshold=0.01)
    np.testing.assert_allclose(clipped, raw * 0.01 / np.linalg.norm(raw), atol=2e-7)
    assert metrics["grad_norm"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    "types",
    [
        {"dtype": "float16", "loss_scale_initial": 512},
        {"dtype": "bfloat16", "grad_dtype": "bfloat16"},
    ],
)
def test_sixteen_bits_come_close(types):
    found, expected = after_one_update(**types)[0], after_one_update()[0]
    assert 1e-5 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05


def test_state_keeps_its_own_types():
    state = make_step(opt_type="adamw", weight_dtype="bfloat16").lower().out_info[0]
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(state["params"])} == {"bfloat16"}
    moments = state["opt_state"]["slots"]["head"]["kernel"]
    assert (moments["mu"].dtype, moments["nu"].dtype) == ("bfloat16", "float32")


def test_packed_documents_score_as_they_do_alone():
    model, rows = make_step().model, uneven_rows()
    params = model.init(0)
    loss = jax.jit(lambda batch: model.loss(params, batch)[0])
    packed = Batch(*(x[:1] for x in rows))
    alone = Batch(*(np.pad(x[0], (0, 3)).reshape(7, 5) for x in packed))
    np.testing.assert_allclose(loss(packed), loss(alone), rtol=1e-5)


def kept_for_the_backward_pass(**settings):
    step = make_step(**settings)
    rows = Batch(*[np.ones(step.shape[1:], np.int32)] * 4)
    kept = jax.eval_shape(
        lambda p: jax.vjp(lambda p: step.model.loss(p, rows)[0], p)[1], step.model.template
    )
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(kept))


def test_each_remat_policy_keeps_less_than_the_one_before():
    policies = ["none", *SAVED_ACTIVATIONS]
    kept = [kept_for_the_backward_pass(remat_policy=policy) for policy in policies]
    assert kept == sorted(kept, reverse=True)
    assert kept[0] > kept[1] > kept[-2] > kept[-1]


def test_neither_all_scores_nor_all_logits_are_ever_held():
    step = make_step(max_target_length=8192, vocab_size=8192, global_batch_size=1)
    one_such_array = 4 * 8192 * 8192
    assert step.lower().compile().memory_analysis().temp_size_in_bytes < one_such_array / 2


@pytest.mark.parametrize(("mask", "moves"), [(["head"], False), (["router"], True), ([], True)])
def test_a_router_s_bias_is_frozen_with_its_router(mask, moves):
    bias = {"routed_bias": True, "routed_bias_update_rate": 0.01}
    step = make_step(trainable_parameters_mask=mask, **EXPERTS, **bias)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), step.model.template)
    after = step._with_new_buffers(params, {"expert_load": np.arange(8.0).reshape(2, 4)}, True)
    assert after["layers"]["mlp"]["routing_bias"].any() == moves
