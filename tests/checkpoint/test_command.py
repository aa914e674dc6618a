import json
import shutil
import subprocess
import sys

import pytest

from durax.checkpoint import reading
from durax.cli.main import run_command
from tests.checkpoint.support import Job, flip_bit, largest_file, saved_run


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return run_command(["checkpoints", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_the_list(tmp_path, command):
    job = Job(tmp_path, now=1.8e9)
    job.save(9)
    job.save(10, ["period", "best"], {"eval/avg_loss": 2.5, "eval/other": float("nan")})
    folder = tmp_path / "default/checkpoints/10"
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "durax.json"]
    code, out, err = command(tmp_path / "default", "--json")
    assert (code, err) == (0, "")
    assert json.loads(out)[1] == {
        "step": 10,
        "reasons": ["period", "best"],
        "metrics": {"eval/avg_loss": 2.5},
        "bytes": sum(path.stat().st_size for path in files),
        "time": 1.8e9,
        "path": str(folder),
    }
    _, first, second = (line.split() for line in command(tmp_path / "default")[1].splitlines())
    assert first[:3] == ["9", "period", "-"]
    assert [*second[:3], second[-1]] == ["10", "period,best", "eval/avg_loss=2.5", str(folder)]


def test_verify_finds_damage_and_changes_nothing(tmp_path, command):
    folder = saved_run(tmp_path, 1, 2, 3)
    assert command(folder.parent, "--verify")[0] == 0
    flip_bit(largest_file(folder / "2"))
    flip_bit(folder / "3/durax.json")
    assert command(folder.parent)[0] == 0
    code, out, err = command(folder.parent, "--verify", "--json")
    assert code == 1
    assert {entry["step"]: entry["ok"] for entry in json.loads(out)} == {
        1: True,
        2: False,
        3: False,
    }
    assert "checkpoints/2 is damaged: " in err and "durax.json doesn't match" in err
    assert command(folder / "1", "--verify")[0] == 0
    assert sorted(path.name for path in folder.iterdir()) == ["1", "2", "3"]


def test_verify_refuses_a_renumbered_step_as_a_restart_would(tmp_path, command):
    folder = saved_run(tmp_path, 1)
    (folder / "1").rename(folder / "2")
    code, _, err = command(folder.parent, "--verify")
    assert code == 1 and "checkpoints/2 is damaged: it holds step 1" in err


def test_what_was_set_aside_is_mentioned_and_fails_only_a_run_with_nothing_else(tmp_path, command):
    folder = saved_run(tmp_path, 1, 2)
    (folder / "2").rename(folder / "2.corrupt")
    code, _, err = command(folder.parent, "--verify")
    assert code == 0 and "2.corrupt was set aside" in err
    shutil.rmtree(folder / "1")
    assert command(folder.parent, "--verify")[0] == 1


def test_a_step_that_the_run_deletes_meanwhile_is_not_damage(tmp_path, command, monkeypatch):
    folder = saved_run(tmp_path, 2)
    monkeypatch.setattr(reading, "find_checkpoints", lambda _: [f"{folder}/1", f"{folder}/2"])
    code, out, _ = command(folder.parent, "--verify", "--json")
    assert (code, [entry["step"] for entry in json.loads(out)]) == (0, [2])


def test_a_run_without_checkpoints_and_places_that_are_no_run(tmp_path, command):
    (tmp_path / "config.yml").touch()
    assert command(tmp_path, "--json")[:2] == (0, "[]\n")
    for place in (tmp_path / "typo", tmp_path / "config.yml", "az://bucket/run"):
        code, out, err = command(place)
        assert (code, out) == (2, "") and str(place) in err


def test_listing_imports_no_array_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "durax", "checkpoints"]
    done = subprocess.run([*command, saved_run(tmp_path, 1)], capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "period" in done.stdout and "durax.checkpoint.reading" in imported
    assert not imported & {"jax", "orbax", "tensorstore"}
