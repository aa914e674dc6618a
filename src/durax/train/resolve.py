"""Where training would set out from, for commands that only look. This takes no lock."""

import contextlib

from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.manifest import DamageError, Manifest
from durax.config import Config


def newest_manifest(run_dir: str) -> Manifest | None:
    folder = CheckpointFolder(f"{run_dir}/checkpoints")
    for step in reversed(folder.steps()):
        with contextlib.suppress(DamageError):
            return folder.manifest(step)
    return None


def as_training_would_start(config: Config, manifest: Manifest | None) -> Config:
    """With the architecture and the tokenizer of the run's checkpoint, or of its first weights."""
    if not (manifest or config.load_parameters_path or config.load_full_state_path):
        return config.portable()
    from durax.train.starting_point import (
        find_start,  # it loads the model's code, which takes seconds
    )

    return find_start(config.portable(), manifest.config if manifest else None).config
