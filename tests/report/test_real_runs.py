"""Reports of what the trainer really writes, today and in the first release."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import durax
from durax.cli.main import run_command
from durax.report import layers, page, sources
from durax.report.history import read_history
from tests.eval.support import write_lines
from tests.helpers import losses, tiny_config


def test_the_first_releases_logs_give_the_figures_that_it_gave():
    folder = Path(__file__).with_name("released")
    history, expected = read_history(str(folder)), json.loads((folder / "summary.json").read_text())
    assert {key: history.summary()[key] for key in expected} == expected
    assert b"Evaluation loss" in page.render(history)


@pytest.mark.slow
def test_a_campaign_that_rolls_back_and_is_rewound(tmp_path):
    for name in ("web", "code"):
        write_lines(tmp_path / f"{name}.jsonl", [{"text": f"{name} {n} " * 9} for n in range(200)])
    phases = [
        {"name": "first", "steps": 6, "train_files": "web.jsonl"},
        {"name": "second", "steps": 10, "train_files": "web.jsonl,1;code.jsonl,3"},
    ]
    data = {"dataset_type": "files", "dataset_path": tmp_path, "phases": phases}
    faults = {"rollback_on_divergence": True, "max_nonfinite_steps": 2, "checkpoint_period": 2}
    config = tiny_config(tmp_path, **data, **faults, steps=16, record_internal_nn_metrics=2)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit(9)
        trainer.set_params(jax.tree.map(lambda x: np.full_like(x, 1e30), trainer.get_params()))
        trainer.fit()
    history = read_history(trainer.run_dir)
    found, loss = history.summary(), history.series["learning/loss"]

    [rollback] = history.events("rollback")
    assert found["redone_steps"] == rollback["from_step"] - rollback["step"] > 0
    assert dict(zip(loss.steps, loss.values, strict=True)) == losses(trainer.run_dir)
    assert (found["state"], found["step"]) == ("completed", 16) and np.isfinite(loss.values).all()
    assert found["seconds"]["redone"] > 0 == found["seconds"]["down"]
    assert history.phases == [("first", 0), ("second", 6)]
    names, edges, shares = sources.shares(history)
    assert names == ["web", "code"] and list(edges) == [1, 6, 11, 16]
    np.testing.assert_allclose(shares[0], [1, 0.25, 0.25], atol=0.03)
    gradients = layers.read_grid(history, layers.GRADIENTS)
    assert gradients.values.shape == (2, 8) and np.isfinite(gradients.values).all()

    assert run_command(["rewind", trainer.run_dir, "--to", "4"]) == 0
    history = read_history(trainer.run_dir)
    assert (history.state, history.step, history.phases) == ("rewound", 4, [("first", 0)])
    assert [save.step for save in history.checkpoints if save.state == "kept"][-1] == 4
    assert b"rewound" in page.render(history)
