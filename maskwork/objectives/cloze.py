"""BERT's masked language modelling (Devlin et al., 2019), and UniLM's four kinds of it (Dong et al., 2019)."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, model_validator

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, WeightedObjective, Window
from maskwork.objectives.pairs import split_point, text_elsewhere
from maskwork.rows import Vocabulary
from maskwork.rows.packing import WORD, Packing, separated, text_tokens
from maskwork.rows.single_stack import source_then_target

Rate = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(ge=0, le=1)]

# UniLM's token types for its one-way rows. Pairs have 0 and 1, and seq2seq 4 and 5.
_LEFT_TO_RIGHT_SEGMENT, _RIGHT_TO_LEFT_SEGMENT, _UNILM_SEGMENTS = 2, 3, 6


class MaskingSettings(Section):
    """Which tokens are predicted, and what stands in their place."""

    mask_rate: Rate = 0.15
    """Share of the text's tokens that are predicted."""
    valid_mask_rate: Rate | None = None
    """That share on held-out text, so that losses can be compared as `mask_rate` changes; by default the same."""
    random_share: Probability = 0.1
    """Share of the predicted tokens that become a random token, and not the mask."""
    kept_share: Probability = 0.1
    """Share of the predicted tokens that stay as they are."""
    whole_word: bool = False
    """Pick all the tokens of a word together."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.random_share + self.kept_share > 1:
            raise ValueError("'random_share' and 'kept_share' may add up to at most 1. The rest become the mask.")
        return self


class MaskedSettings(MaskingSettings):
    """The settings of `masked_lm`."""

    next_sentence: bool = False
    """Make pairs, half of them unrelated, and predict which."""


class MaskedNextTokenSettings(MaskingSettings):
    """The settings of `masked_next_token`."""

    mask_rate: Rate = 0.2
    """Share of the text's tokens that are predicted."""


class UnilmSettings(Section):
    """The settings of `unilm`."""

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
    """Picks a row's targets, and hides them. In BERT 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(self, vocabulary: Vocabulary, settings: MaskingSettings | None = None, ngram_rate: float = 0) -> None:
        self.mask = vocabulary.need("mask", "Masked language modelling")
        self.ordinary = vocabulary.ordinary
        self.settings, self.ngram_rate = settings or MaskingSettings(), ngram_rate

    def count(self, tokens: int, held_out: bool = False) -> int:
        """How many of so many tokens are predicted."""
        rate = (held_out and self.settings.valid_mask_rate) or self.settings.mask_rate
        return max(1, round(rate * tokens))

    def pick(self, starts: NDArray[np.uint8], held_out: bool, rng: np.random.Generator) -> Integers:
        """Sorted indices of exactly `count` tokens: those of the lowest random priority."""
        priority = rng.random(len(starts))
        if self.settings.whole_word:
            # A word's tokens share one priority. The tiny slope breaks ties from left to right.
            word = starts.astype(bool).cumsum()
            priority = priority[word - word[0]] + np.arange(len(starts)) * 1e-12
        elif self.ngram_rate:
            # A token that opens an n-gram lends its priority to the next one or two. A priority of 2 never wins.
            length = rng.random(len(starts)) / self.ngram_rate
            bigrams = np.where(length < 1, priority, 2)
            trigrams = np.where(length < 0.5, priority, 2)
            np.minimum(priority[1:], bigrams[:-1] + 1e-12, out=priority[1:])
            np.minimum(priority[2:], trigrams[:-2] + 2e-12, out=priority[2:])
        count = self.count(len(starts), held_out)
        picked = priority.argpartition(count - 1)[:count]
        picked.sort()
        return picked

    def __call__(
        self, tokens: Tokens, targets: Integers, rng: np.random.Generator, pair_label: int = PADDING
    ) -> Example:
        fate, pick = rng.random((2, len(targets)))
        labels = tokens.ids[targets]
        ids = tokens.ids.copy()
        hidden_share = 1 - self.settings.kept_share
        hidden, masked = fate < hidden_share, fate < hidden_share - self.settings.random_share
        substitutes = np.where(masked, self.mask, self.ordinary[(pick * len(self.ordinary)).astype(np.int64)])
        ids[targets] = np.where(hidden, substitutes, labels)
        return Example(replace(tokens, ids=ids), targets, labels, hidden, pair_label=pair_label)


class PackedCloze(Objective):
    """Predicts a share of the tokens of packed documents, each of which has its own special tokens and positions.

    With `shifted`, a prediction is read one place to the left, where a causal model has learned to make it
    (BehnamGhader et al., 2024).
    """

    shortest_window = 1

    def __init__(self, context: ObjectiveContext, settings: MaskingSettings, shifted: bool = False) -> None:
        self.packer, self.masker = context.rows.packer(context.length), Masker(context.vocabulary, settings)
        self.shifted, self.window, self.packing = shifted, self.packer.room, self.packer.packing
        self.predictions = self.masker.count(self.window)

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        tokens, places, _ = self.packer(window, window.ends)
        consumed = len(places)
        starts = window.starts[:consumed]
        if self.shifted:
            has_left = np.asarray(tokens.position)[places] > 0
            places, starts = places[has_left], starts[has_left]
        targets = places[self.masker.pick(starts, window.held_out, rng)] if len(places) else places
        example = self.masker(tokens, targets, rng)
        return replace(example, targets=targets - 1 if self.shifted else targets, consumed=consumed)


class MaskedLM(Objective):
    """Predicts a share of the tokens of BERT's or UniLM's row: one CLS token, and a SEP after each text or document.

    `pattern` says who sees what: bidirectional, left_to_right, right_to_left or seq2seq.
    """

    def __init__(self, context: ObjectiveContext, pattern: str, masker: Masker) -> None:
        self.pattern, self.masker = pattern, masker
        needed = 2 if pattern == "bidirectional" else _UNILM_SEGMENTS
        if context.model.token_types < needed:
            raise UserError(
                f"The {pattern} cloze task needs {needed} token types; the model has {context.model.token_types}."
            )
        self.cls = context.vocabulary.need("cls", "Masked language modelling")
        self.sep = context.vocabulary.need("sep", "Masked language modelling")
        self.next_sentence = pattern == "bidirectional"
        self.paired = pattern in ("bidirectional", "seq2seq")
        self.shortest_window = texts = 2 if self.paired else 1
        self.window = context.length - 1 - texts  # CLS, and a SEP after each text
        if self.window < texts:
            raise UserError(f"The {pattern} cloze task needs data.seq_len of at least {1 + 2 * texts}.")
        self.predictions, self.packing = masker.count(self.window), Packing(self.window, 1, self.window)

    def advance(self, window: Window) -> int:
        """Half of the pairs leave their second half for the next row."""
        return max(1, self.window * 3 // 4) if self.next_sentence else self.window

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        example, used = (self._pair if self.paired else self._single)(window, rng)
        hidden = example.hidden & (example.labels != self.sep)
        return replace(example, hidden=hidden, consumed=text_tokens(used, self.sep))

    def _single(self, window: Window, rng: np.random.Generator) -> tuple[Example, Integers]:
        """A row of one text, and the tokens that it has used."""
        text = separated(window, self.sep, self.window)
        ids = np.concatenate(([self.cls], text.tokens, [self.sep]))
        if self.pattern == "left_to_right":
            tokens = Tokens(ids, rank=np.arange(len(ids)), segment=_LEFT_TO_RIGHT_SEGMENT)
        else:
            tokens = Tokens(ids, rank=np.arange(len(ids), 0, -1), segment=_RIGHT_TO_LEFT_SEGMENT)
        return self.masker(tokens, self.masker.pick(text.starts, window.held_out, rng) + 1, rng), text.tokens

    def _pair(self, window: Window, rng: np.random.Generator) -> tuple[Example, Integers]:
        """The same for two texts. A second one that gives way to unrelated text is left for the next row."""
        text = separated(window, self.sep, self.window)
        where, coin, whence = rng.random(3).tolist()
        cut, kind = split_point(text, where)
        first, second, used = text.cut(0, cut), text.cut(cut, len(text)), text.tokens
        label = 0 if self.next_sentence else PADDING
        unrelated = self.next_sentence and coin < 0.5
        if unrelated and (other := text_elsewhere(window, len(second), kind, 0, whence, self.sep)):
            second, label, used = other, 1, first.tokens
        ids = np.concatenate(([self.cls], first.tokens, [self.sep], second.tokens, [self.sep]))
        starts = np.concatenate((first.starts, second.starts))
        starts[cut] = WORD
        picked = self.masker.pick(starts, window.held_out, rng)
        second_start = cut + 2  # after CLS, the first text and SEP
        if self.next_sentence:
            tokens = Tokens(ids, segment=(np.arange(len(ids)) >= second_start).astype(np.int32))
        else:
            tokens = source_then_target(ids, second_start)
        return self.masker(tokens, picked + np.where(picked < cut, 1, 2), rng, label), used


def masked_lm(context: ObjectiveContext, settings: MaskedSettings) -> Objective:
    """BERT's objective: packed documents, or pairs with next-sentence prediction."""
    if settings.next_sentence:
        return MaskedLM(context, "bidirectional", Masker(context.vocabulary, settings))
    return PackedCloze(context, settings)


def masked_next_token(context: ObjectiveContext, settings: MaskedNextTokenSettings) -> Objective:
    """LLM2Vec's objective, which makes an encoder of a causal model."""
    if context.length < 2:
        raise UserError("masked_next_token needs data.seq_len of at least 2.")
    return PackedCloze(context, settings, shifted=True)


def unilm(context: ObjectiveContext, settings: UnilmSettings) -> list[WeightedObjective]:
    """UniLM's mixture of four patterns of attention."""
    weights = {name: getattr(settings, name) for name in ("bidirectional", "left_to_right", "right_to_left", "seq2seq")}
    if not any(weights.values()):
        raise UserError(f"At least one of objective.{', '.join(weights)} must be above 0.")
    masker = Masker(context.vocabulary, MaskingSettings(mask_rate=settings.mask_rate), settings.ngram_rate)
    cloze = partial(MaskedLM, context, masker=masker)
    return [WeightedObjective(f"unilm_{name}", weight, cloze(name)) for name, weight in weights.items() if weight]
