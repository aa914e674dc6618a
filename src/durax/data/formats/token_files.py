"""Files of ready token ids. They stay where they are, and get an index."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from durax.data.files import DataFile
from durax.data.formats.megatron import MegatronIndex
from durax.data.formats.streams import Advance, bad_input, local_copy, open_file
from durax.data.store.checksums import ChecksumWriter
from durax.data.store.document_index import IndexWriter
from durax.data.store.folder import Part
from durax.data.tokenizer import ByteTokenizer, Tokenizer

_SCAN_TOKENS = 1 << 20


class TokenFile(NamedTuple):
    file: DataFile
    # The file's own stream, or one for each of its pieces.
    streams: list[IO[bytes]]
    dtype: np.dtype
    header_bytes: int
    # From a token's number and the ids from there on, to those at which documents start.
    find_starts: Callable[[int, np.ndarray], np.ndarray]
    # As in IndexWriter.
    gap: int

    @property
    def tokens(self) -> int:
        return (self.file.size - self.header_bytes) // self.dtype.itemsize

    def divide(self, part_size: int) -> list[tuple[int, int]]:
        """The parts' ranges of tokens. Neighbours share one, and few span two of the pieces."""
        cuts = {*range(0, self.tokens - 1, part_size), self.tokens - 1}
        for edge in self._piece_edges()[1:-1]:
            last_before, first_after = (
                edge // self.dtype.itemsize - 1,
                -(-edge // self.dtype.itemsize),
            )
            cuts |= {last_before, first_after}
        ordered = sorted(cut for cut in cuts if 0 <= cut < self.tokens)
        return [(start, last + 1) for start, last in itertools.pairwise(ordered)]

    def place(self, start: int, stop: int) -> tuple[int, int | None]:
        """The piece where these tokens begin, and their first byte in it, if it has them all."""
        edges, first = self._piece_edges(), self._byte(start)
        piece = int(np.searchsorted(edges, first, "right")) - 1
        return piece, first - edges[piece] if self._byte(stop) <= edges[piece + 1] else None

    def scan(
        self, start: int, stop: int, tokens: ChecksumWriter, index: ChecksumWriter, advance: Advance
    ) -> Part:
        """Pass on the tokens of a part, and write its index."""
        writer, largest, documents = IndexWriter(index, self.gap), 0, 0
        for at in range(start, stop, _SCAN_TOKENS):
            content = self._read(self._byte(at), self._byte(min(at + _SCAN_TOKENS, stop)))
            tokens.write(content)
            ids = np.frombuffer(content, self.dtype)
            if ids.min() < 0:
                raise bad_input(self.file, f"token {at + ids.argmin() + 1}", "the id is negative.")
            largest = max(largest, int(ids.max()))
            starts = self.find_starts(at, ids)
            starts = np.union1d(starts, 0) if at == 0 else starts
            writer.add(starts - start)
            documents += int(np.sum(starts < stop - 1))
            advance(len(content))
        piece, offset = self.place(start, stop)
        return Part(
            self.dtype.str,
            stop - start,
            writer.finish(stop - start),
            documents,
            largest,
            self.gap,
            offset,
            carried=int(ids[-1]) if stop < self.tokens else None,
            has_checksums=True,
            piece=piece,
            id_documents=documents,
        )

    def _byte(self, token: int) -> int:
        return self.header_bytes + token * self.dtype.itemsize

    def _piece_edges(self) -> list[int]:
        return [0, *itertools.accumulate(piece.size for piece in self.file.pieces or [self.file])]

    def _read(self, start: int, stop: int) -> bytes:
        contents = []
        ranges = itertools.pairwise(self._piece_edges())
        for stream, (first, last) in zip(self.streams, ranges, strict=True):
            if max(start, first) < min(stop, last):
                stream.seek(max(start - first, 0))
                contents.append(stream.read(min(stop, last) - max(start, first)))
        return b"".join(contents)


@contextlib.contextmanager
def open_token_file(file: DataFile, tokenizer: Tokenizer) -> Iterator[TokenFile]:
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(open_file(piece)) for piece in file.pieces or [file]]
        if file.index:
            index = MegatronIndex(file, file.index, stack.enter_context(local_copy(file.index)))
            yield TokenFile(
                file, streams, index.dtype, 0, lambda at, ids: index.starts(at, at + len(ids)), 1
            )
            return
        assert file.layout
        layout, is_named = file.layout, not isinstance(tokenizer, ByteTokenizer)
        known = (tokenizer.bos_id, tokenizer.eos_id) if is_named else (layout.separator,)
        separators = [id_ for id_ in known if id_ is not None]

        def find_starts(at: int, ids: np.ndarray) -> np.ndarray:
            if layout.row_tokens:
                return np.arange(at + -at % layout.row_tokens, at + len(ids), layout.row_tokens)
            return at + np.flatnonzero(np.isin(ids, separators))

        gap = int(layout.row_tokens > 0)
        yield TokenFile(
            file, streams, np.dtype(layout.dtype), layout.header_bytes, find_starts, gap
        )
