"""Checksums with which any range of a file is checked as it is read.

Beside the file lies its running CRC-32 at the start, after each block and at the end. So a range of
whole blocks is checked by carrying on from the value before it to the value after it.
"""

import zlib
from typing import IO

import numpy as np

BLOCK_BYTES = 2048
SUM_BYTES = 4


class ChecksumWriter:
    """Passes bytes on to a stream, if there is one, and keeps their checksums."""

    def __init__(self, stream: IO[bytes] | None) -> None:
        self._stream = stream
        self._sums, self._running, self._in_block = [0], 0, 0

    def write(self, content: bytes) -> None:
        if self._stream:
            self._stream.write(content)
        rest = memoryview(content)
        while rest:
            block, rest = rest[: BLOCK_BYTES - self._in_block], rest[BLOCK_BYTES - self._in_block :]
            self._running = zlib.crc32(block, self._running)
            self._in_block = (self._in_block + len(block)) % BLOCK_BYTES
            if not self._in_block:
                self._sums.append(self._running)

    def sums(self) -> bytes:
        return np.array(self._sums + [self._running] * bool(self._in_block), "<u4").tobytes()


def size_of_sums(size: int) -> int:
    return (1 + -(-size // BLOCK_BYTES)) * SUM_BYTES


def is_intact(blocks: bytes, sums: bytes) -> bool:
    """`sums` runs from the value before these blocks to the value after them."""
    before, after = sums[:SUM_BYTES], sums[-SUM_BYTES:]
    return zlib.crc32(blocks, int.from_bytes(before, "little")) == int.from_bytes(after, "little")


def sealed(content: bytes) -> bytes:
    """For a file that is read whole: its content, then its CRC-32."""
    return content + zlib.crc32(content).to_bytes(SUM_BYTES, "little")


def is_sealed(content: bytes) -> bool:
    body, seal = memoryview(content)[:-SUM_BYTES], content[-SUM_BYTES:]
    return bool(body) and zlib.crc32(body) == int.from_bytes(seal, "little")
