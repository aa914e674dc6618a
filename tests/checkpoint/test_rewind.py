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
    flip_bit,
    killed_after,
    largest_file,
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
    assert job.checkpointer.rollback_steps() == [1, 2, 3]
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


@pytest.mark.parametrize("start", [0, 50])
def test_a_rollback_to_the_start_needs_no_checkpoint(tmp_path, start):
    job = Job(tmp_path)
    events = EventLog(job.config.run_dir, "default", job.config.logging, 0)
    for saves_first in (False, True):
        if saves_first:
            job.save(start + 2)
            events.emit("commit", start + 2)
        job.checkpointer.rewind(start, (start + 1, start + 3), "rollback")
        assert job.restore() is None and Job(tmp_path).restore() is None
    events.close()
    assert job.names() == {f"{start + 2}.rewound"}


@pytest.fixture
def with_weights_set(tmp_path):
    """Step 4 was trained and proved good. Then other weights took its place, twice."""
    job = Job(tmp_path, max_num_checkpoints_to_keep=1)
    job.save(4)
    job.checkpointer.mark_good(4)
    for seed in (7, 8):
        job.save(4, ["completion", "set_params"], state=make_state(seed))
    assert job.names() == {"4", "4.superseded"}
    return job


def test_what_set_params_replaced_stays_until_a_later_step_is_good(with_weights_set):
    job = with_weights_set
    job.checkpointer.mark_good(4)
    job.save(5)
    assert job.names() == {"4", "4.superseded", "5"}
    job.checkpointer.mark_good(5)
    job.checkpointer.close()
    assert job.names() == {"5"}


def test_a_rollback_keeps_weights_that_were_set_and_a_rewind_undoes_them(
    with_weights_set, tmp_path
):
    with_weights_set.checkpointer.rewind(4, (5, 6), "rollback")
    assert_same(with_weights_set.restore().state, make_state(8))
    for _ in range(2):
        rewind(tmp_path, "--to 4")
        assert_same(Job(tmp_path).restore().state, make_state(4))
    assert Job(tmp_path).names() == {"4", "4.rewound"}


def test_a_rewind_past_weights_that_were_set_leaves_neither(with_weights_set, tmp_path):
    rewind(tmp_path, "--to 0")
    assert Job(tmp_path).restore() is None
    assert Job(tmp_path).names() == {"4.rewound", "4.rewound-2"}


def test_what_set_params_replaced_stands_in_for_damage(with_weights_set, tmp_path):
    flip_bit(largest_file(tmp_path / "default/checkpoints/4"))
    assert_same(Job(tmp_path).restore().state, make_state(4))


def test_a_kill_while_weights_that_were_set_are_saved_loses_nothing(tmp_path):
    saved_run(tmp_path / "original", 4)
    for changes in itertools.count():
        folder, has_ended = shutil.copytree(tmp_path / "original", tmp_path / str(changes)), False
        with killed_after(changes):
            has_ended = bool(Job(folder).save(4, ["set_params"], state=make_state(7)))
        rewind(folder, "--to 4")
        assert_same(Job(folder).restore().state, make_state(4))
        if has_ended:
            break
    assert changes >= 3
