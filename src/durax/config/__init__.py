"""Flat keys outside, small typed sections inside. Imports no JAX, so mistakes are reported fast."""

from durax.config.config import Config
from durax.config.loading import default_values, load_config, load_config_from_arguments
from durax.config.schema import (
    CampaignConfig,
    CheckpointConfig,
    DataConfig,
    EvaluationConfig,
    ExecutionConfig,
    FaultConfig,
    LaunchConfig,
    LoggingConfig,
    ModelConfig,
    OptimizerConfig,
    PluginConfig,
    RegistryConfig,
    RunConfig,
    SamplingConfig,
)
from durax.config.stored import storable, stored

__all__ = [
    "CampaignConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvaluationConfig",
    "ExecutionConfig",
    "FaultConfig",
    "LaunchConfig",
    "LoggingConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PluginConfig",
    "RegistryConfig",
    "RunConfig",
    "SamplingConfig",
    "default_values",
    "load_config",
    "load_config_from_arguments",
    "storable",
    "stored",
]
