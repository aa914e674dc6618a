"""Prepares a data set's files with one download each.

Shards and checkpoints know a file by its MD5, as they do on a disk, and the Hub doesn't give that.
So one worker fetches a file, identifies it, prepares all its shards, and deletes it.
"""

import dataclasses
import json
import os
from typing import Any

from durax import background, storage
from durax.data import hub
from durax.data.corpus import load_if_intact, save_if_allowed
from durax.data.files import DataFile, digest_of, md5, with_digest
from durax.data.formats.streams import Advance
from durax.data.options import TokenizeOptions
from durax.data.shards import divide, plan_shards
from durax.data.sources import selection
from durax.data.store.checksums import SUM_BYTES
from durax.data.tokenizer import Tokenizer

_DOWNLOADS_AT_ONCE = 8


@dataclasses.dataclass(frozen=True)
class HubFiles:
    """One file, or the small ones that share a shard."""

    files: tuple[DataFile, ...]
    options: TokenizeOptions
    cache_dir: str
    activity = "Fetching and tokenizing"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def is_identified(self) -> bool:
        return all(self._recall(file) for file in self.files if file.hub_id)

    def is_prepared(self, tokenizer: Tokenizer) -> bool:
        if not self.is_identified():
            return False
        shards = plan_shards(self.identified(), self.options, self.cache_dir)
        return all(shard.prepared(tokenizer) for shard in shards)

    def run(self, tokenizer: Tokenizer, advance: Advance, cores: int) -> None:
        with hub.holding(file.location for file in self.files):
            for shard in plan_shards(self.identified(), self.options, self.cache_dir):
                if not shard.prepared(tokenizer):
                    shard.run(tokenizer, advance, cores)

    def identified(self) -> list[DataFile]:
        """The files with their digests and all that decides how they are read."""
        return background.parallel_map(self._identify, self.files, _DOWNLOADS_AT_ONCE)

    def _identify(self, file: DataFile) -> DataFile:
        if not file.hub_id:
            return with_digest(file, self.cache_dir)
        if file.format == "tokens":
            stored = selection.inspect(self._copied_to_store(file), self.options)
            return with_digest(stored, self.cache_dir)
        if known := self._recall(file):
            return known
        with hub.on_disk(file.location) as path:
            file = dataclasses.replace(selection.inspect(file, self.options), digest=md5(path))
        facts = [file.digest, file.columns, file.read_with]
        save_if_allowed(self._memo(file), json.dumps(facts).encode())
        return file

    def _recall(self, file: DataFile) -> DataFile | None:
        if file.format == "tokens":
            parts = filter(None, [*(file.pieces or [file]), file.index])
            return file if all(storage.stat(self._place(part)) for part in parts) else None
        if not (content := load_if_intact(self._memo(file))):
            return None
        digest, columns, read_with = json.loads(content[:-SUM_BYTES])
        columns = None if columns is None else tuple(columns)
        return dataclasses.replace(file, digest=digest, columns=columns, read_with=read_with)

    def _copied_to_store(self, file: DataFile) -> DataFile:
        """Training reads token files in place, so it needs them to stay."""
        if not (copy := storage.stat(self._place(file))):
            with hub.on_disk(file.location) as path:
                storage.copy(path, self._place(file))
            return self._copied_to_store(file)
        changes: dict[str, Any] = {"index": file.index and self._copied_to_store(file.index)}
        if file.pieces:
            pieces = tuple(map(self._copied_to_store, file.pieces))
            changes |= {"pieces": pieces, "size": file.size, "digest": ""}
        return dataclasses.replace(selection.as_data_file(copy), **changes)

    def _place(self, file: DataFile) -> str:
        return f"{self.cache_dir}/hub/{file.hub_id}/{os.path.basename(file.location)}"

    def _memo(self, file: DataFile) -> str:
        name = digest_of([file.hub_id, file.format, file.compression, repr(self.options)])
        return f"{self.cache_dir}/digests/{name}"


def in_groups(files: list[DataFile], options: TokenizeOptions, cache_dir: str) -> list[HubFiles]:
    """All the files in order, if any is on the Hub."""
    if not any(file.hub_id for file in files):
        return []
    groups = (tuple(span.file for span in spans) for spans in divide(files) if not spans[0].start)
    return [HubFiles(group, options, cache_dir) for group in groups]
