"""The unit of preparation, and the one function that prepares it on every engine."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from durax import background, storage
from durax.data import hub
from durax.data.files import DataFile, FileSpan, content_of, digest_of, refuse_if_edited
from durax.data.formats import text
from durax.data.formats.documents import Broken, DocumentReader, Ids
from durax.data.formats.records import Correction
from durax.data.formats.streams import Advance, ignore_progress
from durax.data.formats.text import Piece
from durax.data.formats.token_files import open_token_file
from durax.data.options import TokenizeOptions
from durax.data.part_writer import PartWriter, ShardItem, index_token_part
from durax.data.store.folder import Part, ShardFolder
from durax.data.tokenizer import Tokenizer
from durax.errors import InputError, RetryableError

SHARD_BYTES = 64 << 20
# In characters of text, or in ids. A kill loses at most a part.
PART_SIZE = 96 << 20
# Smaller files share a shard. A larger one has its own, and outlives changes to its neighbours.
SMALL_FILE_BYTES = 1 << 20
_FILES_A_SHARD = 1000
_BATCH_CHARACTERS = 1 << 18
_BATCH_PIECES = 2048
# Formats in which a reader can start anywhere, unless they are compressed or in another encoding.
_SPLITTABLE = ("jsonl", "parquet")


class Prepared(NamedTuple):
    folder: ShardFolder
    parts: list[Part]


@dataclasses.dataclass(frozen=True)
class Shard:
    spans: tuple[FileSpan, ...]
    options: TokenizeOptions
    part_size: int
    cache_dir: str
    key: str
    activity = "Tokenizing"

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def folder(self) -> ShardFolder:
        return ShardFolder(self.cache_dir, self.key)

    @property
    def folder_for_ids(self) -> ShardFolder:
        """Its folder if it turns out to hold conversations, lists of ids or a `Correction`.

        Their settings are no part of `key`, or a new chat template would tokenize all text again.
        """
        settings = [self.options.for_ids, self.options.tokenizer_settings]
        return ShardFolder(self.cache_dir, digest_of([self.key, *settings]))

    def prepared(self, tokenizer: Tokenizer) -> Prepared | None:
        plain = self.folder.finished()
        if plain is not None and self._is_known_to_be_right(plain):
            return Prepared(self.folder, plain)
        if (parts := self.folder_for_ids.finished()) is not None:
            return Prepared(self.folder_for_ids, parts)
        if plain is not None and self._check(tokenizer):
            return Prepared(self.folder, plain)
        return None

    def run(self, tokenizer: Tokenizer, advance: Advance, cores: int) -> None:
        try:
            prepare_shard(self, tokenizer, advance, cores)
        except RetryableError:
            # Another writer may have been first, and cleared the drafts of this one.
            if not self.prepared(tokenizer):
                raise
        if prepared := self.prepared(tokenizer):
            storage.remove_drafts(prepared.folder.location)

    def _is_known_to_be_right(self, parts: list[Part]) -> bool:
        """Versions 1 and 2 of the store may have misread an EOS's spelling, or a CSV's quotes."""
        formats = {span.file.format for span in self.spans}
        if formats == {"tokens"} or not (self.options.eos_spelling or formats & {"csv", "tsv"}):
            return True
        is_new = all(part.corrections is not None for part in parts)
        return is_new or bool(storage.stat(f"{self.folder.location}/checked"))

    def _check(self, tokenizer: Tokenizer) -> bool:
        """Read the files without tokenizing them, to see whether the stored tokens are right."""
        if any(_is_not_plain(item) for item in _items(self, tokenizer, ignore_progress)):
            return False
        with contextlib.suppress(RetryableError):  # the store may be read-only
            storage.write_atomically(f"{self.folder.location}/checked", b"")
        return True


class _NotPlainText(Exception):
    pass


def plan_shards(files: list[DataFile], options: TokenizeOptions, cache_dir: str) -> list[Shard]:
    shards, settings = [], options.for_text
    for spans in divide(files):
        contents = [[content_of(span.file), span.start, span.stop] for span in spans]
        key = digest_of([contents, settings, PART_SIZE])
        shards.append(Shard(tuple(spans), options, PART_SIZE, cache_dir, key))
    return shards


def divide(files: list[DataFile]) -> Iterator[list[FileSpan]]:
    """The spans of each shard."""
    small: list[FileSpan] = []
    held = 0
    for file in files:
        is_small = file.size < SMALL_FILE_BYTES and file.format != "tokens"
        if small and (not is_small or held >= SHARD_BYTES or len(small) == _FILES_A_SHARD):
            yield small
            small, held = [], 0
        if is_small:
            small.append(FileSpan(file, 0, file.size))
            held += file.size
        elif file.format in _SPLITTABLE and not file.compression and not file.encoding:
            for start in range(0, file.size, SHARD_BYTES):
                yield [FileSpan(file, start, min(start + SHARD_BYTES, file.size))]
        else:
            yield [FileSpan(file, 0, file.size)]
    if small:
        yield small


def prepare_shard(
    shard: Shard, tokenizer: Tokenizer, advance: Advance, cores: int, redo: Container[int] = ()
) -> None:
    """Write the parts that the store lacks, and those in `redo`. They don't depend on `cores`."""
    file = shard.spans[0].file
    with (
        storage.retryable(f"prepare {file.location} in {shard.folder.location}"),
        hub.holding(span.file.location for span in shard.spans),
    ):
        if file.format == "tokens":
            _index_token_file(shard, advance, redo)
            return
        try:
            _tokenize(shard, tokenizer, advance, cores, redo, with_ids=False)
        except _NotPlainText:
            _tokenize(shard, tokenizer, advance, cores, redo, with_ids=True)


def too_many_broken(limit: int, count: int, first: str) -> InputError:
    counted = f"At least {count} records are broken, and max_bad_documents={limit}."
    return InputError(f"{first} {counted}")


def _commit(shard: Shard, folder: ShardFolder, number: int, part: Part) -> None:
    for span in shard.spans:
        refuse_if_edited(span.file)
    folder.commit_part(number, part)


def _index_token_file(shard: Shard, advance: Advance, redo: Container[int]) -> None:
    folder, parts = shard.folder, []
    with open_token_file(shard.spans[0].file, shard.options) as file:
        for number, (start, stop) in enumerate(file.divide(shard.part_size)):
            part = None if number in redo else folder.finished_part(number)
            if not part:
                # The few tokens where two pieces of the file meet are copied into the store.
                is_in_place = file.place(start, stop)[1] is not None
                with folder.writing(number, is_in_place) as (tokens, index):
                    part = index_token_part(file, start, stop, tokens, index, advance)
                _commit(shard, folder, number, part)
            parts.append(part)
    folder.commit(parts)


def _tokenize(
    shard: Shard,
    tokenizer: Tokenizer,
    advance: Advance,
    cores: int,
    redo: Container[int],
    with_ids: bool,
) -> None:
    folder, parts = shard.folder_for_ids if with_ids else shard.folder, list[Part]()
    dtype = "<i4" if with_ids else "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    # An archive has no way in but its start, so a resume reads past the parts that are done.
    items = _items(shard, tokenizer, advance)
    batches = _batches(items if with_ids else _only_plain(items), shard.part_size)
    for _, numbered in itertools.groupby(batches, key=lambda batch: batch[0]):
        number, carried = len(parts), parts[-1].carried if parts else None
        part = None if number in redo else folder.finished_part(number)
        if not part:
            with folder.writing(number) as (tokens, index):
                writer = PartWriter(tokens, index, dtype, tokenizer, shard.options, carried)
                own = (batch for _, batch in numbered)
                for batch, encoded in _encode_ahead(tokenizer, own, max(cores // 2, 2)):
                    writer.add(batch, encoded)
                part = writer.finish()
            if part.conversations:
                part = dataclasses.replace(part, is_as_before=_is_as_before(shard, number))
            _commit(shard, folder, number, part)
        parts.append(part)
    folder.commit(parts)


def _is_as_before(shard: Shard, number: int) -> bool:
    """Whether the store holds this part as its version 2 read it, with the same ids and masks."""
    before = ShardFolder(shard.cache_dir, digest_of([shard.key, shard.options.for_ids]))
    sums = storage.read_or_none(before.token_sums(number))
    return sums is not None and sums == storage.read(shard.folder_for_ids.token_sums(number))


def _items(shard: Shard, tokenizer: Tokenizer, advance: Advance) -> Iterator[ShardItem]:
    reader, limit = DocumentReader(tokenizer, shard.options), shard.options.max_bad_documents
    broken, first_broken = 0, ""
    for file, span in enumerate(shard.spans):
        for content in reader.read(span, advance):
            if isinstance(content, Broken):
                broken += 1
                first_broken = first_broken or content.described(span.file.location)
                if broken > limit:
                    raise too_many_broken(limit, broken, first_broken)
            yield ShardItem(file, content)


def _is_not_plain(item: ShardItem) -> bool:
    return isinstance(item.content, Ids | Correction)


def _only_plain(items: Iterable[ShardItem]) -> Iterator[ShardItem]:
    for item in items:
        if _is_not_plain(item):
            raise _NotPlainText
        yield item


def _batches(items: Iterable[ShardItem], part_size: int) -> Iterator[tuple[int, list[ShardItem]]]:
    """Each batch with the number of its part."""
    batch: list[ShardItem] = []
    before, held = 0, 0
    for item in items:
        batch.append(item)
        if isinstance(item.content, Piece):
            held += len(item.content.text)
        elif isinstance(item.content, Ids):
            held += len(item.content.ids)
        if held >= min(_BATCH_CHARACTERS, part_size) or len(batch) == _BATCH_PIECES:
            yield before // part_size, batch
            batch, before, held = [], before + held, 0
    if batch:
        yield before // part_size, batch


def _encode_ahead(
    tokenizer: Tokenizer, batches: Iterable[list[ShardItem]], at_once: int
) -> Iterator[tuple[list[ShardItem], list[np.ndarray]]]:
    """Keeps the tokenizer's cores busy while this thread parses and writes."""
    pending = collections.deque[tuple[list[ShardItem], Future[list[np.ndarray]]]]()
    with background.Pool("tokenizer", at_once) as threads:
        for batch in batches:
            texts = [item.content for item in batch if isinstance(item.content, Piece)]
            pending.append((batch, threads.submit(text.encode, tokenizer, texts)))
            if len(pending) > at_once:
                oldest, encoded = pending.popleft()
                yield oldest, encoded.result()
        yield from ((batch, encoded.result()) for batch, encoded in pending)
