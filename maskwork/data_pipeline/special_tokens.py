"""A tokenizer's special tokens as text may spell them, and how such text is kept from becoming them."""

import re
from collections.abc import Iterable
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from maskwork.batch import Integers
from maskwork.rows import Vocabulary


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds these texts as a tokenizer finds its added tokens: the leftmost, and of those the longest."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def special_spellings(tokenizer: Tokenizer) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]


class OrdinaryIds:
    """Spells out the special tokens that some models, such as T5's Unigram, also hold among their ordinary pieces."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._unknown = tokenizer, vocabulary.named.get("unk", -1)
        self._is_special = np.zeros(max(vocabulary.size, tokenizer.get_vocab_size()) + 1, np.bool_)
        self._is_special[list(vocabulary.special - {self._unknown})] = True

    def __call__(self, tokens: Integers) -> tuple[Integers, list[int]] | None:
        """The ids with each special one replaced by its characters', and how many each became. None if it has none."""
        if not self._is_special.take(tokens, mode="clip").any():
            return None
        parts = list(map(self._spelled, tokens.tolist()))
        return np.fromiter(chain.from_iterable(parts), tokens.dtype), list(map(len, parts))

    def _spelled(self, token: int) -> list[int]:
        if token >= len(self._is_special) or not self._is_special[token]:
            return [token]
        spelled = (self._tokenizer.token_to_id(character) for character in self._tokenizer.id_to_token(token) or "")
        return [index for index in (self._unknown if index is None else index for index in spelled) if index >= 0]
