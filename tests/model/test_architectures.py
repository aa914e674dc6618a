"""The decoder's features with packing, meshes, scanning and checkpoints."""

import functools

import jax
import numpy as np
import pytest

import durax
from durax.data.batch import NO_LOSS, Batch, has_loss
from durax.parallel.sharding import filled
from durax.plan.step import planned_step
from durax.train.step import TrainStep
from tests.helpers import losses, start_job, tiny_arguments, tiny_config
from tests.model.architectures import (
    DELTA_NET,
    LENGTH,
    MODELS,
    ROWS,
    configure,
    new_model,
    packed_batch,
    random_params,
    run,
)
from tests.plan.test_plan import stand_in_tpus


def each_document_alone(batch):
    """Batches of the same shape, with one document a row."""
    rows = [
        [np.pad(array[row, ids == number], (0, LENGTH - (ids == number).sum())) for array in batch]
        for row, ids in enumerate(batch.segment_ids)
        for number in range(1, ids.max() + 1)
    ]
    arrays = np.pad(np.int32(rows), [(0, -len(rows) % ROWS), (0, 0), (0, 0)]).swapaxes(0, 1)
    return [Batch(*arrays[:, start : start + ROWS]) for start in range(0, len(rows), ROWS)]


@pytest.mark.parametrize("name", MODELS)
def test_packed_rows_give_the_losses_of_their_documents_alone(name):
    model, batch = new_model(**MODELS[name]), packed_batch()
    params = random_params(model)
    with model.context():
        loss = jax.jit(functools.partial(model.loss, health=True))
        packed = loss(params, batch)[1]
        alone = [loss(params, rows)[1] for rows in each_document_alone(batch)]
    assert len(alone) > 2
    assert ("mtp_loss" in packed) == (name == "latent")
    row_of_document = np.repeat(np.arange(ROWS), batch.segment_ids.max(-1))
    by_document = np.concatenate([each["row_losses"] for each in alone])[: len(row_of_document)]
    by_row = np.bincount(row_of_document, by_document, ROWS)
    np.testing.assert_allclose(packed["row_losses"], by_row, rtol=2e-6)
    # Balance is judged within each row.
    for key in packed.keys() - {"moe_lb_loss", "row_losses"}:
        join = np.max if key == "max_attention_score" else np.sum
        np.testing.assert_allclose(packed[key], join([each[key] for each in alone], 0), rtol=2e-6)


@functools.cache
def train(name, layout):
    step = TrainStep(*configure(layout, **MODELS[name]))
    update = step.lower().compile()
    state = step.initial_state(filled(step.model.template, random_params(step.model)))
    history = []
    for number in range(10):
        rows = Batch(*(array.reshape(step.shape) for array in packed_batch(number)))
        state, metrics = update(state, filled(step.batch_template, rows), np.float32(3e-3))
        history.append((float(metrics["loss"]), float(metrics["raw_grad_norm"])))
    params = jax.tree.leaves_with_path(jax.device_get(state["params"]))
    return *np.array(history).T, [leaf for path, leaf in params if path[-1].key == "routing_bias"]


def layouts(mark, *cases):
    return [pytest.param(name, layout, marks=mark) for name in MODELS for layout in cases]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("latent", "fsdp=2 expert=2 tensor=2 microbatches=2", marks=pytest.mark.slow),
        pytest.param("hybrid", "context=2 expert=2 tensor=2", marks=pytest.mark.slow),
        *layouts(
            pytest.mark.long,
            "pipeline=2 expert=2",
            "fsdp=4",
            "tensor=2",
            "expert=4",
            "context=8",
            "data=2 context=2 microbatches=2",
        ),
    ],
)
def test_a_mesh_gives_the_losses_and_the_router_biases_of_one_device(name, layout, capfd):
    expected_losses, expected_norms, expected_biases = train(name, "")
    assert expected_losses[-1] < expected_losses[0] - 0.1
    found_losses, norms, biases = train(name, layout)
    np.testing.assert_allclose(found_losses, expected_losses, rtol=0, atol=1e-4)
    # Clipping and Adam would both hide a gradient that is off by a constant factor.
    np.testing.assert_allclose(norms, expected_norms, rtol=1e-3)
    assert len(biases) == (2 if name == "latent" else 0)
    np.testing.assert_equal(biases, expected_biases)
    assert "full rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("latent", marks=pytest.mark.slow),
        pytest.param("hybrid", marks=pytest.mark.long),
        pytest.param("local", marks=pytest.mark.long),
    ],
)
def test_a_resumed_run_goes_on_bit_for_bit(name, tmp_path):
    def fit(run_name, steps):
        config = tiny_config(tmp_path, run_name=run_name, vocab_size=64, **MODELS[name])
        with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
            trainer.fit(steps)
            return jax.device_get(trainer.get_params())

    whole, half, resumed = fit("whole", 6), fit("parts", 3), fit("parts", 3)
    np.testing.assert_equal(resumed, whole)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    if name == "latent":
        biases = [params["layers"]["mlp"]["routing_bias"] for params in (half, whole)]
        assert biases[0].any()
        assert (biases[0] != biases[1]).any()


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_two_processes_give_the_losses_of_one(name, tmp_path):
    settings = MODELS[name] | {"vocab_size": 64}
    job = start_job("train", *tiny_arguments(tmp_path, ici_expert_parallelism=2, **settings))
    for process in job:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    config = tiny_config(tmp_path, run_name="alone", **settings)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit()
    assert losses(tmp_path / "default") == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)


# Two leading layers, then two turns of a pattern of three, and one layer left over.
MIXED = DELTA_NET | {
    "base_num_decoder_layers": 9,
    "first_num_dense_layers": 2,
    "mixer_pattern": "DAA",
    "nope_layer_interval": 3,
    "num_experts": 2,
}


def test_layers_are_stacked_by_the_shapes_of_their_parameters():
    model = new_model(**MIXED, mtp_num_layers=1)
    groups = {name: model.layer_indices(f"{name}/any") for name in model.template}
    assert {name: layers for name, layers in groups.items() if layers} == {
        "dense_delta_layers": [0],
        "dense_layers": [1],
        "delta_layers": [3, 6],
        "layers": [2, 4, 5, 7, 8],
    }
    assert model.expert_layers == [2, 3, 4, 5, 6, 7, 8, 9]


@pytest.mark.slow
def test_scanning_a_mixed_stack_changes_nothing():
    looped, unrolled = (new_model(**MIXED, scan_layers=scan) for scan in (True, False))
    arguments = random_params(looped), packed_batch()
    found, expected = (run(m, m.loss, *arguments, health=True) for m in (looped, unrolled))
    assert expected[1]["expert_load"].shape == (7, 2)
    # The stream grows from layer to layer, so the groups' rows are in the layers' order.
    assert (np.diff(expected[1]["residual_square"]) > 0).all()
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


def test_a_deeper_mixed_stack_is_no_larger_a_program():
    def lines(layers):
        model = new_model(**MIXED | {"base_num_decoder_layers": layers}, scan_layers=True)
        with model.context():
            return jax.jit(model.loss).lower(model.template, packed_batch()).as_text().count("\n")

    assert lines(32) == lines(8)


@pytest.mark.parametrize("layout", ["", "context=2 tensor=2"])
def test_token_scores_are_those_of_the_logits_and_skip_prompts(layout):
    model = new_model(layout, vocab_size=67, final_logits_soft_cap=2, base_num_decoder_layers=1)
    params, inputs = random_params(model), packed_batch().inputs
    log_probabilities = jax.nn.log_softmax(run(model, model.logits, params, inputs))
    targets = np.where(inputs % 2, log_probabilities.argmax(-1), inputs)
    expected = np.take_along_axis(np.asarray(log_probabilities), targets[..., None], -1)[..., 0]
    positions = np.tile(np.arange(LENGTH), (ROWS, 1))
    batch = Batch(
        inputs, np.where(positions < 5, NO_LOSS, targets), np.ones_like(inputs), positions
    )

    scores, is_greedy = run(model, model.token_scores, params, batch)
    np.testing.assert_allclose(scores, expected * has_loss(batch), atol=1e-5)
    assert (is_greedy == has_loss(batch) & (targets == log_probabilities.argmax(-1))).all()
    np.testing.assert_allclose(run(model, model.loss, params, batch)[0], -scores.sum(), rtol=1e-5)


def test_output_projections_can_start_at_zero_and_no_other_weight_changes():
    usual, zeroed = (new_model(zero_init_output_projections=z).init(0) for z in (False, True))
    for block, matrix in ("attention", "out"), ("mlp", "down"):
        assert usual["layers"][block].pop(matrix)["kernel"].all()
        assert not zeroed["layers"][block].pop(matrix)["kernel"].any()
    np.testing.assert_equal(jax.device_get(zeroed), jax.device_get(usual))


def test_under_mup_the_head_starts_as_at_the_base_width_and_the_logits_shrink():
    plain, scaled = new_model(), new_model(mup_base_emb_dim=8)
    params, tokens = plain.init(0), packed_batch().inputs
    np.testing.assert_allclose(scaled.init(0)["head"]["kernel"], 2 * params["head"]["kernel"], 1e-5)
    expected = run(plain, plain.logits, params, tokens) / 4
    np.testing.assert_allclose(run(scaled, scaled.logits, params, tokens), expected, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16", "weight_dtype": "bfloat16", "opt_type": "muon", "dropout_rate": 0.1},
        {"dtype": "float16", "opt_type": "adafactor", "remat_policy": "minimal"},
        {"dtype": "bfloat16", "quantization": "fp8", "scan_layers": True},
    ],
    ids=lambda settings: ",".join(map(str, settings.values())),
)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_each_model_learns_in_other_types_and_with_other_optimizers(name, settings):
    step = TrainStep(*configure(**MODELS[name], **settings, loss_scale_initial=128))
    update, state = step.lower().compile(), step.initial_state(step.model.init(0))
    rows = filled(step.batch_template, Batch(*(a.reshape(step.shape) for a in packed_batch())))
    history = []
    for _ in range(15):
        state, metrics = update(state, rows, np.float32(0.02))
        history.append(float(metrics["lm_loss"]))
    assert history[-1] < history[0] - 0.5


@pytest.mark.long
@pytest.mark.parametrize("preset", ["gpt-oss-120b", "qwen3-next-80b-a3b", "gemma4-26b"])
def test_a_preset_at_full_size_lowers_for_a_pod_of_tpus(preset):
    config = durax.load_config(
        model_name=preset,
        mtp_num_layers=1,
        compile_topology="v5p-2048",
        ici_expert_parallelism=16,
        per_device_batch_size=2,
        max_target_length=4096,
    )
    step = planned_step(config, stand_in_tpus(config))
    mesh = step.mesh.abstract_mesh
    arguments = jax.tree.map(
        lambda array: array.update(sharding=jax.NamedSharding(mesh, array.sharding.spec)),
        (step.state_template, step.batch_template),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(step._update).trace(*arguments, 1e-3)
        text = program.lower(lowering_platforms=("tpu",)).as_text()
    assert "splash_mha_dkv" in text
    assert "ragged_dot" in text
