"""What a command's settings mean for a run that has begun.

1. A key that the user gives holds from here on. A preset only has defaults, and gives none.
2. A key that is left out keeps the run's value, unless it is one of the job.
3. The same command twice means the same. A checkpoint records since which step each given key has held, so a phase
   that was planned after that step still counts.

`amendment.py` then refuses or records what differs from the run's plan.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import groupby
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from maskwork.config import Config, Key, Settings, dotted, set_defaults, validate
from maskwork.config.loading import Command, code_named_in, extended
from maskwork.config.phases import Phase, step_reaching, with_phases
from maskwork.config.run import PHASE_SECTIONS, PhaseSettings, kept_values, properties_of
from maskwork.config.urls import redact_url
from maskwork.errors import UserError
from maskwork.models import resolve_model
from maskwork.planning.amendment import Change, changed_settings
from maskwork.planning.defaults import with_defaults, with_family_choices
from maskwork.planning.facts import StoredRun
from maskwork.planning.recipe import Recipe

logger = logging.getLogger(__name__)

Values = dict[str, Any]
"""Settings that are not validated: nested, or where the name says so by dotted key."""

_FILE, _FROM_THE_START = -2, -1
"""Where a file's keys, and those that the first command gave, lie among the steps at which phases begin."""
_LATER_SOURCE_KEYS = ("negatives", "appends")
"""Checkpoints hold digests from before a source had these. So they count in a digest only where they are set."""


def resumed_values(command: Command, run: StoredRun) -> Values:
    """The run's settings, with the command's in their place after `run.step`."""
    return _Resume(command, run).values()


def record_of(command: Command, run: StoredRun | None, recipe: Recipe) -> dict[str, str]:
    """What the run's checkpoints keep of the command: its preset, and since which step each given key has held."""
    not_begun = StoredRun(Path(), recipe.phases, step=0, amend=False, digests={"preset": command.preset or ""})
    resume = _Resume(command, run or not_begun)
    courses = resume.courses(recipe.phases)
    record = {f"given {key}": f"{resume.since(key)} {resume.digest(key, courses)}" for key in resume.given}
    return record | {"given": "recorded"} | ({"preset": command.preset} if command.preset else {})


def log_kept(command: Command, run: StoredRun, recipe: Recipe) -> None:
    """Name the keys that the command leaves out, and for which the run's value is not the preset's or the usual one."""
    now, given = recipe.at(run.step + 1), tuple(dotted(extended(command.file, command.arguments)))
    begun = (phase.written.changes for phase in _written_phases(command.values, run) if phase.start <= run.step)
    said = {key: value for key, value in dotted(reduce(extended, begun, command.values)).items() if value is not None}
    # Some defaults follow from other settings, the initial model or the device, and so have no usual value.
    following = ["train.precision", "optimizer.rewarm", "optimizer.end_step"]
    following += ["optimizer.warmup"] * ("optimizer.warmup" not in said)
    following += ["train.steps", "train.tokens"] * ("train.tokens" in said)
    following += ["model.", "objective.", "optimizer.lr", "data.seq_len"] * ("model.init_from" in said)
    following += ["objective."] * any(key.startswith("objective.") for key in given)
    following += ["data.valid."] * any(key.startswith("data.valid") for key in given)
    usual = {key: value for key, value in said.items() if not key.startswith(("phases", *following))}
    needed = {"model": now.model.model_dump(exclude={"dropout"}), "data": {"train": now.data.train}}
    settings = with_family_choices(validate(Settings, extended(needed, _nested(usual))))
    changes = changed_settings(settings.changed(model=resolve_model(settings.model, now.data.seq_len)), now)
    if kept := [
        key for key in changes if Key.JOB not in properties_of(key) and not key.startswith((*given, *following))
    ]:
        logger.info("The run keeps its own %s.", ", ".join(kept))


class _WrittenPhase(NamedTuple):
    start: int
    """The step after which it begins. Beyond the run's step, that is not final if it is given in tokens."""
    written: PhaseSettings


class _Resume:
    """One command on one stored run."""

    def __init__(self, command: Command, run: StoredRun) -> None:
        self.run, self.model = run, type(run.first.model)
        self.command = self._with_another_preset(command)

    def values(self) -> Values:
        command, run = self.command, self.run
        own = extended(command.file, command.arguments)
        if isinstance(model := own.get("model"), dict):  # There null is the default, which the run has settled.
            own["model"] = {
                key: each for key, each in model.items() if each is not None or self._varies(f"model.{key}")
            }
        of_the_job = {key: value for key, value in dotted(command.values).items() if Key.JOB in properties_of(key)}
        values = reduce(extended, (_nested(of_the_job), own), kept_values(run.first, begun=bool(run.step)))
        if "phases" not in own:
            values["phases"] = _dumped(with_phases(run.phases).phases)
        if run.step:
            values = self._from_here_on(values)
        self._check_code_is_named(values)
        return values

    @cached_property
    def given(self) -> Values:
        """By dotted key, those that a phase can change. A file with phases has the run's first settings at its top."""
        command, file = self.command, self._by_key(self.command.file)
        if "phases" in command.file or "phases" in command.arguments:
            file = {key: value for key, value in file.items() if self._differences(self.run.first, key, value)}
        return self._by_key(extended(_nested(file), _nested(self._by_key(command.arguments))))

    def since(self, key: str) -> int:
        """The step after which a given key holds: that at which it was first given, if nothing has amended it since."""
        run, value = self.run, self.given[key]
        step, _, digest = run.digests.get(f"given {key}", "").partition(" ")
        if digest == self.digest(key, self._stored_courses):
            return int(step)
        if key == "data.train" and self._first_sources_moved(value):
            return 0
        if "given" in run.digests:
            return run.step
        # Release 0.1.0 kept no such record. The first phase that had the value will do.
        past = (phase for phase in run.phases if phase.start < run.step)
        return next((phase.start for phase in past if not self._differences(phase.config, key, value)), run.step)

    def courses(self, phases: Sequence[Phase[Config]]) -> list[tuple[int, Values]]:
        """For each phase, its start and by dotted key all that a phase can change."""
        courses = [(phase.start, self._by_key(phase.config.model_dump(mode="json"))) for phase in phases]
        for source in (source for _, values in courses for source in values["data.train"]):
            for key in _LATER_SOURCE_KEYS:
                if not source[key]:
                    del source[key]
        return courses

    def digest(self, key: str, courses: Sequence[tuple[int, Values]]) -> str:
        """Of a given value, of the file's value that it replaces, and of the key's whole course in the run."""
        course = ((start, values.get(key)) for start, values in courses)
        changes = [next(equal) for _, equal in groupby(course, itemgetter(1))]
        in_file = self._by_key(self.command.file).get(key)
        described = json.dumps([self.given[key], in_file, changes], sort_keys=True, default=str)
        return hashlib.sha256(redact_url(described).encode()).hexdigest()[:16]

    @cached_property
    def _stored_courses(self) -> list[tuple[int, Values]]:
        return self.courses(self.run.phases)

    def _with_another_preset(self, command: Command) -> Command:
        """A preset's defaults may have changed since the run began. But another preset is given as a whole.

        Where the run does not say which it began from, the model's shape stands for the preset.
        """
        began_from = self.run.digests.get("preset")
        if not command.preset or command.preset == began_from:
            return command
        shape = {key: value for key, value in command.values["model"].items() if not self._varies(f"model.{key}")}
        preset = {"phases": (), **command.values} if began_from else {"model": shape}
        return replace(command, file=extended(preset, command.file))

    def _from_here_on(self, values: Values) -> Values:
        """`values`, with a phase that spells out all that is in force after the run's step.

        `amendment.py` takes the past from the run, and from here only where its sources lie. So that phase replaces the
        last one that has begun.
        """
        step, phases = self.run.step, _written_phases(values, self.run)
        now = self._in_force([phase for phase in phases if phase.start <= step])
        point = max((phase.start for phase in phases if 0 < phase.start < step), default=step)
        before = _dumped(phase.written for phase in phases if phase.start < point)
        after = _dumped(phase.written for phase in phases if phase.start > step)
        # The first phase takes these values too, as the command's own may suit only what the run has come to.
        first = {section: values[section] | keys for section, keys in now.items()}
        first["objective"] = self.run.first.objective.model_dump(mode="json")
        if not ("data.train" in self.given and self.since("data.train")):
            first["data"]["train"] = values["data"]["train"]
        return values | first | {"phases": [*before, {"after_step": point, **now}, *after]}

    def _in_force(self, begun: Sequence[_WrittenPhase]) -> Values:
        """All that a phase can change, after the run's step: the run's values, under what the command says.

        What a run begins with lies under its phases. What is given later lies over those that have begun by then.
        """
        said = [(_FILE, self._by_key(self.command.file))]
        said += [(phase.start, self._by_key(phase.written.changes)) for phase in begun]
        planned = said[1:]
        for key, value in self.given.items():
            since = self.since(key)
            said.append((since or _FROM_THE_START, {key: value}))
            if since and any(since < start and key in changes for start, changes in planned):
                logger.info(f"This {key} was first given after step {since:,}. A later phase changed it, and holds.")
        in_order = (_nested(changes) for _, changes in sorted(said, key=itemgetter(0)))
        return extended(_nested(self._by_key(self._current())), reduce(extended, in_order))

    def _current(self) -> Values:
        """The settings of the run's last step, as the next one would inherit them."""
        run, values = self.run, self.command.values
        # A branch's first checkpoint has the phase in which its schedule takes over from that of the past.
        schedule = {"end_step": run.planned.optimizer.end_step, "rewarm": run.planned.optimizer.rewarm}
        # The micro-batch is the job's, so that of a preset counts too.
        micro_size = self._by_key(values).get("batch.micro_size")
        for phase in _written_phases(values, run):
            if phase.start <= run.step:
                micro_size = phase.written.batch.get("micro_size", micro_size)
        current = run.last.changed(optimizer=schedule, batch={"micro_size": micro_size})
        return current.model_dump(mode="json", warnings=False)

    def _check_code_is_named(self, values: Values) -> None:
        """A stored file never decides what code is imported. Validation runs the first phase's objective."""
        phases = _written_phases(values, self.run)
        current = max(0, sum(phase.start <= self.run.step for phase in phases) - 1)
        needed = [self.run.first.model_dump(), *_dumped(phase.written for phase in phases[current:])]
        if unnamed := set(code_named_in(needed)) - set(code_named_in(self.command.values)):
            raise UserError(
                f"{self.run.folder} trains or validates with {min(unnamed)}. To run that code, name it yourself: "
                "keep it in your settings, and make any change of an objective as a phase."
            )

    def _first_sources_moved(self, sources: Any) -> bool:
        """Whether these are the sources of a first phase that is over, in another place. Their text may not be read."""
        run = self.run
        if run.first.data.train == run.planned.data.train:
            return False

        def moved(old: str, new: str) -> bool:
            signs = (old in run.missing, PurePath(old).name == PurePath(new).name)
            return all(signs) if run.amend else any(signs)

        changes = self._differences(run.first, "data.train", sources)
        return bool(changes) and all(key.endswith("].path") and moved(*change) for key, change in changes.items())

    def _differences(self, settings: Config, key: str, value: Any) -> dict[str, Change]:
        """What a value changes, however it is written."""
        values = settings.model_dump(mode="json")
        if (old := self._by_key(values).get(key)) == value:
            return {}
        try:
            (changed,) = with_defaults([Phase(0, validate(Settings, extended(values, _nested({key: value}))))])
        except UserError:  # It is for another objective.
            return {key: Change(old, value)}
        return changed_settings(settings, changed.config)

    def _by_key(self, values: Mapping[str, Any]) -> Values:
        """The keys that a phase can change. An objective counts as one, because its settings go with its name."""
        sections = {name: keys for name in PHASE_SECTIONS if isinstance(keys := values.get(name), dict) and keys}
        objective = {"objective": sections.pop("objective")} if "objective" in sections else {}
        keys = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
        return objective | {key: value for key, value in keys.items() if self._varies(key)}

    def _varies(self, key: str) -> bool:
        return Key.PHASE in properties_of(key, self.model)


def _written_phases(values: Values, run: StoredRun) -> list[_WrittenPhase]:
    past = [phase for phase in run.phases if phase.start < max(1, run.step)]
    listed = (validate(PhaseSettings, each, f"phases.{index}") for index, each in enumerate(values.get("phases") or ()))
    return [_WrittenPhase(each.after_step or step_reaching(each.after_tokens or 0, past), each) for each in listed]


def _dumped(phases: Iterable[PhaseSettings]) -> list[Values]:
    return [phase.model_dump(mode="json") for phase in phases]


def _nested(by_key: Values) -> Values:
    return set_defaults({}, by_key)
