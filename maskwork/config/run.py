"""All the settings of a run."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from maskwork.config.data import DataConfig, ObjectiveConfig
from maskwork.config.model import ModelConfig
from maskwork.config.monitoring import MonitoringConfig
from maskwork.config.section import Section
from maskwork.config.task import AttackConfig, HardenConfig, TaskConfig
from maskwork.config.training import BatchConfig, CheckpointConfig, OptimizerConfig, ParallelConfig, TrainConfig


class Config(Section):
    out: Path
    """The run folder. All nodes must share it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data, the masks and the dropout."""
    model: ModelConfig
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    data: DataConfig
    batch: BatchConfig = Field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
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
