"""The rows of a run. Row i depends only on the data, the seed and i, on any number of hosts."""

import abc
import logging
from typing import Any

import numpy as np

from durax.config import Config
from durax.data import order
from durax.data.batch import Batch
from durax.data.corpus import Corpus, Hosts, prepare_split
from durax.data.fingerprint import changes, fingerprint
from durax.data.rows import Rows
from durax.data.tokenizer import load_tokenizer
from durax.data.vocabulary import vocabulary_size
from durax.errors import InputError
from durax.parallel import hosts

logger = logging.getLogger(__name__)

_SYNTHETIC_EVALUATION_ROWS = 32


class Dataset(abc.ABC):
    vocab_size: int
    # None when there is no end.
    total_rows: int | None
    fingerprint: dict[str, Any]
    # UTF-8 bytes of text for each target, over the whole set; 0 when that is unknown.
    bytes_per_target = 0.0

    def __init__(self, config: Config) -> None:
        self._config = config.data
        self._length = config.execution.max_target_length

    def rows(self, start: int, count: int) -> Batch:
        return self.take(np.arange(start, start + count))

    def take(self, numbers: np.ndarray) -> Batch:
        """These rows, as NumPy arrays `[len(numbers), length]`. Those past the end are padding."""
        batch = Batch(*np.zeros((len(Batch._fields), len(numbers), self._length), np.int32))
        real = np.flatnonzero(numbers < (self.total_rows or np.inf))
        for places, rows in self._read(numbers[real]):
            for field, values in zip(batch, rows, strict=True):
                field[real[places]] = values
        return batch

    @abc.abstractmethod
    def _read(self, numbers: np.ndarray) -> list[tuple[np.ndarray, Batch]]:
        """Groups of rows, each with its places among `numbers`."""

    def epoch(self, position: int) -> float:
        return 0.0

    def metrics(self, position: int) -> dict[str, float]:
        return {"data/tokens": position * self._length}

    def check_resume(self, saved_fingerprint: dict[str, Any]) -> None:
        if found := "; ".join(changes(saved_fingerprint, self.fingerprint)):
            if not self._config.allow_data_change:
                raise InputError(
                    f"the data has changed since the checkpoint: {found}. Undo that, choose "
                    "another run_name, or set allow_data_change=true to go on regardless."
                )
            logger.warning("resuming on changed data, so rows may repeat or be missed: %s", found)


class SyntheticData(Dataset):
    """Uniformly random tokens, with one document a row."""

    def __init__(self, config: Config, training: bool) -> None:
        super().__init__(config)
        size = config.model.vocab_size
        self.vocab_size = size if size != -1 else load_tokenizer(config.data).vocab_size
        self.total_rows = None if training else _SYNTHETIC_EVALUATION_ROWS
        self.fingerprint = fingerprint(config)
        self._key = order.scramble(np.array([2 * config.data.data_shuffle_seed + training], "u8"))

    def _read(self, numbers: np.ndarray) -> list[tuple[np.ndarray, Batch]]:
        keys = order.scramble(self._key ^ numbers.astype(np.uint64))
        states = keys[:, None] + np.arange(self._length + 1, dtype=np.uint64)
        tokens = order.scramble(states) % self.vocab_size
        rows = Batch(tokens[:, :-1], tokens[:, 1:], 1, np.arange(self._length))
        return [(np.arange(len(numbers)), rows)]


class FileData(Dataset):
    """A weighted mixture of corpora. Its epoch is that of the source that repeats most."""

    def __init__(
        self, config: Config, corpora: list[Corpus], vocab_size: int, training: bool
    ) -> None:
        super().__init__(config)
        self.vocab_size = vocab_size
        self.fingerprint = fingerprint(config, corpora)
        self._names = [corpus.source.name for corpus in corpora]
        self._sources = [Rows(corpus, self._length, config.data.packing) for corpus in corpora]
        self._mixture = order.Mixture([corpus.source.weight for corpus in corpora])
        self._shuffled = training and config.data.enable_data_shuffling
        self._seeds = [n << 32 | config.data.data_shuffle_seed for n in range(len(corpora))]
        epochs = (config.data.num_epoch or int(config.run.steps == -1)) if training else 1
        limits = [epochs * rows.count for rows in self._sources]
        self.total_rows = self._mixture.length(limits) if epochs else None
        if not any(corpus.has_token_files for corpus in corpora):
            text_bytes = sum(corpus.total("text_bytes") for corpus in corpora)
            self.bytes_per_target = text_bytes / sum(rows.pairs for rows in self._sources)

    def _read(self, numbers: np.ndarray) -> list[tuple[np.ndarray, Batch]]:
        groups = []
        for source, (places, draws) in enumerate(self._mixture.deal(numbers)):
            if len(places):
                rows, seed = self._sources[source], self._seeds[source]
                own = order.shuffled(draws, rows.count, seed) if self._shuffled else draws
                groups.append((places, rows.read(own % rows.count)))
        return groups

    def _draws(self, position: int) -> list[int]:
        return self._mixture.counts(min(position, self.total_rows or position))

    def _epochs(self, draws: list[int]) -> list[float]:
        return [n / rows.count for n, rows in zip(draws, self._sources, strict=True)]

    def _tokens(self, source: int, draws: int) -> int:
        rows = self._sources[source]
        if not self._config.packing:  # rows differ in length, and only their mean is at hand
            return draws * rows.pairs // rows.count
        epoch, drawn = divmod(draws, rows.count)
        tokens = epoch * rows.pairs + drawn * self._length
        if (
            self._shuffled
            and order.turn_of_last_row(epoch, rows.count, self._seeds[source]) < drawn
        ):
            tokens -= -rows.pairs % self._length  # the last row's padding
        return tokens

    def epoch(self, position: int) -> float:
        return max(self._epochs(self._draws(position)))

    def metrics(self, position: int) -> dict[str, float]:
        epochs = self._epochs(draws := self._draws(position))
        tokens = [self._tokens(source, count) for source, count in enumerate(draws)]
        metrics = {"data/tokens": sum(tokens), "data/epochs": max(epochs)}
        if len(self._sources) > 1:
            for name, own_tokens, own_epochs in zip(self._names, tokens, epochs, strict=True):
                metrics |= {f"data/{name}/tokens": own_tokens, f"data/{name}/epochs": own_epochs}
        return metrics


def load_training_data(config: Config) -> Dataset:
    """Every host has to call this, since they share the work of preparing."""
    if config.data.dataset_type == "synthetic":
        return SyntheticData(config, training=True)
    tokenizer, team = load_tokenizer(config.data), _all_hosts()
    corpora = prepare_split(config, "train", tokenizer, team)
    size = vocabulary_size(
        config, tokenizer, corpora, lambda: prepare_split(config, "eval", tokenizer, team)
    )
    for corpus in corpora if team.rank == 0 else ():
        logger.info("Training on %s", corpus.summary())
    return FileData(config, corpora, size, training=True)


def load_evaluation_data(config: Config) -> Dataset | None:
    """Each token of `eval_files` once, in order; None without any. Every host has to call this."""
    if config.data.dataset_type == "synthetic":
        return SyntheticData(config, training=False)
    tokenizer = load_tokenizer(config.data)
    corpora = prepare_split(config, "eval", tokenizer, _all_hosts())
    if not corpora:
        return None
    size = vocabulary_size(config, tokenizer, corpora)
    return FileData(config, corpora, size, training=False)


def _all_hosts() -> Hosts:
    return Hosts(hosts.index(), len(hosts.gather("count hosts", None)), hosts.together)
