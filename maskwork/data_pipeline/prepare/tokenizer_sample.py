"""A bounded sample of a corpus's text, to train a tokenizer on."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from maskwork.data_pipeline.readers import InputFile, ReadOptions, read_pieces

SAMPLE_CHARACTERS = 32 << 20
_MOST_FILES = 2048
_DISTINCT_CHARACTERS = 4 << 20
"""The most that a sample's distinct words add up to. A tokenizer's trainer needs memory for each, however rare."""
# Roughly the tokenizer's words: what lies between spaces, ASCII punctuation, and Chinese or Japanese characters.
_WORD = re.compile(r" ?[^\s!-/:-@\[-`{-~\u3000-\u9fff\uff00-\uffef]+")

logger = logging.getLogger(__name__)


def sample_text(files: Sequence[InputFile], options: ReadOptions, budget: int = SAMPLE_CHARACTERS) -> Iterator[str]:
    """The beginnings of files spread over the corpus. What the small ones leave goes to the large ones."""
    chosen = sorted(files[:: math.ceil(len(files) / _MOST_FILES)], key=lambda file: file.size)
    for index, file in enumerate(chosen):
        left_for_the_rest = budget - budget // (len(chosen) - index)
        for piece in read_pieces(file, options):
            yield piece.text
            budget -= len(piece.text)
            if budget <= left_for_the_rest:
                break


def with_bounded_words(texts: Iterable[str]) -> Iterator[str]:
    """The texts, but without new words while there are too many, as in a corpus of serial numbers or hashes.

    Half of the room opens up only as the sample goes on, so that its later files bring words of their own.
    """
    known: set[str] = set()
    read = distinct = left_out = 0
    for text in texts:
        read += len(text)
        new = set(_WORD.findall(text)) - known
        size = sum(map(len, new))
        if distinct + size <= _DISTINCT_CHARACTERS * (1 + min(1, read / SAMPLE_CHARACTERS)) / 2:
            known.update(new)
            distinct += size
            yield text
        else:
            left_out += len(new)
            yield _WORD.sub(lambda word: word[0] if word[0] in known else "", text)
    if left_out:
        logger.info(
            f"The tokenizer learns from {len(known):,} distinct words, and not from {left_out:,} that came later."
        )
