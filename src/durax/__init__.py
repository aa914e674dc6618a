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

# Each is imported on demand, so that a config mistake never waits for JAX.
_MODULES = {
    "errors": ("ConfigError", "DuraxError", "InputError", "Preempted", "RetryableError"),
    "config": ("Config", "load_config"),
    "checkpoint": ("CheckpointInfo",),
    "callback": ("Callback", "Status"),
    "train.trainer": ("Result", "Trainer"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"durax.{module}"), name)
    raise AttributeError(f"module 'durax' has no attribute '{name}'")
