"""Continuing a stored run with the phases that a command asks for.

The past is the run's own, and the command decides the future. Where that departs from what the run had planned, it is
refused, or with `--amend` recorded as a phase. So the run's config.yaml, started afresh, gives the same run again.

`amended` does that for the settings. Files count by their content, so `with_places` does it for the sources, once
they have been opened.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maskwork.config import Config, Key, Settings, SourceConfig, dotted, validate
from maskwork.config.optimizer import Rewarm
from maskwork.config.phases import Phase, applied, changes_between, distinct, in_force, phases_of, spliced
from maskwork.config.run import decides_the_run, properties_of
from maskwork.config.urls import redact_url
from maskwork.errors import AnotherRun, UserError
from maskwork.optim.lr_schedule import learning_rate, warmup_steps
from maskwork.planning.defaults import with_defaults
from maskwork.planning.facts import StoredRun
from maskwork.planning.recipe import Recipe

logger = logging.getLogger(__name__)

Fingerprints = Mapping[str, str]
"""By origin, a hash of a source's content."""

_JUMP = 1.1
"""A rise of the learning rate by more than this factor, from one step to the next, gets a warm-up."""
_SHORTEST_REWARM = 100
"""Its steps, if the run's own warm-up is shorter. It never takes more than half of those that are left."""


def stored_phases(values: Mapping[str, Any], family: str, folder: Path) -> list[Phase[Config]]:
    """The phases of the settings that a run has stored, with today's defaults for any key that they lack.

    `family` is the command's. Another is refused at once, as its defaults may be in code that the user has not named.
    """
    try:
        settings = validate(Settings, values)
        if settings.model.family == family:
            return with_defaults(phases_of(settings))
    except UserError as error:
        raise UserError(f"The stored settings of {folder} may be of a later maskwork: {error}") from None
    raise _refusal(folder, {"model.family": Change(settings.model.family, family)})


def amended(run: StoredRun, wanted: Sequence[Phase[Config]]) -> Recipe:
    """The run's past, and then the `wanted` phases; or a refusal."""
    first = wanted[0].config
    _check_settings(run, wanted, unknown=("model.vocab_size",))
    _check_store_is_named(run, first)
    train = {"skip_batches": _skipped_batches(run, first), "steps": _length(run, first)}
    if not run.step:
        return Recipe(wanted)
    model = {
        "base_model": first.model.base_model or run.first.model.base_model,
        "trained_length": run.first.model.trained_length,
    }
    future = _without_a_jump(run, [phase.map(lambda each: each.changed(model=model, train=train)) for phase in wanted])
    now = in_force(future, run.step + 1).config
    past = [Phase(phase.start, _as_it_was(run, phase, now)) for phase in run.phases if phase.start < run.step]
    return Recipe(distinct(spliced(past, future, run.step)), run.step, commanded=future)


def with_places(recipe: Recipe, run: StoredRun, fingerprints: Fingerprints) -> Recipe:
    """The recipe with the sources of its past where they lie now, and with what the run began from; or a refusal.

    `fingerprints` are of the sources that are still to be read.
    """
    _check_settings(run, recipe.phases)  # Only now is the size of the vocabulary known.
    if not run.step:
        _check_data(run, run.phases, recipe.phases, fingerprints)
        check_content(run, recipe.first, fingerprints)
        return recipe
    paths = _present_paths(run, recipe.commanded, fingerprints)
    stored = [_with_paths(phase, paths) for phase in run.phases]
    _check_data(run, stored, recipe.commanded, fingerprints)
    began, now = run.first, recipe.first
    origins = {
        "model": {"init_from": began.model.init_from and (now.model.init_from or began.model.init_from)},
        "data": {"tokenizer": now.data.tokenizer or began.data.tokenizer},
        "train": {"branch_from": now.train.branch_from or began.train.branch_from},
    }
    # The phase in force may have begun in the past, and continue. Its sources are the command's from here on.
    past = [_with_paths(phase, paths) for phase in recipe.phases]
    recipe = Recipe(distinct(spliced(past, recipe.commanded, run.step)), run.step)
    recipe = recipe.map(lambda phase: phase.changed(**origins))
    check_content(run, recipe.first, fingerprints)
    _announce(run, stored, recipe.at(run.step + 1))
    return recipe


def check_content(run: StoredRun, first: Config, fingerprints: Fingerprints) -> None:
    """Refuse other content in a source that the run has read from. `first` says where its first sources lie now."""
    renamed = zip(run.first.data.train, first.data.train, strict=True) if run.step else ()
    known = {now.origin: run.fingerprints.get(then.origin) for then, now in renamed} | dict(run.fingerprints)
    for origin, fingerprint in fingerprints.items():
        if known.get(origin) not in (None, fingerprint):
            raise UserError(
                f"The data is not what {run.folder} was trained on: {origin} has changed. Restore it. To continue "
                "with new text, give that text another path, and add --amend."
            )


# How two sets of settings differ.


class Change(NamedTuple):
    """One key's value as the run stored it and as it is now, both as JSON has them."""

    old: Any
    new: Any


def changed_settings(before: Settings, now: Settings) -> dict[str, Change]:
    """Every dotted key that differs between two phases, which both have today's defaults.

    Sources are compared key by key, as `data.train[0].weight`; if their number differs, `data.train` lists their paths.
    """
    by_source = len(before.data.train) == len(now.data.train)

    def by_key(settings: Settings) -> dict[str, Any]:
        values = settings.model_dump(mode="json")
        sources = [source | {"path": redact_url(source["path"])} for source in values["data"].pop("train")]
        if by_source:
            values["data"] |= {f"train[{index}]": source for index, source in enumerate(sources)}
        else:
            values["data"]["train"] = [source["path"] for source in sources]
        return dotted(values)

    old, new = by_key(before), by_key(now)
    for key in old.keys() & new.keys():
        if key.endswith(".appends"):  # A run that has recorded none reads none, and a command leaves it to the run.
            old[key] = old[key] or 0
            new[key] = old[key] if new[key] is None else new[key]
    return {key: Change(old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _described(changes: Mapping[str, Change]) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    return "\n".join(f"  {key} was {shown(old)}, now {shown(new)}" for key, (old, new) in changes.items())


def _futures(
    stored: Sequence[Phase[Config]], wanted: Sequence[Phase[Config]], step: int
) -> Iterator[tuple[int, Config, Config]]:
    """For each point from `step` on at which either begins a phase: what the run planned, and what is wanted."""
    starts = [phase.start for phase in stored] + [phase.start for phase in wanted]
    for point in sorted({max(step, start) for start in starts}):
        yield point, in_force(stored, point + 1).config, in_force(wanted, point + 1).config


# What is refused.


def _check_settings(run: StoredRun, wanted: Sequence[Phase[Config]], unknown: Sequence[str] = ()) -> None:
    """Refuse a change of a key that decides the run, unless it is an amendment. `unknown` keys are passed over."""
    model = type(wanted[0].config.model)
    refused: dict[str, Change] = {}
    seen: list[tuple[str, Change]] = []
    for point, planned, now in _futures(run.phases, wanted, run.step):
        for key, change in changed_settings(planned, now).items():
            is_amendment = run.amend and Key.PHASE in properties_of(key, model)
            was_not_stored = key == "task.prompt" and change.old is None  # By release 0.1.0.
            is_allowed = not decides_the_run(key, model) or is_amendment or was_not_stored or key in unknown
            if not is_allowed and (key, change) not in seen:
                seen.append((key, change))
                refused[key if point == run.step else f"{key} after step {point:,}"] = change
    if refused:
        amendable = all(Key.PHASE in properties_of(key, model) for key, _ in seen)
        raise _refusal(run.folder, refused, amend_after=run.step if amendable else None)


def _refusal(folder: Path, changes: Mapping[str, Change], amend_after: int | None = None) -> AnotherRun:
    remedy = f"No phase can change that. Choose another `out`, with model.init_from={folder} to keep the weights"
    if amend_after is not None:
        remedy = f"Add --amend to continue with them after step {amend_after:,}, or choose another `out`"
    return AnotherRun(f"These settings would change the run in {folder}:\n{_described(changes)}\n{remedy}.")


def _check_store_is_named(run: StoredRun, wanted: Config) -> None:
    """A job does not inherit the store, or a copy of the folder would write to it. Nor does it drop one unasked."""
    remote = run.first.checkpoint.remote
    if remote and "remote" not in wanted.checkpoint.model_fields_set and run.folder == wanted.out:
        raise UserError(
            f"The run in {run.folder} has checkpoint.remote={redact_url(remote)}, which this command leaves out. "
            "Give it again, or continue without a store with checkpoint.remote=null."
        )


def _check_data(
    run: StoredRun, stored: Sequence[Phase[Config]], wanted: Sequence[Phase[Config]], fingerprints: Fingerprints
) -> None:
    """Other text in the place of a source that the run has begun needs `--amend`."""
    if run.amend:
        return
    known, begun = {**fingerprints, **run.fingerprints}, set(run.fingerprints.values())
    for _, planned, now in _futures(stored, wanted, run.step):
        for before, after in zip(planned.data.train, now.data.train, strict=True):
            old, new = before.origin, after.origin
            if old != new and known.get(old) in begun and fingerprints.get(new, known[old]) != known[old]:
                problem = f"The data is not what {run.folder} was trained on: {new} differs from {old}. Restore that"
                if now.task:
                    raise AnotherRun(f"{problem}, or choose another `out`.")
                raise UserError(f"{problem}, or add --amend to continue with the new text.")


# The future.


def _length(run: StoredRun, wanted: Config) -> int:
    """A run cannot end before the step that it has reached."""
    if (steps := wanted.train.steps) >= run.step:
        return steps
    if run.amend:
        raise UserError(
            f"The run would end at step {steps:,}, but {run.folder} has reached step {run.step:,}. "
            "The length counts from the start of the run: give a larger train.steps or train.tokens."
        )
    logger.warning(
        f"train.steps is {steps}, but {run.folder} has reached step {run.step}, so it ends there. The length counts "
        "from the start of the run: to continue, give a larger one."
    )
    return run.step


def _skipped_batches(run: StoredRun, wanted: Config) -> tuple[tuple[int, int], ...]:
    """The ranges that the run has passed over, and those of the command that are still to come."""
    past = [each for each in run.first.train.skip_batches if each[0] <= run.batches]
    skipped = {batch for first, last in past for batch in range(first, last + 1)}
    for first, last in wanted.train.skip_batches:
        if first <= run.batches and not skipped.issuperset(range(first, last + 1)):
            raise UserError(
                f"train.skip_batches has [{first}, {last}], but {run.folder} has trained up to batch "
                f"{run.batches:,}. Give later ones, or branch from an earlier checkpoint with train.branch_from."
            )
    return (*past, *(each for each in wanted.train.skip_batches if each[0] > run.batches))


def _rate(settings: Config, step: int) -> float:
    return learning_rate(settings.optimizer, step, settings.train.steps)


def _without_a_jump(run: StoredRun, future: list[Phase[Config]]) -> list[Phase[Config]]:
    """The command's phases, with a warm-up if a new length or schedule would make the rate jump at the next step.

    A new `lr` or `start_step` is what the user asked for, and holds at once. An earlier warm-up continues.
    """
    step, planned, now = run.step, run.planned, in_force(future, run.step + 1).config
    known = filter(None, (now.optimizer.rewarm, planned.optimizer.rewarm))
    rewarm = max(known, key=lambda each: each.after_step, default=None)
    at_the_old_peak = now.changed(optimizer={"lr": min(now.optimizer.lr, planned.optimizer.lr), "rewarm": rewarm})
    before = _rate(run.last, step)
    jumps = _rate(at_the_old_peak, step + 1) > _JUMP * max(before, _rate(planned, step + 1))
    if jumps and step < now.train.steps and now.optimizer.start_step != step:
        usual = max(_SHORTEST_REWARM, warmup_steps(now.optimizer, now.train.steps))
        rewarm = Rewarm(after_step=step, lr=before, steps=min(usual, (now.train.steps - step) // 2 + 1))
        logger.info(f"The learning rate has decayed to {before:.3g}, so it warms up again, for {rewarm.steps:,} steps.")
    if rewarm == now.optimizer.rewarm:
        return future
    return distinct([Phase(phase.start, phase.config.changed(optimizer={"rewarm": rewarm})) for phase in future])


def _announce(run: StoredRun, stored: Sequence[Phase[Config]], now: Config) -> None:
    step, model = run.step, type(now.model)
    changes = changed_settings(in_force(stored, step + 1).config, now)
    if changes := {key: change for key, change in changes.items() if Key.JOB not in properties_of(key, model)}:
        logger.info("After step %d, the run continues with other settings:\n%s", step, _described(changes))
    if any(key.startswith("data.valid") for key in changes):
        logger.warning("data.valid has changed, so held-out losses before and after step %d do not compare.", step)
    if step < now.train.steps:
        before, after = _rate(run.last, step), _rate(now, step + 1)
        if not before / _JUMP <= after <= before * _JUMP and after != _rate(run.planned, step + 1):
            logger.info(f"The learning rate goes from {before:.3g} at step {step:,} to {after:.3g}.")


# The past.


def _as_it_was(run: StoredRun, phase: Phase[Config], now: Config) -> Config:
    """A past phase's settings, among the command's layout and other free choices."""
    then = phase.config
    stop = min([run.step, *(later.start for later in run.phases if later.start > phase.start)])

    def rates(length: int) -> tuple[int, float]:
        return warmup_steps(then.optimizer, length), learning_rate(then.optimizer, stop, length)

    if rates(then.train.steps) != rates(now.train.steps):
        then = then.changed(optimizer={"end_step": then.train.steps})  # A new length must not reach into the past.
    return applied(now, changes_between(now, then.changed(batch={"micro_size": now.batch.micro_size})))


def _present_paths(run: StoredRun, commanded: Sequence[Phase[Config]], fingerprints: Fingerprints) -> dict[str, str]:
    """By its origin, the path at which the command has each stored source that it does not name as the run did."""
    sources = [source for phase in commanded for source in phase.config.data.train]
    moved: dict[str, str] = {}
    # A source that is no longer read is not opened, so it is known only by its position in a finished phase.
    for then, now, following in zip(run.phases, commanded, commanded[1:], strict=False):
        before, after = then.config.data.train, now.config.data.train
        if then.start == now.start and following.start <= run.step and len(before) == len(after):
            pairs = zip(before, after, strict=True)
            moved = {old.origin: new.path for old, new in pairs if new.origin not in fingerprints} | moved
    # Any other is known by its content.
    by_content = {fingerprints.get(source.origin): source.path for source in sources}
    moved |= {origin: by_content[content] for origin, content in run.fingerprints.items() if content in by_content}
    # One that the command names has not moved. Its URL may have other secrets, though.
    named, paths = {source.origin: source.path for source in reversed(sources)}, {source.path for source in sources}
    stored = (source for phase in run.phases for source in phase.config.data.train)
    renewed = {each.origin: named[each.origin] for each in stored if each.origin in named and each.path not in paths}
    return {origin: path for origin, path in moved.items() if origin not in named} | renewed


def _with_paths(phase: Phase[Config], paths: Mapping[str, str]) -> Phase[Config]:
    def moved(source: SourceConfig) -> SourceConfig:
        return source.changed(path=paths.get(source.origin, source.path))

    return Phase(phase.start, phase.config.changed(data={"train": tuple(map(moved, phase.config.data.train))}))
