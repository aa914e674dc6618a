"""The files of a Hugging Face model: in a folder, on gs:// or on the Hub. Nothing is unpickled."""

import contextlib
import fnmatch
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from durax import storage
from durax.data import hub
from durax.errors import InputError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_MODEL = "tokenizer.model"


@contextlib.contextmanager
def fetched(location: str, *patterns: str) -> Iterator[Path]:
    """A local folder with those of the model's small files that match."""
    if location.startswith(hub.SCHEME):
        yield hub.download(location, patterns)
    elif not storage.is_remote(location):
        yield Path(location)
    else:
        with tempfile.TemporaryDirectory(prefix="durax-") as copy:
            with storage.retryable(f"read {location}"):
                for file in storage.path(location).iterdir():
                    if any(fnmatch.fnmatch(file.name, pattern) for pattern in patterns):
                        Path(copy, file.name).write_bytes(file.read_bytes())
            yield Path(copy)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def tokenizer_settings(folder: Path, location: str) -> dict[str, Any]:
    """The keys that read text as this model's own tokenizer does; none if it comes without one."""
    settings: dict[str, Any] = {"tokenizer_path": location, "tokenizer_type": "auto"}
    if (folder / TOKENIZER).exists():
        try:
            return settings | {"add_bos": _starts_with_bos(read_json(folder / TOKENIZER))}
        except (AttributeError, LookupError, TypeError):
            raise InputError(f"{TOKENIZER} in {location} has a damaged post_processor") from None
    return settings if (folder / TOKENIZER_MODEL).exists() else {}


def _starts_with_bos(tokenizer: dict[str, Any]) -> bool:
    last_step = tokenizer.get("post_processor") or {}
    templates = (step.get("single") for step in last_step.get("processors", [last_step]))
    return any(template and "SpecialToken" in template[0] for template in templates)
