"""The settings in which a resumed run differs from its checkpoint."""

from collections.abc import Mapping
from typing import Any

from durax.config import Config, stored
from durax.config.schema import SECTION_OF_KEY

Changes = dict[str, dict[str, Any]]

# Where the run is, what it took from its checkpoint, and what only other commands read.
_SILENT_KEYS = ("base_output_directory", "run_name", "data_reading_version")
_SILENT_SECTIONS = ("sampling", "launch")
# A score that was measured under another value of one of these says nothing about the next.
# `evaluated_data` is no key, but a digest of the rows and items that an evaluation scores.
EVALUATION_KEYS = (
    "evaluated_data eval_files eval_data_columns eval_steps evaluators max_target_length packing "
    "tokenizer_path add_bos add_eos dataset_type sft_train_on_completion_only"
).split()
_TRAINING_LOSS_KEYS = ("train_files", "z_loss_multiplier", "load_balance_loss_weight")
_OTHER_KEYS_OF_THE_LOSS = ("phases", "max_target_length", "learning_rate", "rollback_on_divergence")


def changed_settings(
    saved: Mapping[str, Any], config: Config, rows_before: int | None, rows_now: int
) -> Changes:
    """`rows_per_step` is among them, since other hardware changes it with no key changed."""
    before = stored(saved) | {"rows_per_step": rows_before or rows_now}
    now = config.values() | {"rows_per_step": rows_now}
    return {
        key: {"old": before[key], "new": value}
        for key, value in now.items()
        if before[key] != value
        and key not in _SILENT_KEYS
        and SECTION_OF_KEY.get(key) not in _SILENT_SECTIONS
    }


def voids_scores(changes: Changes, config: Config) -> bool:
    keys = [key for key in EVALUATION_KEYS if key != "eval_files"]  # they may only have moved
    if not config.evaluation.monitor_metric.startswith("eval/"):
        keys += _TRAINING_LOSS_KEYS
    return any(key in changes for key in keys)


def voids_losses(changes: Changes) -> bool:
    """Whether the training loss may rightly jump."""
    return any(key in changes for key in (*_TRAINING_LOSS_KEYS, *_OTHER_KEYS_OF_THE_LOSS))


def describe(changes: Changes) -> str:
    return "; ".join(f"{key} was {v['old']} and is now {v['new']}" for key, v in changes.items())
