"""Reads a local checkpoint into any sharding.

It is in pieces, one for each process that saved it. A piece has the chunks that were on that
process's devices, so several pieces may have the same chunk, and a shard may span pieces.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from durax.checkpoint import store
from durax.checkpoint.manifest import Manifest
from durax.errors import DamageError

Box = Sequence[Sequence[int]]  # a part of an array: the start and the stop on each axis


class Piece(Hashable, Protocol):
    def chunks(self) -> dict[str, list[Box]]:
        """Those that it has of each array."""

    def read(self, name: str, box: Box) -> np.ndarray: ...


class PieceOnDisk:
    def __init__(self, folder: str, names: Iterable[str]) -> None:
        self._arrays = functools.cache(lambda: store.open_arrays(folder, names))

    def chunks(self) -> dict[str, list[Box]]:
        return {name: _chunks_of(array) for name, array in self._arrays().items()}

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._arrays()[name][tuple(slice(*axis) for axis in box)].read().result()


def _chunks_of(array: Any) -> list[Box]:
    # Zarr's key for a chunk is c/I/J, by its place in the grid.
    keys = [key for key in array.kvstore.list().result() if key != b"zarr.json"]
    cells = [map(int, key.split(b"/")[1:]) for key in keys]
    shape = array.chunk_layout.read_chunk.shape or ()
    return [[(i * n, i * n + n) for i, n in zip(cell, shape, strict=True)] for cell in cells]


class PieceReader:
    """A piece is only asked for what those before it lack."""

    def __init__(self, pieces: Sequence[Piece], manifest: Manifest) -> None:
        self._pieces, self._arrays = pieces, manifest.arrays
        self._chunks_in = functools.cache(lambda piece: piece.chunks())

    def read(self, name: str, region: Sequence[slice]) -> np.ndarray:
        wanted = [(axis.start, axis.stop) for axis in region]
        sources = self._sources(name, wanted)
        if len(pieces := set(sources.values())) == 1:
            return pieces.pop().read(name, wanted)
        shard = np.empty(shape_of(wanted), self._arrays[name]["dtype"])
        for box, piece in sources.items():
            origin = [part[0] - whole[0] for part, whole in zip(box, wanted, strict=True)]
            shard[store.region(origin, shape_of(box))] = piece.read(name, box)
        return shard

    def _sources(self, name: str, wanted: Box) -> dict[Box, Piece]:
        sources: dict[Box, Piece] = {}
        for piece in self._pieces:
            for chunk in self._chunks_in(piece)[name]:
                axes = zip(chunk, wanted, strict=True)
                overlap = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in axes)
                if all(start < stop for start, stop in overlap):
                    sources.setdefault(overlap, piece)
            if sum(math.prod(shape_of(box)) for box in sources) == math.prod(shape_of(wanted)):
                return sources
        raise DamageError(f"no host has all of {name}")


def shape_of(box: Box) -> list[int]:
    return [stop - start for start, stop in box]
