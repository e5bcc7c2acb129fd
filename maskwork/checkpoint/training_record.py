"""How a model was trained, as far as its later use depends on that. A run and its export have the same record."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt

from maskwork.checkpoint.format import TrainState
from maskwork.config import ObjectiveConfig, Settings, TaskConfig
from maskwork.config.phases import Phase, in_force
from maskwork.config.task import INHERITED_KEYS
from maskwork.io.hub import came_from_hub
from maskwork.io.manifest import VersionedModel
from maskwork.objectives.registry import parts_of, run_objectives

RECORD_KEY = "maskwork"
"""Where an export's configuration file has the record. Other programs pass over it."""


def objective_parts(phase: Settings) -> tuple[str, ...]:
    """The names of all the objectives of a phase, over its sources and mixtures."""
    return tuple(sorted({str(part.name) for part in parts_of(run_objectives(phase))}))


class TrainingRecord(VersionedModel):
    """It is published with an export, so it names no file. That of another program's model is empty."""

    base_model: str | None = None
    """The hub model that it is, or descends from."""
    objective: ObjectiveConfig | None = None
    """What it was last pretrained with, unless it has been fine-tuned since for anything but embedding."""
    objective_parts: tuple[str, ...] = ()
    """The names of all the objectives of that phase."""
    seq_len: PositiveInt | None = None
    """The row length of that phase."""
    longest_row: PositiveInt | None = None
    """The longest row of any phase, or of the models that it descends from."""
    memory: NonNegativeInt | None = None
    negatives: NonNegativeInt | None = None
    held_out_by_position: bool = False
    """As in its run's `TrainState`."""
    dropout: float | None = None
    """Only where the configuration file has no option for it."""
    labels: tuple[str, ...] = ()
    """The classes of a model that writes them as text, and so has no head to show them."""
    task: TaskConfig | None = None
    """How a fine-tuned model reads its examples."""

    @classmethod
    def of_run(cls, phases: Sequence[Phase[Settings]], progress: TrainState) -> Self:
        """For the checkpoint with this progress, of a run with these phases."""
        step = progress.step
        run = in_force(phases, step).config
        model, task = run.model, run.task
        rows = [phase.config.data.seq_len for phase in phases if phase.start < max(1, step)]
        # An earlier release stored only the name that the run began from.
        origin = model.base_model or (model.init_from if came_from_hub(model.init_from or "") else None)
        shared = cls(base_model=origin, longest_row=max(*rows, model.trained_length or 0))
        if task:
            reading = TaskConfig(**task.model_dump(include=set(INHERITED_KEYS)))
            reading = reading.changed(max_length=task.max_length or run.data.seq_len)
            labels, objective = (
                model.labels if model.head == "lm" else (),
                run.objective.is_contrastive and run.objective,
            )
            return shared.model_copy(update={"task": reading, "labels": labels, "objective": objective or None})
        objectives = run_objectives(run)
        alike = objectives and all(each == objectives[0] for each in objectives)
        return shared.model_copy(
            update={
                "objective": objectives[0] if alike else run.objective,
                "objective_parts": objective_parts(run),
                "seq_len": run.data.seq_len,
                "held_out_by_position": progress.held_out_by_position,
                "memory": model.get("memory"),
                "negatives": model.get("negatives"),
            }
        )

    @property
    def embeds(self) -> bool:
        """Whether it was last trained as an embedder."""
        return bool(self.objective and self.objective.is_contrastive)

    def as_stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
