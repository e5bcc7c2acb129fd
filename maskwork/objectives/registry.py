"""Objectives by name."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from maskwork.batch import BIAS_BY_INDEX
from maskwork.config import ObjectiveConfig, Section, Settings, validate
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.errors import UserError, did_you_mean
from maskwork.objectives import causal, cloze, contrastive, denoising, diffusion, infilling, permutation, words
from maskwork.objectives.base import Objective, ObjectiveContext, WeightedObjective
from maskwork.objectives.copies.block_diffusion import BlockDiffusion, BlockDiffusionSettings
from maskwork.objectives.copies.pseudo_masks import PseudoMaskedLm, PseudoMaskedSettings
from maskwork.objectives.custom import CustomObjective, declared_tokens
from maskwork.objectives.replaced_tokens import ReplacedSettings
from maskwork.rows import RowFormat


class MixturePart(ObjectiveConfig):
    """An objective within `mixture`."""

    weight: PositiveFloat = 1.0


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
    tokens: tuple[str, ...] = ()
    """The special tokens that it needs beside those of the model's template: roles, "modes", "fim" or "pseudo"."""


_T5_TOKENS, _CLOZE_TOKENS = ("pad", "eos"), ("mask", "eos")
OBJECTIVES = {
    "permutation": ObjectiveSpec("permuted", permutation.PermutationSettings, permutation.Permutation),
    "span_corruption": ObjectiveSpec("text_to_text", denoising.SpanSettings, denoising.SpanCorruption, _T5_TOKENS),
    "iid_denoising": ObjectiveSpec("text_to_text", denoising.IidSettings, denoising.IidDenoising, _T5_TOKENS),
    "prefix_lm": ObjectiveSpec("text_to_text", denoising.PrefixSettings, denoising.PrefixLm, _T5_TOKENS),
    "ul2": ObjectiveSpec("text_to_text", Section, denoising.ul2, (*_T5_TOKENS, "modes")),
    "unilm": ObjectiveSpec("directed_cloze", cloze.UnilmSettings, cloze.unilm, ("mask",)),
    "masked_lm": ObjectiveSpec("cloze", cloze.MaskedSettings, cloze.masked_lm, _CLOZE_TOKENS),
    "masked_next_token": ObjectiveSpec("cloze", cloze.MaskedNextTokenSettings, cloze.masked_next_token, _CLOZE_TOKENS),
    "masked_diffusion": ObjectiveSpec("cloze", diffusion.DiffusionSettings, diffusion.MaskedDiffusion, _CLOZE_TOKENS),
    "block_diffusion": ObjectiveSpec("cloze", BlockDiffusionSettings, BlockDiffusion, _CLOZE_TOKENS),
    "pseudo_masked_lm": ObjectiveSpec("cloze", PseudoMaskedSettings, PseudoMaskedLm, (*_CLOZE_TOKENS, "pseudo")),
    "replaced_tokens": ObjectiveSpec("cloze", ReplacedSettings, cloze.PackedCloze, _CLOZE_TOKENS),
    "causal_lm": ObjectiveSpec("causal", Section, causal.CausalLm, ("eos",)),
    "fill_in_the_middle": ObjectiveSpec(
        "causal", infilling.InfillingSettings, infilling.FillInTheMiddle, ("eos", "fim")
    ),
    "bidirectional_lm": ObjectiveSpec("words", Section, words.BidirectionalLm),
    "contrastive": ObjectiveSpec("mixed", ContrastiveSettings, contrastive.Contrastive),
    "mixture": ObjectiveSpec("mixed", MixtureSettings, _mixture),
}

# By kind of row: what a backbone must have or do to express it.
_REQUIREMENTS = {
    "permuted": "a second stream, which predicts a token at its own place without seeing it, as XLNet has",
    "text_to_text": "an encoder and a decoder, as T5 has",
    "directed_cloze": "token types that tell its four kinds of row apart, as UniLM has",
    "cloze": "a single stream of attention over tokens, as BERT, ModernBERT, GPT and Llama have",
    "causal": "a single stream of attention over tokens, as GPT, Llama, BERT and ModernBERT have",
    "words": "a model that reads whole words in one direction at a time, as ELMo does",
    "mixed": "a model whose rows may differ in who sees what, which takes attention",
}


def resolve_objective(family: str, rows: RowFormat, objective: ObjectiveConfig) -> ObjectiveConfig:
    """The objective with its name and all its settings spelled out."""
    suitable = [name for name, recipe in OBJECTIVES.items() if recipe.makes in rows.kinds]
    name = objective.name or rows.objective
    if ":" in name:
        return objective
    if name not in OBJECTIVES:
        raise UserError(f"The objective '{name}' is unknown. {did_you_mean(name, suitable)}")
    if name not in suitable:
        has_copies = getattr(OBJECTIVES[name].build, "has_private_tokens", False) and not rows.predicts_words
        reason = f"Its rows hold copies of their text. {BIAS_BY_INDEX}. " if has_copies else ""
        raise UserError(
            f"The objective '{name}' does not suit {family}: it needs {_REQUIREMENTS[OBJECTIVES[name].makes]}. "
            f"{reason}Choose from: {', '.join(sorted(suitable))}."
        )
    settings = validate(OBJECTIVES[name].settings, objective.model_extra or {}, "objective")
    values = settings.model_dump(mode="json")
    if isinstance(settings, MixtureSettings):
        values["parts"] = [
            resolve_objective(family, rows, part).model_dump(mode="json") | {"weight": part.weight}
            for part in settings.parts
        ]
    return ObjectiveConfig(name=name, **values)


def build_objectives(context: ObjectiveContext, objective: ObjectiveConfig) -> list[WeightedObjective]:
    """The parts of an objective, with weights that sum to one."""
    objective = resolve_objective(context.model.family, context.rows, objective)
    name = str(objective.name)
    settings = objective.model_extra or {}
    if name not in OBJECTIVES:
        return [WeightedObjective(name, 1, CustomObjective(context, name, settings))]
    built = OBJECTIVES[name].build(context, validate(OBJECTIVES[name].settings, settings))
    choices = built if isinstance(built, list) else [WeightedObjective(name, 1, built)]
    total = sum(choice.weight for choice in choices)
    return [WeightedObjective(choice.name, choice.weight / total, choice.objective) for choice in choices]


def run_objectives(settings: Settings) -> list[ObjectiveConfig]:
    """The objective of each of the run's corpora."""
    corpora = (source for source in settings.data.train if source.is_corpus(settings.objective))
    return [source.objective or settings.objective for source in corpora]


def parts_of(objectives: Iterable[ObjectiveConfig]) -> Iterator[ObjectiveConfig]:
    """These resolved objectives, with each mixture replaced by its parts."""
    for objective in objectives:
        if objective.name == "mixture":
            yield from parts_of(validate(MixtureSettings, objective.model_extra or {}).parts)
        else:
            yield objective


def needed_tokens(objectives: Iterable[ObjectiveConfig], template: str) -> set[str]:
    """The special tokens that these resolved objectives need, with those of `template`. A user's module is imported."""
    roles = tuple(re.findall(r"{(\w+)}", template))
    names = (str(part.name) for part in parts_of(objectives))
    return set().union(
        *(OBJECTIVES[name].tokens + roles if name in OBJECTIVES else declared_tokens(name) for name in names)
    )


def trains_causally(objectives: Iterable[ObjectiveConfig]) -> bool | None:
    """True if all these resolved objectives make causal rows, False if all make bidirectional ones, or else None."""
    kinds = {OBJECTIVES[part.name].makes if part.name in OBJECTIVES else None for part in parts_of(objectives)}
    return kinds == {"causal"} if kinds in ({"causal"}, {"cloze"}) else None
