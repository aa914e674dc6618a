"""One source as tokens in the store."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from durax.data.digests import digest_of
from durax.data.recipe import TokenizeOptions
from durax.data.sources.sequences import SequenceSource
from durax.data.sources.source import Source
from durax.data.store import document_index
from durax.data.store.catalog import Catalog
from durax.data.store.folder import ShardFolder
from durax.data.store.reader import Extent, StoreReader

_REMEMBERED_PARTS = 4096


@dataclasses.dataclass(frozen=True)
class PlacedPart:
    folder: ShardFolder
    tokens: Extent
    index: Extent
    dtype: np.dtype


class Corpus:
    def __init__(
        self,
        source: Source,
        recipe: TokenizeOptions,
        catalog: Catalog,
        cache_dir: str,
        mend: Callable[[str, int], None],
    ) -> None:
        """`mend` writes a part again, given its shard's key and its number there."""
        self.source, self.recipe, self.catalog, self.cache_dir = source, recipe, catalog, cache_dir
        self.reader, self._mend = StoreReader(cache_dir), mend
        self.place = functools.lru_cache(_REMEMBERED_PARTS)(self._place)
        # Tables of unpacked rows that a read-only store couldn't take, by their place in it.
        self.unsaved_tables: dict[str, np.ndarray] = {}

    @functools.cached_property
    def part_edges(self) -> np.ndarray:
        """The first pair of each part, and the end of the last."""
        return np.append(0, self.catalog.parts["pairs"].cumsum(dtype=np.int64))

    @property
    def has_token_files(self) -> bool:
        """Whether any documents came as ids, which only their own tokenizer can decode."""
        return bool(self.total("token_parts") or self.total("id_documents"))

    @property
    def is_plain_text(self) -> bool:
        """Whether `text_bytes` counts the text of all targets."""
        return not (self.has_token_files or self.total("conversations"))

    def total(self, field: str) -> int:
        return self.catalog.facts["totals"].get(field, 0)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint keeps to know this corpus again. Names and places don't count."""
        identity = {"name": self.source.name, **self.catalog.facts["identity"]}
        options: dict[str, Any] = {}
        if self.total("separators"):
            options["document_separator"] = self.recipe.separator
        if self.total("conversations"):
            options["chat_template"] = self.recipe.chat_template
            options["sft_train_on_completion_only"] = self.recipe.completion_only
        if options:
            identity |= {"digest": digest_of([identity["digest"], options]), "options": options}
        return identity

    def summary(self) -> str:
        is_files = not isinstance(self.source, SequenceSource)
        counts = {"file": self.catalog.facts["file_count"]} if is_files else {}
        counts |= {"document": self.total("documents"), "token": self.total("tokens")}
        counts |= {"broken record": self.total("broken")} if self.total("broken") else {}
        counts |= {"empty document": self.total("skipped")}
        listed = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        return f"{self.source.name or 'all'}: {', '.join(listed)} skipped"

    def files_at(self, pairs: np.ndarray) -> list[str]:
        files, names = self.catalog.files, []
        for file in np.searchsorted(files["first_pair"], pairs, "right") - 1:
            followers = files["followers"][file]
            more = f" or one of the next {followers} files" if followers else ""
            names.append(self.catalog.location(file) + more)
        return names

    def _place(self, at: int) -> PlacedPart:
        part = self.catalog.parts[at]
        folder = ShardFolder(self.cache_dir, part["shard"].tobytes().hex())
        number, dtype = int(part["number"]), np.dtype(part["dtype"].decode())
        mend = functools.partial(self._mend, folder.key, number)
        size, index_size = (
            int(part["tokens"]) * dtype.itemsize,
            document_index.size(int(part["pairs"])),
        )
        sums = folder.token_sums(number) if part["has_checksums"] else None
        index_sums = folder.index_sums(number) if part["has_checksums"] else None
        if part["offset"] < 0:
            tokens = Extent(folder.tokens(number), 0, size, sums, mend)
        else:
            location = self.catalog.location(int(part["file"]))
            tokens = Extent(location, int(part["offset"]), size, sums, mend, is_in_store=False)
        index = Extent(folder.index(number), 0, index_size, index_sums, mend)
        return PlacedPart(folder, tokens, index, dtype)
