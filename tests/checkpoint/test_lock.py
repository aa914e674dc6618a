import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from durax.checkpoint import lock as locks
from durax.checkpoint.lock import RunLock
from durax.errors import DuraxError, InputError, RetryableError
from tests.checkpoint.support import Job, assert_same, make_state, stalled_writes
from tests.logging.waiting import wait_until

# It forks, as a data loader in a callback would, and the child outlives it.
HOLDER = """
import os, sys
from durax.checkpoint import lock as locks
locks._SECONDS_BETWEEN_LOOKS = 0.05
lock = locks.RunLock(sys.argv[1])
lock.acquire()
if os.fork() == 0:
    print("locked", flush=True)
    sys.stdin.read()
else:
    os.read(int(sys.argv[2]), 1)
    lock.check()
"""


@pytest.fixture
def holder(tmp_path):
    """A process that holds the lock, and checks it once `go_on` is called."""
    reader, writer = os.pipe()
    command = [sys.executable, "-c", HOLDER, tmp_path, str(reader)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, pass_fds=[reader], **pipes) as process:
        assert process.stdout.readline() == b"locked\n"
        process.go_on = lambda: os.write(writer, b".")
        yield process
        process.kill()
    os.close(reader)
    os.close(writer)


def test_a_live_job_blocks_another_and_a_killed_one_does_not(tmp_path, holder):
    with pytest.raises(InputError, match=rf"another job \(process {holder.pid} on "):
        RunLock(str(tmp_path)).acquire()
    holder.kill()
    holder.wait()
    RunLock(str(tmp_path)).acquire()


def test_a_frozen_job_is_displaced_and_stops_when_it_wakes(tmp_path, holder, monkeypatch):
    monkeypatch.setattr(locks, "_LOOKS_MISSED_BY_A_FROZEN_JOB", 5)
    holder.send_signal(signal.SIGSTOP)
    with pytest.raises(InputError, match="another job"):
        RunLock(str(tmp_path)).acquire(take_over=False)
    (restart := RunLock(str(tmp_path))).acquire()
    holder.go_on()
    holder.send_signal(signal.SIGCONT)
    assert b"a newer job" in holder.communicate()[1]
    restart.confirm()


def test_a_job_whose_folder_was_made_anew_commits_nothing_there(tmp_path):
    (lock := RunLock(f"{tmp_path}/default")).acquire()
    suspended = Job(tmp_path, lock)
    with stalled_writes():
        suspended.start_save(2)
        wait_until(suspended.names)
        shutil.rmtree(tmp_path / "default")
        (new_lock := RunLock(f"{tmp_path}/default")).acquire()
        Job(tmp_path, new_lock).checkpointer.newest_manifest()
    with pytest.raises(DuraxError, match=r"a newer job") as caught:
        suspended.checkpointer.wait()
    assert caught.value.exit_code == 1
    Job(tmp_path, new_lock).save(1)
    assert_same(Job(tmp_path, new_lock).restore().state, make_state(1))
    assert suspended.names() == {"1"}


def test_two_trainers_of_one_process_take_turns(tmp_path):
    first, second = RunLock(str(tmp_path)), RunLock(str(tmp_path))
    first.acquire()
    with pytest.raises(InputError, match="another job"):
        second.acquire()
    first.release()
    second.acquire()


def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [no_locks, lambda *_: None], ids=["none", "gcsfuse"])
def test_without_locks_across_hosts_the_older_job_stops(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    older, newer = RunLock(str(tmp_path)), RunLock(str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-12")
    older.acquire()
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-1")
    with pytest.raises(InputError, match="another job"):
        newer.acquire(take_over=False)
    newer.acquire()
    newer.confirm()
    with pytest.raises(DuraxError, match="a newer job"):
        older.confirm()


def test_a_name_that_the_mount_refused_is_written_again(tmp_path, monkeypatch, full_retries):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    older, newer = RunLock(str(tmp_path)), RunLock(str(tmp_path))
    older.acquire()
    older_name, store = (tmp_path / ".lock").read_bytes(), locks.sync_open_file

    def refuse_once(descriptor):
        monkeypatch.setattr(locks, "sync_open_file", store)
        (tmp_path / ".lock").write_bytes(older_name)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(locks, "sync_open_file", refuse_once)
    newer.acquire()
    newer.confirm()
    assert (tmp_path / ".lock").read_bytes() != older_name


@pytest.mark.parametrize("flock", [fcntl.flock, no_locks], ids=["locks", "none"])
def test_a_launchers_next_attempt_takes_over_at_once_and_for_good(tmp_path, monkeypatch, flock):
    def attempt(name):
        monkeypatch.setenv("DURAX_ATTEMPT", name)
        (lock := RunLock(str(tmp_path))).acquire()
        return lock

    monkeypatch.setattr(fcntl, "flock", flock)
    ninth = attempt("launch.9")
    # Any wait for the holder, which is alive, would now outlast the test.
    monkeypatch.setattr(locks, "_SECONDS_BETWEEN_LOOKS", 10**6)
    tenth = attempt("launch.10")
    with pytest.raises(RetryableError, match="a newer job"):
        ninth.confirm()
    with pytest.raises(InputError, match=r"another job .*attempt launch\.10"):
        attempt("launch.8")
    tenth.confirm()


def test_another_launch_is_refused_like_any_job(tmp_path, monkeypatch):
    monkeypatch.setenv("DURAX_ATTEMPT", "one.1")
    (first := RunLock(str(tmp_path))).acquire()
    monkeypatch.setenv("DURAX_ATTEMPT", "other.2")
    with pytest.raises(InputError, match="another job"):
        RunLock(str(tmp_path)).acquire()
    first.confirm()
