"""Appends to a gs:// object, which Cloud Storage itself only knows how to replace."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from durax import storage
from durax.logging.background import BackgroundQueue
from durax.storage import patience

# A bucket keeps and bills each replaced version for a while (soft delete is on by default), so
# the larger the object, the more rarely it is extended.
SHORTEST_INTERVAL_SECONDS, LONGEST_INTERVAL_SECONDS = 2.0, 60.0
BYTES_PER_INTERVAL_SECOND = 100_000
WRITE_LIMIT_SECONDS = 1.0  # Cloud Storage allows one write a second to an object
FLUSH_SECONDS = 25.0  # time enough to give a stalled request up, and make it again


def _once() -> dict[str, Any]:
    # The queue tries again, from the first request, since it has to find out what has landed.
    return {"retry": None, "timeout": patience.SECONDS_OF_SILENCE}


class CloudObject:
    """New lines go up as a small object, which the server joins on, so each byte is sent once."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._batch_id = uuid.uuid4().hex
        self._last_write = -WRITE_LIMIT_SECONDS
        self._ends_in_newline = False
        self._queue: BackgroundQueue[bytes] = BackgroundQueue(
            f"Writing {location}",
            self._upload,
            capacity=200_000,
            batch_size=20_000,
            interval=SHORTEST_INTERVAL_SECONDS,
            should_retry=lambda error: True,
        )

    def append(self, line: bytes) -> None:
        self._require(self._queue.put(line))

    def waiting(self) -> list[bytes]:
        return self._queue.waiting()

    def hurry(self) -> Callable[[], None]:
        wait = self._queue.hurry()
        return lambda: wait(FLUSH_SECONDS)

    def flush(self) -> None:
        self._require(self._queue.flush(FLUSH_SECONDS))

    def close(self) -> None:
        self._require(self._queue.close(FLUSH_SECONDS))

    def _require(self, succeeded: bool) -> None:
        if not succeeded and self._queue.exit_deadline is None:  # a signal keeps its exit code
            raise self._queue.error or TimeoutError("Cloud Storage isn't answering")

    @functools.cached_property
    def _address(self) -> tuple[Any, str]:
        return storage.open_bucket(self._location)

    def _upload(self, lines: list[bytes]) -> None:
        bucket, name = self._address
        time.sleep(max(0.0, self._last_write + WRITE_LIMIT_SECONDS - time.monotonic()))
        existing = bucket.get_blob(name, **_once())
        # An attempt whose reply was lost may have landed, and then the object carries its id.
        if existing is None or (existing.metadata or {}).get("batch") != self._batch_id:
            try:
                self._extend(existing, b"".join(lines))
            finally:
                self._last_write = time.monotonic()
        self._batch_id, self._ends_in_newline = uuid.uuid4().hex, True
        interval = (existing.size if existing else 0) / BYTES_PER_INTERVAL_SECOND
        self._queue.interval = min(
            max(interval, SHORTEST_INTERVAL_SECONDS), LONGEST_INTERVAL_SECONDS
        )

    def _extend(self, existing: Any, content: bytes) -> None:
        bucket, name = self._address
        target = bucket.blob(name)
        target.metadata, target.content_type = {"batch": self._batch_id}, "text/plain"
        if existing is None or not existing.size:
            generation = existing.generation if existing else 0
            target.upload_from_string(content, if_generation_match=generation, **_once())
            return
        if not self._ends_in_newline:
            last_byte = bucket.blob(name).download_as_bytes(
                start=existing.size - 1, checksum=None, **_once()
            )
            content = content if last_byte == b"\n" else b"\n" + content
        part = bucket.blob(f"{name}.{self._batch_id}.part")
        part.upload_from_string(content, **_once())
        try:
            target.compose([existing, part], if_generation_match=existing.generation, **_once())
        finally:
            with contextlib.suppress(Exception):  # a stray part harms nothing
                part.delete(**_once())
