"""BERT's masked language modelling (Devlin et al., 2019), and UniLM's four kinds of it (Dong et al., 2019)."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import DOCUMENT, Objective, ObjectiveContext, Vocabulary, WeightedObjective, Window
from maskwork.objectives.pairs import split_point, text_elsewhere
from maskwork.objectives.text_to_text import source_then_target

Rate = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(ge=0, le=1)]


class MaskedSettings(Section):
    mask_rate: Rate = 0.15
    """Share of the text's tokens that are predicted."""
    whole_word: bool = False
    """Pick all the tokens of a word together."""
    next_sentence: bool = False
    """Make pairs, half of them unrelated, and predict which."""


class UnilmSettings(Section):
    mask_rate: Rate = 0.15
    """Share of the text's tokens that are predicted."""
    ngram_rate: Probability = 0.2
    """Share of the picks that are two or three tokens long."""
    bidirectional: NonNegativeFloat = 2
    """Weight of the bidirectional rows, which also predict the next sentence."""
    left_to_right: NonNegativeFloat = 1
    """Weight of the left-to-right rows."""
    right_to_left: NonNegativeFloat = 1
    """Weight of the right-to-left rows."""
    seq2seq: NonNegativeFloat = 2
    """Weight of the sequence-to-sequence rows."""


class Masker:
    """Of the targets, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.mask = vocabulary.need("mask", "Masked language modelling")
        self.ordinary = vocabulary.ordinary

    def __call__(
        self, tokens: Tokens, targets: Integers, rng: np.random.Generator, pair_label: int = PADDING
    ) -> Example:
        fate, pick = rng.random((2, len(targets)))
        labels = tokens.ids[targets]
        ids = tokens.ids.copy()
        hidden = fate < 0.9
        substitutes = np.where(fate < 0.8, self.mask, self.ordinary[(pick * len(self.ordinary)).astype(np.int64)])
        ids[targets] = np.where(hidden, substitutes, labels)
        return Example(replace(tokens, ids=ids), targets, labels, hidden, pair_label=pair_label)


class MaskedLM(Objective):
    """`pattern` says who sees what: packed, bidirectional, left_to_right, right_to_left or seq2seq."""

    def __init__(
        self, frame: ObjectiveContext, pattern: str, rate: float, whole_word: bool = False, ngram_rate: float = 0
    ) -> None:
        self.pattern, self.whole_word, self.ngram_rate = pattern, whole_word, ngram_rate
        self.cls, self.sep = (
            np.array([frame.vocabulary.need(name, "Masked language modelling")]) for name in ("cls", "sep")
        )
        self.masker = Masker(frame.vocabulary)
        self.next_sentence = pattern == "bidirectional"
        self.paired = pattern in ("bidirectional", "seq2seq")
        self.window = frame.length - 2 - self.paired
        self.positions = np.arange(frame.length)
        if self.window < 1 + self.paired:
            raise UserError(f"The {pattern} cloze task needs data.seq_len of at least {3 + 2 * self.paired}.")
        needed = {"packed": 0, "bidirectional": 2}.get(pattern, 6)
        if frame.model.segments < needed:
            raise UserError(
                f"The {pattern} cloze task needs {needed} token types; the model has {frame.model.segments}."
            )
        self.predictions = max(1, round(rate * self.window))

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        if not self.paired:
            ids = np.concatenate((self.cls, window.tokens, self.sep))
            return self.masker(self._single(ids, window), self._pick(window.starts, rng) + 1, rng)
        where, coin, whence = rng.random(3).tolist()
        cut, kind = split_point(window, where)
        second = window.cut(cut, len(window))
        label = 0 if self.next_sentence else PADDING
        if self.next_sentence and coin < 0.5 and (other := text_elsewhere(window, len(second), kind, 0, whence)):
            second, label = other, 1
        ids = np.concatenate((self.cls, window.tokens[:cut], self.sep, second.tokens, self.sep))
        starts = np.concatenate((window.starts[:cut], second.starts))
        starts[cut] = 1
        picked = self._pick(starts, rng)
        tokens = (
            Tokens(ids, segment=(self.positions >= cut + 2).astype(np.int32))
            if self.next_sentence
            else source_then_target(ids, cut + 2)
        )
        return self.masker(tokens, picked + 1 + (picked >= cut), rng, label)

    def _single(self, ids: Integers, window: Window) -> Tokens:
        if self.pattern == "left_to_right":
            return Tokens(ids, rank=self.positions, segment=2)
        if self.pattern == "right_to_left":
            return Tokens(ids, rank=len(ids) - self.positions, segment=3)
        opens = np.zeros(len(ids), np.bool_)
        opens[2:-1] = window.starts[1:] & DOCUMENT
        return Tokens(ids, document=opens.cumsum())

    def _pick(self, starts: NDArray[np.uint8], rng: np.random.Generator) -> Integers:
        """Sorted indices of exactly `predictions` tokens: those of the lowest random priority."""
        priority = rng.random(len(starts))
        if self.whole_word:
            word = starts.astype(bool).cumsum()
            priority = priority[word - word[0]] + self.positions[: len(starts)] * 1e-12
        elif self.ngram_rate:
            length = rng.random(len(starts)) / self.ngram_rate
            bigrams = np.where(length < 1, priority, 2)
            trigrams = np.where(length < 0.5, priority, 2)
            np.minimum(priority[1:], bigrams[:-1] + 1e-12, out=priority[1:])
            np.minimum(priority[2:], trigrams[:-2] + 2e-12, out=priority[2:])
        picked = priority.argpartition(self.predictions - 1)[: self.predictions]
        picked.sort()
        return picked


def masked_lm(frame: ObjectiveContext, settings: MaskedSettings) -> Objective:
    return MaskedLM(
        frame, "bidirectional" if settings.next_sentence else "packed", settings.mask_rate, settings.whole_word
    )


def unilm(frame: ObjectiveContext, settings: UnilmSettings) -> list[WeightedObjective]:
    weights = {name: getattr(settings, name) for name in ("bidirectional", "left_to_right", "right_to_left", "seq2seq")}
    if not any(weights.values()):
        raise UserError(f"At least one of objective.{', '.join(weights)} must be above 0.")
    return [
        WeightedObjective(
            f"unilm_{pattern}", weight, MaskedLM(frame, pattern, settings.mask_rate, ngram_rate=settings.ngram_rate)
        )
        for pattern, weight in weights.items()
        if weight
    ]
