"""One text or two as a row, between the special tokens that the model's template names."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from maskwork.batch import Integers, Tokens
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.models import get_model_spec
from maskwork.rows import Vocabulary
from maskwork.rows.words import CLOSE, OPEN, spell

CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{CJK}]|[^\W_{CJK}]+|[^\w\s]+|_+")

TokensOrWords = TypeVar("TokensOrWords", Integers, list[bytes])


class TemplatedRow(NamedTuple):
    """Texts with their special tokens."""

    tokens: Tokens
    summary: int
    """The place whose vector stands for the whole row: that of CLS, or else the last."""
    starts: list[int]
    """The place of each text's first token."""


def apply_template(config: ModelConfig, vocabulary: Vocabulary, *texts: Integers) -> TemplatedRow:
    spec = get_model_spec(config.family)
    ids, segments, starts = list[int](), list[int](), list[int]()
    for piece in (vocabulary.template or spec.template)[len(texts) - 1].split():
        name, _, segment = piece.partition(":")
        if name.startswith("$"):
            added = texts[len(starts)].tolist()
            starts.append(len(ids))
        else:
            added = [vocabulary.need(name.strip("{}"), f"A row of {config.family}")]
        ids += added
        segments += [int(segment or 0)] * len(added)
    if 0 < config.segments <= max(segments, default=0):
        raise UserError(f"This row needs {max(segments) + 1} token types, but the model has {config.segments}.")
    if not ids:
        ids, segments = [vocabulary.need(vocabulary.start_role, "An empty text")], [0]
    tokens = Tokens(np.array(ids), rank=np.arange(len(ids)) if config.causal else 0, segment=np.array(segments))
    summary = 0 if spec.template[0].startswith("{cls}") and not config.causal else len(ids) - 1
    while spec.causal and summary and ids[summary] == vocabulary.named.get("pad"):
        summary -= 1  # As in transformers, where an end token that is also the padding counts as padding.
    return TemplatedRow(tokens, summary, starts)


def num_special_tokens(config: ModelConfig, vocabulary: Vocabulary, num_texts: int) -> int:
    """How many tokens a row of `apply_template` has besides its texts."""
    return (vocabulary.template or get_model_spec(config.family).template)[num_texts - 1].count("{")


def check_fits(config: ModelConfig, tokens: Tokens, place: str) -> None:
    """Refuse a row that is longer than the model's table of positions."""
    if 0 < config.positions < len(tokens.ids):
        raise UserError(
            f"{place}: it has {len(tokens.ids)} tokens, and the model only {config.positions} positions. Split it."
        )


def truncate(texts: Sequence[TokensOrWords], max_len: int) -> list[TokensOrWords]:
    """Cut one text or two to a total length, the longer one first."""
    if len(texts) == 1:
        return [texts[0][:max_len]]
    first, second = texts
    kept = min(len(first), max(max_len - len(second), (max_len + 1) // 2))
    return [first[:kept], second[: max_len - kept]]


def split_words(text: str) -> list[bytes]:
    """A text for a model that reads words, cut as its training text is."""
    return [word.encode() for word in _WORD.findall(text)]


def word_row(config: ModelConfig, *sentences: list[bytes]) -> Tokens:
    """The row of a model that reads words: each sentence spelled out, between an opening and a closing mark."""
    words = [word for sentence in sentences for word in (OPEN, *sentence, CLOSE)]
    segment = np.repeat(np.arange(len(sentences)), [len(sentence) + 2 for sentence in sentences])
    return Tokens(np.zeros(len(words), np.int64), segment=segment, characters=spell(words, config.characters.per_word))
