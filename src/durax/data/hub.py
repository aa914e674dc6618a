"""The Hugging Face Hub: downloads into its usual cache, and the splits of its data sets."""

import contextlib
import json
import logging
import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from durax import background, extras, storage
from durax.config import Config
from durax.config.config import absolute
from durax.config.schema import DataConfig
from durax.data.files import digest_of
from durax.errors import InputError, RetryableError

logger = logging.getLogger(__name__)

SCHEME = "hf://"
# In MaxText these name a loader for local files, and no repository.
_LOADERS = ("", "parquet", "json", "text", "csv", "arrow")
_DOWNLOADS_AT_ONCE = 8


def download(address: str, patterns: Sequence[str], kind: str = "model") -> Path:
    """A folder with the matching files of `[hf://]org/name[@revision]`, a model or a dataset."""
    from huggingface_hub import snapshot_download, utils

    class LateBar(utils.tqdm):
        """Stays out of the log when the files are in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    name, revision = _name_and_revision(address)
    with _asking_the_hub(address, kind):
        folder = snapshot_download(
            name, repo_type=kind, revision=revision, allow_patterns=[*patterns], tqdm_class=LateBar
        )
    return Path(folder)


def names_a_dataset(data: DataConfig) -> bool:
    return data.hf_path not in _LOADERS


def download_pattern(data: DataConfig, pattern: str) -> str:
    """Download what a pattern inside hf_path matches. Returns the folder that it starts from."""
    if clone := _clone(data):
        return os.path.join(clone, data.hf_data_dir)
    # The Hub's client matches with fnmatch, whose `*` crosses folders.
    inside = posixpath.normpath(posixpath.join(data.hf_data_dir, pattern)).replace("**/", "*")
    # It may name a folder, or a Megatron prefix.
    patterns = [inside + ending for ending in ("", "/*", ".bin", ".idx")]
    return str(download(data.hf_path, patterns, "dataset") / data.hf_data_dir)


def download_split(config: Config, split: str, key: str) -> list[str]:
    """The local paths of the files that `datasets` reads for this split, which `key` names."""
    from huggingface_hub import hf_hub_download

    data = config.data
    clone = _clone(data)
    commit, splits = ("", _list_splits(config, clone, None)) if clone else _splits_on_hub(config)
    if split not in splits:
        raise config.error(f"it has no such split, only: {', '.join(splits)}", "hf_path", key)
    if clone:
        return splits[split]
    name, _ = _name_and_revision(data.hf_path)

    def fetch(file: str) -> str:
        with _asking_the_hub(data.hf_path, "dataset"):  # with a commit, a cached file asks nothing
            return hf_hub_download(name, file, repo_type="dataset", revision=commit)

    return background.parallel_map(fetch, splits[split], _DOWNLOADS_AT_ONCE)


def _splits_on_hub(config: Config) -> tuple[str, dict[str, list[str]]]:
    """The data set's commit, and each split's files in it. The token store remembers them."""
    from huggingface_hub import HfApi

    data = config.data
    name, revision = _name_and_revision(data.hf_path)
    asked = digest_of([name, revision, data.hf_name, data.hf_data_dir])
    memo = f"{config.token_cache_dir}/hub/{asked}.json"
    known = json.loads(storage.read_or_none(memo) or "{}")
    try:
        with _asking_the_hub(data.hf_path, "dataset"):
            commit = HfApi().dataset_info(name, revision=revision, expand=["sha"]).sha
            if commit != known.get("commit"):
                root, splits = f"hf://datasets/{name}@{commit}/", _list_splits(config, name, commit)
                inside = {s: [file.removeprefix(root) for file in splits[s]] for s in splits}
                known = {"version": 1, "commit": commit, "splits": inside}
                with contextlib.suppress(RetryableError):  # the store may be read-only
                    storage.write_atomically(memo, json.dumps(known).encode())
    except RetryableError as error:
        if not known:
            raise
        logger.info("Using %s as it was at commit %s: %s", name, known["commit"], error)
    return known["commit"], known["splits"]


def _list_splits(config: Config, path: str, commit: str | None) -> dict[str, list[str]]:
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


def _clone(data: DataConfig) -> str | None:
    folder = absolute(data.hf_path)
    return folder if os.path.isdir(folder) else None


def _name_and_revision(address: str) -> tuple[str, str | None]:
    name, _, revision = address.removeprefix(SCHEME).partition("@")
    return name, revision or None


@contextlib.contextmanager
def _asking_the_hub(address: str, kind: str) -> Iterator[None]:
    """A wrong name or a missing token is the user's to correct. Any other fault may pass."""
    from huggingface_hub import errors

    def is_clients(error: Exception) -> bool:
        return type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore"))

    with storage.retryable(f"download {address}", also=is_clients):
        try:
            yield
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (400, 401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise InputError(
                    f"{address} is no file or folder, and the Hugging Face Hub gives no such "
                    f"{kind}. Write hf://org/name, and set HF_TOKEN if it is gated or private."
                ) from None
            raise
