"""What Durax asks of a model registry."""

import abc
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from durax.config import Config
from durax.errors import RetryableError
from durax.redaction import without_passwords

Tags = Mapping[str, str]  # a tag without a value has an empty one
VERSION_KEY = "version"
# The clients, and the libraries that they talk through. Their errors share no base class.
_CLIENTS = ("mlflow", "clearml", "sqlalchemy", "sqlite3", "urllib3", "botocore", "google")


class CheckpointSummary(NamedTuple):
    step: int
    fingerprint: str  # the same for the same arrays at the same step
    metrics: Mapping[str, float]
    config: Mapping[str, object]
    file_bytes: Mapping[str, int]  # by path in the checkpoint


class Registry(abc.ABC):
    """The versions of one model name. Each method makes one attempt, and raises what went wrong."""

    scheme: ClassVar[str]  # how its addresses start

    def __init__(self, uri: str, config: Config) -> None:
        self.uri = uri
        self.model_name = config.model_registry.registry_model_name or config.run.run_name

    @abc.abstractmethod
    def versions(self) -> list[Tags]:
        """The tags of every version."""

    @abc.abstractmethod
    def store(self, folder: str, summary: CheckpointSummary) -> str:
        """Copy the files of a folder, and return a handle for `register`. No version exists yet."""

    @abc.abstractmethod
    def register(self, handle: str, summary: CheckpointSummary, tags: Tags) -> str:
        """Make a version of what was stored, and return its address."""

    @abc.abstractmethod
    def download(self, address: str) -> str:
        """A local folder with what was stored, under any model name."""


@contextlib.contextmanager
def client_errors(action: str) -> Iterator[None]:
    """Raise a client's error as a RetryableError, without the password of any URI in it."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or type(error).__module__.startswith(_CLIENTS)):
            raise
        cause = without_passwords(str(error) or repr(error))
        raise RetryableError(f"could not {action}: {cause}") from None


def next_version_tag(versions: Iterable[Tags]) -> str:
    """v1.0, or the one after the highest, be that a tag's name or the value of `version`."""
    words = (word for tags in versions for word in (*tags, tags.get(VERSION_KEY, "")))
    matches = (re.fullmatch(r"v([0-9]+)\.([0-9]+)", word) for word in words)
    major, minor = max(((int(m[1]), int(m[2])) for m in matches if m), default=(1, -1))
    return f"v{major}.{minor + 1}"


def parse_tags(tags: Iterable[str]) -> dict[str, str]:
    return {key: value for key, _, value in (tag.partition("=") for tag in tags)}
