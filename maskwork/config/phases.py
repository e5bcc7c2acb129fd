"""A run as a series of phases, each with the settings that are in force from some step on.

A user writes only what each phase changes. `phases_of` spells those changes out, and `with_phases` folds them up again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar

from maskwork.config.data import ObjectiveConfig, SourceConfig
from maskwork.config.run import PHASE_SECTIONS, PhaseSettings, Settings, properties_of
from maskwork.config.section import Key, validate
from maskwork.errors import UserError

S = TypeVar("S", bound=Settings)
T = TypeVar("T", bound=Settings)

Changes = Mapping[str, Mapping[str, Any]]
"""By section, the keys that a phase sets."""


@dataclass(frozen=True)
class Phase(Generic[S]):
    """The settings that are in force after step `start`, until the next phase. They list no phases themselves."""

    start: int
    config: S

    @property
    def tokens_per_step(self) -> int:
        """Budgets count full rows, so that every step is known before the run starts."""
        return self.config.batch.global_size * self.config.data.seq_len

    def map(self, change: Callable[[S], T]) -> "Phase[T]":
        return Phase(self.start, change(self.config))


def phases_of(settings: S, past: Sequence[Phase[Any]] = (), step: int = 0) -> list[Phase[S]]:
    """Each phase spelled out, with every count of tokens turned into steps.

    A run that resumes after `step` counts its tokens so far by the phases of its `past`.
    """
    for index, (first, second) in enumerate(pairwise(settings.phases)):
        if (first.after_step, first.after_tokens) == (second.after_step, second.after_tokens):
            raise UserError(
                f"phases.{index} and phases.{index + 1} begin at the same point, so the first would have no steps. "
                "Each point counts from the start of the run: move the second on, or join the two."
            )
    phases = [Phase(0, settings.changed(phases=()))]
    for index, written in enumerate(settings.phases):
        before, start = phases[-1], written.after_step
        if start is None:
            start = step_reaching(written.after_tokens or 0, spliced(past, phases, step))
        if before.start > max(start, step):
            raise UserError(
                f"phases.{index} begins after step {start:,}, but the phase before it only after step "
                f"{before.start:,}. List the phases in their order; each point counts from the start of the run."
            )
        phases.append(Phase(max(start, before.start), applied(before.config, written.changes, f"phases.{index}")))
    if budget := settings.train.tokens:
        length = {"steps": step_reaching(budget, spliced(past, phases, step)), "tokens": None}
        phases = [Phase(phase.start, phase.config.changed(train=length)) for phase in phases]
    return list({phase.start: phase for phase in phases}.values())  # Of those at one step, the last counts.


def with_phases(phases: Sequence[Phase[S]]) -> S:
    """The first phase's settings, with what each later one changes. A phase that changes nothing is left out."""
    written = [
        PhaseSettings(after_step=phase.start, **changes)
        for before, phase in pairwise(phases)
        if (changes := changes_between(before.config, phase.config))
    ]
    return phases[0].config.changed(phases=tuple(written))


def distinct(phases: Sequence[Phase[S]]) -> list[Phase[S]]:
    """Without those that change nothing."""
    return [phases[0], *(phase for before, phase in pairwise(phases) if changes_between(before.config, phase.config))]


def in_force(phases: Sequence[Phase[S]], step: int) -> Phase[S]:
    """The phase that this step belongs to. Step 0 counts as the first phase's."""
    return next(phase for phase in reversed(phases) if phase.start < max(1, step))


def tokens_by(phases: Sequence[Phase[Any]], step: int) -> int:
    """The tokens that a run has had by the end of this step."""
    stops = [*(phase.start for phase in phases[1:]), step]
    return sum(
        max(0, min(stop, step) - each.start) * each.tokens_per_step for each, stop in zip(phases, stops, strict=True)
    )


def steps_worth_left(phases: Sequence[Phase[Any]], step: int) -> float:
    """The work that is left after this step, in steps of its size."""
    left = tokens_by(phases, phases[0].config.train.steps) - tokens_by(phases, step)
    return left / in_force(phases, step).tokens_per_step


def sources_of(phases: Sequence[Phase[Any]]) -> list[SourceConfig]:
    """The first phase's sources of `data.train`, and then each other that a later phase has."""
    first = phases[0].config.data.train
    later = {repr(source): source for phase in phases[1:] for source in phase.config.data.train if source not in first}
    return [*first, *later.values()]


def spliced(past: Sequence[Phase[Any]], wanted: Sequence[Phase[Any]], step: int) -> list[Phase[Any]]:
    """The phases of `past` up to this step, and those of `wanted` after it."""
    later = [phase for phase in wanted if phase.start > step]
    return [*(phase for phase in past if phase.start < step), Phase(step, in_force(wanted, step + 1).config), *later]


def step_reaching(tokens: int, phases: Sequence[Phase[Any]]) -> int:
    """The first step by whose end the run has had this many tokens."""
    for phase, following in pairwise(phases):
        if tokens <= (in_phase := (following.start - phase.start) * phase.tokens_per_step):
            break
        tokens -= in_phase
    else:
        phase = phases[-1]
    return phase.start + -(-tokens // phase.tokens_per_step)


def applied(settings: S, changes: Changes, key: str = "") -> S:
    """The settings with these changes, which are checked. `key` names their phase in messages."""
    sections: dict[str, Any] = {}
    for name, values in changes.items():
        section, prefix = getattr(settings, name), f"{key}.{name}".lstrip(".")
        if section is None:
            raise UserError(f"{prefix}: The run has no {name}. Give it one from its start.")
        if name == "model":  # The keys that are not set must stay so, to take the family's defaults.
            sections[name] = validate(type(section), section.model_dump(exclude_unset=True) | dict(values), prefix)
        elif name == "train":
            checked = validate(type(section), values, prefix)
            sections[name] = {each: getattr(checked, each) for each in values}
        elif name == "objective":
            sections[name] = validate(ObjectiveConfig, merged_objective(section.model_dump(), values), prefix)
        else:
            sections[name] = validate(type(section), section.model_dump() | dict(values), prefix)
    return settings.changed(**sections)


def merged_objective(before: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Another objective starts from its own defaults. The same one keeps the settings that are not named."""
    other = None not in (before.get("name"), changes.get("name")) and before["name"] != changes["name"]
    return dict(changes) if other else {**before, **changes}


def changes_between(before: Settings, after: Settings) -> dict[str, dict[str, Any]]:
    """What a phase must set to get from one to the other, as far as a phase can."""
    changes = {}
    for name in PHASE_SECTIONS:
        if None in (getattr(before, name), getattr(after, name)):
            continue
        old, new = (getattr(settings, name).model_dump(mode="json") for settings in (before, after))
        if name == "objective" and old["name"] != new["name"]:
            changes[name] = new
        else:
            differing = (key for key in old | new if old.get(key) != new.get(key))
            keys = (key for key in differing if Key.PHASE in properties_of(f"{name}.{key}", type(after.model)))
            changes[name] = {key: new.get(key) for key in keys}
    return {name: values for name, values in changes.items() if values}
