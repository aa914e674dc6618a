"""Reports of what the trainer really writes, today and in the first release."""

import json
import shutil
from pathlib import Path

import jax
import pytest

import durax
from durax.cli.main import run_command
from durax.model import Model
from durax.parallel.mesh import create_mesh
from tests.eval.support import write_lines
from tests.helpers import losses, tiny_config
from tests.report.pages import Page
from tests.report.story import report
from tests.train.test_divergence import poison
from tests.trainers import tiny_trainer


def test_the_first_releases_logs_give_the_figures_that_it_gave(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "run")
    page, expected = Page(folder), json.loads((folder / "summary.json").read_text())
    assert {key: page.summary[key] for key in expected} == expected
    assert "Evaluation loss" in page.texts
    assert page.summary["flops"] == pytest.approx(184_704 * expected["tokens"])


def test_a_branch_has_the_tokens_that_its_trunk_has_at_that_step(tmp_path):
    with tiny_trainer(tmp_path, checkpoint_period=4) as trunk:
        trunk.fit()
    start = f"{trunk.run_dir}/checkpoints/4"
    with tiny_trainer(tmp_path, run_name="branch", load_full_state_path=start) as branch:
        branch.fit()
    assert [run["tokens"] for run in report(trunk.run_dir, branch.run_dir)["runs"]] == [1536] * 2


@pytest.mark.slow
def test_a_campaign_that_rolls_back_and_is_rewound(tmp_path, monkeypatch):
    for name in ("web", "code"):
        write_lines(tmp_path / f"{name}.jsonl", [{"text": f"{name} {n} " * 9} for n in range(200)])
    phases = [
        {"name": "first", "steps": 6, "train_files": "web.jsonl"},
        {"name": "second", "steps": 10, "train_files": "web.jsonl,1;code.jsonl,3"},
    ]
    data = {"dataset_type": "files", "dataset_path": tmp_path, "phases": phases}
    faults = {"max_nonfinite_steps": 2, "checkpoint_period": 2}
    config = tiny_config(tmp_path, **data, **faults, steps=16, record_internal_nn_metrics=2)
    poison(monkeypatch, 1e37, batches=(7,))  # only the second phase has so many
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit()
    page = Page(trainer.run_dir)
    found, curve = page.summary, losses(trainer.run_dir)

    [rollback] = [event for event in found["events"] if event["event_type"] == "rollback"]
    assert found["redone_steps"] == rollback["from_step"] - rollback["step"] > 0
    assert page.notes("Loss") == [f"step {step}: {loss:.4g}" for step, loss in curve.items()]
    assert (found["state"], found["step"], found["diverged"]) == ("completed", 16, False)
    assert found["seconds"]["redone"] > 0 == found["seconds"]["down"]
    first, second = {"name": "first", "after_step": 0}, {"name": "second", "after_step": 6}
    assert found["phases"] == [first, second]
    mixed = pytest.approx({"web": 0.25, "code": 0.75}, abs=0.03)
    assert page.shares() == {6: {"web": 1}, 11: mixed, 16: mixed}
    assert len(page.notes("Gradient norm")) == 8 and "not finite" not in page.source

    assert run_command(["rewind", trainer.run_dir, "--to", "4"]) == 0
    page = Page(trainer.run_dir)
    found = page.summary
    assert (found["state"], found["step"], found["phases"]) == ("rewound", 4, [first])
    assert [save["step"] for save in found["checkpoints"] if save["state"] == "kept"][-1] == 4
    assert "rewound" in page.texts


def test_parameters_and_flops_are_the_models_and_flops_follow_each_phases_rows(
    tmp_path, monkeypatch
):
    phases = [{"name": "short", "steps": 2}, {"name": "long", "steps": 3, "max_target_length": 64}]
    with tiny_trainer(tmp_path, phases=phases) as trainer:
        trainer.fit()
    model = Model(trainer.config, create_mesh(trainer.config, jax.devices()[:1]))
    flops = 2 * 8 * 32 * model.flops_per_token(32) + 3 * 8 * 64 * model.flops_per_token(64)
    found = report(trainer.run_dir)
    assert (found["parameters"], found["flops"]) == (model.parameter_count, pytest.approx(flops))

    # A branch counts its trunk's tokens at the trunk's lengths.
    start, first = f"{trainer.run_dir}/checkpoints/2", jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    assert run_command(["branch", start, "run_name=long", "steps=3", "max_target_length=64"]) == 0
    assert report(tmp_path / "long")["flops"] == pytest.approx(flops)

    # The releases didn't log the count. Their settings give it, if the FLOPs fit those.
    events, settings = (Path(trainer.run_dir, name) for name in ("events.jsonl", "config.yml"))
    events.write_text(events.read_text().replace('"parameters"', '"unknown"'))
    assert report(trainer.run_dir)["parameters"] == model.parameter_count
    settings.write_text(settings.read_text().replace("base_mlp_dim: 64", "base_mlp_dim: 128"))
    assert report(trainer.run_dir)["parameters"] is None
