"""All the settings of a run, and the properties of each key."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from maskwork.config.data import DataConfig, ObjectiveConfig, StepConfig
from maskwork.config.methods.networks import TeacherSettings
from maskwork.config.model import ModelConfig, ModelSettings
from maskwork.config.optimizer import OptimizerConfig, OptimizerSettings
from maskwork.config.section import Key, Section, properties_in
from maskwork.config.task import AttackConfig, HardenConfig, TaskConfig
from maskwork.config.training import BatchConfig, CheckpointConfig, MonitoringConfig, ParallelConfig, TrainConfig

PHASE_SECTIONS = ("data", "batch", "objective", "model", "optimizer", "train", "teacher")


class PhaseSettings(Section):
    """An entry of `phases`: where it begins, and what it changes. `config/phases.py` applies the changes."""

    after_step: NonNegativeInt | None = None
    """The last step before the phase."""
    after_tokens: NonNegativeInt | None = None
    """In place of `after_step`: the phase begins once the run has had this many tokens."""
    data: dict[str, Any] = Field(default_factory=dict)
    """Any of `train`, `seq_len`, `temperature` and `size_cap`."""
    batch: dict[str, Any] = Field(default_factory=dict)
    """`global_size` or `micro_size`."""
    objective: dict[str, Any] = Field(default_factory=dict)
    """Some of the objective's settings, or another objective."""
    model: dict[str, Any] = Field(default_factory=dict)
    """`dropout`, `rope_base` or `rope_scaling`."""
    optimizer: dict[str, Any] = Field(default_factory=dict)
    """Any key but `name` and `initial_accumulator`."""
    train: dict[str, Any] = Field(default_factory=dict)
    """`precision`, `tf32`, `fp8`, `only` or `spike_factor`."""
    teacher: dict[str, Any] = Field(default_factory=dict)
    """`weight` or `temperature`."""

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        return {name: getattr(self, name) for name in PHASE_SECTIONS if getattr(self, name)}

    @model_validator(mode="before")
    @classmethod
    def _only_phase_sections(cls, values: object) -> object:
        for name in values if isinstance(values, dict) else ():
            if name in Settings.model_fields and name not in PHASE_SECTIONS:
                raise ValueError(f"A phase cannot change '{name}', which holds for the whole run.")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.after_step is None) == (self.after_tokens is None):
            raise ValueError("A phase begins either 'after_step' or 'after_tokens'. Give one of the two.")
        for name, values in self.changes.items():
            section = TeacherSettings if name == "teacher" else Settings.model_fields[name].annotation
            known = section.model_fields  # type: ignore[union-attr]
            for key in values:
                if key in known and Key.PHASE not in properties_of(f"{name}.{key}"):
                    raise ValueError(f"A phase cannot change {name}.{key}, which holds for the whole run.")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value not in (None, {})}


class Settings(Section):
    """The settings as a user writes them and a run stores them. `None` may stand for a default."""

    out: Annotated[Path, Key.WRITES | Key.JOB]
    """The run folder. All nodes must share it, unless there is a `checkpoint.remote`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data, the masks and the dropout."""
    model: SerializeAsAny[ModelSettings]
    objective: Annotated[ObjectiveConfig, Key.PHASE] = Field(default_factory=ObjectiveConfig)
    """The [objective](objectives.md): its `name`, by default the family's, and its settings, as listed below."""
    teacher: TeacherSettings | None = None
    """A frozen model to [distil](distillation.md) from."""
    step: StepConfig = Field(default_factory=StepConfig)
    data: DataConfig
    batch: BatchConfig = Field(default_factory=BatchConfig)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    train: TrainConfig = Field(default_factory=TrainConfig)
    parallel: Annotated[ParallelConfig, Key.JOB] = Field(default_factory=ParallelConfig)
    checkpoint: Annotated[CheckpointConfig, Key.FREE] = Field(default_factory=CheckpointConfig)
    monitoring: Annotated[MonitoringConfig, Key.FREE] = Field(default_factory=MonitoringConfig)
    phases: tuple[PhaseSettings, ...] = ()
    """Changes of the settings in the course of the run, in order. See [recipes](recipes.md)."""
    task: TaskConfig | None = None
    """For `finetune`, `evaluate`, `attack` and `harden`."""
    attack: Annotated[AttackConfig | None, Key.FREE] = None
    """For `attack` and `harden`."""
    harden: Annotated[HardenConfig | None, Key.FREE] = None
    """For `harden`."""

    @model_validator(mode="before")
    @classmethod
    def _no_phases(cls, values: object) -> object:
        return values | {"phases": ()} if isinstance(values, dict) and values.get("phases") is None else values


class Config(Settings):
    """The settings of one phase, or of all, with every default filled in. `planning/resolve.py` makes them."""

    model: SerializeAsAny[ModelConfig]
    optimizer: OptimizerConfig


@lru_cache(maxsize=4096)
def properties_of(key: str, model: type[ModelSettings] = ModelSettings) -> Key:
    """Those of a dotted key, such as `data.train[0].path`. A family's own keys need its class as `model`."""
    section, *names = re.sub(r"\[\d+\]", "", key).split(".")
    return properties_in(model, names) if section == "model" else properties_in(Settings, [section, *names])


def decides_the_run(key: str, model: type[ModelSettings] = ModelSettings) -> bool:
    """Whether a run that continues with another value of this key would be another run."""
    return not properties_of(key, model) & (Key.FREE | Key.JOB)


def kept_values(settings: Settings, begun: bool = True) -> dict[str, Any]:
    """The values that a run keeps if a command leaves them out. One that has `begun` no longer reads its origins."""
    dropped = Key.JOB | Key.TO_BEGIN if begun else Key.JOB

    def kept(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        return {key: value for key, value in values.items() if not properties_of(prefix + key) & dropped}

    sections = kept(settings.model_dump(mode="json"))
    return {name: kept(each, f"{name}.") if isinstance(each, dict) else each for name, each in sections.items()}
