"""The rows from which a language model predicts each token of a sentence, in the way that it was trained to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from maskwork.batch import Example, Integers, Tokens
from maskwork.checkpoint.training_record import TrainingRecord, objective_parts
from maskwork.config import ModelConfig, Settings
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.inference.template import apply_template, split_words, word_row
from maskwork.models import get_model_spec
from maskwork.rows.encoder_decoder import encoder_decoder
from maskwork.rows.words import SPECIAL_WORDS, UNKNOWN

Sentence = tuple[int, ...] | tuple[bytes, ...]
"""Token ids; or words, for a model that reads those."""


@dataclass(frozen=True)
class SentenceRows(ABC):
    """The losses of a sentence's rows add up to the negative log of its probability, or of its pseudo-likelihood."""

    method: ClassVar[str] = "pseudo-likelihood"

    model: ModelConfig
    bundle: TokenizerBundle

    def encode(self, texts: list[str]) -> list[Sentence]:
        return [tuple(ids.tolist()) for ids in encode(self.bundle.tokenizer, texts)]

    def count(self, sentence: Sentence) -> int:
        """How many rows the sentence takes."""
        return len(sentence)

    @abstractmethod
    def row(self, sentence: Sentence, index: int) -> Example: ...

    def _need(self, token: str) -> int:
        return self.bundle.vocabulary.need(token, f"Scoring sentences with {self.model.family}")

    def _opened(self, ids: Integers) -> tuple[Tokens, int]:
        """A text in the model's template, and where it starts. A start token goes first if nothing else does."""
        tokens, _, (start,) = apply_template(self.model, self.bundle.vocabulary, ids)
        if start:
            return tokens, start
        first = self._need(self.bundle.vocabulary.start_role)
        return apply_template(self.model, self.bundle.vocabulary, np.append(first, ids)).tokens, 1


class NextTokens(SentenceRows):
    """One row, in which each token is predicted from those before it."""

    method = "likelihood"

    def count(self, sentence: Sentence) -> int:
        return 1

    def row(self, sentence: Sentence, index: int) -> Example:
        ids = np.array(sentence)
        tokens, start = self._opened(ids)
        return Example(tokens, start - 1 + np.arange(len(ids)), ids)


class NextWords(NextTokens):
    """ELMo's forward direction. All words that are not on its list count as the same word."""

    def encode(self, texts: list[str]) -> list[Sentence]:
        return [tuple(split_words(text)) for text in texts]

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {word: index for index, word in enumerate(self.bundle.vocabulary.words)}

    def row(self, sentence: Sentence, index: int) -> Example:
        words = [bytes(word) for word in sentence]
        labels = np.array([self._ids.get(word, SPECIAL_WORDS.index(UNKNOWN)) for word in words])
        return Example(word_row(self.model, words), np.arange(len(words)), labels)


class MaskedTokens(SentenceRows):
    """A row for each token, in which the mask takes its place (Salazar et al., 2020)."""

    def row(self, sentence: Sentence, index: int) -> Example:
        ids = np.array(sentence)
        label, ids[index] = ids[[index]], self._need("mask")
        tokens, _, (start,) = apply_template(self.model, self.bundle.vocabulary, ids)
        return Example(tokens, np.array([start + index]), label)


class MaskedNextTokens(SentenceRows):
    """The same after `masked_next_token`, which reads a prediction one place to the left of its mask."""

    def row(self, sentence: Sentence, index: int) -> Example:
        ids = np.array(sentence)
        label, ids[index] = ids[[index]], self._need("mask")
        tokens, start = self._opened(ids)
        return Example(tokens, np.array([start + index - 1]), label)


class QueriedTokens(SentenceRows):
    """A row for each token, in which it comes last in XLNet's order, so that no other token sees it."""

    def row(self, sentence: Sentence, index: int) -> Example:
        ids = np.array(sentence)
        tokens, _, (start,) = apply_template(self.model, self.bundle.vocabulary, ids)
        rank = (np.arange(len(tokens.ids)) == start + index).astype(np.int32)
        return Example(replace(tokens, rank=rank), np.array([start + index]), ids[[index]])


class SentinelTokens(SentenceRows):
    """A row for each token, in which a sentinel takes its place, and T5's decoder writes it after that sentinel."""

    def row(self, sentence: Sentence, index: int) -> Example:
        ids, vocabulary = np.array(sentence), self.bundle.vocabulary
        if not vocabulary.sentinels:
            raise UserError(f"Scoring sentences with {self.model.family} needs <extra_id_0>; its tokenizer has none.")
        label, ids[index] = ids[[index]], vocabulary.sentinels[0]
        inputs = apply_template(self.model, vocabulary, ids).tokens.ids
        row = encoder_decoder(inputs, np.append(ids[index], label), self._need("pad"))
        return replace(row, targets=row.targets[1:], labels=label)


def sentence_rows(model: ModelConfig, bundle: TokenizerBundle, run: Settings | TrainingRecord) -> SentenceRows:
    """The kind that suits a model. `run` says how it is being trained, or how it was."""
    if model.rows.predicts_words:
        return NextWords(model, bundle)
    if model.rows.has_decoder:
        return SentinelTokens(model, bundle)
    if get_model_spec(model.family).rows.has_query_stream:
        return QueriedTokens(model, bundle)
    if model.causal:
        return NextTokens(model, bundle)
    objectives = objective_parts(run) if isinstance(run, Settings) else run.objective_parts
    return (MaskedNextTokens if objectives == ("masked_next_token",) else MaskedTokens)(model, bundle)
