"""The section `teacher`: distillation from a frozen model."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from maskwork.config.model import ModelConfig
from maskwork.config.section import Key, Section


class TeacherSettings(Section):
    model: Annotated[str, Key.READS | Key.FREE, Field(min_length=1)]
    """A run, an exported folder or a Hugging Face name, with the run's tokenizer. Every job reads it, and a resume
    checks that its weights are the same."""
    weight: Annotated[float, Field(ge=0, le=1), Key.PHASE] = 0.5
    """The share of the loss that is the divergence from the teacher. The rest is the loss on the labels."""
    temperature: Annotated[PositiveFloat, Key.PHASE] = 1.0
    """What both models' logits are divided by, in the divergence."""
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The blocks that the student starts from, counted from 0: those of the teacher, or of `model.init_from`."""
    family: Annotated[str | None, Key.JOB] = None
    """The teacher's family, if it is your own and not the student's, as module:name."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_section(cls, values: object) -> object:
        if isinstance(values, str):
            raise ValueError("Give its name as teacher.model.")
        return values


class OpenedTeacher(TeacherSettings):
    """The section once its model has been opened. A run stores only the settings."""

    shape: ModelConfig = Field(exclude=True)
    objectives: tuple[str, ...] = Field(exclude=True)
    """Those that it was last trained on, if it was trained here."""
    folder: Path = Field(exclude=True)
    """Where its tokenizer is."""
