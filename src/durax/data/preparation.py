"""A split's sources as tokens, preparing whatever the store lacks. Imports no JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from durax import storage
from durax.background import parallel_map
from durax.config import Config
from durax.data import shards as sharding
from durax.data import validation
from durax.data.corpus import CATALOG_VERSION, Catalog, Corpus, build_catalog, load_catalog
from durax.data.files import (
    REMEMBERED_FROM_BYTES,
    DataFile,
    Split,
    digest_of,
    has_decayed,
    with_digest,
)
from durax.data.hosts import ALONE, Hosts
from durax.data.options import TokenizeOptions, tokenize_options
from durax.data.shards import Prepared, Shard, plan_shards, prepare_shard
from durax.data.sources import sequences
from durax.data.sources.source import FileSource, Selection, Source, find_sources, joined
from durax.data.store.folder import ShardFolder
from durax.data.tokenizer import Tokenizer
from durax.data.workers import Engine, Limited, NotPreparedError, run_locally
from durax.errors import InputError, RetryableError


def prepare_split(
    config: Config,
    split: Split,
    tokenizer: Tokenizer,
    hosts: Hosts = ALONE,
    engine: Engine = run_locally,
    documents: Any = None,
    recheck: bool = False,
) -> list[Corpus]:
    """One corpus for each source. Every host calls this; none waits for another that has failed.

    `documents`, or else data_factory's, take the place of train_files. Where entries of eval_files
    share a file, a last corpus with an empty name holds each file once. With `recheck`, each shard
    is looked up although a catalog lists it.
    """
    options = tokenize_options(config, split, tokenizer)
    preparation = Preparation(config, split, options, tokenizer, hosts, engine)
    sources = _sources(preparation, documents)
    catalogs = preparation.catalogs(sources, recheck)
    if split == "eval" and _share_a_file(catalogs):
        sources.append(joined("", [s for s in sources if isinstance(s, FileSource)]))
        catalogs += preparation.catalogs(sources[-1:], recheck)

    corpora = []
    for source, catalog in zip(sources, catalogs, strict=True):
        repair = functools.partial(preparation.repair, source)
        corpora.append(Corpus(source, options, catalog, config.token_cache_dir, repair))
    validation.refuse_unusable(config, split, corpora)
    if hosts.rank == 0:
        validation.log_what_is_left_out(config, split, corpora)
    return [corpus for corpus in corpora if corpus.total("pairs")]


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Every host calls `catalogs`; none waits for another that has failed."""

    config: Config
    split: Split
    options: TokenizeOptions
    tokenizer: Tokenizer
    hosts: Hosts
    engine: Engine

    @property
    def cache_dir(self) -> str:
        return self.config.token_cache_dir

    def catalogs(self, sources: Sequence[Source], recheck: bool) -> list[Catalog]:
        found: list[Catalog | None] = [None] * len(sources)

        def list_files() -> list[str | None]:
            # A bucket is the same for all, so one listing of it will do.
            is_first = self.hosts.rank == 0
            return [s.state() if is_first or not s.is_same_on_every_host else None for s in sources]

        def open_catalogs() -> list[str | None]:
            own = [state or states[0][at] for at, state in enumerate(states[self.hosts.rank])]
            found[:] = parallel_map(self._open, own)
            return [catalog.facts["shards"] if catalog else None for catalog in found]

        if not recheck:
            states = self.hosts.together(f"list {self.split}_files", list_files)
            opened = self.hosts.together(f"open {self.split}_files", open_catalogs)
            for at, on_each_host in enumerate(zip(*opened, strict=True)):
                if len(set(on_each_host)) > 1:
                    found[at] = None
        lacking = [source for source, catalog in zip(sources, found, strict=True) if not catalog]
        made = iter(self._make(lacking) if lacking else [])
        return [catalog or next(made) for catalog in found]

    def repair(self, source: Source, folder_key: str, number: int) -> None:
        """Write a part of a shard again, from the source."""
        selection = self._identified(source.select())
        for shard in plan_shards(selection.files, self.options, self.cache_dir):
            if folder_key in (shard.key, shard.folder_for_ids.key):
                break
        else:
            raise InputError(f"the files of {source.name} have changed since the run began.")
        for span in shard.spans:
            if has_decayed(span.file):
                raise InputError(f"{span.file.location} is damaged. Put back a sound copy.")
        prepare_shard(shard, self.tokenizer, _stop_if_given_up, cores=1, redo={number})
        # Where one part is damaged others may be, so the next start looks at each shard.
        storage.remove(self._location(selection.state))

    def _location(self, state: str) -> str:
        sizes = [sharding.SHARD_BYTES, sharding.PART_SIZE, sharding.SMALL_FILE_BYTES]
        name = digest_of([CATALOG_VERSION, state, repr(self.options), sizes])
        return f"{self.cache_dir}/catalogs/{name}"

    def _open(self, state: str) -> Catalog | None:
        """Two shards show whether the store was emptied. Other losses are repaired when met."""
        catalog = load_catalog(self._location(state))
        if not catalog or not len(catalog.parts):
            return None
        keys = {catalog.parts["shard"][end].tobytes().hex() for end in (0, -1)}
        return catalog if all(ShardFolder(self.cache_dir, key).finished() for key in keys) else None

    def _make(self, sources: list[Source]) -> list[Catalog]:
        hosts, split = self.hosts, self.split
        selections: list[Selection] = []
        plans: list[list[Shard]] = []
        prepared: dict[str, Prepared | None] = {}
        catalogs: list[Catalog] = []

        def select() -> None:
            selections.extend(source.select() for source in sources)
            size = sum(file.size for selection in selections for file in selection.files)
            if isinstance(self.engine, Limited) and size > self.engine.most_bytes:
                raise NotPreparedError(f"{split}_files is not prepared yet.")
            large = [f for s in selections for f in s.files if f.size >= REMEMBERED_FROM_BYTES]
            if hosts.size > 1:  # the store passes the digests on
                self._with_digests(large[hosts.rank :: hosts.size])

        def plan() -> str:
            selections[:] = map(self._identified, selections)
            plans.extend(plan_shards(s.files, self.options, self.cache_dir) for s in selections)
            return digest_of([[shard.key for own in plans for shard in own], self.options.for_ids])

        def prepare_own_share() -> None:
            shards = [*{shard.key: shard for own in plans for shard in own}.values()]
            self._prepare_missing(shards[hosts.rank :: hosts.size], prepared)

        def complete() -> None:
            for selection, shards in zip(selections, plans, strict=True):
                # A host with a store or files of its own finds no catalog from the first.
                catalog = self._open(selection.state) if hosts.rank else None
                if not catalog:
                    self._prepare_missing(shards, prepared)
                    done = ((shard, found) for shard in shards if (found := prepared[shard.key]))
                    catalog = build_catalog(selection, done)
                    catalog.save(self._location(selection.state))
                catalogs.append(catalog)

        hosts.together(f"find {split}_files", select)
        if len(set(hosts.together(f"identify {split}_files", plan))) > 1:
            raise InputError(f"{split}_files or the tokenizer is not the same on every host.")
        hosts.together(f"tokenize {split}", prepare_own_share)
        hosts.together(f"catalog {split}", lambda: None if hosts.rank else complete())
        hosts.together(f"complete {split}", lambda: complete() if hosts.rank else None)
        return catalogs

    def _identified(self, selection: Selection) -> Selection:
        return selection._replace(files=self._with_digests(selection.files))

    def _with_digests(self, files: list[DataFile]) -> list[DataFile]:
        return parallel_map(lambda file: with_digest(file, self.cache_dir), files)

    def _prepare_missing(self, shards: list[Shard], prepared: dict[str, Prepared | None]) -> None:
        if missing := _look_up(shards, prepared, self.tokenizer):
            storage.make_folder(self.cache_dir)
            # A program's own documents exist only in this process.
            engine = run_locally if missing[0].spans[0].file.block else self.engine
            engine(missing, self.tokenizer)
            if _look_up(missing, prepared, self.tokenizer):
                problem = f"what the workers wrote is not in {self.cache_dir}"
                raise self.config.error(f"{problem}. They all have to share it", "data_cache_dir")


def _stop_if_given_up(size: int) -> None:
    if storage.has_given_up():
        raise RetryableError("the run is ending")


def _look_up(
    shards: list[Shard], prepared: dict[str, Prepared | None], tokenizer: Tokenizer
) -> list[Shard]:
    """Add the finished shards to `prepared`, and return the others."""
    unknown = [*{shard.key: shard for shard in shards if not prepared.get(shard.key)}.values()]
    for start in range(0, len(unknown), 1 << 12):  # a pool keeps a future for each of its items
        some = unknown[start : start + (1 << 12)]
        found = parallel_map(lambda shard: shard.prepared(tokenizer), some)
        prepared |= zip((shard.key for shard in some), found, strict=True)
    return [shard for shard in unknown if not prepared[shard.key]]


def _sources(preparation: Preparation, documents: Any) -> list[Source]:
    config, split, hosts = preparation.config, preparation.split, preparation.hosts
    has_documents = documents is not None or bool(config.plugins.data_factory)
    found: list[Any] = []
    if split == "eval" or not has_documents:
        arguments = (config, preparation.options, has_documents)
        hosts.together(f"name {split}_files", lambda: found.extend(find_sources(*arguments)))
        return found
    label = "data"
    if documents is None:
        hosts.together("call data_factory", lambda: found.append(sequences.from_factory(config)))
        label, documents = "data_factory", found[0]
    elif config.data.train_files:
        problem = "the documents given as `data` would take its place. Give only one of the two"
        raise config.error(problem, "train_files")
    return [sequences.sequence_source(documents, label, preparation.options, hosts)]


def _share_a_file(catalogs: list[Catalog]) -> bool:
    if len(catalogs) < 2:
        return False
    locations = [c.location(file) for c in catalogs for file in range(len(c.files))]
    return len(set(locations)) < len(locations)
