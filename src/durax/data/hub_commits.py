"""Which commit of a tokenizer or a data set a run uses, and what it holds.

The token store remembers the Hub's answers, so that a prepared run needs no Hub. A run with a
checkpoint keeps its commits. Any other looks for newer ones as it starts.
"""

import contextlib
import functools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from durax import extras, storage
from durax.config import Config
from durax.config.config import absolute
from durax.data import hub
from durax.data.files import digest_of
from durax.errors import DuraxError, RetryableError
from durax.storage import FileInfo

logger = logging.getLogger(__name__)

_VERSION = 1  # part of every name, since what the Hub said can be asked again
_SECONDS_TO_ANSWER = 10


def release_commits(config: Config) -> None:
    """Let a run that has no checkpoint ask the Hub again."""
    if storage.names(_of_run(config)) and not storage.names(f"{config.run_dir}/checkpoints"):
        with contextlib.suppress(RetryableError):  # the store may be read-only
            storage.remove_folder(_of_run(config))


def stored_model(config: Config, address: str) -> str | None:
    """The store's copy of a model's small files, if it has that of the right commit."""
    return _whole_copy(config, address, _known_commit(config, address, "model"))


def store_model(config: Config, address: str, patterns: Sequence[str]) -> None:
    commit = _known_commit(config, address, "model")
    if not (commit and _whole_copy(config, address, commit)):
        name, _ = hub.name_and_revision(address)
        snapshot = hub.download(f"{name}@{commit}" if commit else address, patterns)
        commit = snapshot.name
        folder = _place(config, "files", address, commit)
        storage.copy(snapshot, folder, *patterns)
        _write(f"{folder}.json", storage.sizes(folder))
    _remember_commit(config, address, "model", commit)


def _whole_copy(config: Config, address: str, commit: str | None) -> str | None:
    """Scratch disks get purged file by file."""
    folder = _place(config, "files", address, commit)
    listed = commit and _read(f"{folder}.json")
    return folder if listed and listed == storage.sizes(folder) else None


def dataset_root(config: Config) -> str:
    """Where hf_path's files are: a local clone, or one commit on the Hub."""
    address = config.data.hf_path
    if os.path.isdir(absolute(address)):
        return absolute(address)
    commit = _known_commit(config, address, "dataset")
    commit = commit or hub.ask(address, "dataset", lambda: _latest_commit(address, "dataset"))
    _remember_commit(config, address, "dataset", commit)
    return f"{hub.DATASETS}{hub.name_and_revision(address)[0]}@{commit}"


def split_files(config: Config, split: str, key: str) -> list[str]:
    """The files that `datasets` reads for this split, which `key` names."""
    root, data = dataset_root(config), config.data
    if root.startswith(hub.DATASETS):
        ask = functools.partial(_list_splits, config, *root.removeprefix(hub.DATASETS).split("@"))
        place = _place(config, "splits", root, data.hf_name, data.hf_data_dir)
        splits = _remembered(place, data.hf_path, ask)
    else:
        splits = _list_splits(config, root)
    if split not in splits:
        raise config.error(f"it has no such split, only: {', '.join(splits)}", "hf_path", key)
    return splits[split]


def dataset_files(config: Config, location: str) -> dict[str, FileInfo]:
    """All files of the commit that this location lies in. A digest is the Hub's own."""
    name, _, inside = location.removeprefix(hub.DATASETS).partition("@")
    commit = inside.partition("/")[0]
    return _files(_place(config, "listing", name, commit), name, commit)


@functools.lru_cache(1)  # every pattern asks, and there may be 100,000 files
def _files(place: str, name: str, commit: str) -> dict[str, FileInfo]:
    from huggingface_hub.hf_api import HfApi, RepoFile

    def ask() -> list[Any]:
        tree = HfApi().list_repo_tree(name, recursive=True, revision=commit, repo_type="dataset")
        files = (entry for entry in tree if isinstance(entry, RepoFile))
        return [[f.path, f.size, f.lfs.sha256 if f.lfs else f.blob_id] for f in files]

    root, listed = f"{hub.DATASETS}{name}@{commit}", _remembered(place, name, ask)
    files = (FileInfo(f"{root}/{path}", size, digest) for path, size, digest in listed)
    return {file.location: file for file in files}


def _list_splits(config: Config, path: str, commit: str | None = None) -> dict[str, list[str]]:
    extras.require("datasets", "hf", "hf_path without train_files")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or each host would report to a counter
    data = config.data
    with tempfile.TemporaryDirectory(prefix="durax-") as scratch:
        try:
            builder = datasets.load_dataset_builder(
                path,
                data.hf_name or None,
                data_dir=data.hf_data_dir or None,
                revision=commit,
                cache_dir=scratch,
            )
        except (ValueError, RuntimeError, FileNotFoundError) as error:
            cause = " ".join(str(error).partition("Example of usage")[0].split())[:500]
            problem = f"the datasets library says: {cause.rstrip('.')}. Choose a subset with "
            problem += "hf_name, a folder with hf_data_dir, or files with train_files"
            raise config.error(problem, "hf_path") from None
    return {str(split): list(files) for split, files in builder.config.data_files.items()}


def _known_commit(config: Config, address: str, kind: str) -> str | None:
    """The run's own. Or else the last that any run used, unless the Hub has a newer one."""
    own, last = _commit_places(config, address, kind)
    if commit := _read(own):
        return commit
    if commit := _read(last):
        try:
            with hub.explained(address, kind):
                return commit if _latest_commit(address, kind) == commit else None
        except DuraxError as error:
            logger.info("Using %s as it was at commit %s: %s", address, commit, error)
    return commit


def _latest_commit(address: str, kind: str) -> str:
    from huggingface_hub import HfApi

    name, revision = hub.name_and_revision(address)
    options: dict[str, Any] = {"expand": ["sha"], "timeout": _SECONDS_TO_ANSWER}
    return str(HfApi().repo_info(name, revision=revision, repo_type=kind, **options).sha)


def _remember_commit(config: Config, address: str, kind: str, commit: str) -> None:
    own, last = _commit_places(config, address, kind)
    if _read(own) != commit:
        _write(last, commit)
        _write(own, commit)


def _remembered(place: str, address: str, ask: Callable[[], Any]) -> Any:
    if (answer := _read(place)) is None:
        _write(place, answer := hub.ask(address, "dataset", ask))
    return answer


def _commit_places(config: Config, address: str, kind: str) -> tuple[str, str]:
    last = _place(config, "commit", kind, *hub.name_and_revision(address))
    return f"{_of_run(config)}/{os.path.basename(last)}", last


def _of_run(config: Config) -> str:
    return _place(config, "run", config.run_dir)


def _place(config: Config, kind: str, *question: str | None) -> str:
    return f"{config.token_cache_dir}/hub/{kind}-{digest_of([_VERSION, *question])}"


def _read(place: str) -> Any:
    try:
        return json.loads(storage.read_or_none(place) or b"")
    except ValueError:  # missing, or cut off
        return None


def _write(place: str, answer: Any) -> None:
    with contextlib.suppress(RetryableError):  # the store may be read-only
        storage.write_atomically(place, json.dumps(answer).encode())
