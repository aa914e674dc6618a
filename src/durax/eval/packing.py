"""Requests packed into rows, each as a document of its own with the loss on its continuation."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from durax.data.batch import NO_LOSS, Batch
from durax.eval.requests import Request


class Window(NamedTuple):
    request: int
    tokens: np.ndarray
    scored: int  # how many of the last tokens count

    @property
    def size(self) -> int:
        return len(self.tokens) - 1


class PackedRequests:
    def __init__(self, requests: Sequence[Request], length: int) -> None:
        self.count, self._length = len(requests), length
        windows = [w for n, request in enumerate(requests) for w in _windows(n, request, length)]
        self._rows = _pack(windows, length)
        self.total_rows = len(self._rows)

    def places(self, numbers: np.ndarray) -> Iterator[tuple[Window, int, slice]]:
        """Each window in these rows, with its row's place among `numbers` and its columns."""
        for place, number in enumerate(numbers.tolist()):
            start = 0
            for window in self._rows[number] if number < self.total_rows else ():
                yield window, place, slice(start, start + window.size)
                start += window.size

    def take(self, numbers: np.ndarray) -> Batch:
        """These rows, as NumPy arrays `[len(numbers), length]`. Those past the end are padding."""
        batch = Batch(*np.zeros((len(Batch._fields), len(numbers), self._length), np.int32))
        for window, row, columns in self.places(numbers):
            batch.inputs[row, columns] = window.tokens[:-1]
            batch.targets[row, columns] = window.tokens[1:]
            batch.targets[row, columns.start : columns.stop - window.scored] = NO_LOSS
            batch.segment_ids[row, columns] = batch.segment_ids[row, columns.start - 1] + 1
            batch.positions[row, columns] = np.arange(window.size)
        return batch


def _windows(number: int, request: Request, length: int) -> Iterator[Window]:
    """A row's worth of the continuation at a time, after as much of what precedes it as fits."""
    tokens = np.concatenate(request, dtype=np.int32, casting="unsafe")
    for start in range(len(request.context), len(tokens), length):
        stop = min(start + length, len(tokens))
        yield Window(number, tokens[max(stop - length - 1, 0) : stop], stop - start)


def _pack(windows: list[Window], length: int) -> list[list[Window]]:
    """The longest first, each into the fullest row that has room for it."""
    rows: list[list[Window]] = []
    rooms: list[tuple[int, int]] = []  # (free columns, row), sorted
    for window in sorted(windows, key=lambda window: -window.size):
        tightest = bisect.bisect_left(rooms, (window.size, 0))
        if tightest < len(rooms):
            free, row = rooms.pop(tightest)
        else:
            free, row = length, len(rows)
            rows.append([])
        rows[row].append(window)
        bisect.insort(rooms, (free - window.size, row))
    return rows
