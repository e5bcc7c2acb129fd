"""What planning is told of the world: plain values, which `training/facts.py` takes from files and devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from maskwork.config import Config, ModelConfig, ObjectiveConfig, Settings
from maskwork.config.phases import Phase, in_force
from maskwork.objectives.contrastive import SentenceModel


@dataclass(frozen=True, kw_only=True)
class InitialModel:
    """The model that `model.init_from` names, or that a command on a saved model is given."""

    name: str
    """What the user called it."""
    config: ModelConfig
    longest_row: int
    """The most tokens that it is made for."""
    base_model: str | None = None
    """The hub model that it is, or descends from."""
    objective: ObjectiveConfig | None = None
    """With the next three, how it was last pretrained here, if it was."""
    seq_len: int | None = None
    memory: int | None = None
    negatives: int | None = None
    sentence_model: SentenceModel | None = None
    """If it is an embedder, how it makes a vector of a text."""
    dropouts: Mapping[str, float] = field(default_factory=dict)
    """An import's rates, by their names in its configuration file."""
    resumed: Settings | None = None
    """If it is the run's own checkpoint, in the place of the model that the run began from: that run's settings."""


class TeacherModel(NamedTuple):
    """The model that `teacher.model` names. `OpenedTeacher` describes the fields."""

    shape: ModelConfig
    objectives: tuple[str, ...]
    folder: Path


@dataclass(frozen=True)
class StoredRun:
    """The run that a command resumes or branches from, as far as it has come."""

    folder: Path
    phases: Sequence[Phase[Config]]
    step: int
    amend: bool
    """Whether the command may change what a phase can."""
    batches: int = 0
    """How many it has read, which is `step` and those that it has passed over."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """By origin, the content of each source that it has begun."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """What its checkpoint records of the commands so far, among other things. See `resuming.record_of`."""
    missing: frozenset[str] = frozenset()
    """The paths of the first phase's sources at which nothing lies now."""
    held_out_by_position: bool = False
    """As in `TrainState`."""

    @property
    def first(self) -> Config:
        return self.phases[0].config

    @property
    def last(self) -> Config:
        """The settings of its last step."""
        return in_force(self.phases, self.step).config

    @property
    def planned(self) -> Config:
        """Those that it has planned for its next step."""
        return in_force(self.phases, self.step + 1).config


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What `resolve` needs beside the command. The default is a new run from random weights."""

    initial_model: InitialModel | None = None
    stored: StoredRun | None = None
    teacher: TeacherModel | None = None
    has_bf16: bool | None = None
    """Whether every rank has a GPU with bf16. Without an answer, `train.precision=auto` is left as it is."""


@dataclass(frozen=True, kw_only=True)
class Devices:
    """The ranks of a job, and the bytes of memory that each can count on."""

    ranks: int
    type: str
    """`cpu` or `cuda`."""
    gpu_memory: int = 0
    host_memory: int = 0
    free_gpu_memory: int | None = None
    """What micro-batches are sized to. None on CPUs, and where ops run that the memory model does not describe."""
    has_grouped_kernel: bool = True
    """Whether torch multiplies by all experts at once on such a GPU, without a wait of the host."""
