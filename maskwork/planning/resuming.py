"""What a command's settings mean for a run that has begun.

A key that the user gives holds from here on, and a key that is left out keeps the run's value. The same command twice
means the same: a checkpoint records since which step each key has held, so a planned phase after that still counts.
`amendment.py` then refuses or records what differs from the run's plan.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from operator import itemgetter, or_
from pathlib import Path
from typing import Any

from maskwork.config import Settings, dotted, set_defaults, validate
from maskwork.config.loading import Command, code_named_in, extended
from maskwork.config.phases import Phase, in_force, phases_of, step_reaching, with_phases
from maskwork.config.run import PHASE_SECTIONS, PhaseSettings, is_of_the_job, kept_values, phase_can_change
from maskwork.config.urls import redact_url
from maskwork.errors import UserError
from maskwork.planning.amendment import StoredRun
from maskwork.planning.comparison import Change, changed_settings
from maskwork.planning.resolve import with_defaults

logger = logging.getLogger(__name__)

Values = dict[str, Any]


def values_for_any_run(command: Command) -> Values:
    """The command's settings, as far as they can be checked before the run is read.

    Which keys an objective takes depends on the one that the run has come to.
    """
    values = command.values
    flat = dotted(values)
    goes_on = flat.get("train.branch_from") or flat.get("checkpoint.remote")
    if not command.arguments.get("objective") or not (goes_on or Path(str(flat.get("out")), "config.yaml").is_file()):
        return values
    return values | {"objective": {}, "phases": [each | {"objective": {}} for each in _dumped(_written(values))]}


def resumed_values(command: Command, run: StoredRun) -> Values:
    """The run's settings, with the command's in their place after `run.step`."""
    command, first = _as_given(command, run), run.phases[0].config
    own = extended(command.file, command.arguments)
    if isinstance(own.get("model"), dict):  # There, null stands for the default, which the run has settled.
        own["model"] = {k: v for k, v in own["model"].items() if v is not None or phase_can_change(f"model.{k}")}
    of_the_job = _nested({key: value for key, value in dotted(command.values).items() if is_of_the_job(key)})
    values = reduce(extended, (of_the_job, own), kept_values(first, begun=bool(run.step)))
    if "phases" not in own:
        values["phases"] = _dumped(with_phases(run.phases).phases)
    if run.step:
        values = _from_here_on(values, command, run)
    listed = _begins(values, run)
    to_come = _dumped(phase for _, phase in listed[max(0, sum(start <= run.step for start, _ in listed) - 1) :])
    needed = [first.model_dump(), *to_come]  # Validation runs the first phase's objective.
    if unnamed := set(code_named_in(needed)) - set(code_named_in(command.values)):
        raise UserError(
            f"{run.folder} trains or validates with the objective {min(unnamed)}. To run that code, name it yourself: "
            "keep it in your settings, and make any change as a phase."
        )
    return values


def record_of(command: Command, run: StoredRun | None, config: Settings) -> dict[str, str]:
    """For the checkpoints of the run that now has `config`: its preset, and since when each given key has held."""
    command = _as_given(command, run) if run else command
    phases = phases_of(config)
    record = {
        f"given {key}": f"{_since(key, value, command, run) if run else 0} {_digest(key, value, command, phases)}"
        for key, value in _given(command, (run.phases if run else phases)[0].config).items()
    }
    return record | {"given": "recorded"} | ({"preset": command.preset} if command.preset else {})


def log_kept(command: Command, fresh: Settings, resumed: Settings, step: int) -> None:
    """Name the keys that the command leaves out, and that a new run would have had another value of."""
    own = dotted(extended(command.file, command.arguments))
    given = (*own, *(["train.steps"] if own.get("train.tokens") else []))
    given += ("objective.",) * bool(command.arguments.get("objective"))
    changes = changed_settings(*(in_force(phases_of(each), step + 1).config for each in (fresh, resumed)))
    settled = ("model.vocab_size", "model.next_sentence", "train.precision", "optimizer.rewarm", "optimizer.end_step")
    if kept := [key for key in changes if not key.startswith((*given, *settled))]:
        logger.info("The run keeps its own %s.", ", ".join(kept))


def _as_given(command: Command, run: StoredRun) -> Command:
    """A preset only has defaults, which may have changed since the run began. But another preset is given as a whole.

    Where the run does not say which it began from, the model's shape stands for the preset.
    """
    began_from = run.digests.get("preset")
    if not command.preset or command.preset == began_from:
        return command
    shape = {key: value for key, value in command.values["model"].items() if not phase_can_change(f"model.{key}")}
    preset = {"phases": (), **command.values} if began_from else {"model": shape}
    return replace(command, file=extended(preset, command.file))


def _from_here_on(values: Values, command: Command, run: StoredRun) -> Values:
    """`values`, with a phase that spells out all that is in force after `run.step`."""
    first, phases = run.phases[0].config, _begins(values, run)
    current = in_force(run.phases, run.step).config
    # A branch's first checkpoint has the phase in which its schedule takes over from that of the past.
    following = in_force(run.phases, run.step + 1).config.optimizer
    current = current.changed(optimizer={"end_step": following.end_step, "rewarm": following.rewarm})
    # The micro-batch is the job's, so that of a preset counts too.
    begun = (phase.changes for at, phase in _begins(command.values, run) if at <= run.step)
    micro_size = reduce(or_, map(_by_key, begun), _by_key(command.values)).get("batch.micro_size")
    current = current.changed(batch={"micro_size": micro_size})

    given = _given(command, first)
    since = {key: _since(key, value, command, run) for key, value in given.items()}
    for key, step in since.items():
        if step and any(step < at <= run.step and key in _by_key(phase.changes) for at, phase in phases):
            logger.info(f"This {key} was first given after step {step:,}. A later phase has changed it, and holds.")
    # What a run begins with lies under its phases. What is given later lies over those that have begun by then.
    changes = [(-1.0, _by_key(command.file)), *((at, _by_key(p.changes)) for at, p in phases if at <= run.step)]
    changes += [(since[key] + 0.5 if since[key] else -0.5, {key: value}) for key, value in given.items()]
    in_order = (_nested(each) for _, each in sorted(changes, key=itemgetter(0)))
    now = extended(_nested(_by_key(current.model_dump(mode="json", warnings=False))), reduce(extended, in_order))

    # Of the past, `amendment.py` needs only the sources, which may have moved. So `now` replaces the last phase of it.
    point = max((at for at, _ in phases if 0 < at < run.step), default=run.step)
    before, after = [p for at, p in phases if at < point], [p for at, p in phases if at > run.step]
    start = {section: values[section] | keys for section, keys in now.items()}
    start["data"]["train"] = (now if since.get("data.train") else values)["data"]["train"]
    written = [*_dumped(before), {"after_step": point, **now}, *_dumped(after)]
    return values | start | {"objective": first.objective.model_dump(mode="json"), "phases": written}


def _given(command: Command, first: Settings) -> Values:
    """The given keys that a phase can change. A file that lists phases has the run's first settings at its top."""
    file = _by_key(command.file)
    if "phases" in command.file or "phases" in command.arguments:
        file = {key: value for key, value in file.items() if _differences(first, key, value)}
    return _by_key(extended(_nested(file), _nested(_by_key(command.arguments))))


def _since(key: str, value: Any, command: Command, run: StoredRun) -> int:
    """The step after which a given key holds: that at which it was first given, if nothing has amended it since."""
    step, _, digest = run.digests.get(f"given {key}", "").partition(" ")
    if digest == _digest(key, value, command, run.phases):
        return int(step)
    if key == "data.train" and _first_sources_moved(value, run):
        return 0
    if "given" in run.digests:
        return run.step
    # An earlier release kept no such record.
    had = (phase for phase in run.phases if phase.start < run.step and not _differences(phase.config, key, value))
    return next((phase.start for phase in had), run.step)


def _digest(key: str, value: Any, command: Command, phases: Sequence[Phase[Settings]]) -> str:
    """Of a given value, of the file's value that it replaces, and of the key's whole course in the run."""
    course = ((phase.start, _by_key(phase.config.model_dump(mode="json")).get(key)) for phase in phases)
    changes = [next(equal) for _, equal in groupby(course, itemgetter(1))]
    described = json.dumps([value, _by_key(command.file).get(key), changes], sort_keys=True, default=str)
    return hashlib.sha256(redact_url(described).encode()).hexdigest()[:16]


def _first_sources_moved(sources: Any, run: StoredRun) -> bool:
    """Whether these are the sources of a first phase that is over, in another place. Their text may not be read."""
    first = run.phases[0].config
    if first.data.train == in_force(run.phases, run.step + 1).config.data.train:
        return False

    def moved(old: str, new: str) -> bool:
        signs = (not Path(old).exists(), Path(old).name == Path(new).name)
        return all(signs) if run.amend else any(signs)

    changes = _differences(first, "data.train", sources)
    return bool(changes) and all(key.endswith("].path") and moved(*change) for key, change in changes.items())


def _differences(settings: Settings, key: str, value: Any) -> dict[str, Change]:
    """What a value changes, however it is written."""
    values = settings.model_dump(mode="json")
    if (old := _by_key(values).get(key)) == value:
        return {}
    try:
        return changed_settings(settings, with_defaults(validate(Settings, extended(values, _nested({key: value})))))
    except UserError:  # It is for another objective.
        return {key: Change(old, value)}


def _begins(values: Values, run: StoredRun) -> list[tuple[int, PhaseSettings]]:
    """Each phase, with the step after which it begins. Beyond `run.step`, that is not final."""
    past = [phase for phase in run.phases if phase.start < max(1, run.step)]
    return [(each.after_step or step_reaching(each.after_tokens or 0, past), each) for each in _written(values)]


def _written(values: Values) -> list[PhaseSettings]:
    listed = enumerate(values.get("phases") or ())
    return [validate(PhaseSettings, phase, f"phases.{index}") for index, phase in listed]


def _dumped(phases: Iterable[PhaseSettings]) -> list[Values]:
    return [phase.model_dump(mode="json") for phase in phases]


def _by_key(values: Mapping[str, Any]) -> Values:
    """The keys that a phase can change. An objective counts as one, because its settings go with its name."""
    sections = {name: values[name] for name in PHASE_SECTIONS if isinstance(values.get(name), dict) and values[name]}
    objective = {"objective": sections.pop("objective")} if "objective" in sections else {}
    keys = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return objective | {key: value for key, value in keys.items() if phase_can_change(key)}


def _nested(values: Values) -> Values:
    return set_defaults({}, values)
