"""Typed, frozen settings. They are passed in; nothing reads them from a global."""

from maskwork.config.data import DataConfig, ObjectiveConfig, SourceConfig, StepConfig, StorageConfig
from maskwork.config.families import FAMILIES
from maskwork.config.loading import (
    dotted,
    dump_config,
    load_config,
    named_family,
    preset_names,
    preset_text,
    read_settings,
    set_defaults,
    train_settings,
)
from maskwork.config.model import ModelConfig, ModelSettings
from maskwork.config.optimizer import OptimizerConfig
from maskwork.config.run import Config, Settings
from maskwork.config.section import Key, Section, validate
from maskwork.config.task import AttackConfig, DecodingConfig, GenerationConfig, HardenConfig, TaskConfig
from maskwork.config.training import BatchConfig, CheckpointConfig, MonitoringConfig, ParallelConfig, TrainConfig

__all__ = [
    "FAMILIES",
    "AttackConfig",
    "BatchConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DecodingConfig",
    "GenerationConfig",
    "HardenConfig",
    "Key",
    "ModelConfig",
    "ModelSettings",
    "MonitoringConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "Section",
    "Settings",
    "SourceConfig",
    "StepConfig",
    "StorageConfig",
    "TaskConfig",
    "TrainConfig",
    "dotted",
    "dump_config",
    "load_config",
    "named_family",
    "preset_names",
    "preset_text",
    "read_settings",
    "set_defaults",
    "train_settings",
    "validate",
]
