"""configs/examples/campaign.yml through the real command, killed again and again."""

import random

import pytest
import yaml

from durax.checkpoint.reading import open_checkpoint
from tests.helpers import ROOT, losses, read_lines, start_durax, start_job, tiny_arguments

EXAMPLE = ROOT / "configs/examples/campaign.yml"
KILLER = "callbacks=[tests.train.faults:DiesAtTheFatalStep]"


def finish(arguments, fatal_steps, host_counts, monkeypatch):
    """Restart until the run ends, each time on the next of these numbers of hosts."""
    command = "train", *arguments, KILLER, "heartbeat_timeout_seconds=10"
    for attempt, step in enumerate([*fatal_steps, "inf"]):
        monkeypatch.setenv("FATAL_STEP", str(step))
        hosts = host_counts[attempt % len(host_counts)]
        job = start_job(*command, cwd=ROOT) if hosts > 1 else [start_durax(*command, cwd=ROOT)]
        logs = [process.communicate(timeout=900)[1] for process in job]
        assert (job[0].returncode == 0) == (attempt == len(fatal_steps)), logs


def data_of(run_dir):
    lines = {line["step"]: line for line in read_lines(run_dir / "metrics.jsonl")}
    return [{k: v for k, v in line.items() if k.startswith("data/")} for line in lines.values()]


def compare(arguments, folder, same_mesh, other_hosts, monkeypatch):
    attempts = {"straight": ([], [1]), "killed": (same_mesh, [1]), "moved": (other_hosts, [2, 1])}
    for name, (fatal_steps, host_counts) in attempts.items():
        finish([*arguments, f"run_name={name}"], fatal_steps, host_counts, monkeypatch)
    straight, killed, moved = (folder / name for name in attempts)
    assert losses(killed) == losses(straight)
    assert open_checkpoint(killed).manifest.arrays == open_checkpoint(straight).manifest.arrays
    assert data_of(moved) == data_of(straight)
    # Other rows would differ by a hundred times as much.
    assert losses(moved) == pytest.approx(losses(straight), abs=2e-3)


@pytest.mark.slow
def test_in_miniature(tmp_path, monkeypatch):
    phases = yaml.safe_load(EXAMPLE.read_text())["phases"]
    for phase in phases:
        phase.pop("tokens", None)
        phase |= {"steps": 4, "global_batch_size": 8}
    phases[2]["max_target_length"] = 64
    small = tiny_arguments(tmp_path, dataset_type="files", checkpoint_period=2)
    arguments = [EXAMPLE, *small, f"phases={yaml.safe_dump(phases, default_flow_style=True)}"]
    compare(arguments, tmp_path, same_mesh=[8], other_hosts=[11], monkeypatch=monkeypatch)


@pytest.mark.long
def test_whole(tmp_path, monkeypatch):
    chance, ends = random.Random(0), [50, 343, 393]
    around_the_ends = sorted({*ends, *(end + 2 for end in ends), *chance.sample(range(1, 440), 3)})
    arguments = [EXAMPLE, f"base_output_directory={tmp_path}"]
    compare(arguments, tmp_path, around_the_ends, [60, 345, 400], monkeypatch)
