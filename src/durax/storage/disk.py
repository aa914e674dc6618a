"""Local disks, network file systems and mounted buckets."""

import contextlib
import errno
import functools
import glob
import itertools
import mmap
import operator
import os
import re
import shutil
import stat
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from durax.background import parallel_map
from durax.errors import InputError
from durax.storage.files import Appender, FileInfo, IsRecord, Range, Skip, log_parts
from durax.storage.retries import retryable

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")  # what a kill leaves of an atomic write
_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
_MOUNT_TABLE = Path("/proc/self/mountinfo")


class Disk:
    def stat(self, location: str) -> FileInfo | None:
        try:
            status = os.stat(location)
        except _MISSING:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        inode = 0 if _is_fuse(status.st_dev) else status.st_ino
        return FileInfo(location, status.st_size, "", status.st_mtime_ns, status.st_ctime_ns, inode)

    def is_folder(self, location: str) -> bool:
        return Path(location).is_dir()

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except _MISSING:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        files = filter(None, map(self.stat, _files_in(folder)))
        return {os.path.relpath(file.location, folder): file.size for file in files}

    def glob(self, pattern: str, skip: Skip) -> Iterator[FileInfo]:
        # The folders that exist are taken literally, even with brackets in their names.
        literal = pattern
        while literal and not os.path.lexists(literal):
            literal = os.path.dirname(literal)
        for match in glob.iglob(glob.escape(literal) + pattern[len(literal) :], recursive=True):
            yield from self._files_at(match.rstrip("/") or "/", skip)

    def _files_at(self, location: str, skip: Skip) -> Iterator[FileInfo]:
        if os.path.isdir(location):
            for name in () if skip(f"{location}/") else os.listdir(location):
                yield from self._files_at(os.path.join(location, name), skip)
        elif not skip(location):
            file = self.stat(location)
            if file is None or not os.access(location, os.R_OK):
                raise InputError(f"{location} is not a file that this user can read.")
            yield file

    def read(self, location: str) -> bytes | None:
        try:
            return Path(location).read_bytes()
        except _MISSING:
            return None

    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[tuple[Range, bytes | None]]:
        # Not mmap: a page fault holds the GIL, and a file that shrinks would kill the process.
        for location, parts in itertools.groupby(sorted(ranges), operator.itemgetter(0)):
            try:
                descriptor = os.open(location, os.O_RDONLY)
            except _MISSING:
                yield from ((part, None) for part in parts)
                continue
            try:
                yield from ((part, os.pread(descriptor, part[2], part[1])) for part in parts)
            finally:
                os.close(descriptor)

    def open(self, location: str) -> IO[bytes] | None:
        try:
            return open(location, "rb")
        except _MISSING:
            return None

    def write(self, location: str, source: IO[bytes]) -> None:
        with self.writing(location) as file:
            source.seek(0)
            shutil.copyfileobj(source, file)

    @contextlib.contextmanager
    def writing(self, location: str) -> Iterator[IO[bytes]]:
        draft = Path(location).parent / f".{uuid.uuid4().hex}.tmp"
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, location)
        finally:
            draft.unlink(missing_ok=True)

    def appender(self, location: str, is_record: IsRecord | None) -> Appender:
        return _FileAppender(location, is_record)

    def make_folder(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)

    def move_file(self, source: str, target: str) -> None:
        self.make_folder(os.path.dirname(target))
        shutil.move(source, target)

    def remove(self, location: str) -> None:
        Path(location).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        if os.path.islink(folder):  # what it points to is not ours to delete
            os.unlink(folder)
        elif os.path.isdir(folder):
            parallel_map(self.remove, _files_in(folder))  # each may wait for a network
            shutil.rmtree(folder)

    def tensorstore_spec(self, folder: str) -> dict[str, Any]:
        return {"driver": "file", "path": f"{folder}/"}


class _FileAppender(Appender):
    """Unbuffered, so that a killed process loses nothing."""

    def __init__(self, location: str, is_record: IsRecord | None) -> None:
        self._location, self._is_record = location, is_record
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()  # a signal handler may write in the middle of a write

    def append(self, content: bytes) -> None:
        with self._lock, self._closing_after_a_fault():
            file = self._file = self._file or self._open()
            while content:
                content = content[file.write(content) :]

    def sync(self) -> None:
        # Without the lock, which would hold up appends. So the file may be closed meanwhile.
        with self._closing_after_a_fault(), contextlib.suppress(ValueError):
            if file := self._file:
                sync_open_file(file.fileno())

    def close(self) -> None:
        with self._lock, retryable(f"write {self._location}"):
            file, self._file = self._file, None
            if file:
                file.close()

    @contextlib.contextmanager
    def _closing_after_a_fault(self) -> Iterator[None]:
        # A full disk leaves half a line, which the next open removes. And gcsfuse stores no more
        # of an open file once another host has written to it.
        with retryable(f"write {self._location}"):
            try:
                yield
            except OSError:
                self.close()
                raise

    def _open(self) -> IO[bytes]:
        Path(self._location).parent.mkdir(parents=True, exist_ok=True)
        location = log_parts(Disk(), self._location)[-1]
        if self._is_record and os.path.isfile(location) and os.path.getsize(location):
            _repair_last_line(location, self._is_record)
        return open(location, "ab", buffering=0)


def sync_open_file(descriptor: int) -> None:
    """Make what was written so far outlast this host, and show it to the others."""
    os.fsync(descriptor)
    os.close(os.dup(descriptor))  # gcsfuse 3 makes a new file's object only at a close


def sync_folder(folder: str) -> None:
    """Make a folder and everything in it outlast a loss of power."""
    parallel_map(_sync, [*_files_in(folder), *(parent for parent, _ in _walk(folder))])


def rename_folder(source: str, target: str) -> bool:
    """False if this file system can't."""
    try:
        os.rename(source, target)
    except OSError as error:
        # gcsfuse answers EMFILE for more objects than its rename-dir-limit, which may be 0.
        if error.errno in (errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    _sync(os.path.dirname(target))
    return True


def _repair_last_line(location: str, is_record: IsRecord) -> None:
    with open(location, "a+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(b"\n") + 1
            tail = content[start:]
        if tail and is_record(tail):
            file.write(b"\n")
        elif tail:
            file.truncate(start)


def _files_in(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, names in _walk(folder) for name in names]


def _walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    def fail(error: OSError) -> None:
        if not isinstance(error, _MISSING):
            raise error

    return ((parent, names) for parent, _, names in os.walk(folder, onerror=fail))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@functools.cache
def _is_fuse(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    lines = _MOUNT_TABLE.read_bytes().splitlines() if _MOUNT_TABLE.exists() else []
    return any(line.split()[2] == number and b" - fuse" in line for line in lines)
