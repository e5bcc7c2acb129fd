"""One text or two as a row, in each family's layout."""

import re

import numpy as np

from maskwork.batch import Integers, Tokens
from maskwork.config import ModelConfig
from maskwork.objectives import Vocabulary
from maskwork.objectives.words import CLOSE, OPEN, spell

CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{CJK}]|[^\W_{CJK}]+|[^\w\s]+|_+")


def marks(config: ModelConfig, paired: bool) -> int:
    """How many special tokens a row has."""
    return 0 if config.family == "gpt" else 2 + paired


def fit(first: Integers, second: Integers | None, room: int) -> tuple[Integers, Integers | None]:
    """Shorten the longer text first."""
    if second is None:
        return first[:room], None
    kept = min(len(first), max(room - len(second), (room + 1) // 2))
    return first[:kept], second[: room - kept]


def lay_out(
    config: ModelConfig, vocabulary: Vocabulary, first: Integers, second: Integers | None = None
) -> tuple[Tokens, int]:
    """The row, and the place whose vector stands for all of it."""
    texts = [first] if second is None else [first, second]
    if config.family == "gpt":
        ids = np.concatenate(texts) if sum(map(len, texts)) else np.array([vocabulary.need("eos", "An empty text")])
        return Tokens(ids, rank=np.arange(len(ids))), len(ids) - 1
    cls, sep = (vocabulary.need(name, f"Fine-tuning {config.family}") for name in ("cls", "sep"))
    parts = [(np.append(text, sep), segment) for segment, text in enumerate(texts)]
    parts = [*parts, (np.array([cls]), 2)] if config.family == "xlnet" else [(np.array([cls]), 0), *parts]
    segment = np.concatenate([np.full(len(ids), kind) for ids, kind in parts])
    ids = np.concatenate([ids for ids, _ in parts])
    return Tokens(ids, segment=segment), len(ids) - 1 if config.family == "xlnet" else 0


def words_of(text: str) -> list[bytes]:
    """For ELMo, cut as its training text is."""
    return [word.encode() for word in _WORD.findall(text)]


def lay_out_words(config: ModelConfig, *sentences: list[bytes]) -> Tokens:
    words = [word for sentence in sentences for word in (OPEN, *sentence, CLOSE)]
    segment = np.repeat(np.arange(len(sentences)), [len(sentence) + 2 for sentence in sentences])
    return Tokens(np.zeros(len(words), np.int64), segment=segment, characters=spell(words, config.characters.per_word))
