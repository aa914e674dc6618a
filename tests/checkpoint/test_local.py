import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from durax.errors import InputError, RetryableError
from tests.checkpoint.support import (
    Job,
    assert_same,
    file_size_limit,
    flip_bit,
    make_mesh,
    make_state,
    stalled_writes,
)
from tests.logging.waiting import wait_until


@pytest.fixture
def start(tmp_path):
    def start(now=0.0, **settings):
        local = {"local_checkpoint_directory": tmp_path / "local", "local_checkpoint_period": 2}
        return Job(tmp_path / "runs", now=now, **local | settings)

    return start


@pytest.fixture
def saved(start, tmp_path):
    """This host's folder, with steps 4 and 6. Step 3 is durable."""
    job = start(checkpoint_period=3)
    for step in range(1, 6):
        if reasons := job.checkpointer.reasons(step, (False, False), None):
            job.save(step, reasons)
    assert job.save(6, ["local"]) == []
    [folder] = tmp_path.glob("local/*/process_0")
    assert (job.names(), {path.name for path in folder.iterdir()}) == ({"3"}, {"4", "6"})
    return folder


def test_a_restart_takes_the_newest_step_of_either_tier(start, saved):
    job = start()
    restored = job.restore(make_mesh(8, 1))
    assert (restored.is_local, restored.progress) == (True, {"rows": 48})
    assert_same(restored.state, make_state(6))
    job.save(8, ["period", "local"])
    restored = start().restore()
    assert (restored.step, restored.is_local, restored.info.reasons) == (8, False, ("period",))


def test_damage_to_any_local_file_costs_only_that_step(start, saved):
    for path in [path for path in (saved / "6").rglob("*") if path.is_file()]:
        flip_bit(path)
        assert_same(start().restore().state, make_state(4))
        flip_bit(path)


def test_a_lost_folder_costs_only_the_steps_since_the_durable_save(start, saved, tmp_path):
    shutil.rmtree(tmp_path / "local")
    assert_same(start().restore().state, make_state(3))


def test_what_an_earlier_run_of_the_name_left_is_not_taken(start, saved, tmp_path):
    shutil.rmtree(tmp_path / "runs")
    job = start()
    assert (job.checkpointer.newest_manifest(), job.restore()) == (None, None)
    job.save(2, ["local"])
    assert start().restore().step == 2
    assert [path.name for path in saved.iterdir()] == ["2"]


def test_steps_that_a_job_on_other_hosts_has_abandoned_are_not_taken(start, saved, tmp_path):
    elsewhere = start(now=100.0, local_checkpoint_directory=tmp_path / "another host")
    elsewhere.restore()
    elsewhere.save(5)
    assert start().restore().step == 5


def test_a_rewind_voids_later_local_steps_also_on_a_host_that_was_away(start, saved, tmp_path):
    job = start()
    job.restore()
    assert job.checkpointer.rollback_steps() == [3, 4, 6]
    shutil.move(saved / "6", tmp_path / "away")
    job.checkpointer.rewind(4, (5, 6), "rollback")
    shutil.move(tmp_path / "away", saved / "6")
    assert job.restore().step == start().restore().step == 4
    job.save(6, ["local"], state=make_state(9))
    assert_same(start().restore().state, make_state(9))


def test_a_preemption_saves_locally_first_even_behind_a_stuck_save(start):
    job = start(checkpoint_timeout_seconds=60)
    with ThreadPoolExecutor() as pool, stalled_writes():
        job.start_save(1)
        last = pool.submit(job.save, 3, ["preemption"])
        wait_until(lambda: job.events("local_commit"))
        assert not job.events("commit")
    assert [info.step for info in last.result()] == [1, 3]


def test_a_durable_save_that_only_the_local_tier_finished_is_due_again(start, monkeypatch):
    monkeypatch.setattr("durax.checkpoint.store.write_share", lambda *_: open("/dev/full/x"))  # noqa: SIM115
    with pytest.raises(RetryableError):
        start().save(2, ["phase", "best", "local"], {"eval/avg_loss": 1.5})
    job = start()
    assert job.restore().is_local
    assert job.checkpointer.reasons(2, (False, False), None) == ["local", "phase", "best"]
    monkeypatch.undo()
    [info] = job.save(2, ["local"])
    assert (info.reasons, info.metrics) == (("phase", "best"), {"eval/avg_loss": 1.5})


def test_a_full_local_disk_only_warns(start, saved, caplog):
    job = start()
    job.restore()
    with file_size_limit(10_000):
        job.save(8, ["local"])
    assert "File too large" in job.events("local_failed")[0]["cause"]
    assert "going on without the local checkpoint of step 8" in caplog.text
    assert start().restore().step == 6


@pytest.mark.parametrize("reason", ["best", "backup", "phase"])
@pytest.mark.parametrize("later", ["local", "preemption"])
def test_no_local_save_overtakes_one_that_only_its_own_step_can_make(start, reason, later):
    job = start(checkpoint_timeout_seconds=60)
    with ThreadPoolExecutor() as pool, stalled_writes():
        job.start_save(1, [reason])
        last = pool.submit(job.save, 2, [later])
        time.sleep(0.3)
    last.result()
    commits = [event for event in job.emitted if event["event_type"].endswith("commit")]
    assert [event["step"] for event in commits[:2]] == [1, 2]


def test_the_local_folder_is_its_owners_alone(start, saved, monkeypatch):
    assert saved.parent.stat().st_mode & 0o777 == 0o700
    saved.parent.chmod(0o755)  # as an earlier release left it
    assert start().restore().step == 6 and saved.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: saved.stat().st_uid + 1)
    with pytest.raises(InputError, match=r"another user.*local_checkpoint_directory"):
        start().restore()
