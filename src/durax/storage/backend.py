"""What a kind of storage has to offer. The functions of `durax.storage` document the rest."""

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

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


class Backend(abc.ABC):
    """Its methods raise OSError for a fault, and are safe to repeat after one."""

    @abc.abstractmethod
    def stat(self, location: str) -> FileInfo | None: ...

    @abc.abstractmethod
    def is_folder(self, location: str) -> bool: ...

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abc.abstractmethod
    def sizes(self, folder: str) -> dict[str, int]: ...

    @abc.abstractmethod
    def glob(self, pattern: str, skip: Skip) -> Iterator[FileInfo]: ...

    @abc.abstractmethod
    def read(self, location: str) -> bytes | None: ...

    @abc.abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[tuple[Range, bytes | None]]: ...

    @abc.abstractmethod
    def open(self, location: str) -> IO[bytes] | None: ...

    @abc.abstractmethod
    def write(self, location: str, source: IO[bytes]) -> None: ...

    @abc.abstractmethod
    def writing(self, location: str) -> AbstractContextManager[IO[bytes]]: ...

    @abc.abstractmethod
    def appender(self, location: str, is_record: IsRecord | None) -> Appender: ...

    @abc.abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def move_file(self, source: str, target: str) -> None: ...

    @abc.abstractmethod
    def remove(self, location: str) -> None: ...

    @abc.abstractmethod
    def remove_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def tensorstore_spec(self, folder: str) -> dict[str, Any]: ...
