"""The phases that a job has still to train, each fitted to the layout. All are checked before the first step."""

from dataclasses import dataclass
from typing import TypeVar

from maskwork.checkpoint.saved_model import direction
from maskwork.config import Config, Settings
from maskwork.config.phases import Phase, phases_after, phases_of
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.errors import UserError
from maskwork.models import build_model
from maskwork.objectives.estimates import expected_targets
from maskwork.planning.layout import check_layout, divisors, layout_problem, stage_spans
from maskwork.runs.directory import CheckpointDir
from maskwork.training.job import Job
from maskwork.training.kernel_choice import KernelChoice

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class PhasePlan:
    """One phase, ready to run: the steps after `start`, up to and with `stop`."""

    number: int
    """Counted from 1."""
    start: int
    stop: int
    config: Config
    mixture: Mixture
    micro_size: int
    new_gradients: bool
    """Whether more than the optimizer differs from the phase before, so that gradients may have another size."""


def plan_phases(job: Job, step: int, ranks: int, kernels: KernelChoice) -> list[PhasePlan]:
    """The phases after this step. One model serves them all, so its stages are those that suit the largest."""
    every, left = phases_of(job.config), phases_after(job.config, step)
    stops = [*(phase.start for phase in left[1:]), job.config.train.steps]
    split = _shared_split([phase.config for phase in left])
    plans = []
    for phase, stop, mixture in zip(left, stops, job.loaders.phases, strict=True):
        index = [each.start for each in every].index(phase.start)
        before = every[max(0, index - 1)].config
        # The direction chooses the kernels that are tuned, and whether the last block may drop tokens.
        model = direction(job.config, phase.start + 1)
        config = fitted(phase.config, job.config, ranks).changed(model=model, parallel={"split": split})
        new_gradients = before.changed(optimizer=phase.config.optimizer, train=phase.config.train) != phase.config
        plans.append(
            PhasePlan(index + 1, phase.start, stop, config, mixture, kernels.micro_size(config), new_gradients)
        )
    return plans


def largest_phase(phases: list[Config]) -> Config:
    """The one whose micro-batch of a given number of rows takes the most memory."""
    return max(phases, key=lambda config: (config.data.seq_len, expected_targets(config), config.batch.global_size))


def fitted(phase: S, run: Settings, ranks: int) -> S:
    """In a run with phases, `batch.micro_size` is a bound: each takes the most rows that divide a replica's."""
    rows = phase.batch.global_size // max(1, ranks // (phase.parallel.tensor * phase.parallel.pipeline))
    if not (run.phases and rows and phase.batch.micro_size):
        return phase
    return phase.changed(batch={"micro_size": max(size for size in divisors(rows) if size <= phase.batch.micro_size)})


def check_layouts(settings: Settings, ranks: int, step: int) -> None:
    """Refuse a layout on which some phase after this step cannot run."""
    for phase in phases_after(settings, step):
        _check_layout(phase, settings, ranks)


def check_some_layout(settings: Settings, ranks: int) -> None:
    """Before it is known how far the run has come: refuse a layout on which no phase can run."""
    if CheckpointDir(settings.out).steps():
        return  # The run may keep a batch that its preset no longer has. `check_layouts` will know.
    phases = phases_after(settings, 0)
    if all(layout_problem(fitted(phase.config, settings, ranks), ranks) for phase in phases):
        _check_layout(phases[0], settings, ranks)


def _check_layout(phase: Phase[Settings], run: Settings, ranks: int) -> None:
    try:
        check_layout(fitted(phase.config, run, ranks), ranks)
    except UserError as error:
        raise UserError(f"In the phase after step {phase.start:,}: {error}") if phase.start else error from None


def _shared_split(phases: list[Config]) -> tuple[str, ...] | None:
    config = phases[0]
    if len(phases) == 1 or config.parallel.pipeline == 1:
        return config.parallel.split
    model = build_model(config.model, config.parallel.tensor, padded=True)
    return tuple(model.parts()[span.start].name for span in stage_spans(model, largest_phase(phases))[1:])
