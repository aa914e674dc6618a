"""Language model pretraining in JAX that never loses a run."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from durax.callback import Callback, Status
    from durax.checkpoint import CheckpointInfo
    from durax.config import Config, load_config
    from durax.errors import ConfigError, DuraxError, InputError, Preempted, RetryableError
    from durax.train.trainer import Result, Trainer

__all__ = [
    "Callback",
    "CheckpointInfo",
    "Config",
    "ConfigError",
    "DuraxError",
    "InputError",
    "Preempted",
    "Result",
    "RetryableError",
    "Status",
    "Trainer",
    "load_config",
]

# Lightest first. Each is imported on demand, so that a config mistake never waits for JAX.
_HOMES = ("errors", "config", "checkpoint", "callback", "train.trainer")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"durax.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'durax' has no attribute '{name}'")
