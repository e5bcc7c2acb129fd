"""From a command to the `Recipe` of its run.

`resolve` checks all the settings and decides all that does not depend on the data. The model's vocabulary does, and
preparing the data needs the settings, so `with_vocabulary` then fills that in.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maskwork.config import Config, Key, ModelConfig, Settings, set_defaults, validate
from maskwork.config.loading import Command, extended
from maskwork.config.methods.networks import OpenedTeacher
from maskwork.config.phases import Phase, distinct, in_force, phases_of
from maskwork.config.run import properties_of
from maskwork.config.training import settled_precision
from maskwork.errors import AnotherRun, UserError
from maskwork.objectives.estimates import expected_choices
from maskwork.planning.amendment import amended
from maskwork.planning.defaults import (
    with_default_rates,
    with_defaults,
    with_family_choices,
    with_initial_model,
    with_kept_values,
)
from maskwork.planning.embedders import as_embedder, with_embedder_of
from maskwork.planning.facts import Facts, InitialModel, StoredRun, TeacherModel
from maskwork.planning.limits import check_limits
from maskwork.planning.recipe import Recipe
from maskwork.planning.resuming import resumed_values
from maskwork.planning.step_objectives import check_step_and_objectives
from maskwork.steps.implied import pretraining_head
from maskwork.steps.registry import checked_step

NO_RUN = Path("<no run>")
"""The `out` of a command that only looks at settings or at a model. Nothing is read or written there."""


def resolve(command: Command, facts: Facts, defaults: Mapping[str, Any] | None = None) -> Recipe:
    """The run that a command asks for, or a refusal. `defaults` are the command's own, by dotted key.

    A key's value is the first of these that has one: the user's, the resumed run's, the preset's or `defaults`', the
    initial model's, the family's, the field's.
    """
    initial, stored = facts.initial_model, facts.stored
    if stored and stored.step:
        _check_keeps_its_teacher(command, stored)
    values = resumed_values(command, stored) if stored else with_kept_values(command.values, initial)
    values = extended(set_defaults({}, {"out": str(NO_RUN), **(defaults or {})}), values)
    if initial:
        values = with_initial_model(
            with_embedder_of(values, initial), initial, is_new_run=not (stored or initial.resumed)
        )
    settings = validate(Settings, values)
    check_limits(settings)
    settings = settings.changed(step=checked_step(settings.step))

    past, step = (stored.phases, stored.step) if stored else ((), 0)
    written = phases_of(with_family_choices(with_default_rates(settings, initial)), past, step)
    for phase in written:
        check_limits(phase.config)
    phases = [phase.map(as_embedder) for phase in with_defaults(written, initial, stored)]
    _check_family_keys_vary(settings, type(phases[0].config.model))
    recipe = _for_this_job(_with_heads(phases, step), facts).map(lambda phase: _with_teacher(phase, facts.teacher))
    check_step_and_objectives([phase.config for phase in recipe.phases])
    return recipe


def resolve_task(config: Config, examples: int, facts: Facts) -> Recipe:
    """The run that fine-tunes on so many examples. Its length, validation and warm-up follow them, unless given."""
    assert config.task
    steps_per_epoch = examples / config.batch.global_size
    train, optimizer = config.train, config.optimizer
    if "steps" not in train.model_fields_set:
        train = train.changed(steps=math.ceil(config.task.epochs * steps_per_epoch))
    if "valid_every" not in train.model_fields_set:
        train = train.changed(valid_every=math.ceil(min(steps_per_epoch, max(100, train.steps / 5))))
    if "warmup" not in optimizer.model_fields_set:
        optimizer = optimizer.changed(warmup=train.steps // 10)
    return _for_this_job([Phase(0, config.changed(train=train, optimizer=optimizer))], facts)


def _check_family_keys_vary(settings: Settings, model: type[ModelConfig]) -> None:
    """`PhaseSettings` has checked the keys that all families have."""
    for index, phase in enumerate(settings.phases):
        if fixed := [key for key in phase.model if Key.PHASE not in properties_of(f"model.{key}", model)]:
            raise UserError(f"phases.{index}: A phase cannot change model.{fixed[0]}, which holds for the whole run.")


def _with_heads(phases: Sequence[Phase[Config]], step: int) -> list[Phase[Config]]:
    """With the heads that the objectives after this step need. A resumed run already has those of its past."""
    fine_tunes, current = bool(phases[0].config.task), in_force(phases, step + 1)
    pretraining = (phase.config for phase in phases if phase.start >= current.start and not fine_tunes)
    pair_head = any(choice.objective.next_sentence for phase in pretraining for choice in expected_choices(phase))

    def with_heads(phase: Config) -> Config:
        model = phase.model
        if model.head == "lm" and not fine_tunes:
            model = model.changed(head=pretraining_head(phases[0].config))
        return phase.changed(model=model.for_objectives(pair_head, fine_tunes))

    return [phase.map(with_heads) for phase in phases]


def _check_keeps_its_teacher(command: Command, stored: StoredRun) -> None:
    if "teacher" in command.values and (command.values["teacher"] is None) != (stored.first.teacher is None):
        remedy = f"has none. To go on with one, choose another `out`, with model.init_from={stored.folder}"
        if stored.first.teacher:
            remedy = "has one. To go on without, keep teacher.model, set teacher.weight=0 and add --amend"
        raise AnotherRun(f"A teacher holds for a whole run, and that in {stored.folder} {remedy}.")


def _with_teacher(phase: Config, found: TeacherModel | None) -> Config:
    if not (phase.teacher and found):
        return phase
    return phase.changed(teacher=OpenedTeacher(**phase.teacher.model_dump(), **found._asdict()))


def _for_this_job(phases: Sequence[Phase[Config]], facts: Facts) -> Recipe:
    """With the precision that `auto` stands for, and after the stored run's past."""
    auto = "auto" if facts.has_bf16 is None else settled_precision("auto", facts.has_bf16)
    if facts.stored:
        auto = facts.stored.planned.train.precision

    def with_precision(phase: Config) -> Config:
        return phase.changed(train={"precision": auto}) if phase.train.precision == "auto" else phase

    phases = distinct([phase.map(with_precision) for phase in phases])
    return amended(facts.stored, phases) if facts.stored else Recipe(phases)


def with_vocabulary(recipe: Recipe, tokens: int, without_additions: int) -> Recipe:
    """For a tokenizer of so many `tokens`. The last of them may be special ones that this run has added."""
    wanted = recipe.first.model.vocab_size
    if wanted and wanted < without_additions:
        raise UserError(
            f"model.vocab_size is {wanted}, but the tokenizer has {tokens} entries. Set model.vocab_size=null."
        )
    return with_vocab_size(recipe, max(wanted or 0, tokens))


def with_tokens_of_model(recipe: Recipe, tokens: int, initial: InitialModel, keeps_ids: bool) -> Recipe:
    """For a new run from a model. Under a tokenizer that `keeps_ids`, it also keeps any rows that it has to spare."""
    rows, wanted = initial.config.vocab_size, recipe.first.model.vocab_size
    size = max(rows, tokens) if keeps_ids else tokens
    if wanted and not min(rows, size) <= wanted <= max(rows, size):
        raise UserError(
            f"model.vocab_size is {wanted}, but {initial.name} has {size} in this run. The model that a run starts "
            "from decides its shape: leave out model.vocab_size."
        )
    return with_vocab_size(recipe, size)


def with_vocab_size(recipe: Recipe, vocab_size: int) -> Recipe:
    """For a model with this many rows of embedding."""
    return recipe.map(lambda phase: phase.changed(model={"vocab_size": vocab_size}))
