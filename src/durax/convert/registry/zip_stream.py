"""A zip archive that is made as it is read, and so needs no room on a disk."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from durax import storage

_PIECE_BYTES = 8 * 2**20


class ZipStream(io.RawIOBase):
    """Can be read once, from start to end. It seeks only so that a client can learn its length."""

    def __init__(self, folder: str, sizes: Mapping[str, int]) -> None:
        # Nothing is compressed, so files of zeros make an archive of the same length.
        self._length = sum(map(len, _archive(sizes, lambda name: _zeros(sizes[name]))))
        self._pieces = _archive(sizes, lambda name: _read(f"{folder}/{name}"))
        self._waiting = bytearray()
        self._position = self._bytes_given = 0

    def __len__(self) -> int:
        return self._length

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position != self._bytes_given:
            raise io.UnsupportedOperation("this archive can be read only once, in order")
        while len(self._waiting) < len(buffer) and (piece := next(self._pieces, None)) is not None:
            self._waiting += piece
        count = min(len(buffer), len(self._waiting))
        buffer[:count] = self._waiting[:count]
        del self._waiting[:count]
        self._position = self._bytes_given = self._position + count
        return count


class _Sink:
    """Without `seek`, it makes zipfile write each byte once and in order."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._written.append(data)
        return len(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def take(self) -> list[bytes]:
        written, self._written = self._written, []
        return written


def _archive(names: Iterable[str], content: Callable[[str], Iterable[bytes]]) -> Iterator[bytes]:
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for name in names:
            with archive.open(name, "w", force_zip64=True) as member:
                for piece in content(name):
                    member.write(piece)
                    yield from sink.take()
    yield from sink.take()


def _read(path: str) -> Iterator[bytes]:
    with storage.path(path).open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _zeros(size: int) -> Iterator[bytes]:
    return (bytes(min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES))
