import argparse
import itertools
import json
import shutil

import pytest

from durax.checkpoint.lock import RunLock
from durax.checkpoint.rewinds import read_rewinds
from durax.cli import rewind as command
from durax.errors import DuraxError, InputError
from durax.logging import EventLog, read_events
from tests.checkpoint.support import (
    Job,
    assert_same,
    killed_after,
    make_state,
    refuse_to_rename_folders,
    saved_run,
)

RECORD = {"to": 20, "skip": [21, 25], "cause": "rewind"}


def rewind(folder, arguments="--to 20 --skip 21-25"):
    return command.run(argparse.ArgumentParser(), [f"{folder}/default", *arguments.split()])


def contents(folder):
    return sorted(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("original"), 10, 20, 30, 40).parent


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "default")


def test_later_checkpoints_are_set_aside_once_and_nothing_is_deleted(run, original, tmp_path):
    assert rewind(tmp_path) == 0
    assert contents(run / "checkpoints") == contents(original / "checkpoints")
    [event] = read_events(str(run))
    assert (event["event_type"], event["step"], event["skip"]) == ("rewind", 20, [21, 25])
    job = Job(tmp_path)
    assert_same(job.restore().state, make_state(20))
    job.save(30, state=make_state(3))
    job = Job(tmp_path)
    assert_same(job.restore().state, make_state(3))
    assert job.names() == {"10", "20", "30", "30.rewound", "40.rewound"}
    assert job.checkpointer.rewinds() == read_rewinds(str(run)) == [RECORD]


def test_a_repeat_counts_only_if_a_job_has_run_in_between(run, tmp_path):
    for arguments in ("--to 20 --skip 21", "--to 20 --skip 21-25", "--to 20 --skip 21-25"):
        rewind(tmp_path, arguments)
    assert read_rewinds(str(run)) == [RECORD]
    Job(tmp_path).restore()
    rewind(tmp_path)
    assert read_rewinds(str(run)) == [RECORD, RECORD]


@pytest.mark.parametrize("is_mount", [False, True])
def test_it_can_be_cut_off_at_any_point(original, tmp_path, monkeypatch, is_mount):
    if is_mount:
        refuse_to_rename_folders(monkeypatch)
    for changes in itertools.count(0, 3 if is_mount else 1):
        run = shutil.copytree(original, tmp_path / f"{changes}/default")
        has_ended = False
        with killed_after(changes):
            has_ended = rewind(run.parent) == 0
        if changes % 2:
            rewind(run.parent)
        job = Job(run.parent)
        assert (job.restore().step, job.checkpointer.rewinds()) in [(40, []), (20, [RECORD])]
        assert contents(run / "checkpoints") == contents(original / "checkpoints")
        if has_ended:
            break
    assert changes >= 3


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--to 25", "no such checkpoint. The nearest are: 10, 20, 30, 40"),
        ("--to -1", "no such checkpoint"),
        ("--to 20 --skip 20-25", "Skip from step 21 on"),
        ("--to 20 --skip 25-21", "before the first"),
        ("--to 20 --skip 21:25", "as in 21-25"),
        ("--to 10", "damaged: _METADATA is missing"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, tmp_path, arguments, problem):
    (run / "checkpoints/10/_METADATA").unlink()
    with pytest.raises(InputError, match=problem):
        rewind(tmp_path, arguments)
    assert (Job(tmp_path).names(), read_rewinds(str(run))) == ({"10", "20", "30", "40"}, [])


def test_a_held_or_mistyped_folder_is_refused(run, tmp_path):
    (lock := RunLock(str(run))).acquire()
    with pytest.raises(InputError, match="another job"):
        rewind(tmp_path)
    lock.confirm()
    with pytest.raises(InputError, match="is no run folder"):
        rewind(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_run_starts_again_only_after_a_rewind_to_its_start(run, tmp_path):
    events = EventLog(str(run), "default", Job(tmp_path).config.logging, 0)
    events.emit("commit", 40)
    rewind(tmp_path, "--to 0")
    assert Job(tmp_path).restore() is None
    events.emit("commit", 10)
    events.close()
    with pytest.raises(DuraxError, match="this run saved step 10"):
        Job(tmp_path).restore()


def test_a_rollback_in_the_same_process(tmp_path):
    job = Job(tmp_path, max_num_checkpoints_to_keep=1)
    job.save(1)
    job.checkpointer.mark_good(1)
    job.save(2)
    job.start_save(3)
    assert job.checkpointer.known_good(before=4) == [1]
    job.checkpointer.rewind(1, (2, 4), "rollback")
    assert_same(job.restore().state, make_state(1))
    assert job.checkpointer.rewinds() == [{"to": 1, "skip": [2, 4], "cause": "rollback"}]
    assert [info.step for info in job.save(2, state=make_state(9))] == [2]
    assert job.names() == {"1", "2", "2.rewound", "3.rewound"}


def test_a_damaged_or_newer_record_is_never_taken_for_none(run, tmp_path):
    (run / "rewinds.json").write_text('{"format_version": 1, "rew')
    with pytest.raises(DuraxError, match=r"rewinds\.json is damaged"):
        Job(tmp_path).restore()
    (run / "rewinds.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        Job(tmp_path).restore()
