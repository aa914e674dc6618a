"""Finds documents among tokens with one small read, at any corpus size.

Rows are counted in pairs: an input token and its target, both of one document. A block of the
index covers 448 pairs: the count of documents before it, and a bit for each pair that opens one.
"""

import numpy as np

from durax.data.store.checksums import ChecksumWriter

BLOCK_PAIRS = 448
BLOCK = np.dtype([("documents", "<i8"), ("opens", "u1", BLOCK_PAIRS // 8)])
_BLOCKS_A_WRITE = 1 << 12


class IndexWriter:
    """Streams the index of a part.

    `gap` is 1 where each document has its own tokens, of which the last is no input; they must then
    number at least two. It is 0 where one separator both ends a document and opens the next.
    """

    def __init__(self, stream: ChecksumWriter, gap: int) -> None:
        self._stream, self._gap = stream, gap
        self._unwritten = np.zeros(0, np.int64)
        self._blocks = self._document = self._boundaries = 0

    def add(self, starts: np.ndarray) -> None:
        """The tokens at which more documents start. Document 0 may date from the part before."""
        if len(starts):
            boundaries = self._boundaries + np.cumsum(starts > 0)
            self._boundaries = int(boundaries[-1])
            self._document -= int(starts[0] == 0)
            self._unwritten = np.append(self._unwritten, starts - self._gap * boundaries)
            self._write_up_to(int(self._unwritten[-1]) // BLOCK_PAIRS)

    def finish(self, tokens: int) -> int:
        """Returns the part's count of pairs."""
        pairs = max(tokens - 1 - self._gap * self._boundaries, 0)
        self._unwritten = self._unwritten[self._unwritten < pairs]
        self._write_up_to(size(pairs) // BLOCK.itemsize)
        return pairs

    def _write_up_to(self, stop: int) -> None:
        while count := min(stop - self._blocks, _BLOCKS_A_WRITE):
            pairs = self._unwritten - self._blocks * BLOCK_PAIRS
            block, bit = np.divmod(pairs[pairs < count * BLOCK_PAIRS], BLOCK_PAIRS)
            index = np.zeros(count, BLOCK)
            np.bitwise_or.at(index["opens"], (block, bit // 8), (128 >> bit % 8).astype(np.uint8))
            index["documents"] = self._document + np.searchsorted(block, np.arange(count))
            self._stream.write(index.tobytes())
            self._unwritten = self._unwritten[len(block) :]
            self._blocks += count
            self._document += len(block)


def size(pairs: int) -> int:
    return -(-pairs // BLOCK_PAIRS) * BLOCK.itemsize


def decode(blocks: bytes) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of these blocks: whether it opens a document, and that document's number."""
    index = np.frombuffer(blocks, BLOCK)
    opens = np.unpackbits(index["opens"], axis=1)
    documents = opens.cumsum(axis=1, dtype=np.int32) + index["documents"][:, None].astype(np.int32)
    return opens.ravel(), documents.ravel()


def openings(blocks: bytes) -> np.ndarray:
    """The pairs that open a document."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(blocks, BLOCK)["opens"], axis=1))
