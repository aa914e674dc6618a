"""Tuning must leave the arithmetic alone, so whole runs are held to the curves beside this file.

After a change that is meant to move them:  python -m tests.train.test_loss_curves
"""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

import durax
from tests.helpers import losses, tiny_config

CURVES = Path(__file__).with_name("loss_curves.json")
RECIPES = {
    "llama": {},
    "muon_with_experts": {
        "opt_type": "muon",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "load_balance_loss_weight": 0,
    },
}


def curve(folder, recipe):
    sums = (f"{a} + {b} = {a + b}" for a in range(60) for b in range(a % 7, 60, 7))
    corpus = Path(folder, "sums.jsonl")
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in sums))
    data = {"dataset_type": "files", "train_files": corpus, "enable_checkpointing": False}
    config = tiny_config(folder, steps=30, **data, **RECIPES[recipe])
    with durax.Trainer(config, devices=jax.devices("cpu")[:1]) as trainer:
        trainer.fit()
    return [round(loss, 5) for loss in losses(trainer.run_dir).values()]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_follows_its_committed_curve(tmp_path, recipe):
    expected = json.loads(CURVES.read_text())[recipe]
    np.testing.assert_allclose(curve(tmp_path, recipe), expected, rtol=0, atol=1e-3)


if __name__ == "__main__":
    curves = {}
    for name in RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            curves[name] = curve(scratch, name)
    CURVES.write_text(json.dumps(curves) + "\n")
