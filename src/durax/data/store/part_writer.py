"""Lays documents end to end as one part of a shard, and counts what it holds."""

import collections
from typing import Any, NamedTuple

import numpy as np

from durax.data.formats.readers import Broken, Ids
from durax.data.pieces import Piece
from durax.data.recipe import TokenizeOptions
from durax.data.store.checksums import ChecksumWriter
from durax.data.store.document_index import IndexWriter
from durax.data.store.folder import Part
from durax.data.tokenizer import Tokenizer

_BROKEN_PLACES = 3


class Separator:
    """document_separator was found here."""


class Item(NamedTuple):
    file: int  # its number in the shard
    content: Piece | Ids | Broken | Separator


class PartWriter:
    def __init__(
        self,
        stream: ChecksumWriter,
        index: ChecksumWriter,
        dtype: str,
        tokenizer: Tokenizer,
        recipe: TokenizeOptions,
        carried: int | None,
    ) -> None:
        self._stream, self._tokenizer, self._carried = stream, tokenizer, carried
        self._dtype = np.dtype(dtype)
        self._prefix = np.array(recipe.prefix, dtype)
        self._suffix = np.array(recipe.suffix, dtype)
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

    def add(self, batch: list[Item], encoded: list[np.ndarray]) -> None:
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
            else:
                self._counts["separators"] += 1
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
            **counts,
        )

    def _add_text(self, file: int, piece: Piece, ids: np.ndarray) -> None:
        opens = self._carried is None
        runs = [self._prefix] * opens + [ids] + [self._suffix] * piece.last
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
        self._counts["conversations" if document.is_conversation else "id_documents"] += 1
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
