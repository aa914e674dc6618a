"""Whether every process can write, commit and read back as a checkpoint will."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from durax import storage
from durax.checkpoint.folder import CheckpointFolder
from durax.config.config import absolute
from durax.doctor import Check
from durax.errors import DuraxError
from durax.parallel import hosts

_BYTES_A_PROCESS = 2**24


def write_and_read(base_output_directory: str) -> Check:
    base = absolute(base_output_directory)
    missing = _missing_folders(base)
    # This also waits until every process has seen which folders were missing.
    names = hosts.gather("doctor", f"doctor-{uuid.uuid4().hex}")
    scratch = f"{base}/{names[0]}"
    try:
        hosts.together("doctor: storage", lambda: storage.make_folder(base))
        hosts.on_leader("doctor: storage", lambda: storage.check_bucket(base))
        try:
            detail = _round_trip(CheckpointFolder(scratch), len(names))
        finally:
            # The first process clears a shared folder, and the others what only they can see.
            hosts.on_leader("doctor: storage", lambda: storage.remove_folder(scratch))
            hosts.together("doctor: storage", lambda: storage.remove_folder(scratch))
        return Check("storage", True, f"{base}: {detail}")
    except DuraxError as error:
        return Check("storage", False, str(error))
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):  # another process removed it, or a run now uses it
                folder.rmdir()


def deleted_checkpoints(base_output_directory: str) -> Iterator[Check]:
    """Whether a bucket goes on billing them, which soon costs more than all that a run keeps."""
    if storage.local_path(base_output_directory):
        return
    name = "deleted checkpoints"
    try:
        why = hosts.on_leader(name, lambda: storage.why_deleted_files_stay(base_output_directory))
    except DuraxError as error:  # an account that may write often may not read the settings
        yield Check(name, True, f"not checked: {error}")
    else:
        yield Check(name, not why, f"are still billed: {why}" if why else "are not billed")


def _round_trip(checkpoints: CheckpointFolder, processes: int) -> str:
    folder = checkpoints.path(0)
    own, neighbour = hosts.index(), (hosts.index() + 1) % processes

    @storage.retryable(f"write in {folder}")
    def begin() -> str:
        return checkpoints.begin(0)

    def write() -> float:
        content, started = _content(own), time.perf_counter()
        storage.write_atomically(f"{draft}/{own}", content)
        return time.perf_counter() - started

    @storage.retryable(f"commit {folder}")
    def commit() -> float:
        started = time.perf_counter()
        checkpoints.commit(0, draft)
        return time.perf_counter() - started

    def read() -> float:
        started = time.perf_counter()
        content = storage.read_or_none(f"{folder}/{neighbour}")
        seconds = time.perf_counter() - started
        if content is None:
            raise DuraxError(f"process {neighbour}'s file isn't in {folder}: all must share it")
        if content != _content(neighbour):
            raise DuraxError(f"{folder}/{neighbour} reads back with other bytes than were written")
        return seconds

    draft = hosts.on_leader("doctor: storage", begin)
    writing = max(hosts.together("doctor: storage", write))
    committing = hosts.on_leader("doctor: storage", commit)
    reading = max(hosts.together("doctor: storage", read))
    megabytes = _BYTES_A_PROCESS / 1e6
    return (
        f"the slowest process writes {megabytes / writing:,.0f} MB/s and reads "
        f"{megabytes / reading:,.0f} MB/s; a commit takes {committing:.2g} s"
    )


def _content(rank: int) -> bytes:
    return np.random.default_rng(rank).bytes(_BYTES_A_PROCESS)


def _missing_folders(location: str) -> list[Path]:
    """The innermost first. A bucket has no folders."""
    folders = [] if "://" in location else [Path(location), *Path(location).parents]
    return [folder for folder in folders if not os.path.lexists(folder)]
