"""Predicting a score for one text or a pair, as in STS-B."""

import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from maskwork.batch import Example
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord
from maskwork.errors import UserError
from maskwork.inference.runner import Runner
from maskwork.models import build_model
from maskwork.tasks.labels import NO_VALUE, plain_label
from maskwork.tasks.scores import correlations
from maskwork.tasks.sequence_tasks import Labelled, WholeTextTask, is_named_for, probabilities

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LARGEST = 1e18
"""Its square still fits a float32."""
_MOST_STEPS = 25
_NEAR_ONE = (0.1, 10.0)
"""A new head learns scores whose largest has a size in this range as they are."""


def _number(text: str) -> float | None:
    """A score with a decimal point or a decimal comma, or None."""
    plain = unicodedata.normalize("NFKC", text).strip().lower().replace("\N{MINUS SIGN}", "-")
    value = float(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else math.inf
    return value if abs(value) < _LARGEST else None


def _score(item: Labelled) -> float:
    if (value := _number(item.label)) is None:
        raise BadRecord(
            f"{item.place}: the score '{item.label:.80}' is not a number, such as 3.8, or is too large. "
            "Is task.target the right column? For classes, use the task `classify`."
        )
    return value


def _refuse_ambiguous_commas(items: Sequence[Labelled]) -> None:
    """1,250 may be a thousand and more. Its comma is a decimal one only if another score's plainly is."""
    with_commas = [item for item in items if "," in item.label]
    if with_commas and all(_THOUSANDS.fullmatch(item.label) for item in with_commas):
        raise BadRecord(
            f"{with_commas[0].place}: the comma in the score {with_commas[0].label} may mark decimals or thousands. "
            "Save the file with decimal points, and without separators of thousands."
        )


def _round_numbers(low: float, high: float) -> tuple[str, ...]:
    """Evenly spaced round numbers that cover a range. From 0 to 5 they are 0.2 apart, as in T5's paper."""
    power = math.floor(math.log10((high - low) / _MOST_STEPS))
    factor = next(factor for factor in (1, 2, 5, 10) if factor * 10.0**power * _MOST_STEPS >= (high - low) * (1 - 1e-9))
    step = factor * 10.0**power
    multiples = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return tuple(f"{multiple * step:.{max(0, -power - (factor == 10))}f}" for multiple in multiples)


class RegressTask(WholeTextTask):
    """A head with one output learns the score by its squared error.

    An encoder-decoder model learns to write the nearest of some round numbers, which are its `model.labels`. Its
    prediction is their mean, weighted by their probabilities.
    """

    name = "regress"
    best_score = "spearman"
    target_fields = ("score", "label", "similarity_score", "similarity", "relatedness_score", "rating", "target")

    def _with_labels(self, items: list[Labelled], path: str) -> list[Labelled]:
        kept = [item for item in items if plain_label(item.label) not in NO_VALUE]
        if items and not kept:
            raise UserError(f"No example of {path} has a score. Is task.target the right column?")
        if len(kept) < len(items):
            logger.warning(
                "%s: leaving out %d of %d examples, which have no score.", path, len(items) - len(kept), len(items)
            )
        if scores := list(map(_score, kept)):
            _refuse_ambiguous_commas(kept)
            if min(scores) == max(scores):
                raise UserError(f"Every score of {path} is {scores[0]:g}. For a file without scores, use `predict`.")
            logger.info("%s: %d examples, with scores from %g to %g.", path, len(kept), min(scores), max(scores))
        return kept

    def head(self, items: Sequence[Labelled]) -> dict[str, Any]:
        """A head that predicts a score already is kept."""
        given, stored = self.config.model.labels, self.saved.config
        if not self._text_to_text:
            if len(given) > 1:
                raise UserError("regress predicts one score, so it takes no list of model.labels. Leave that out.")
            return {"head": "classify", "labels": stored.labels if stored.regresses else given or ("score",)}
        if given and (len(given) < 2 or None in map(_number, given)):
            raise UserError("For regress, model.labels must be two or more numbers: the scores that may be written.")
        return {"head": "lm", "labels": given or _round_numbers(min(map(_score, items)), max(map(_score, items)))}

    def sized_for(self, items: Sequence[Labelled]) -> Self:
        """A head's weights move by about the learning rate in a step, and would never reach prices or years."""
        task, scores = super().sized_for(items), np.array(list(map(_score, items)))
        if self._text_to_text or self.saved.config.regresses:
            if self.settings.score_units and not self.saved.is_resumed:
                raise UserError(f"task.score_units is for a new head, and {self.saved.name} gets none. Leave it out.")
            return task
        has_bias = "task.classes.bias" in build_model(self.config.model).params.specs
        if self.settings.score_units and self.settings.score_units[0] and not has_bias:
            raise UserError(f"The head of {self.config.model.family} has no bias, so task.score_units must start at 0.")
        if self.settings.score_units or _NEAR_ONE[0] <= abs(scores).max() <= _NEAR_ONE[1]:
            return task
        zero = float(scores.mean()) if has_bias else 0.0
        unit = math.sqrt(np.square(scores - zero).mean())
        logger.info("The head learns each score as its distance from %.4g, in units of %.4g.", zero, unit)
        return task.with_settings(score_units=(zero, unit))

    def for_scoring(self, items: Sequence[Labelled]) -> Self:
        stored = self.saved.config
        if self._text_to_text and (self.config.model.labels or not stored.labels):
            return self.for_training(items)
        if not (None not in map(_number, stored.labels) if self._text_to_text else stored.regresses):
            raise UserError(f"{self.saved.name} does not predict a score. Use `maskwork finetune regress` first.")
        return self._as_trained(items)

    def for_predicting(self, items: Sequence[Labelled]) -> Self:
        if self._text_to_text and not (self.config.model.labels or self.saved.config.labels):
            raise UserError(
                f"{self.saved.name} has no list of scores. Use `maskwork finetune regress` first, or list those that "
                "it may write with model.labels=[...]."
            )
        return self.for_scoring(items)

    def examples(self, items: Sequence[Labelled]) -> tuple[int, MakeExample]:
        zero, unit = self.settings.score_units or (0, 1)
        scores = [(_score(item) - zero) / unit for item in items]
        encoded = self._encoded(items)

        def example(index: int, rng: np.random.Generator) -> Example:
            nearest = int(abs(self._written_scores - scores[index]).argmin()) if self._text_to_text else 0
            return replace(self._row(encoded[index], nearest), score=scores[index])

        return len(items), example

    def answers(self, runner: Runner, items: Sequence[Labelled]) -> list[dict[str, Any]]:
        outputs = self._outputs(runner, items)
        scores = probabilities(outputs) @ self._written_scores if self._text_to_text else outputs[:, 0]
        return [{"prediction": score} for score in scores.tolist()]

    def scores(self, items: Sequence[Labelled], predictions: Sequence[float]) -> dict[str, float]:
        return correlations(list(map(_score, items)), predictions)

    @property
    def _written_scores(self) -> Any:
        return np.array(list(map(_number, self.config.model.labels)))

    def _glue_task(self, item: Labelled, path: str) -> str | None:
        return "stsb" if len(item.texts) == 2 and is_named_for(path, "stsb") else None
