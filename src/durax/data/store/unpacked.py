"""Where rows start when each document starts a new one.

Finding that takes the whole index, so it is done once for each row length and kept in the store:
a table for each shard, and one file that counts the rows of them all.
"""

import functools

import numpy as np

from durax import storage
from durax.data.corpus import Corpus
from durax.data.hosts import Hosts
from durax.data.store import document_index
from durax.data.store.catalog import load_if_intact, save_if_allowed
from durax.data.store.checksums import SUM_BYTES, ChecksumWriter
from durax.data.store.reader import Extent
from durax.errors import RetryableError

_EDGE = np.dtype("<i8")


class UnpackedRows:
    """A shard's table holds each row's first pair, and the end of its last."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self._corpus, self._length = corpus, length
        opens = corpus.catalog.parts["opens_shard"]
        self._first_parts = np.append(np.flatnonzero(opens), len(opens))
        self.shards = range(len(self._first_parts) - 1)
        name = f"{corpus.catalog.facts['shards']}.rows-{length}"
        self._counts_location = f"{corpus.cache_dir}/catalogs/{name}"

    @functools.cached_property
    def _row_edges(self) -> np.ndarray:
        counts = self.saved_counts()
        if counts is None:
            counts = np.array([self.count_rows(shard) for shard in self.shards], _EDGE)
            save_if_allowed(self._counts_location, counts.tobytes())
        return np.append(0, counts.cumsum())

    @property
    def count(self) -> int:
        return int(self._row_edges[-1])

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shards = np.searchsorted(self._row_edges, numbers, "right") - 1
        rows = numbers - self._row_edges[shards]
        extents = [self._extent(shard) for shard in shards.tolist()]
        unsaved, edges = self._corpus.unsaved_tables, np.zeros((len(numbers), 2), np.int64)
        stored = [at for at, extent in enumerate(extents) if extent.location not in unsaved]
        contents = self._corpus.reader.read(
            [extents[at] for at in stored],
            (rows[stored] * _EDGE.itemsize).tolist(),
            [2 * _EDGE.itemsize] * len(stored),
        )
        edges[stored] = np.frombuffer(b"".join(contents), _EDGE).reshape(-1, 2)
        for at in set(range(len(numbers))).difference(stored):
            edges[at] = unsaved[extents[at].location][rows[at] : rows[at] + 2]
        edges += self._corpus.part_edges[self._first_parts[shards]][:, None]
        return edges[:, 0], edges[:, 1]

    def saved_counts(self) -> np.ndarray | None:
        content = load_if_intact(self._counts_location)
        return None if content is None else np.frombuffer(content[:-SUM_BYTES], _EDGE)

    def count_rows(self, shard: int) -> int:
        """Write a shard's table if the store lacks it."""
        location = self._location(shard)
        if location in self._corpus.unsaved_tables:
            return len(self._corpus.unsaved_tables[location]) - 1
        if count := load_if_intact(f"{location}.count"):
            return int(count[:-SUM_BYTES])
        table = self._table(shard)
        try:
            self._save(shard, table)
        except RetryableError:  # a store that someone else filled may be read-only
            self._corpus.unsaved_tables[location] = table
        return len(table) - 1

    def _location(self, shard: int) -> str:
        folder = self._corpus.place(int(self._first_parts[shard])).folder
        return f"{folder.location}/rows-{self._length}"

    def _extent(self, shard: int) -> Extent:
        location = self._location(shard)
        size = int(self._row_edges[shard + 1] - self._row_edges[shard] + 1) * _EDGE.itemsize
        return Extent(
            location, 0, size, f"{location}.crc", lambda: self._save(shard, self._table(shard))
        )

    def _save(self, shard: int, table: np.ndarray) -> None:
        location, sink = self._location(shard), ChecksumWriter(None)
        sink.write(table.tobytes())
        storage.write_atomically(location, table.tobytes())
        storage.write_atomically(f"{location}.crc", sink.sums())
        save_if_allowed(f"{location}.count", b"%d" % (len(table) - 1))

    def _table(self, shard: int) -> np.ndarray:
        first, stop = self._first_parts[shard : shard + 2].tolist()
        edges = self._corpus.part_edges[first : stop + 1] - self._corpus.part_edges[first]
        openings = []
        for part in range(first, stop):
            extent = self._corpus.place(part).index
            [index] = self._corpus.reader.read([extent], [0], [extent.size])
            openings.append(edges[part - first] + document_index.openings(index))
        starts = np.concatenate(openings)
        rows = -(-np.diff(starts, append=edges[-1]) // self._length)
        within = np.arange(rows.sum()) - (rows.cumsum() - rows).repeat(rows)
        return np.append(starts.repeat(rows) + within * self._length, edges[-1]).astype(_EDGE)


def prepare_unpacked(corpora: list[Corpus], length: int, hosts: Hosts, split: str) -> None:
    """Have the hosts divide the work that each would otherwise do alone."""
    for number, corpus in enumerate(corpora):
        _prepare_together(UnpackedRows(corpus, length), hosts, f"{split} source {number}")


def _prepare_together(rows: UnpackedRows, hosts: Hosts, name: str) -> None:
    if all(hosts.together(f"find the rows of {name}", lambda: rows.saved_counts() is not None)):
        return
    own = rows.shards[hosts.rank :: hosts.size]
    hosts.together(f"cut the rows of {name}", lambda: sum(map(rows.count_rows, own)))
    hosts.together(f"count the rows of {name}", lambda: None if hosts.rank else rows.count)
