"""The rows of models with one stream of attention: GPT and Llama, BERT and ModernBERT, and UniLM."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from maskwork.batch import Example, Integers, Tokens
from maskwork.rows.format import Encoded, RowFormat, joined, predicting

# UniLM's token types for the two sides.
SOURCE_SEGMENT, TARGET_SEGMENT = 4, 5


@dataclass(frozen=True, kw_only=True)
class _SingleStackRows(RowFormat):
    """An objective can turn such a model from either direction to the other."""

    def in_direction(self, causal: bool) -> RowFormat:
        if causal == self.reads_causally:
            return self
        values = {each.name: getattr(self, each.name) for each in fields(RowFormat) if each.name != "writes"}
        return CausalRows(**values) if causal else MaskedRows(**values)

    def _opened(self, ids: Integers) -> tuple[Tokens, int]:
        """A text in the template, and where it starts. A start token goes first if nothing else does."""
        tokens, _, (start,) = self.lay_out(ids)
        if start:
            return tokens, start
        first = self.need(self.vocabulary.start_role, "Scoring sentences with")
        return self.lay_out(np.append(first, ids)).tokens, 1


@dataclass(frozen=True, kw_only=True)
class CausalRows(_SingleStackRows):
    """Each token predicts the next, and an output continues its prompt."""

    reads_causally = True
    scoring_method = "likelihood"
    continues_prompt = True

    def rows_to_score(self, sentence: Encoded) -> int:
        return 1

    def to_score(self, sentence: Encoded, index: int) -> Example:
        tokens, start = self._opened(sentence)
        return Example(tokens, start - 1 + np.arange(len(sentence)), sentence)

    def prompt(self, text: Integers) -> Integers:
        """An encoder's template closes a text, which would leave nothing to continue."""
        tokens, _, (start,) = self.lay_out(text)
        return tokens.ids if self.causal_family else tokens.ids[: max(1, start + len(text))]

    def to_continue(self, prompt: Integers, output: Sequence[int]) -> Example:
        ids = joined(prompt, *output)
        return predicting(Tokens(ids, rank=np.arange(len(ids))), [len(ids) - 1])

    def to_extend(self, prompt: Integers, output: Sequence[int]) -> Example:
        place = np.array([len(prompt) + len(output) - 1])
        return predicting(Tokens(np.array(output[-1:]), rank=place, position=place), [0])

    def to_write(self, source: Integers, target: Integers) -> Example:
        prompt = self.prompt(source)
        places = np.arange(len(prompt) + len(target))
        tokens = Tokens(np.concatenate((prompt, target)), rank=places)
        return Example(tokens, places[len(prompt) - 1 :], joined(target, self.need("eos")))


gpt2_rows = partial(CausalRows, plain_stream=True)


@dataclass(frozen=True, kw_only=True)
class MaskedRows(_SingleStackRows):
    """Every token sees all others. A sentence is scored with a mask on each token in turn (Salazar et al., 2020)."""

    writes: bool = False
    shifted: bool = False
    """Whether a prediction is read one place to the left of its mask."""

    def trained_by(self, objectives: Sequence[str]) -> RowFormat:
        return replace(self, shifted=tuple(objectives) == ("masked_next_token",))

    def to_score(self, sentence: Encoded, index: int) -> Example:
        masked = sentence.copy()
        masked[index] = self.need("mask", "Scoring sentences with")
        if self.shifted:
            tokens, start = self._opened(masked)
        else:
            tokens, _, (start,) = self.lay_out(masked)
        return Example(tokens, np.array([start + index - self.shifted]), sentence[[index]])


@dataclass(frozen=True, kw_only=True)
class UnilmRows(MaskedRows):
    """It also writes, by filling in a mask after the output so far. That token's keys and values are then dropped."""

    stop_role = "sep"
    learns_to_write_by_masks = True
    provisional = 1

    writes: bool = True

    def to_continue(self, prompt: Integers, output: Sequence[int]) -> Example:
        ids = joined(prompt, *output, self.need("mask"))
        return predicting(source_then_target(ids, len(prompt)), [len(ids) - 1])

    def to_extend(self, prompt: Integers, output: Sequence[int]) -> Example:
        ids, places = np.array([output[-1], self.need("mask")]), np.arange(2) + len(prompt) + len(output) - 1
        return predicting(Tokens(ids, rank=places, segment=TARGET_SEGMENT, position=places), [1])

    def to_write(self, source: Integers, target: Integers) -> Example:
        prompt, labels = self.prompt(source), joined(target, self.need("sep"))
        tokens = source_then_target(np.concatenate((prompt, labels)), len(prompt))
        return Example(tokens, len(prompt) + np.arange(len(labels)), labels)


def source_then_target(ids: Integers, source: int) -> Tokens:
    """UniLM's row for both texts: the first `source` tokens see each other, and each later one those before it."""
    rank = np.arange(len(ids))
    segment = np.full(len(ids), TARGET_SEGMENT)
    rank[:source] = 0
    segment[:source] = SOURCE_SEGMENT
    return Tokens(ids, rank=rank, segment=segment)
