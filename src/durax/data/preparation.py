"""A split's sources as tokens, preparing whatever the store lacks. Imports no JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from durax import storage
from durax.background import parallel_map
from durax.config import Config
from durax.data import hub_commits, hub_files, validation
from durax.data import shards as sharding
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
from durax.data.tokenizer import Tokenizer, store_tokenizer, tokenizer_of
from durax.data.workers import Engine, Limited, NotPreparedError, run_locally
from durax.errors import InputError, RetryableError


def start_preparing(
    config: Config, hosts: Hosts = ALONE, engine: Engine = run_locally
) -> Tokenizer:
    """The tokenizer, once host 0 has asked the Hub on behalf of all. Every host calls this."""

    def load() -> Tokenizer:
        if hosts.rank == 0 and not isinstance(engine, Limited):  # a plan leaves nothing behind
            hub_commits.release_commits(config)
            store_tokenizer(config)
        return tokenizer_of(config)

    return hosts.leader_first("load the tokenizer", load)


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

    `documents`, or else data_factory's, are the training data. Where entries of eval_files share
    a file, a last corpus with an empty name holds each file once. With `recheck`, each shard is
    looked up although a catalog lists it.
    """
    options = tokenize_options(config, split, tokenizer)
    preparation = Preparation(config, split, options, tokenizer, hosts, engine)
    sources = preparation.sources(documents)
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
    """Every host calls `sources` and `catalogs`; none waits for another that has failed."""

    config: Config
    split: Split
    options: TokenizeOptions
    tokenizer: Tokenizer
    hosts: Hosts
    engine: Engine

    @property
    def cache_dir(self) -> str:
        return self.config.token_cache_dir

    def sources(self, documents: Any) -> list[Source]:
        config, hosts = self.config, self.hosts
        has_documents = documents is not None or bool(config.plugins.data_factory)
        if self.split == "eval" or not has_documents:
            find = functools.partial(find_sources, config, self.options, has_documents)
            return list(hosts.leader_first(f"name {self.split}_files", find))
        label = "data_factory" if documents is None else "data"
        if config.data.train_files:
            problem = f"the documents from `{label}` would take its place. Give only one of the two"
            raise config.error(problem, "train_files")
        if documents is None:
            documents = hosts.each("call data_factory", lambda: sequences.from_factory(config))
        return [sequences.sequence_source(documents, label, self.options, hosts)]

    def catalogs(self, sources: Sequence[Source], recheck: bool) -> list[Catalog]:
        saved = [None] * len(sources) if recheck else self._saved_catalogs(sources)
        lacking = [source for source, catalog in zip(sources, saved, strict=True) if not catalog]
        made = iter(self._make_catalogs(lacking) if lacking else [])
        return [catalog or next(made) for catalog in saved]

    def repair(self, source: Source, folder_key: str, number: int) -> None:
        """Write a part of a shard again, from the source."""
        selection = self.identified(source.select())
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

    def _saved_catalogs(self, sources: Sequence[Source]) -> Sequence[Catalog | None]:
        """Each source's, if every host finds the same one."""
        hosts, split = self.hosts, self.split

        def list_files() -> list[str | None]:
            # A bucket is the same for all, so one listing of it will do.
            return [None if hosts.rank and s.is_same_on_every_host else s.state() for s in sources]

        listed = hosts.together(f"list {split}_files", list_files)
        states = [own or first for own, first in zip(listed[hosts.rank], listed[0], strict=True)]
        found = hosts.each(f"open {split}_files", lambda: parallel_map(self._open, states))
        keys = [catalog.facts["shards"] if catalog else None for catalog in found]
        on_each_host = hosts.together(f"compare {split}_files", lambda: keys)
        return [
            catalog if all(other[at] == keys[at] for other in on_each_host) else None
            for at, catalog in enumerate(found)
        ]

    def _make_catalogs(self, sources: list[Source]) -> list[Catalog]:
        hosts, split = self.hosts, self.split
        found = hosts.each(f"find {split}_files", lambda: self._select(sources))
        hosts.each(f"fetch {split}_files", lambda: self._prepare_from_hub(found))
        selections = hosts.each(f"identify {split}_files", lambda: [*map(self.identified, found)])
        plans = [plan_shards(each.files, self.options, self.cache_dir) for each in selections]
        digest = digest_of([[shard.key for plan in plans for shard in plan], self.options.for_ids])
        if len(set(hosts.together(f"compare the shards of {split}_files", lambda: digest))) > 1:
            raise InputError(f"{split}_files or the tokenizer is not the same on every host.")

        prepared: dict[str, Prepared | None] = {}
        distinct = {shard.key: shard for plan in plans for shard in plan}
        own = list(distinct.values())[hosts.rank :: hosts.size]
        hosts.each(f"tokenize {split}", lambda: self._prepare_missing(own, prepared))

        def catalog_of(selection: Selection, shards: list[Shard]) -> Catalog:
            # Only a host with a store or files of its own finds no catalog from the first.
            if hosts.rank and (catalog := self._open(selection.state)):
                return catalog
            self._prepare_missing(shards, prepared)
            done = [(shard, found) for shard in shards if (found := prepared[shard.key])]
            catalog = build_catalog(selection, done)
            catalog.save(self._location(selection.state))
            return catalog

        return hosts.leader_first(f"catalog {split}", lambda: [*map(catalog_of, selections, plans)])

    def _select(self, sources: list[Source]) -> list[Selection]:
        selections = [source.select() for source in sources]
        files = [file for selection in selections for file in selection.files]
        if isinstance(self.engine, Limited) and sum(f.size for f in files) > self.engine.most_bytes:
            raise NotPreparedError(f"{self.split}_files is not prepared yet.")
        if self.hosts.size > 1:  # they divide the hashing, and the store passes the digests on
            large = [
                file for file in files if file.size >= REMEMBERED_FROM_BYTES and not file.hub_id
            ]
            self._with_digests(large[self.hosts.rank :: self.hosts.size])
        return selections

    def _prepare_from_hub(self, selections: list[Selection]) -> None:
        """This host's share of the files that are on the Hub."""
        groups = dict.fromkeys(group for each in selections for group in self._on_hub(each))
        own = list(groups)[self.hosts.rank :: self.hosts.size]
        done = parallel_map(lambda group: group.is_prepared(self.tokenizer), own)
        self._fetch([group for group, is_done in zip(own, done, strict=True) if not is_done])

    def identified(self, selection: Selection) -> Selection:
        """With each file's digest, and all that decides how it is read."""
        if not (groups := self._on_hub(selection)):
            return selection._replace(files=self._with_digests(selection.files))
        # Only a host with a store of its own lacks what the others have fetched.
        known = parallel_map(hub_files.HubFiles.is_identified, groups)
        self._fetch([group for group, is_known in zip(groups, known, strict=True) if not is_known])
        identified = parallel_map(hub_files.HubFiles.identified, groups)
        return selection._replace(files=[file for files in identified for file in files])

    def _on_hub(self, selection: Selection) -> list[hub_files.HubFiles]:
        return hub_files.in_groups(selection.files, self.options, self.cache_dir)

    def _fetch(self, groups: list[hub_files.HubFiles]) -> None:
        if groups:
            storage.make_folder(self.cache_dir)
            self.engine(groups, self.tokenizer)
            if not all(parallel_map(hub_files.HubFiles.is_identified, groups)):
                raise self._store_is_not_shared()

    def _store_is_not_shared(self) -> Exception:
        problem = f"what the workers wrote is not in {self.cache_dir}"
        return self.config.error(f"{problem}. They all have to share it", "data_cache_dir")

    def _with_digests(self, files: list[DataFile]) -> list[DataFile]:
        return parallel_map(lambda file: with_digest(file, self.cache_dir), files)

    def _prepare_missing(self, shards: list[Shard], prepared: dict[str, Prepared | None]) -> None:
        if missing := _look_up(shards, prepared, self.tokenizer):
            storage.make_folder(self.cache_dir)
            # A program's own documents exist only in this process.
            engine = run_locally if missing[0].spans[0].file.block else self.engine
            engine(missing, self.tokenizer)
            if _look_up(missing, prepared, self.tokenizer):
                raise self._store_is_not_shared()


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


def _share_a_file(catalogs: list[Catalog]) -> bool:
    if len(catalogs) < 2:
        return False
    locations = [c.location(file) for c in catalogs for file in range(len(c.files))]
    return len(set(locations)) < len(locations)
