"""What both back ends give their callers."""

import abc
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

Range = tuple[str, int, int]  # a location, the first byte and the size
Skip = Callable[[str], bool]
IsRecord = Callable[[bytes], bool]
ETAG = "etag:"  # begins a digest that changes with the content, but can't be computed from it
LOG_PART = "{}.part-{:06}"  # where a log goes on; so `cat LOG*` gives all of it


class FileInfo(NamedTuple):
    """A bucket knows a digest of the content. A disk knows when the file changed, and its inode."""

    location: str
    size: int
    digest: str = ""  # in Cloud Storage, the MD5 in base64, unless it was uploaded in pieces
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0  # 0 on a FUSE mount, which numbers the files anew at each mounting


class Appender(abc.ABC):
    """A file that grows, such as a log. It is not touched until the first append."""

    # How long to collect content between appends. If it isn't 0, an append waits for a network.
    interval = 0.0

    @abc.abstractmethod
    def append(self, content: bytes) -> None:
        """After a RetryableError, the same call is safe: a bucket won't add the content twice."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Make what was appended outlast this host. It never waits for a bucket."""

    @abc.abstractmethod
    def close(self) -> None: ...


def log_parts(backend: Any, location: str) -> list[str]:
    """The files of a log, in order. Only S3 adds parts, but a copy takes them anywhere."""
    folder, name = os.path.split(location)
    names = set(backend.names(folder or ".")) if backend.stat(LOG_PART.format(location, 1)) else ()
    numbers = itertools.takewhile(lambda n: LOG_PART.format(name, n) in names, itertools.count(1))
    return [location, *(LOG_PART.format(location, number) for number in numbers)]
