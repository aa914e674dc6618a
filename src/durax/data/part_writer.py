"""Lays documents end to end as one part of a shard, and counts what it holds."""

import collections
from typing import Any, NamedTuple

import numpy as np

from durax.data.formats.documents import Broken, Content, Ids, Separator
from durax.data.formats.streams import Advance
from durax.data.formats.text import Piece
from durax.data.formats.token_files import TokenFile
from durax.data.options import TokenizeOptions
from durax.data.store.checksums import ChecksumWriter
from durax.data.store.document_index import IndexWriter
from durax.data.store.folder import Part
from durax.data.tokenizer import Tokenizer

_BROKEN_PLACES = 3


class ShardItem(NamedTuple):
    file: int  # its number in the shard
    content: Content


class PartWriter:
    def __init__(
        self,
        stream: ChecksumWriter,
        index: ChecksumWriter,
        dtype: str,
        tokenizer: Tokenizer,
        options: TokenizeOptions,
        carried: int | None,
    ) -> None:
        self._stream, self._tokenizer, self._carried = stream, tokenizer, carried
        self._dtype = np.dtype(dtype)
        self._prefix = np.array(options.prefix, dtype)
        self._suffix = np.array(options.suffix, dtype)
        self._eos = np.array([tokenizer.eos_id or 0], dtype)
        self._corrections: set[str] = set()
        self._index = IndexWriter(index, gap=1)
        self._tokens = self._largest_id = 0
        self._counts = collections.Counter(documents=0)
        self._first_broken: list[list[Any]] = []
        self._file_starts: dict[int, int] = {}
        self._runs: list[np.ndarray] = []
        self._starts: list[int] = []
        # Each document that has ended leaves one token that is no input.
        self._ended = -1 if carried is None else 0
        if carried is not None:
            self._append(np.array([carried], dtype))

    def add(self, batch: list[ShardItem], encoded: list[np.ndarray]) -> None:
        """`encoded` has the ids of the batch's pieces of text."""
        ids_of_pieces = iter(encoded)
        for file, content in batch:
            if isinstance(content, Piece):
                self._add_text(file, content, next(ids_of_pieces))
            elif isinstance(content, Ids):
                self._add_ids(file, content)
            elif isinstance(content, Broken):
                self._counts["broken"] += 1
                if len(self._first_broken) < _BROKEN_PLACES:
                    self._first_broken.append([file, *content])
            elif isinstance(content, Separator):
                self._counts["separators"] += 1
            else:
                self._corrections.add(content.reason)
        runs = [self._prefix[:0], *self._runs]
        tokens = np.concatenate(runs, dtype=self._dtype, casting="unsafe")
        self._stream.write(tokens.tobytes())
        largest_in_prompts = ~int(tokens.min(initial=0))
        self._largest_id = max(self._largest_id, int(tokens.max(initial=0)), largest_in_prompts)
        self._index.add(np.array(self._starts, np.int64))
        self._runs, self._starts = [], []

    def finish(self) -> Part:
        counts: dict[str, Any] = dict(self._counts)
        return Part(
            dtype=self._dtype.str,
            tokens=self._tokens,
            pairs=self._index.finish(self._tokens),
            largest_id=self._largest_id,
            carried=self._carried,
            has_checksums=True,
            first_broken=self._first_broken,
            file_starts=[[file, pair] for file, pair in self._file_starts.items()],
            corrections=sorted(self._corrections),
            **counts,
        )

    def _add_text(self, file: int, piece: Piece, ids: np.ndarray) -> None:
        opens = self._carried is None
        suffix = self._eos if piece.has_eos else self._suffix
        runs = [self._prefix] * opens + [ids] + [suffix] * piece.last
        length = sum(map(len, runs))
        if opens and (length < 2 or not piece.text):  # there is nothing to predict
            self._counts["skipped"] += piece.last
            return
        self._counts["text_bytes"] += len(piece.text.encode())
        if opens:
            self._open_document(file)
            if not len(self._prefix) and len(ids):  # the first token's text is no target
                self._counts["text_bytes"] -= len(self._tokenizer.decode([ids[0]]).encode())
        self._append(*runs)
        if piece.last or length:
            self._carried = None if piece.last else int(ids[-1])

    def _add_ids(self, file: int, document: Ids) -> None:
        if len(document.ids) < 2:
            self._counts["skipped"] += 1
            return
        self._counts["id_documents"] += not document.conversation
        # Ready ids with a loss mask are kept whole and unmasked, as conversations are.
        self._counts["conversations"] += bool(document.conversation or document.ids.min() < 0)
        self._open_document(file)
        self._append(document.ids)

    def _open_document(self, file: int) -> None:
        self._ended += 1
        self._counts["documents"] += 1
        self._starts.append(self._tokens)
        self._file_starts.setdefault(file, self._tokens - self._ended)

    def _append(self, *runs: np.ndarray) -> None:
        self._runs += runs
        self._tokens += sum(map(len, runs))


def index_token_part(
    file: TokenFile,
    start: int,
    stop: int,
    tokens: ChecksumWriter,
    index: ChecksumWriter,
    advance: Advance,
) -> Part:
    """Pass on these tokens of a token file, and write their index."""
    gap = 0 if file.shares_separators else 1
    writer, largest, documents = IndexWriter(index, gap), 0, 0
    for ids, starts in file.scan(start, stop):
        tokens.write(ids.tobytes())
        writer.add(starts - start)
        largest = max(largest, int(ids.max()))
        documents += int(np.sum(starts < stop - 1))
        advance(ids.nbytes)
    piece, offset = file.place(start, stop)
    return Part(
        dtype=file.dtype.str,
        tokens=stop - start,
        pairs=writer.finish(stop - start),
        documents=documents,
        largest_id=largest,
        gap=gap,
        offset=offset,
        carried=int(ids[-1]) if stop < file.tokens else None,
        has_checksums=True,
        piece=piece,
        id_documents=documents,
    )
