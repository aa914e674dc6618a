"""Token files from nanoGPT, llm.c and Megatron. They stay where they are, and get an index."""

import bisect
import contextlib
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from durax.data.document_index import IndexWriter
from durax.data.files import DataFile
from durax.data.store import Part
from durax.data.streams import Advance, bad_input, local_copy, open_file
from durax.data.tokenizer import ByteTokenizer, Tokenizer

_SCAN_TOKENS = 1 << 20
_GPT2_END_OF_TEXT, _LLAMA3_BEGIN_OF_TEXT = 50256, 128000
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS = {20240520: ("<u2", _GPT2_END_OF_TEXT), 20240801: ("<u4", _LLAMA3_BEGIN_OF_TEXT)}
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Megatron(NamedTuple):
    """Mapped from the .idx file, which can be larger than memory."""

    sequence_bytes: np.ndarray  # where each sequence starts
    first_sequences: np.ndarray  # of each document


class TokenFile(NamedTuple):
    file: DataFile
    stream: IO[bytes]
    dtype: np.dtype
    header_bytes: int
    separators: list[int]
    megatron: _Megatron | None = None

    @property
    def tokens(self) -> int:
        return (self.file.size - self.header_bytes) // self.dtype.itemsize

    def scan(self, start: int, stop: int, index: IO[bytes], advance: Advance) -> Part:
        """Write the index of the part that holds these tokens."""
        offset, gap = self.header_bytes + start * self.dtype.itemsize, int(bool(self.megatron))
        self.stream.seek(offset)
        writer, largest, documents = IndexWriter(index, gap), 0, 0
        for at in range(start, stop, _SCAN_TOKENS):
            content = self.stream.read(min(_SCAN_TOKENS, stop - at) * self.dtype.itemsize)
            ids = np.frombuffer(content, self.dtype)
            if ids.min() < 0:
                raise bad_input(self.file, f"token {at + ids.argmin() + 1}", "the id is negative.")
            largest = max(largest, int(ids.max()))
            if self.megatron:
                starts = self._listed_starts(self.megatron, at, at + len(ids))
            else:
                starts = at + np.flatnonzero(np.isin(ids, self.separators))
            starts = np.union1d(starts, 0) if at == 0 else starts
            writer.add(starts - start)
            documents += int(np.sum(starts < stop - 1))
            advance(len(content))
        pairs = writer.finish(stop - start)
        carried = int(ids[-1]) if stop < self.tokens else None
        return Part(
            self.dtype.str, stop - start, pairs, documents, largest, gap, offset, carried=carried
        )

    def _listed_starts(self, megatron: _Megatron, start: int, stop: int) -> np.ndarray:
        def first_token(sequence: Any) -> Any:
            return megatron.sequence_bytes[sequence] // self.dtype.itemsize

        sequences = megatron.first_sequences
        sequences = sequences[: bisect.bisect_left(sequences, len(megatron.sequence_bytes))]
        low, high = (bisect.bisect_left(sequences, at, key=first_token) for at in (start, stop))
        starts = np.append(first_token(sequences[low : high + 1]), self.tokens)
        # A document of one token has no target, so it joins its neighbour.
        starts = starts[:-1][np.diff(starts) > 1]
        return starts[(starts > 1) & (starts < stop)]


@contextlib.contextmanager
def open_token_file(file: DataFile, tokenizer: Tokenizer) -> Iterator[TokenFile]:
    with open_file(file) as stream:
        if file.index:
            with local_copy(file.index) as path:
                dtype, megatron = _read_megatron_index(file, file.index, path)
                yield TokenFile(file, stream, dtype, 0, [], megatron)
            return
        dtype, header_bytes, separator = _read_header(file, stream.read(8192))
        separators = [id_ for id_ in (tokenizer.bos_id, tokenizer.eos_id) if id_ is not None]
        named = not isinstance(tokenizer, ByteTokenizer)
        yield TokenFile(file, stream, dtype, header_bytes, separators if named else [separator])


def _read_header(file: DataFile, start: bytes) -> tuple[np.dtype, int, int]:
    magic, _, count = struct.unpack_from("<iiI", start.ljust(12, b"\0"))
    if magic in _LLMC_KINDS:
        name, separator = _LLMC_KINDS[magic]
        _check_size(file, _LLMC_HEADER_BYTES + count * np.dtype(name).itemsize, "its header")
        return np.dtype(name), _LLMC_HEADER_BYTES, separator
    if file.size % 2:
        raise bad_input(file, "the end", "it is cut off, or doesn't hold 16-bit ids.")
    ids = np.frombuffer(start, "<u2")
    if len(ids) >= 32 and ids[1::2].max() < 4 <= ids[::2].max():
        problem = "these look like 32-bit ids, which need llm.c's header or Megatron's .idx file."
        raise bad_input(file, "the start", problem)
    return ids.dtype, 0, _GPT2_END_OF_TEXT


def _read_megatron_index(file: DataFile, index: DataFile, path: str) -> tuple[np.dtype, _Megatron]:
    with open(path, "rb") as stream:
        header = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise bad_input(index, "the header", "this is not a Megatron index of token ids.")
    if index.size < len(header) + 12 * sequences + 8 * documents:
        raise bad_input(index, "the end", "the file is cut off.")
    dtype, content = np.dtype(_MEGATRON_DTYPES[code]), np.memmap(path, mode="r")
    lengths = np.frombuffer(content, "<i4", sequences, len(header))
    pointers = np.frombuffer(content, "<i8", sequences, len(header) + 4 * sequences)
    firsts = np.frombuffer(content, "<i8", documents, len(header) + 12 * sequences)
    end = int(pointers[-1]) + int(lengths[-1]) * dtype.itemsize if sequences else 0
    _check_size(file, end, index.location)
    # The scan searches both tables by bisection, and looks up what it finds there.
    if not (_ascends(pointers, end) and _ascends(firsts, sequences)):
        raise bad_input(index, "the offsets", "they are out of order or range. Is it damaged?")
    return dtype, _Megatron(pointers, firsts)


def _ascends(table: np.ndarray, most: int) -> bool:
    """Whether it goes from 0 or more to `most` or less, and never down."""
    pieces = (table[at : at + _SCAN_TOKENS + 1] for at in range(0, len(table), _SCAN_TOKENS))
    return all(x[0] >= 0 and x[-1] <= most and (x[:-1] <= x[1:]).all() for x in pieces)


def _check_size(file: DataFile, expected: int, authority: str) -> None:
    if file.size != expected:
        problem = f"it has {file.size} bytes where {authority} promises {expected}. Is it cut off?"
        raise bad_input(file, "the end", problem)
