"""gs:// through Google's own client. Only bulk array and token data goes through TensorStore."""

import io
import os
import re
from collections.abc import Iterator
from typing import Any, Self

from etils import epath

from durax import extras
from durax.errors import InputError
from durax.storage import patience
from durax.storage.gcs import _client

_LONGEST_PAUSE_SECONDS = 8.0
_READ_AHEAD_BYTES = 4 << 20


def open_bucket(location: epath.PathLike) -> tuple[Any, str]:
    """The bucket of a gs:// address in Google's own client, and the object's name in it."""
    from google.auth.exceptions import DefaultCredentialsError

    bucket, _, name = os.fspath(location).removeprefix("gs://").partition("/")
    try:
        return _client(os.getpid()).bucket(bucket), name
    except DefaultCredentialsError as error:
        raise InputError(f"{location} needs Google Cloud credentials. {error}") from None


def patiently() -> dict[str, Any]:
    """Arguments for any call of that client, with which it rides out stalls and throttling."""
    from google.cloud.storage.retry import DEFAULT_RETRY

    retry = DEFAULT_RETRY.with_delay(initial=0.25, maximum=_LONGEST_PAUSE_SECONDS)
    return {"timeout": patience.SECONDS_OF_SILENCE, "retry": retry.with_timeout(patience.seconds())}


def tensorstore_spec(location: str) -> dict[str, Any]:
    """A gs:// folder as a key-value store of TensorStore, with the same patience."""
    bucket, _, path = location.removeprefix("gs://").partition("/")
    seconds = patience.seconds()
    longest = min(_LONGEST_PAUSE_SECONDS, seconds / 4)
    retries = {
        # The pauses double, so the first four add up to about one of the longest.
        "max_retries": 3 + int(seconds / longest),
        "initial_delay": f"{longest / 16:f}s",
        "max_delay": f"{longest:f}s",
    }
    # Not a URL, in which a run name's %, ? or # would mean something.
    return {"driver": "gcs", "bucket": bucket, "path": f"{path}/", "gcs_request_retries": retries}


class CloudPath(epath.gpath.PosixGPath):
    """A gs:// path. epath's own would use gcsfs, a further client with its own timeouts."""

    def exists(self) -> bool:
        return self._find() is not None or self.is_dir()

    def is_dir(self) -> bool:
        bucket, name = open_bucket(self)
        return any(bucket.list_blobs(prefix=name and f"{name}/", max_results=1, **patiently()))

    def iterdir(self) -> Iterator[Self]:
        bucket, name = open_bucket(self)
        prefix = name and f"{name}/"
        listing = bucket.list_blobs(prefix=prefix, delimiter="/", **patiently())
        paths = {blob.name for blob in listing} | listing.prefixes  # complete after the iteration
        names = {path.removeprefix(prefix).partition("/")[0] for path in paths}
        return (self / name for name in sorted(names) if name)

    def stat(self) -> epath.stat_utils.StatResult:
        if blob := self._find():
            return epath.stat_utils.StatResult(False, blob.size, int(blob.updated.timestamp()))
        if self.is_dir():
            return epath.stat_utils.StatResult(True, 0, 0)
        raise FileNotFoundError(str(self))

    def read_bytes(self) -> bytes:
        return self.read_range(None, None)

    def read_range(self, first: int | None, last: int | None) -> bytes:
        from google.api_core.exceptions import NotFound

        try:
            return self._blob().download_as_bytes(start=first, end=last, **patiently())
        except NotFound:
            raise FileNotFoundError(str(self)) from None

    def write_bytes(self, data: bytes) -> int:
        self._blob().upload_from_string(bytes(data), "application/octet-stream", **patiently())
        return len(data)

    def open(self, mode: str = "r", **options: Any) -> Any:
        if mode not in ("r", "rb"):
            return self._blob().open(mode, ignore_flush=True, **patiently())
        stream = io.BufferedReader(_Ranges(self), _READ_AHEAD_BYTES)
        return stream if mode == "rb" else io.TextIOWrapper(stream, "utf-8")

    def unlink(self, missing_ok: bool = False) -> None:
        """A missing object is never an error: a retry finds it gone if only the reply was lost."""
        bucket, name = open_bucket(self)
        bucket.delete_blobs([bucket.blob(name)], on_error=lambda gone: None, **patiently())

    def _blob(self) -> Any:
        bucket, name = open_bucket(self)
        return bucket.blob(name)

    def _find(self) -> Any:
        bucket, name = open_bucket(self)
        return bucket.get_blob(name, **patiently()) if name else None


class _Ranges(io.RawIOBase):
    """An object, up to the size that it had when it was opened. A log may grow meanwhile."""

    def __init__(self, path: CloudPath) -> None:
        self._path, self._size, self._position = path, path.stat().length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        end = min(self._position + most, self._size)
        content = self._path.read_range(self._position, end - 1) if end > self._position else b""
        self._position += len(content)
        return content


def is_remote(location: epath.PathLike) -> bool:
    return os.fspath(location).startswith("gs://")


def path(location: epath.PathLike) -> epath.Path:
    """A local path or a gs:// address. Any other scheme is refused."""
    location = os.fspath(location)
    if re.match(r"gs://[^/]", location):
        extras.require("google.cloud.storage", "gcp", "gs://")
        return CloudPath(location)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", location):
        raise InputError(f"{location} is neither a local path nor a gs://BUCKET/... address.")
    return epath.Path(location)
