"""Flat keys outside, small typed sections inside. Imports no JAX, so mistakes are reported fast."""

from durax.config.config import Config
from durax.config.loading import default_values, load_config, load_config_from_arguments
from durax.config.schema import (
    CheckpointConfig,
    DataConfig,
    EvaluationConfig,
    ExecutionConfig,
    LoggingConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
    SamplingConfig,
)
from durax.config.stored import storable, stored

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvaluationConfig",
    "ExecutionConfig",
    "LoggingConfig",
    "ModelConfig",
    "OptimizerConfig",
    "RunConfig",
    "SamplingConfig",
    "default_values",
    "load_config",
    "load_config_from_arguments",
    "storable",
    "stored",
]
