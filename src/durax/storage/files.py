"""What both back ends give their callers."""

import abc
from collections.abc import Callable
from typing import NamedTuple

Range = tuple[str, int, int]  # a location, the first byte and the size
Skip = Callable[[str], bool]
IsRecord = Callable[[bytes], bool]


class FileInfo(NamedTuple):
    """A bucket knows a digest of the content. A disk knows when the file changed, and its inode."""

    location: str
    size: int
    digest: str = ""  # the MD5 in base64, unless the object was uploaded in pieces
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
