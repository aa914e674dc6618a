"""Counts equal hashes in bounded memory, by splitting them into partitions on disk."""

import collections
import dataclasses
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from durax import storage
from durax.data.formats.streams import Advance
from durax.data.workers import Engine
from durax.errors import RetryableError

DIGEST_BYTES = 16
# A document's digest, and the number of its source.
RECORD = np.dtype([("high", "<u8"), ("low", "<u8"), ("source", "<u4")])
RECORDS_IN_MEMORY = 1 << 18
_PARTITIONS = 64


class Records(NamedTuple):
    """Some of those in a file."""

    location: str
    start: int
    stop: int


class Copies(NamedTuple):
    """By the number of the source."""

    within: collections.Counter[int]  # documents that the source has had before
    across: collections.Counter[int]  # of its others, those that an earlier source has too


def count_copies(files: Sequence[Records], engine: Engine, scratch: str) -> Copies:
    total = Copies(collections.Counter(), collections.Counter())
    split: dict[str, list[Records]] = collections.defaultdict(list)

    def collect(result: tuple[Copies, dict[str, Records]]) -> None:
        total.within.update(result[0].within)
        total.across.update(result[0].across)
        for name, records in result[1].items():
            split[name].append(records)

    # Equal hashes are always in one partition. One that is too large is split by another byte.
    partitions, level = [list(files)], 0
    while partitions:
        jobs = []
        for number, partition in enumerate(partitions):
            batches = list(_batches(partition))
            jobs += [_Sort(batch, level, number, is_whole=len(batches) == 1) for batch in batches]
        engine(jobs, scratch, collect)
        partitions, level = list(split.values()), level + 1
        split.clear()
    return total


def _batches(partition: list[Records]) -> Iterator[list[Records]]:
    batch: list[Records] = []
    room = RECORDS_IN_MEMORY
    for location, start, stop in partition:
        while start < stop:
            if not room:
                yield batch
                batch, room = [], RECORDS_IN_MEMORY
            taken = min(stop - start, room)
            batch.append(Records(location, start, start + taken))
            start, room = start + taken, room - taken
    yield batch


@dataclasses.dataclass(frozen=True)
class _Sort:
    """Counts and drops a batch's copies. If it isn't its whole partition, the rest is split."""

    batch: list[Records]
    level: int
    partition: int
    is_whole: bool
    activity = "Sorting hashes"

    @property
    def size(self) -> int:
        return sum(stop - start for _, start, stop in self.batch) * RECORD.itemsize

    def run(self, scratch: str, advance: Advance, cores: int) -> tuple[Copies, dict[str, Records]]:
        width = RECORD.itemsize
        ranges = [(file, start * width, (stop - start) * width) for file, start, stop in self.batch]
        content = b"".join(filter(None, storage.read_ranges(ranges)))
        if len(content) < self.size:
            problem = f"some of what the workers wrote is not in {scratch}"
            raise RetryableError(f"{problem}. They all have to share data_cache_dir.")
        records = np.frombuffer(content, RECORD)
        parts = np.frombuffer(content, np.uint8)[self.level % DIGEST_BYTES :: width] % _PARTITIONS
        order = np.lexsort((records["source"], records["low"], records["high"], parts))
        records, parts = records[order], parts[order]

        is_same_text, is_copy = np.zeros((2, len(records)), bool)
        is_same_text[1:] = (np.diff(records["high"]) == 0) & (np.diff(records["low"]) == 0)
        is_copy[1:] = is_same_text[1:] & (np.diff(records["source"]) == 0)
        within = collections.Counter(records["source"][is_copy].tolist())
        if self.is_whole:
            across = collections.Counter(records["source"][is_same_text & ~is_copy].tolist())
            return Copies(within, across), {}
        location = f"{scratch}/{uuid.uuid4().hex}"
        storage.write_atomically(location, records[~is_copy].tobytes())
        edges = np.searchsorted(parts[~is_copy], np.arange(_PARTITIONS + 1)).tolist()
        return Copies(within, collections.Counter()), {
            f"{self.partition}/{part}": Records(location, edges[part], edges[part + 1])
            for part in np.unique(parts).tolist()
        }
