"""Going on with a stored run under the settings of a new command.

The past is the run's own, and the command decides the future. Where it departs from what the run had planned, it is
refused, or with `--amend` recorded as a phase. So the run's config.yaml, started afresh, gives the same run again.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maskwork.checkpoint.format import Checkpoint
from maskwork.config import Config, Settings, SourceConfig, validate
from maskwork.config.optimizer import Rewarm
from maskwork.config.phases import Phase, applied, changes_between, in_force, phases_of, spliced, with_phases
from maskwork.config.run import is_of_the_job, phase_can_change
from maskwork.config.urls import redact_url
from maskwork.data_pipeline.loader.build import origin_of
from maskwork.errors import UserError
from maskwork.optim.lr_schedule import learning_rate, warmup_steps
from maskwork.planning.comparison import Change, changed_settings, decides_the_run, describe_changes
from maskwork.planning.resolve import Resumed, with_defaults
from maskwork.training.lane_state import stored_fingerprints

logger = logging.getLogger(__name__)

_JUMP = 1.1
"""A rise of the learning rate by more than this factor, from one step to the next, gets a warm-up."""
_SHORTEST_REWARM = 100
"""Its steps, if the run's own warm-up is shorter. It never takes more than half of those that are left."""


@dataclass(frozen=True)
class StoredRun:
    """A run as far as it has come."""

    folder: Path
    phases: list[Phase[Settings]]
    step: int
    amend: bool
    """Whether the command may change what a phase can."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """By origin, the content of each source that the run has begun."""
    held_out_by_position: bool = False
    """As in `TrainState`."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """As in `CheckpointManifest`."""
    batches: int = 0
    """As in `TrainState`."""

    @classmethod
    def of(cls, folder: Path, stored: Checkpoint | Mapping[str, Any], family: str, amend: bool) -> "StoredRun":
        """From a checkpoint, or from the settings of a run that never saved. `family` is the command's."""
        checkpoint, values = (stored, stored.manifest.config) if isinstance(stored, Checkpoint) else (None, stored)
        try:
            settings = validate(Settings, values)
            # The stored family's defaults may be in a module that the user has not named.
            phases = phases_of(with_defaults(settings) if settings.model.family == family else settings)
        except UserError as error:
            raise UserError(f"The stored settings of {folder} may be of a later maskwork: {error}") from None
        run = cls(folder, phases, checkpoint.manifest.progress.step if checkpoint else 0, amend)
        if settings.model.family != family:
            raise run._refusal({"model.family": Change(settings.model.family, family)}, amendable=False)
        if checkpoint is None:
            return run
        origins = map(origin_of, in_force(phases, run.step).config.data.train)
        current = dict(zip(origins, checkpoint.manifest.fingerprints, strict=True))
        return replace(
            run,
            fingerprints=stored_fingerprints(checkpoint) | current,
            held_out_by_position=checkpoint.manifest.progress.held_out_by_position,
            digests=checkpoint.manifest.digests,
            batches=checkpoint.manifest.progress.batches,
        )

    @property
    def resumed(self) -> Resumed:
        return Resumed(self.phases, self.step)

    def check(self, wanted: Config) -> None:
        """Refuse settings that would change the run, unless they are an amendment. The data's content is not known."""
        refused: dict[str, Change] = {}
        seen, amendable = set(), True
        for point, planned, now in self._futures(self.phases, wanted):
            for key, change in changed_settings(planned, now).items():
                allowed = self.amend and phase_can_change(key)
                allowed |= key == "task.prompt" and change.old is None  # An earlier release did not store it.
                if decides_the_run(key) and not allowed and repr((key, change)) not in seen:
                    seen.add(repr((key, change)))
                    refused[key if point == self.step else f"{key} after step {point:,}"] = change
                    amendable = amendable and phase_can_change(key)
        if refused:
            raise self._refusal(refused, amendable)
        remote = self.phases[0].config.checkpoint.remote
        if remote and "remote" not in wanted.checkpoint.model_fields_set and self.folder == wanted.out:
            # A copy of the folder would otherwise write to the first run's store.
            raise UserError(
                f"The run in {self.folder} has checkpoint.remote={redact_url(remote)}, which this command leaves out. "
                "Give it again, or go on without a store with checkpoint.remote=null."
            )
        self._skipped_batches(wanted)
        if wanted.train.steps < self.step and self.amend:
            raise UserError(
                f"The run would end at step {wanted.train.steps:,}, but {self.folder} has reached step {self.step:,}. "
                "The length counts from the start of the run: give a larger train.steps or train.tokens."
            )

    def continued(self, wanted: Config, fingerprints: Mapping[str, str]) -> Config:
        """The run's past, and then the command's settings. `fingerprints` are of the sources that it will read."""
        self.check(wanted)
        if not self.step:
            self._check_data(self.phases, wanted, fingerprints)
            return wanted
        if wanted.train.steps < self.step:
            logger.warning(
                f"train.steps is {wanted.train.steps}, but {self.folder} has reached step {self.step}, so it ends "
                "there. The length counts from the start of the run: to go on, give a larger one."
            )
            wanted = wanted.changed(train={"steps": self.step})
        stored = self._with_moves(wanted, fingerprints)
        self._check_data(stored, wanted, fingerprints)
        first = stored[0].config
        wanted = wanted.changed(
            model={
                "init_from": first.model.init_from and (wanted.model.init_from or first.model.init_from),
                "base_model": wanted.model.base_model or first.model.base_model,
                "trained_length": first.model.trained_length,
            },
            data={"tokenizer": wanted.data.tokenizer or first.data.tokenizer},
            train={
                "branch_from": wanted.train.branch_from or first.train.branch_from,
                "skip_batches": self._skipped_batches(wanted),
            },
        )
        future = self._without_a_jump(phases_of(wanted))
        now = in_force(future, self.step + 1).config
        past = [Phase(phase.start, self._as_it_was(phase, now)) for phase in stored if phase.start < self.step]
        config: Config = with_phases(spliced(past, future, self.step))
        self._announce(stored, now)
        return config

    def check_unchanged(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        """Refuse other content in a source that the run has read from, under the name that `config` gives it."""
        first = zip(self.phases[0].config.data.train, config.data.train, strict=True) if self.step else ()
        known = {origin_of(now): self.fingerprints.get(origin_of(then)) for then, now in first} | dict(
            self.fingerprints
        )
        for origin, fingerprint in fingerprints.items():
            if known.get(origin) not in (None, fingerprint):
                raise UserError(
                    f"The data is not what {self.folder} was trained on: {origin} has changed. Restore it. To go on "
                    "with new text, give that text another path, and add --amend."
                )

    def _skipped_batches(self, wanted: Config) -> tuple[tuple[int, int], ...]:
        """The ranges that the run has passed over, and those of the command that are still to come."""
        past = [each for each in self.phases[0].config.train.skip_batches if each[0] <= self.batches]
        skipped = {batch for first, last in past for batch in range(first, last + 1)}
        for first, last in wanted.train.skip_batches:
            if first <= self.batches and not skipped.issuperset(range(first, last + 1)):
                raise UserError(
                    f"train.skip_batches has [{first}, {last}], but {self.folder} has trained up to batch "
                    f"{self.batches:,}. Give later ones, or branch from an earlier checkpoint with train.branch_from."
                )
        return (*past, *(each for each in wanted.train.skip_batches if each[0] > self.batches))

    def _futures(self, stored: Sequence[Phase[Settings]], wanted: Config) -> Iterator[tuple[int, Settings, Config]]:
        """For each point from here on at which either begins a phase, the run's settings and the command's."""
        future = phases_of(wanted)
        starts = [phase.start for phase in stored] + [phase.start for phase in future]
        for point in sorted({max(self.step, start) for start in starts}):
            yield point, in_force(stored, point + 1).config, in_force(future, point + 1).config

    def _refusal(self, changes: Mapping[str, Change], amendable: bool) -> UserError:
        remedy = (
            f"No phase can change that. Choose another `out`, with model.init_from={self.folder} to keep the weights"
        )
        if amendable:
            remedy = f"Add --amend to go on with them after step {self.step:,}, or choose another `out`"
        return UserError(
            f"These settings would change the run in {self.folder}:\n{describe_changes(changes)}\n{remedy}."
        )

    def _with_moves(self, wanted: Config, fingerprints: Mapping[str, str]) -> list[Phase[Settings]]:
        """The stored phases, with each source at the path where the command has it."""
        future = phases_of(wanted)
        sources = [source for phase in future for source in phase.config.data.train]
        named = set(map(origin_of, sources))
        by_content = {fingerprints.get(origin_of(source)): source.path for source in sources}
        moves = {origin: by_content[content] for origin, content in self.fingerprints.items() if content in by_content}
        # A source that is no longer read is not opened, so it is known only by its position in a finished phase.
        for then, now, following in zip(self.phases, future, future[1:], strict=False):
            before, after = then.config.data.train, now.config.data.train
            if then.start == now.start and following.start <= self.step and len(before) == len(after):
                unopened = (pair for pair in zip(before, after, strict=True) if origin_of(pair[1]) not in fingerprints)
                moves = {origin_of(old): new.path for old, new in unopened} | moves

        def moved(source: SourceConfig) -> SourceConfig:
            origin = origin_of(source)
            if origin in named and all(source.path != each.path for each in sources):  # Only its secrets differ.
                return source.changed(path=next(each.path for each in sources if origin_of(each) == origin))
            return source.changed(path=moves[origin]) if origin in moves and origin not in named else source

        return [
            Phase(phase.start, phase.config.changed(data={"train": tuple(map(moved, phase.config.data.train))}))
            for phase in self.phases
        ]

    def _check_data(self, stored: Sequence[Phase[Settings]], wanted: Config, fingerprints: Mapping[str, str]) -> None:
        """Other text in the place of a source that the run has begun is an amendment."""
        known = {**fingerprints, **self.fingerprints}
        begun = set(self.fingerprints.values())
        for _, planned, now in () if self.amend else self._futures(stored, wanted):
            for old, new in zip(map(origin_of, planned.data.train), map(origin_of, now.data.train), strict=True):
                if old != new and known.get(old) in begun and fingerprints.get(new, known[old]) != known[old]:
                    remedy = "choose another `out`" if wanted.task else "add --amend to go on with the new text"
                    raise UserError(
                        f"The data is not what {self.folder} was trained on: {new} differs from {old}. "
                        f"Restore that, or {remedy}."
                    )

    def _without_a_jump(self, future: list[Phase[Config]]) -> list[Phase[Config]]:
        """The command's phases, with a warm-up if a new length or schedule would make the rate jump at the next step.

        A new `lr` or `start_step` is what the user asked for, and holds at once. An earlier warm-up goes on.
        """
        step = self.step
        last, planned = (in_force(self.phases, each).config for each in (step, step + 1))
        now = in_force(future, step + 1).config
        known = filter(None, (now.optimizer.rewarm, planned.optimizer.rewarm))
        rewarm = max(known, key=lambda each: each.after_step, default=None)
        before = learning_rate(last.optimizer, step, last.train.steps)
        expected = learning_rate(planned.optimizer, step + 1, planned.train.steps)
        at_the_old_peak = now.optimizer.changed(lr=min(now.optimizer.lr, planned.optimizer.lr), rewarm=rewarm)
        jumps = learning_rate(at_the_old_peak, step + 1, now.train.steps) > _JUMP * max(before, expected)
        if jumps and step < now.train.steps and now.optimizer.start_step != step:
            usual = max(_SHORTEST_REWARM, warmup_steps(now.optimizer, now.train.steps))
            rewarm = Rewarm(after_step=step, lr=before, steps=min(usual, (now.train.steps - step) // 2 + 1))
            logger.info(
                f"The learning rate has decayed to {before:.3g}, so it warms up again, for {rewarm.steps:,} steps."
            )
        if rewarm == now.optimizer.rewarm:
            return future
        return [Phase(phase.start, phase.config.changed(optimizer={"rewarm": rewarm})) for phase in future]

    def _as_it_was(self, phase: Phase[Settings], now: Config) -> Config:
        """A past phase's settings, among the command's layout and other free choices."""
        then, steps = phase.config, now.train.steps
        stop = min([self.step, *(later.start for later in self.phases if later.start > phase.start)])

        def rates(length: int) -> tuple[int, float]:
            return warmup_steps(then.optimizer, length), learning_rate(then.optimizer, stop, length)

        if rates(then.train.steps) != rates(steps):
            then = then.changed(optimizer={"end_step": then.train.steps})  # A new length must not reach into the past.
        return applied(now, changes_between(now, then.changed(batch={"micro_size": now.batch.micro_size})))

    def _announce(self, stored: Sequence[Phase[Settings]], now: Config) -> None:
        step, last, planned = self.step, in_force(stored, self.step).config, in_force(stored, self.step + 1).config
        changes = {key: change for key, change in changed_settings(planned, now).items() if not is_of_the_job(key)}
        if changes:
            logger.info("After step %d, the run goes on with other settings:\n%s", step, describe_changes(changes))
        if "data.valid" in " ".join(changes):
            logger.warning("data.valid has changed, so held-out losses before and after step %d do not compare.", step)
        if step >= now.train.steps:
            return
        before = learning_rate(last.optimizer, step, last.train.steps)
        expected = learning_rate(planned.optimizer, step + 1, planned.train.steps)
        after = learning_rate(now.optimizer, step + 1, now.train.steps)
        if not before / _JUMP <= after <= before * _JUMP and after != expected:
            logger.info(f"The learning rate goes from {before:.3g} at step {step:,} to {after:.3g}.")
