"""The rows of a run. Row i depends only on the data, the seed and i, on any number of hosts."""

import abc
import copy
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from durax.config import Config
from durax.config.phases import Phase
from durax.data.batch import Batch
from durax.data.corpus import Corpus
from durax.data.fingerprint import changes, fingerprint, identities
from durax.data.hosts import Hosts
from durax.data.order.mixture import MixtureSpec, MixtureState, SourceSpec
from durax.data.order.shuffle import scramble
from durax.data.preparation import prepare_split
from durax.data.rows import Rows
from durax.data.tokenizer import load_tokenizer
from durax.data.vocabulary import vocabulary_size
from durax.data.workers import Engine, run_locally
from durax.errors import InputError
from durax.parallel import hosts

logger = logging.getLogger(__name__)

_SYNTHETIC_EVALUATION_ROWS = 32
_ENDLESS = 2**62


class Dataset(abc.ABC):
    """Some sources as rows of one length: from their starts, or `along` a later mixture."""

    vocab_size: int
    fingerprint: dict[str, Any]

    def __init__(self, config: Config, sources: Sequence[SourceSpec], epochs: int) -> None:
        self._config = config.data
        length, allowed = config.execution.max_target_length, config.data.allow_data_change
        self.spec = MixtureSpec(sources, length, epochs, allow_data_change=allowed)
        self._mixture = MixtureState.start(self.spec)
        self.total_rows = self._mixture.end(epochs)  # None when there is no end

    def along(self, mixture: MixtureState, total_rows: int | None) -> Self:
        """The same sources, in a mixture that draws from this data's `spec`."""
        other = copy.copy(self)
        other._mixture, other.total_rows = mixture, total_rows
        return other

    def rows(self, start: int, count: int) -> Batch:
        return self.take(np.arange(start, start + count))

    def take(self, numbers: np.ndarray) -> Batch:
        """These rows, as NumPy arrays `[len(numbers), length]`. -1 and those past the end pad."""
        batch = Batch(*np.zeros((len(Batch._fields), len(numbers), self.spec.length), np.int32))
        real = self._real(numbers)
        for source, places, starts, stops in self._mixture.deal(numbers[real]):
            for field, values in zip(batch, self._read(source, starts, stops), strict=True):
                field[real[places]] = values
        return batch

    def origins(self, numbers: np.ndarray) -> list[tuple[str, str]]:
        """Each row's source, and the file in which it starts. Padding has neither."""
        origins, real = [("", "")] * len(numbers), self._real(numbers)
        for source, places, starts, _ in self._mixture.deal(numbers[real]):
            for place, file in zip(real[places], self._files(source, starts), strict=True):
                origins[place] = self.spec.sources[source].name, file
        return origins

    def _real(self, numbers: np.ndarray) -> np.ndarray:
        end = np.inf if self.total_rows is None else self.total_rows
        return np.flatnonzero((numbers >= 0) & (numbers < end))

    @abc.abstractmethod
    def _read(self, source: int, starts: np.ndarray, stops: np.ndarray) -> Batch: ...

    @abc.abstractmethod
    def _files(self, source: int, starts: np.ndarray) -> list[str]: ...

    def epoch(self, position: int) -> float:
        return self.metrics(position).get("data/epochs", 0.0)

    def metrics(self, position: int, by_source: bool = False) -> dict[str, float]:
        limit = position if self.total_rows is None else self.total_rows
        return self._mixture.metrics(min(position, limit), by_source)

    def check_resume(self, saved_fingerprint: dict[str, Any]) -> None:
        if found := "; ".join(changes(saved_fingerprint, self.fingerprint)):
            if not self._config.allow_data_change:
                raise InputError(
                    f"the data has changed since the checkpoint: {found}. Undo that, choose "
                    "another run_name, or set allow_data_change=true to go on regardless."
                )
            logger.warning("resuming on changed data: %s", found)


class SyntheticData(Dataset):
    """Uniformly random tokens, with one document a row."""

    def __init__(self, config: Config, training: bool) -> None:
        self.fingerprint = fingerprint(config)
        identity = f"synthetic {config.data.data_shuffle_seed}"
        super().__init__(
            config, [SourceSpec("synthetic", identity, _ENDLESS, _ENDLESS, 1, None)], 0
        )
        size = config.model.vocab_size
        self.vocab_size = size if size != -1 else load_tokenizer(config.data).vocab_size
        self.total_rows = None if training else _SYNTHETIC_EVALUATION_ROWS
        self._key = scramble(np.array([2 * config.data.data_shuffle_seed + training], "u8"))

    def _read(self, source: int, starts: np.ndarray, stops: np.ndarray) -> Batch:
        length = self.spec.length
        keys = scramble(self._key ^ (starts // length).astype(np.uint64))
        states = keys[:, None] + np.arange(length + 1, dtype=np.uint64)
        tokens = scramble(states) % self.vocab_size
        is_real = np.arange(length) < (stops - starts)[:, None]
        return Batch(tokens[:, :-1], tokens[:, 1:], is_real, np.arange(length))

    def _files(self, source: int, starts: np.ndarray) -> list[str]:
        return [""] * len(starts)

    def metrics(self, position: int, by_source: bool = False) -> dict[str, float]:
        return {"data/tokens": super().metrics(position)["data/tokens"]}


class FileData(Dataset):
    """A weighted mixture of corpora."""

    def __init__(self, config: Config, corpora: list[Corpus], vocab_size: int) -> None:
        self.vocab_size, self.fingerprint = vocab_size, fingerprint(config, corpora)
        settings, length = config.data, config.execution.max_target_length
        self._rows = [Rows(corpus, length, settings.packing) for corpus in corpora]
        seed = settings.data_shuffle_seed if settings.enable_data_shuffling else None
        names = [corpus.source.name for corpus in corpora]
        known = zip(names, identities(self.fingerprint), self.fingerprint["shares"], strict=True)
        sources = []
        for (name, identity, share), rows in zip(known, self._rows, strict=True):
            extent = rows.pairs if settings.packing else rows.count * length
            sources.append(
                SourceSpec(name, identity, rows.pairs, extent, share, seed, settings.packing)
            )
        lasts_an_epoch = config.steps == -1 and not (config.total_tokens or config.phases)
        super().__init__(config, sources, settings.num_epoch or int(lasts_an_epoch))

    def _read(self, source: int, starts: np.ndarray, stops: np.ndarray) -> Batch:
        rows = self._rows[source]
        if self._config.packing:
            return rows.read_spans(starts, stops)
        return rows.read(starts // self.spec.length)

    def _files(self, source: int, starts: np.ndarray) -> list[str]:
        rows = self._rows[source]
        if self._config.packing:
            return rows.files_at(starts)
        return rows.files(starts // self.spec.length)


def load_training_data(config: Config, documents: Any = None) -> Dataset:
    """Every host has to call this, since they share the work of preparing."""
    return load_data_of_phases([Phase("", config)], documents)[0]


def load_data_of_phases(
    phases: Sequence[Phase], documents: Any = None, engine: Engine = run_locally
) -> list[Dataset]:
    """A dataset for each phase. Each mixture is prepared once."""
    configs = [phase.config for phase in phases]
    first = configs[0]
    if first.data.dataset_type == "synthetic" and documents is None:
        return _of_one_run([SyntheticData(config, training=True) for config in configs])
    tokenizer = load_tokenizer(first.data)
    team = all_hosts()
    # Rows that aren't packed are prepared for one length.
    keys = [(c.train_files, None if c.packing else c.max_target_length) for c in configs]
    mixtures: dict[Any, list[Corpus]] = {}
    for phase, key in zip(phases, keys, strict=True):
        if key not in mixtures:
            with phase.blamed():
                prepared = prepare_split(phase.config, "train", tokenizer, team, engine, documents)
            mixtures[key] = prepared
    corpora = [corpus for mixture in mixtures.values() for corpus in mixture]
    size = vocabulary_size(
        first,
        tokenizer,
        corpora,
        lambda: prepare_split(first, "eval", tokenizer, team, engine, documents),
    )
    for summary in dict.fromkeys(corpus.summary() for corpus in corpora if team.rank == 0):
        logger.info("Training on %s", summary)
    return _of_one_run(
        [FileData(c, mixtures[key], size) for c, key in zip(configs, keys, strict=True)]
    )


def _of_one_run(datasets: list[Dataset]) -> list[Dataset]:
    """Tell each phase's spec of the other phases."""
    sources = dict.fromkeys(source for data in datasets for source in data.spec.sources)
    run_sources, run_lengths = tuple(sources), {data.spec.length for data in datasets}
    for data in datasets:
        data.spec = data.spec._replace(run_sources=run_sources, run_lengths=run_lengths)
    return datasets


def all_hosts() -> Hosts:
    """The job's processes, which prepare data together. Every one of them calls this."""
    return Hosts(hosts.index(), len(hosts.gather("count hosts", None)), hosts.together)
