"""The small files of a Hugging Face model: in a folder, in a bucket or on the Hub.

Its side files, such as the chat template, change how it behaves. A run keeps them with its
tokenizer, and an export passes them on.
"""

import json
import os
from collections.abc import Mapping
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
GENERATION = "generation_config.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_SETTINGS = (GENERATION, TOKENIZER_SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, CONFIG)
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES = "additional_chat_templates"
_SIZES = ("vocab_size", "hidden_size", "n_embd", "num_hidden_layers", "n_layer")
_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Before generation_config.json existed these were in config.json, where transformers still looks.
_OLDER_GENERATION_KEYS = """
    do_sample temperature top_k top_p repetition_penalty
    no_repeat_ngram_size num_beams length_penalty min_length max_length bad_words_ids
    suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
""".split()

Files = Mapping[str, bytes]  # contents by relative name


def folder_with(location: str, *patterns: str) -> str:
    """The model's folder. Of one on the Hub, it has the files that match."""
    return str(hub.download(location, patterns)) if location.startswith(hub.SCHEME) else location


def read_json(path: str) -> dict[str, Any]:
    if (content := storage.read_or_none(path)) is None:
        raise InputError(f"{path} is missing")
    return parsed({path: content}, path)


def parsed(files: Files, name: str) -> dict[str, Any]:
    """The JSON object in one of the files. A missing file counts as an empty object."""
    try:
        content = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"can't read {name}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{name} should hold a JSON object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def tokenizer_settings(location: str) -> dict[str, Any]:
    """The keys that read text as this model's own tokenizer does; none if it comes without one."""
    folder = folder_with(location, TOKENIZER, TOKENIZER_MODEL)
    settings: dict[str, Any] = {"tokenizer_path": location, "tokenizer_type": "auto"}
    if storage.stat(f"{folder}/{TOKENIZER}"):
        try:
            return settings | {"add_bos": _starts_with_bos(read_json(f"{folder}/{TOKENIZER}"))}
        except (AttributeError, LookupError, TypeError):
            raise InputError(f"{TOKENIZER} in {location} has a damaged post_processor") from None
    return settings if storage.stat(f"{folder}/{TOKENIZER_MODEL}") else {}


def _starts_with_bos(tokenizer: dict[str, Any]) -> bool:
    last_step = tokenizer.get("post_processor") or {}
    templates = (step.get("single") for step in last_step.get("processors", [last_step]))
    return any(template and "SpecialToken" in template[0] for template in templates)


def read_side_files(location: str) -> dict[str, bytes]:
    """Those of a folder or a Hub repository, or those beside a tokenizer's file."""
    if location == "bytes":
        return {}
    folder = os.path.expanduser(location)
    if location.startswith(hub.SCHEME) or not storage.exists(folder):
        patterns = [*_SETTINGS, *_TEMPLATES, f"{NAMED_TEMPLATES}/*.jinja"]
        folder = str(hub.download(location, patterns))
    elif storage.stat(folder):
        folder = os.path.dirname(folder) or "."
    present = storage.names(folder)
    names = [name for name in (*_SETTINGS, *_TEMPLATES) if name in present]
    named = storage.names(f"{folder}/{NAMED_TEMPLATES}")
    names += [f"{NAMED_TEMPLATES}/{name}" for name in named if name.endswith(".jinja")]
    return {name: storage.read(f"{folder}/{name}") for name in names}


def chat_templates(files: Files) -> dict[str, bytes]:
    """The chat templates, which pass on as they are."""
    return {name: content for name, content in files.items() if "chat_template" in name}


def is_of_model(files: Files, exported: Mapping[str, Any]) -> bool:
    """False where a model with this config.json only borrowed the published one's tokenizer."""
    published = _text_model(files)
    return all(published.get(key) in (None, exported.get(key)) for key in _SIZES)


def special_ids(files: Files) -> dict[str, Any]:
    """As the published config.json has them."""
    model = _text_model(files)
    return {key: model[key] for key in _ID_KEYS if model.get(key) is not None}


def published_context(files: Files) -> int | None:
    model = _text_model(files)
    return model.get("max_position_embeddings", model.get("n_positions"))


def generation_settings(files: Files) -> dict[str, Any]:
    """How the published model samples and where it stops."""
    if GENERATION in files:
        published = parsed(files, GENERATION)
    else:
        model = _text_model(files)
        published = {key: model.get(key) for key in (*_ID_KEYS, *_OLDER_GENERATION_KEYS)}
    # With this mark, transformers would make the settings again from the export's config.json.
    published.pop("_from_model_config", None)
    return {key: value for key, value in published.items() if value is not None}


def stop_ids(files: Files) -> list[int]:
    """Every id at which the published model stops. A chat model has several."""
    stated = (part.get("eos_token_id") for part in (generation_settings(files), _text_model(files)))
    lists = (ids if isinstance(ids, list) else [ids] for ids in stated)
    return [id_ for ids in lists for id_ in ids if isinstance(id_, int)]


def _text_model(files: Files) -> dict[str, Any]:
    model = parsed(files, CONFIG)
    return model | (model.get("text_config") or {})
