"""What the compiler makes of a sharded step: its collectives, where they stand, and its memory."""

import dataclasses
import functools
import math

import jax
import pytest
from jax.extend.core import jaxprs_in_params

from durax.model.execution import Execution
from durax.parallel.mesh import create_mesh
from durax.train.step import TrainStep
from tests.helpers import tiny_config
from tests.hlo import collectives
from tests.steps import configure, packed_batch

LAYERS = 12


@functools.cache
def compile_step(**settings):
    # Deep, and with few tokens, so that parameters outweigh activations.
    sizes = {"base_num_decoder_layers": LAYERS, "base_emb_dim": 128, "base_mlp_dim": 512}
    sizes |= {"vocab_size": 64, "max_target_length": 8, "attention": "dot_product"}
    config = tiny_config("unused", **sizes | settings)
    step = TrainStep(config, create_mesh(config, jax.devices("cpu")))
    return step.lower().compile(), step.model.parameter_count


SHARDED = [
    {},
    pytest.param({"remat_policy": "none"}, marks=pytest.mark.slow),
    pytest.param(
        {"ici_context_parallelism": 2, "ici_tensor_parallelism": 2}, marks=pytest.mark.slow
    ),
    pytest.param({"num_experts": 4, "ici_expert_parallelism": 4}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("settings", SHARDED, ids=str)
def test_no_step_gathers_all_parameters_at_once(settings):
    compiled, parameters = compile_step(**settings)
    gathers = collectives(compiled.as_text(), "all-gather")
    assert any(gather.loop_depth for gather in gathers)
    assert max(gather.elements for gather in gathers) <= parameters / LAYERS
    # Nor does it keep the gathered layers for the backward pass.
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * parameters * 0.75


@pytest.mark.parametrize("settings", SHARDED, ids=str)
def test_the_optimizer_state_is_sharded(settings):
    compiled, parameters = compile_step(**settings)
    memory = compiled.memory_analysis()
    whole_state = 3 * 4 * parameters  # weights and two moments
    assert memory.argument_size_in_bytes == pytest.approx(whole_state / 8, rel=0.05)
    assert memory.output_size_in_bytes == pytest.approx(whole_state / 8, rel=0.05)
    assert memory.alias_size_in_bytes == pytest.approx(whole_state / 8, rel=0.05)


@pytest.mark.parametrize("network", ["dcn", pytest.param("ici", marks=pytest.mark.slow)])
def test_accumulation_reduces_across_copies_once(network):
    settings = {f"{network}_data_parallelism": 2, "gradient_accumulation_steps": 3}
    compiled, parameters = compile_step(global_batch_size=24, **settings)
    # Devices 0 to 3 hold one copy of the model, and 4 to 7 the other.
    across = [
        collective
        for collective in collectives(compiled.as_text())
        if any(min(group) < 4 <= max(group) for group in collective.groups)
    ]
    assert not [collective for collective in across if collective.loop_depth]
    exchanged = math.fsum(collective.elements for collective in across)
    assert exchanged == pytest.approx(parameters / 4, rel=0.05)


@pytest.mark.slow
def test_copies_can_accumulate_in_bfloat16():
    settings = {"dcn_data_parallelism": 2, "gradient_accumulation_steps": 2}
    types = {"dtype": "bfloat16", "grad_dtype": "bfloat16"}
    compiled, _ = compile_step(global_batch_size=16, **settings, **types)
    assert collectives(compiled.as_text(), "all-reduce")


@pytest.mark.slow
def test_a_pipeline_s_ticks_pass_on_activations_and_keep_no_weights():
    settings = {"dcn_data_parallelism": 2, "ici_pipeline_parallelism": 4, "dtype": "bfloat16"}
    compiled, parameters = compile_step(**settings)
    between_devices = [each for each in collectives(compiled.as_text()) if len(each.groups[0]) > 1]
    in_the_loop = [each for each in between_devices if each.loop_depth]
    assert {each.elements for each in in_the_loop} == {8 * 128}  # one row's residual stream
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == pytest.approx(3 * 4 * parameters / 4, rel=0.05)
    # A stage's layers, their gradients and their copies in transit; not a layer for each tick.
    assert memory.temp_size_in_bytes < 5 * 4 * parameters / 4


def test_only_a_lone_cpu_is_scheduled_for_memory():
    def options(devices):
        config = tiny_config("unused")
        return Execution.choose(config, create_mesh(config, devices)).compiler_options

    # On a mesh that schedule deadlocks now and then, which no quick run would show.
    assert "xla_cpu_scheduler_type" not in options(jax.devices("cpu"))
    assert "xla_cpu_scheduler_type" in options(jax.devices("cpu")[:1])


@pytest.mark.parametrize(
    ("policy", "products"),
    # Two forward and four backward, and then perhaps the first again.
    [("none", 6), ("minimal_with_context", 6), ("save_dot_except_mlp", 7)],
)
def test_split_experts_first_round_is_outside_the_loop_and_follows_the_remat_policy(
    policy, products
):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "remat_policy": policy}
    config, mesh = configure("expert=2", attention="dot_product", **settings)
    execution = dataclasses.replace(Execution.choose(config, mesh), grouped_matmul="ragged")
    step = TrainStep(config, mesh, execution=execution)

    def gradients(params, batch):
        return jax.value_and_grad(lambda p: step.model.loss(p, batch)[0])(params)

    def outside_rounds(jaxpr):
        """The layers are a scan, and only the rounds are a `while`."""
        steps = (each for each in jaxpr.eqns if each.primitive.name != "while")
        return sum(
            each.primitive.name.startswith("ragged_dot")
            + sum(map(outside_rounds, jaxprs_in_params(each.params)))
            for each in steps
        )

    with step.model.context():
        traced = jax.make_jaxpr(gradients)(step.model.template, packed_batch(0))
    assert outside_rounds(traced.jaxpr) == products
