"""A corpus as numbered rows of one length, in the order of its files."""

import numpy as np

from durax.data.batch import NO_LOSS, Batch
from durax.data.corpus import Corpus
from durax.data.store import document_index
from durax.data.store.document_index import BLOCK, BLOCK_PAIRS
from durax.data.store.unpacked import UnpackedRows


class Rows:
    """Packed, the rows cut the corpus's pairs evenly. Otherwise each document starts a new one."""

    def __init__(self, corpus: Corpus, length: int, packing: bool) -> None:
        self._corpus, self._length, self._part_edges = corpus, length, corpus.part_edges
        self._unpacked = None if packing else UnpackedRows(corpus, length)
        self.pairs = int(self._part_edges[-1])
        self.count = self._unpacked.count if self._unpacked else -(-self.pairs // length)

    def read(self, numbers: np.ndarray) -> Batch:
        return self.read_spans(*self._spans(numbers))

    def files(self, numbers: np.ndarray) -> list[str]:
        """The file where each of these rows starts."""
        return self.files_at(self._spans(numbers)[0])

    def files_at(self, starts: np.ndarray) -> list[str]:
        return self._corpus.files_at(starts)

    def _spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._unpacked:
            return self._unpacked.spans(numbers)
        starts = numbers * self._length
        return starts, np.minimum(starts + self._length, self.pairs)

    def read_spans(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        """A row for each of these ranges of pairs, padded at its end."""
        columns = np.arange(self._length, dtype=np.int32)
        real = columns < (stops - starts)[:, None]
        inputs, targets, opens = np.zeros((3, *real.shape), np.int32)
        inputs[real], targets[real], opens[real] = self._read_pairs(starts, stops)
        opens[:, 0] = 1
        segment_ids = opens.cumsum(axis=1, dtype=np.int32) * real
        positions = (columns - np.maximum.accumulate(columns * opens, axis=1)) * real
        return Batch(inputs, targets, segment_ids, positions)

    def _read_pairs(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """Inputs, targets and document openings of these ranges, end to end."""
        # A range that crosses into other parts becomes one run in each.
        first_parts = np.searchsorted(self._part_edges, starts, "right") - 1
        crossed = np.searchsorted(self._part_edges, stops) - first_parts
        parts, edges = _ranges(first_parts, crossed), self._part_edges
        firsts = np.maximum(starts.repeat(crossed), edges[parts]) - edges[parts]
        counts = np.minimum(stops.repeat(crossed), edges[parts + 1]) - edges[parts] - firsts
        placed = [self._corpus.place(part) for part in parts.tolist()]

        first_blocks, skips = np.divmod(firsts, BLOCK_PAIRS)
        blocks = -(-(skips + counts) // BLOCK_PAIRS)
        index = self._corpus.reader.read(
            [p.index for p in placed],
            (first_blocks * BLOCK.itemsize).tolist(),
            (blocks * BLOCK.itemsize).tolist(),
        )
        wanted = _ranges(_offsets(blocks) * BLOCK_PAIRS + skips, counts)
        opens, documents = (field[wanted] for field in document_index.decode(b"".join(index)))

        # Each document before a pair has left one token that is no input.
        shifts = documents * self._corpus.catalog.parts["gap"][parts].repeat(counts)
        heads = _offsets(counts)
        first_tokens = firsts + shifts[heads]
        lengths = counts + 1 + shifts[heads + counts - 1] - shifts[heads]
        widths = np.array([p.dtype.itemsize for p in placed])
        contents = self._corpus.reader.read(
            [p.tokens for p in placed],
            (first_tokens * widths).tolist(),
            (lengths * widths).tolist(),
        )
        runs = [np.frombuffer(run, p.dtype) for run, p in zip(contents, placed, strict=True)]
        tokens = np.concatenate(runs, dtype=np.int32, casting="unsafe")
        places = _ranges(_offsets(lengths) - shifts[heads], counts) + shifts
        inputs, targets = tokens[places], tokens[1:][places]
        if self._corpus.total("conversations"):  # a prompt's token is stored as `~id`
            inputs, targets = np.maximum(inputs, ~inputs), np.maximum(targets, NO_LOSS)
        return inputs, targets, opens


def _offsets(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Every `arange(start, start + count)`, end to end."""
    return (starts - _offsets(counts)).repeat(counts) + np.arange(counts.sum())
