"""Brings batches to the devices, ahead of the step that needs them."""

import collections
import threading
from concurrent.futures import Future, wait

import jax
import numpy as np
from jax.sharding import Mesh

from durax import background, storage
from durax.data.batch import Batch
from durax.data.datasets import Dataset
from durax.parallel.mesh import BatchShape
from durax.parallel.sharding import stored_array

# Small batches are read many at a time: a read holds the GIL about as long for 1 row as for 100.
_TOKENS_A_READ = 1 << 15
_MOST_BATCHES_A_READ = 16
_READS_AHEAD = 2


def batch_template(mesh: Mesh, shape: BatchShape) -> Batch:
    return Batch(*[stored_array(mesh, (None, "batch", "length"), shape, np.int32)] * 4)


class DeviceBatches:
    """Endless global `[microbatches, rows, length]` batches, from row `start` on.

    With `reuse`, every batch is the run's first, wherever the run resumed. With fewer
    `rows_per_step` than the shape has room for, the last places of each batch are padding.
    """

    def __init__(
        self,
        data: Dataset,
        start: int,
        shape: BatchShape,
        sharding: jax.sharding.Sharding,
        reuse: bool = False,
        rows_per_step: int | None = None,
    ) -> None:
        self._data, self._shape, self._sharding, self._reuse = data, shape, sharding, reuse
        self._next_row = 0 if reuse else start
        self._rows_per_step = rows_per_step or shape.capacity
        self._grid = np.arange(shape.capacity).reshape(shape.microbatches, shape.rows)
        pieces = sharding.addressable_devices_indices_map(tuple(shape)).values()
        self._own_rows = np.unique([self._grid[piece[:2]] for piece in pieces if piece])
        fitting = _TOKENS_A_READ // (len(self._own_rows) * shape.length)
        self._batches_a_read = 1 if reuse else min(max(fitting, 1), _MOST_BATCHES_A_READ)
        self._closed = threading.Event()
        self._threads = background.Pool("loader", _READS_AHEAD)
        self._ready: collections.deque[Batch] = collections.deque()
        self._reads = collections.deque(
            self._start_read() for _ in range(1 if reuse else _READS_AHEAD)
        )

    def __iter__(self) -> "DeviceBatches":
        return self

    def __next__(self) -> Batch:
        if not self._ready:
            # A read that failed stays first in line, so that no later call skips its rows.
            self._ready.extend(self._reads[0].result())
            if not self._reuse:
                self._reads.popleft()
                self._reads.append(self._start_read())
        return self._ready.popleft()

    def wait(self, seconds: float) -> bool:
        """Whether `next` would return or raise at once, after waiting this long for that."""
        return bool(self._ready or wait([self._reads[0]], seconds).done)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start_read(self) -> Future[list[Batch]]:
        starts = self._next_row + self._rows_per_step * np.arange(self._batches_a_read)
        self._next_row += self._rows_per_step * self._batches_a_read
        return self._threads.submit(self._read, starts)

    def _read(self, starts: np.ndarray) -> list[Batch]:
        numbers = starts[:, None] + self._own_rows
        numbers[:, self._own_rows >= self._rows_per_step] = -1
        with storage.retry_limit(give_up=self._closed):
            rows = self._data.take(numbers.ravel())
        by_batch = zip(*(np.split(field, len(starts)) for field in rows), strict=True)
        if self._sharding.is_fully_addressable:
            whole = [Batch(*(field.reshape(self._shape) for field in own)) for own in by_batch]
            return jax.device_put(whole, self._sharding)
        return [Batch(*map(self._from_own_rows, own)) for own in by_batch]

    def _from_own_rows(self, rows: np.ndarray) -> jax.Array:
        def piece(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            return rows[np.searchsorted(self._own_rows, self._grid[index[:2]]), index[2]]

        return jax.make_array_from_callback(tuple(self._shape), self._sharding, piece)
