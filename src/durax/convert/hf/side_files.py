"""The small files beside a published model that change how it behaves, such as its chat template.

A run keeps them with its tokenizer, and an export passes them on.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from durax import storage
from durax.data import hub
from durax.errors import InputError

GENERATION = "generation_config.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_MODEL = "config.json"
_SETTINGS = (GENERATION, TOKENIZER_SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, _MODEL)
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

Files = Mapping[str, bytes]


def read(tokenizer_path: str) -> dict[str, bytes]:
    """The side files of this tokenizer's folder or Hub repository, by their relative names."""
    if tokenizer_path == "bytes":
        return {}
    with storage.retryable(f"read {tokenizer_path}"):
        is_named = tokenizer_path.startswith(hub.SCHEME)
        place = None if is_named else storage.path(os.path.expanduser(tokenizer_path))
        if place is None or not place.exists():
            patterns = [*_SETTINGS, *_TEMPLATES, f"{NAMED_TEMPLATES}/*.jinja"]
            place = epath.Path(hub.download(tokenizer_path, patterns))
        folder = place if place.is_dir() else place.parent
        present = {file.name for file in folder.iterdir()}
        names = [name for name in (*_SETTINGS, *_TEMPLATES) if name in present]
        if NAMED_TEMPLATES in present:
            named = (file.name for file in (folder / NAMED_TEMPLATES).iterdir())
            names += [f"{NAMED_TEMPLATES}/{name}" for name in named if name.endswith(".jinja")]
        return {name: (folder / name).read_bytes() for name in names}


def templates(files: Files) -> dict[str, bytes]:
    """The chat templates, which pass on as they are."""
    return {name: content for name, content in files.items() if "chat_template" in name}


def settings(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (TypeError, ValueError) as error:
        raise InputError(f"the tokenizer's {name} holds no JSON object: {error}") from None


def is_of_model(files: Files, exported: Mapping[str, Any]) -> bool:
    """False where a model with this config.json only borrowed the published one's tokenizer."""
    published = _text_model(files)
    return all(published.get(key) in (None, exported.get(key)) for key in _SIZES)


def special_ids(files: Files) -> dict[str, Any]:
    """As the published config.json has them. A chat model has several that end its turn."""
    model = _text_model(files)
    return {key: model[key] for key in _ID_KEYS if model.get(key) is not None}


def context_length(files: Files) -> int | None:
    model = _text_model(files)
    return model.get("max_position_embeddings", model.get("n_positions"))


def generation(files: Files) -> dict[str, Any]:
    """How the published model samples and where it stops."""
    if GENERATION in files:
        published = settings(files, GENERATION)
    else:
        model = _text_model(files)
        published = {key: model.get(key) for key in (*_ID_KEYS, *_OLDER_GENERATION_KEYS)}
    # With this mark, transformers would make the settings again from the export's config.json.
    published.pop("_from_model_config", None)
    return {key: value for key, value in published.items() if value is not None}


def _text_model(files: Files) -> dict[str, Any]:
    model = settings(files, _MODEL)
    return model | (model.get("text_config") or {})
