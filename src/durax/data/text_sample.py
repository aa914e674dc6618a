"""A sample of a run's text, with its sources in their shares. It is the same every time."""

import collections
import heapq
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from durax.config import Config
from durax.config.division import rows_per_step
from durax.config.phases import read_phases
from durax.data import hub
from durax.data.files import DataFile, FileSpan
from durax.data.formats import text
from durax.data.formats.documents import DocumentReader, Ids
from durax.data.formats.streams import ignore_progress
from durax.data.hosts import ALONE
from durax.data.options import TokenizeOptions, tokenize_options
from durax.data.phases import name_apart
from durax.data.preparation import Preparation
from durax.data.shards import divide
from durax.data.sources import selection
from durax.data.sources.source import FileSource, Source
from durax.data.tokenizer import Tokenizer
from durax.data.workers import run_locally
from durax.errors import InputError

_PASSAGE_CHARACTERS = 1024
# A sample is drawn from so many times as much text, in at least so many shards.
_TEXT_READ_PER_BYTE, _FEWEST_SHARDS = 8, 4
_BYTES_READ_WHOLE = 256 << 20
_OVERHEAD_BYTES = 16  # for each passage, so that a million tiny ones can't fill the memory


class SourceSample(NamedTuple):
    name: str
    share: float
    passages: list[bytes]  # UTF-8, in a random order


def sample_sources(config: Config, tokenizer: Tokenizer, size: int) -> list[SourceSample]:
    """Each source's share of `size` bytes, or all of it. `tokenizer` reads conversations."""
    options = tokenize_options(config, "train", tokenizer)
    shares = _shares(config, options, tokenizer)
    samples, names = [], name_apart([source for source, _ in shares], collections.Counter(), set())
    for name, (source, share) in zip(names, shares, strict=True):
        passages = _sample(source.select().files, options, tokenizer, share * size)
        if not passages:
            raise InputError(f"train_files: there is no text in {name}.")
        samples.append(SourceSample(name, share, passages))
    return samples


def mixed(samples: list[SourceSample], size: int) -> Iterator[str]:
    """The passages in their sources' shares. As in training, a small source repeats."""
    size = min(size, sum(len(passage) for sample in samples for passage in sample.passages))
    for sample in samples:
        left, passages = sample.share * size, itertools.cycle(sample.passages)
        while left > 0:
            left -= len(passage := next(passages))
            yield passage.decode()


def _shares(
    config: Config, options: TokenizeOptions, tokenizer: Tokenizer
) -> list[tuple[Source, float]]:
    """Each source's share of the tokens of all phases."""
    sources: dict[object, Source] = {}
    tokens = collections.defaultdict[object, float](float)
    for phase in read_phases(config):
        own = phase.config
        length = phase.tokens or (phase.steps or 1) * rows_per_step(own, 1) * own.max_target_length
        with phase.blamed():
            mixture = Preparation(own, "train", options, tokenizer, ALONE, run_locally).sources(
                None
            )
        for source in mixture:
            key = source.patterns if isinstance(source, FileSource) else source.name
            sources.setdefault(key, source)
            tokens[key] += length * source.weight / sum(each.weight for each in mixture)
    return [(source, tokens[key] / sum(tokens.values())) for key, source in sources.items()]


def _sample(
    files: list[DataFile], options: TokenizeOptions, tokenizer: Tokenizer, size: float
) -> list[bytes]:
    """Reads shards in a random order, and keeps the passages that draw the highest numbers."""
    if ids := next((file for file in files if file.format == "tokens"), None):
        raise _not_text(ids)
    draw = random.Random(0).random  # the one method that Python keeps the same in every version
    kept: list[tuple[float, bytes]] = []
    held = read = 0
    shards, wanted = sorted(_shards(files), key=lambda _: draw()), _TEXT_READ_PER_BYTE * size
    for number, spans in enumerate(shards):
        if number >= _FEWEST_SHARDS and read >= wanted:
            break
        # An archive or a text file is one shard, however large.
        most = read + max(wanted / min(len(shards), _FEWEST_SHARDS), _BYTES_READ_WHOLE)
        for passage in _passages(spans, options, tokenizer):
            heapq.heappush(kept, (draw(), passage))
            held, read = held + len(passage) + _OVERHEAD_BYTES, read + len(passage)
            while held - len(kept[0][1]) - _OVERHEAD_BYTES >= size:
                held -= len(heapq.heappop(kept)[1]) + _OVERHEAD_BYTES
            if read > most:
                break
    return [passage for _, passage in sorted(kept)]


def _shards(files: list[DataFile]) -> Iterator[list[FileSpan]]:
    """A file on the Hub stays whole, since any part of it costs the whole download."""
    for spans in divide(files):
        if not spans[0].file.hub_id:
            yield spans
        elif not spans[0].start:
            yield [span._replace(stop=span.file.size) for span in spans]


def _passages(
    spans: list[FileSpan], options: TokenizeOptions, tokenizer: Tokenizer
) -> Iterator[bytes]:
    reader = DocumentReader(tokenizer, options)
    for span in spans:
        with hub.holding([span.file.location]):
            file = selection.inspect(span.file, options) if span.file.hub_id else span.file
            for content in reader.read(span._replace(file=file), ignore_progress):
                if isinstance(content, Ids) and not content.conversation:
                    raise _not_text(file)
                if isinstance(content, Ids):
                    content = text.Piece(tokenizer.decode(content.unmasked.tolist()), "", True)
                if isinstance(content, text.Piece) and content.text:
                    pieces = text.cut([content.text], _PASSAGE_CHARACTERS)
                    yield from (piece.text.encode() for piece in pieces if piece.text)


def _not_text(file: DataFile) -> InputError:
    problem = f"{file.location} holds token ids, and a tokenizer learns from text"
    return InputError(f"train_files: {problem}. Leave it out, or name the text that it came from.")
