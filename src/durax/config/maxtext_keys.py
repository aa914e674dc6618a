"""What is known of MaxText 0.2.7's keys and presets. The tables are in maxtext_keys.yml."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

# MaxText's names for some of our keys.
ALIASES = {
    "grain_train_files": "train_files",
    "hf_train_files": "train_files",
    "grain_eval_files": "eval_files",
    "hf_eval_files": "eval_files",
    "async_checkpointing_timeout_secs": "checkpoint_timeout_seconds",
    "cosine_learning_rate_final_fraction": "learning_rate_final_fraction",
}
OFF = ("", "none", "null", "false", "0", "[]", "{}")


class KeyRule(NamedTuple):
    neutral_values: tuple[str, ...]
    advice: str
    refuses: bool
    unless: str  # a `key=value` of ours under which the key is harmless


@functools.cache
def rules() -> dict[str, KeyRule | None]:
    """Each key that only MaxText has. One that is without effect at any value has no rule."""
    names = " ".join(_tables()["without_effect"].values()).split()
    rules: dict[str, KeyRule | None] = dict.fromkeys(names)
    for table in ("refused", "replaced"):
        for group in _tables()[table]:
            for entry in group["keys"].split():
                key, _, listed = entry.partition("=")
                values = listed.split("|")
                neutral = (*values, *(OFF if "" in values else ()))
                unless = group.get("unless", "")
                rules[key] = KeyRule(neutral, group["advice"], table == "refused", unless)
    return rules


def decoder_block(model_name: str) -> str | None:
    """MaxText's kind of layer for this preset. None for a family that MaxText lacks."""
    blocks = _tables()["blocks"].items()
    return next((block for start, block in blocks if model_name.startswith(start)), None)


def preset_differences(model_name: str) -> Mapping[str, Any]:
    """The values of MaxText's preset that aren't those of ours, which is the published model."""
    return dict(_tables()["presets"].get(model_name, {}))


def defaults(kind: str) -> Mapping[str, Any]:
    """MaxText's defaults of the `sizes`, or of the keys that shape `training`. Ours are others."""
    return dict(_tables()["defaults"][kind])


def keys_not_followed(block: str, is_tied: bool, rope_type: str, *kinds: str) -> list[str]:
    """Our keys, of these kinds, that MaxText's block ignores or computes something else from."""
    keys = []
    for kind in kinds:
        for key, listed in _tables()["followed_by"][kind].items():
            blocks = listed.split()
            is_listed = block in blocks or block.partition("/")[0] in blocks
            is_followed = not is_listed if "not" in blocks else is_listed
            if not is_followed:
                keys.append(key)
    if not is_tied:
        keys.append("final_logits_soft_cap")
    if rope_type != "default":
        keys.append("rope_linear_scaling_factor")
    return keys


@functools.cache
def _tables() -> dict[str, Any]:
    return dict(yaml.safe_load(Path(__file__).with_name("maxtext_keys.yml").read_bytes()))
