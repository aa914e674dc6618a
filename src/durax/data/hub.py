"""Downloads from the Hugging Face Hub, which wait for as long as it says."""

import contextlib
import dataclasses
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from durax import storage
from durax.config.schema import DataConfig
from durax.errors import InputError

logger = logging.getLogger(__name__)
T = TypeVar("T")

SCHEME = "hf://"
# A data set's file is at `hf://datasets/NAME@COMMIT/PATH`.
DATASETS = f"{SCHEME}datasets/"
# In MaxText these name a loader for local files, and no repository.
_LOADERS = ("", "parquet", "json", "text", "csv", "arrow")
_SECONDS_UNLESS_TOLD, _MOST_SECONDS_OF_WAITING = 5, 3600


def names_a_dataset(data: DataConfig) -> bool:
    return data.hf_path not in _LOADERS


def name_and_revision(address: str) -> tuple[str, str | None]:
    name, _, revision = address.removeprefix(SCHEME).partition("@")
    return name, revision or None


def download(address: str, patterns: Sequence[str]) -> Path:
    """A folder in the usual cache, with the matching files of `[hf://]org/name[@revision]`."""
    from huggingface_hub import snapshot_download, utils

    class LateBar(utils.tqdm):
        """Stays out of the log when the files are in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    name, revision = name_and_revision(address)
    options: dict[str, Any] = {"allow_patterns": [*patterns], "tqdm_class": LateBar}
    return Path(
        ask(address, "model", lambda: snapshot_download(name, revision=revision, **options))
    )


class _TooManyRequests(Exception):
    pass


def ask(address: str, kind: str, request: Callable[[], T]) -> T:
    """Make the request, and again whenever the Hub says to come back later."""

    def attempt() -> T:
        with explained(address, kind):
            try:
                return request()
            except Exception as error:
                seconds = _seconds_to_wait(error)
                if seconds is None or seconds > _MOST_SECONDS_OF_WAITING:
                    raise
        logger.info("Waiting %d s for %s, as the Hub asks", seconds, address)
        time.sleep(seconds)
        raise _TooManyRequests("the Hub limits the rate of requests")

    with storage.retry_limit(_MOST_SECONDS_OF_WAITING):
        action = f"download {address}"
        return storage.retry(action, attempt, lambda error: isinstance(error, _TooManyRequests))


@contextlib.contextmanager
def explained(address: str, kind: str) -> Iterator[None]:
    """A wrong name or a missing token is the user's to correct. Any other fault may pass."""
    from huggingface_hub import errors

    def is_clients(error: Exception) -> bool:
        return type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore"))

    with storage.retryable(f"download {address}", also=is_clients):
        try:
            yield
        except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            status = getattr(_response_behind(error), "status_code", None)
            if status in (400, 401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise InputError(
                    f"{address} is no file or folder, and the Hugging Face Hub gives no such "
                    f"{kind}. Write hf://org/name, and set HF_TOKEN if it is gated or private."
                ) from None
            raise


def _response_behind(error: BaseException | None) -> Any:
    """The libraries wrap an HTTP error in their own."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    return getattr(error, "response", None)


def _seconds_to_wait(error: BaseException) -> int | None:
    """None unless HTTP 429 lies behind the error."""
    response = _response_behind(error)
    if response is None or response.status_code != 429:
        return None
    # The Hub's own header reads `"api";r=0;t=55`.
    own = response.headers.get("RateLimit", "").rpartition("t=")[2]
    told = response.headers.get("Retry-After", own).strip()
    return int(told) if told.isdecimal() else _SECONDS_UNLESS_TOLD


@dataclasses.dataclass
class _Copy:
    """A data set's file on this disk, for as long as anything holds it."""

    holders: int = 0
    path: str = ""
    downloading: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    folders: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


_copies: dict[str, _Copy] = {}
_copies_lock = threading.Lock()


@contextlib.contextmanager
def holding(locations: Iterable[str]) -> Iterator[None]:
    """In here, `on_disk` downloads each of these once at most. Afterwards they are deleted."""
    held = [location for location in locations if location.startswith(DATASETS)]
    with _copies_lock:
        for location in held:
            _copies.setdefault(location, _Copy()).holders += 1
    try:
        yield
    finally:
        with _copies_lock:
            for location in held:
                _copies[location].holders -= 1
                if not _copies[location].holders:
                    _copies.pop(location).folders.close()


@contextlib.contextmanager
def on_disk(location: str) -> Iterator[str]:
    """A copy of a data set's file. Any other location stays as it is."""
    if not location.startswith(DATASETS):
        yield location
        return
    with holding([location]):
        copy = _copies[location]
        with copy.downloading:
            copy.path = copy.path or _fetch(location, copy.folders)
        yield copy.path


def _fetch(location: str, folders: contextlib.ExitStack) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, _, inside = location.removeprefix(DATASETS).partition("@")
    commit, _, path = inside.partition("/")
    options: dict[str, Any] = {"repo_type": "dataset", "revision": commit}
    if isinstance(cached := try_to_load_from_cache(name, path, **options), str):
        return cached
    options["cache_dir"] = folders.enter_context(tempfile.TemporaryDirectory(prefix="durax-"))
    return ask(location, "dataset", lambda: hf_hub_download(name, path, **options))
