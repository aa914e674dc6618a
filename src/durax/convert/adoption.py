"""The settings that come with some weights, against those that the user gave."""

import logging
from collections.abc import Mapping
from typing import Any

from durax.config import Config, ModelConfig, default_values
from durax.config.config import absolute
from durax.config.origins import DEFAULT
from durax.config.schema import ARCHITECTURE_KEYS
from durax.convert.hf.architecture import differences
from durax.data.tokenizer import load_tokenizer
from durax.errors import DuraxError

logger = logging.getLogger(__name__)


def model_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a stored config that go with its weights. None of them names code to import."""
    return {key: saved[key] for key in ModelConfig.model_fields if key != "use_random_routing"}


def adopt(
    config: Config, settings: Mapping[str, Any], source: str, overrules_preset: bool = False
) -> Config:
    """Take the architecture and the tokenizer. Of the other settings, the user's own win."""
    defaults = default_values()
    # An option that the source doesn't mention is one that its model doesn't have.
    settings = {key: defaults[key] for key in ARCHITECTURE_KEYS} | dict(settings)
    if settings.get("model_name") == config.model.model_name:
        # Naming the preset again doesn't contradict what the weights' own run changed in it.
        keys = ModelConfig.model_fields if overrules_preset else ARCHITECTURE_KEYS
        preset = {key: getattr(config, key) for key in keys if config.origins[key].is_preset}
        config = config.updated(preset, DEFAULT)
    taken = {k: v for k, v in settings.items() if k in ARCHITECTURE_KEYS or is_open(config, k)}
    positions = settings["trainable_position_size"]
    if is_open(config, "max_target_length") and 0 < positions < config.execution.max_target_length:
        taken["max_target_length"] = positions
    adopted = config.updated(taken, source)
    _check_architecture(config, adopted, source)
    if "tokenizer_path" not in settings:
        if is_open(config, "tokenizer_path"):
            logger.warning("%s has no tokenizer. Name one with tokenizer_path.", source)
    elif not is_same_path(adopted.data.tokenizer_path, settings["tokenizer_path"]):
        _check_tokenizer(adopted, settings, source)
    return adopted


def is_open(config: Config, key: str) -> bool:
    """Whether the user left this key for others to fill."""
    return config.is_default(key) or (key == "vocab_size" and config.model.vocab_size == -1)


def is_same_path(given: str, saved: str) -> bool:
    """A run saves local paths in full, and names such as `bytes` as they are."""
    return saved in (given, absolute(given))


def _check_architecture(config: Config, adopted: Config, source: str) -> None:
    # One model has several spellings, so it is what the keys compute that has to agree.
    theirs = adopted.model
    given = {key: getattr(config, key) for key in ARCHITECTURE_KEYS if not is_open(config, key)}
    described = config.model.model_copy(update={"vocab_size": theirs.vocab_size} | given)
    if not differences(theirs, described):
        return
    for key, value in given.items():
        if differences(theirs, theirs.model_copy(update={key: value})):
            has = adopted.values()[key]
            raise config.error(f"{source} has {key}={has}. Remove the setting.", key)


def _check_tokenizer(config: Config, settings: Mapping[str, Any], source: str) -> None:
    own = {key: settings[key] for key in ("tokenizer_path", "tokenizer_type")}
    try:
        theirs = load_tokenizer(config.data.model_copy(update=own))
    except DuraxError:
        return  # it has moved, and the user says where to
    texts = (t.decode(list(range(t.vocab_size))) for t in (theirs, load_tokenizer(config.data)))
    if len(set(texts)) > 1:
        problem = f"{source} has another tokenizer, {own['tokenizer_path']}. Remove the setting."
        raise config.error(problem, "tokenizer_path")
