"""Whole runs whose step keeps more than plain weights: they stop, save and go on."""

import jax
import numpy as np
import pytest

import durax
from tests.helpers import losses, start_job, tiny_arguments, tiny_config
from tests.steps import assert_equal

SMALL = {"base_num_decoder_layers": 1, "steps": 8, "vocab_size": 64}


def train(folder, devices, steps=None, **settings):
    config = tiny_config(folder, **SMALL | settings)
    with durax.Trainer(config, devices=jax.devices("cpu")[:devices]) as trainer:
        trainer.fit(steps=steps)
        return trainer.get_params(), np.array([*losses(trainer.run_dir).values()])


EVERYTHING = {
    "enable_diloco": True,
    "diloco_sync_period": 3,
    "dcn_diloco_parallelism": 2,
    "weight_dtype": "bfloat16",
    "ema_decay": 0.9,
    "trainable_parameters_mask": ["layers", "head"],
    "optimizer_memory_host_offload": True,
}
PLUG_INS = {"model_factory": "tests.stock_models:Stock", "optimizer_factory": "optax:adafactor"}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(EVERYTHING, marks=pytest.mark.slow, id="diloco"),
        pytest.param(PLUG_INS, marks=pytest.mark.long, id="plug-ins"),
    ],
)
def test_a_run_resumes_bit_for_bit_in_the_middle_of_a_period(tmp_path, settings):
    train(tmp_path / "stopped", 2, steps=4, **settings)
    assert_equal(
        train(tmp_path / "stopped", 2, **settings), train(tmp_path / "whole", 2, **settings)
    )


@pytest.mark.long
def test_a_run_moves_between_a_plain_mesh_and_a_pipeline(tmp_path):
    deep = {"base_num_decoder_layers": 3}
    train(tmp_path / "moved", 4, steps=3, **deep)
    train(tmp_path / "moved", 4, steps=3, ici_pipeline_parallelism=2, **deep)
    _, found = train(tmp_path / "moved", 1, **deep)
    np.testing.assert_allclose(found, train(tmp_path / "whole", 1, **deep)[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "reference_devices"),
    [
        pytest.param({"dcn_pipeline_parallelism": 2}, 1, marks=pytest.mark.slow, id="pipeline"),
        pytest.param(EVERYTHING, 2, marks=pytest.mark.long, id="diloco"),
    ],
)
def test_two_processes_give_the_losses_of_one(tmp_path, settings, reference_devices):
    deep = SMALL | {"base_num_decoder_layers": 3}
    job = start_job("train", *tiny_arguments(tmp_path / "job", **deep | settings))
    try:
        reference = deep | (settings if reference_devices > 1 else {})
        _, expected = train(tmp_path / "alone", reference_devices, **reference)
        for process in job:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
    finally:
        for process in job:
            process.kill()
    found = [*losses(tmp_path / "job/default").values()]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
