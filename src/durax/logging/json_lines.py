"""Files of one JSON object a line, which stay readable whenever their writer is killed."""

import contextlib
import json
import logging
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from durax import storage
from durax.logging.background import BackgroundQueue
from durax.logging.cloud_object import CloudObject
from durax.redaction import without_passwords
from durax.storage.mounts import store_open_file

logger = logging.getLogger(__name__)


class JsonLinesWriter:
    """Appends records from any thread. A storage fault raises RetryableError.

    An `optional` file never raises or blocks: if it is full or stuck, there is one warning.
    """

    def __init__(self, location: str, optional: bool = False) -> None:
        self._location, self._is_optional = str(storage.path(location)), optional
        self._file: CloudObject | _QueuedFile | _LocalFile
        if storage.is_remote(location):
            self._file = CloudObject(self._location)
        else:
            self._file = _QueuedFile(self._location) if optional else _LocalFile(self._location)

    def write(self, record: Mapping[str, Any]) -> None:
        line = to_json(record).encode() + b"\n"
        with self._writing():
            self._file.append(line)

    def hurry(self) -> Callable[[], None]:
        """For the moment of a save: start storing the lines so far for good, and don't wait.

        Returns a function that does wait, for a limited time, and never raises.
        """
        return self._file.hurry()

    def store(self) -> None:
        """Make a local file's lines outlast the host. It never raises, or waits for gs://."""
        if isinstance(self._file, _LocalFile):
            self._file.store()

    def on_their_way(self) -> list[dict[str, Any]]:
        """The records that a bucket has not confirmed yet."""
        lines = self._file.waiting() if isinstance(self._file, CloudObject) else []
        return [json.loads(line) for line in lines]

    def flush(self) -> None:
        with self._writing():
            self._file.flush()

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        if self._is_optional:
            return contextlib.suppress(Exception)  # its queue has given the warning
        return storage.retryable(f"write {self._location}")


def to_json(record: Mapping[str, Any]) -> str:
    return json.dumps(plain(record))


def plain(value: Any) -> Any:
    """The value in JSON's own types, with null for a non-finite number, and no URI's password."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return without_passwords(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist() if hasattr(value, "tolist") else str(value))


def read_json_lines(location: str) -> list[dict[str, Any]]:
    return list(iterate_json_lines(location))


def iterate_json_lines(location: str) -> Iterator[dict[str, Any]]:
    """The file's records, without its torn lines. A file that isn't there has none."""
    file = storage.path(location)
    with storage.retryable(f"read {file}"):
        if file.exists():
            with file.open("rb") as lines:
                yield from (record for line in lines if (record := _parse(line)) is not None)


def _parse(line: Any) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


class _QueuedFile:
    """Written by a thread of its own, since a pipe or a network mount may block for ever."""

    def __init__(self, location: str) -> None:
        self._file = file = _LocalFile(location)
        self._queue: BackgroundQueue[bytes] = BackgroundQueue(
            f"Writing {location}", lambda lines: file.append(b"".join(lines))
        )

    def append(self, line: bytes) -> None:
        self._queue.put(line)

    def hurry(self) -> Callable[[], None]:
        return lambda: None

    def flush(self) -> None:
        self._queue.flush()

    def close(self) -> None:
        if self._queue.close():  # else its thread still holds the file
            self._file.close()


class _LocalFile:
    """Unbuffered, so that a killed process loses no line. Untouched until the first append."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._file: BinaryIO | None = None
        self._lock = threading.RLock()  # a signal handler may write in the middle of a write

    def append(self, line: bytes) -> None:
        with self._lock:
            try:
                file = self._file = self._file or self._open()
                while line:
                    line = line[file.write(line) :]
            except OSError:
                self.close()  # a full disk leaves half a line, which the next open removes
                raise

    def hurry(self) -> Callable[[], None]:
        return self.store

    def store(self) -> None:
        try:
            if file := self._file:
                store_open_file(file.fileno())
        except ValueError:  # another thread has just closed it
            pass
        except OSError as error:
            logger.warning("The last lines of %s may be lost: %s", self._location, error)
            # gcsfuse stores no more of an open file once another host has written to it.
            with contextlib.suppress(OSError):
                self.close()

    def flush(self) -> None:
        pass

    def close(self) -> None:
        with self._lock:
            file, self._file = self._file, None
            if file:
                file.close()

    def _open(self) -> BinaryIO:
        os.makedirs(os.path.dirname(self._location) or ".", exist_ok=True)
        if os.path.isfile(self._location) and os.path.getsize(self._location):
            _mend_last_line(self._location)
        return open(self._location, "ab", buffering=0)


def _mend_last_line(location: str) -> None:
    with open(location, "a+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(b"\n") + 1
            tail = content[start:]
        if _parse(tail) is not None:
            file.write(b"\n")
        elif tail:
            file.truncate(start)
