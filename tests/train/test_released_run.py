"""A run that the first release stored at step 12 of 24, with the curve that it would have had.

The archive was written by commit f1d8dfd, and must never be written again by a later one.
"""

import json
import tarfile
from pathlib import Path

import jax
import pytest

import durax
from durax.cli.main import run_command
from durax.logging import read_events
from tests.helpers import read_lines


@pytest.fixture
def curve(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("released_run.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("curve.json").read_text())


def test_it_resumes_on_its_curve(curve, capsys):
    for steps in 5, None:
        with durax.Trainer(durax.load_config("run.yml"), devices=jax.devices()[:1]) as trainer:
            assert trainer.step >= 12
            trainer.fit(steps)
    for line, expected in zip(read_lines("runs/default/metrics.jsonl"), curve, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    changes = [e["changes"] for e in read_events("runs/default") if "changes" in e]
    assert [list(each) for each in changes] == [["dataset_path"]]  # the folder has moved
    assert run_command(["report", "runs/default"]) == 0
    assert run_command(["checkpoints", "runs/default", "--verify"]) == 0


def test_its_weights_can_change_with_no_row_repeated_or_skipped(curve, capsys):
    def rows(step, *settings):
        capsys.readouterr()
        assert run_command(["batch", "run.yml", *settings, "--step", str(step), "--json"]) == 0
        return [r["inputs"] for r in json.loads(capsys.readouterr().out) if r["source"] == "sums"]

    even = rows(13, "train_files=sums.jsonl,0.5;products.jsonl,0.5", "allow_data_change=true")
    assert len(even) == 4 and even == rows(13)[:4]
