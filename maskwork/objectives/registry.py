"""Objectives by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from maskwork.config import FamilyTraits, ObjectiveConfig, Section, validate
from maskwork.errors import UserError, did_you_mean
from maskwork.objectives import causal, cloze, denoising, permutation, words
from maskwork.objectives.base import Objective, ObjectiveContext, WeightedObjective
from maskwork.objectives.custom import CustomObjective


class MixturePart(ObjectiveConfig):
    """An objective within `mixture`."""

    weight: PositiveFloat = 1


class MixtureSettings(Section):
    """The settings of `mixture`."""

    parts: Annotated[tuple[MixturePart, ...], Field(min_length=1)]
    """Objectives, each with its `name`, `weight` and settings."""


def _mixture(context: ObjectiveContext, settings: MixtureSettings) -> list[WeightedObjective]:
    choices: list[WeightedObjective] = []
    for part in settings.parts:
        for choice in build_objectives(context, part):
            taken = any(other.name == choice.name for other in choices)
            name = f"{choice.name}_{len(choices) + 1}" if taken else choice.name
            choices.append(WeightedObjective(name, choice.weight * part.weight, choice.objective))
    return choices


@dataclass(frozen=True)
class ObjectiveSpec:
    """A built-in objective's entry in the registry."""

    makes: str
    """The kind of row, which says what families it suits."""
    settings: type[Section]
    build: Callable[[ObjectiveContext, Any], Objective | list[WeightedObjective]]


OBJECTIVES = {
    "permutation": ObjectiveSpec("permuted", permutation.PermutationSettings, permutation.Permutation),
    "span_corruption": ObjectiveSpec("text_to_text", denoising.SpanSettings, denoising.SpanCorruption),
    "iid_denoising": ObjectiveSpec("text_to_text", denoising.IidSettings, denoising.IidDenoising),
    "prefix_lm": ObjectiveSpec("text_to_text", denoising.PrefixSettings, denoising.PrefixLm),
    "ul2": ObjectiveSpec("text_to_text", Section, denoising.ul2),
    "unilm": ObjectiveSpec("directed_cloze", cloze.UnilmSettings, cloze.unilm),
    "masked_lm": ObjectiveSpec("cloze", cloze.MaskedSettings, cloze.masked_lm),
    "causal_lm": ObjectiveSpec("causal", Section, causal.CausalLm),
    "bidirectional_lm": ObjectiveSpec("words", Section, words.BidirectionalLm),
    "mixture": ObjectiveSpec("mixed", MixtureSettings, _mixture),
}


def resolve_objective(family: str, traits: FamilyTraits, objective: ObjectiveConfig) -> ObjectiveConfig:
    """The objective with its name and all its settings spelled out."""
    suitable = [name for name, recipe in OBJECTIVES.items() if recipe.makes in traits.row_kinds]
    name = objective.name or traits.objective
    if ":" in name:
        return objective
    if name not in suitable:
        problem = f"does not suit {family}" if name in OBJECTIVES else "is unknown"
        raise UserError(f"The objective '{name}' {problem}. {did_you_mean(name, suitable)}")
    settings = validate(OBJECTIVES[name].settings, objective.model_extra or {}, "objective")
    values = settings.model_dump(mode="json")
    if isinstance(settings, MixtureSettings):
        values["parts"] = [
            resolve_objective(family, traits, part).model_dump(mode="json") | {"weight": part.weight}
            for part in settings.parts
        ]
    return ObjectiveConfig(name=name, **values)


def build_objectives(context: ObjectiveContext, objective: ObjectiveConfig) -> list[WeightedObjective]:
    """The parts of an objective, with weights that sum to one."""
    objective = resolve_objective(context.model.family, context.model.traits, objective)
    name = str(objective.name)
    settings = objective.model_extra or {}
    if name not in OBJECTIVES:
        return [WeightedObjective(name, 1, CustomObjective(context, name, settings))]
    built = OBJECTIVES[name].build(context, validate(OBJECTIVES[name].settings, settings))
    choices = built if isinstance(built, list) else [WeightedObjective(name, 1, built)]
    total = sum(choice.weight for choice in choices)
    return [WeightedObjective(choice.name, choice.weight / total, choice.objective) for choice in choices]
