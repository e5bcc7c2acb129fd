"""All the settings of a run."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from maskwork.config.data import DataConfig, ObjectiveConfig
from maskwork.config.model import ModelConfig, ModelSettings
from maskwork.config.monitoring import MonitoringConfig
from maskwork.config.optimizer import OptimizerConfig, OptimizerSettings
from maskwork.config.section import Section
from maskwork.config.task import AttackConfig, HardenConfig, TaskConfig
from maskwork.config.training import BatchConfig, CheckpointConfig, ParallelConfig, TrainConfig


class Settings(Section):
    """The settings as a user writes them and a run stores them. `None` may stand for a default."""

    out: Path
    """The run folder. All nodes must share it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data, the masks and the dropout."""
    model: ModelSettings
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    data: DataConfig
    batch: BatchConfig = Field(default_factory=BatchConfig)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    train: TrainConfig = Field(default_factory=TrainConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    monitoring: MonitoringConfig = Field(default_factory=MonitoringConfig)
    task: TaskConfig | None = None
    """For `finetune`, `evaluate`, `attack` and `harden`."""
    attack: AttackConfig | None = None
    """For `attack` and `harden`."""
    harden: HardenConfig | None = None
    """For `harden`."""


class Config(Settings):
    """The settings with every default filled in. `training/resolve.py` makes them."""

    model: ModelConfig
    optimizer: OptimizerConfig
