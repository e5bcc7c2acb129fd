"""Where a text can be cut without changing its tokens, so that known words need not be tokenised again."""

import re

import numpy as np

from maskwork.rows.vocabulary import Vocabulary

# ASCII and the common letters of Latin, Greek and Cyrillic. No normaliser turns one into a blank, or drops it.
_PLAIN = "[!-~À-ɏΑ-ώЀ-џ‘’“”]"
SPACE_BETWEEN_WORDS = re.compile(f" (?<={_PLAIN} )(?={_PLAIN})")
PROBE = "It's 12345, x = f(y);\n\n  \"So\"... don't\n \t(é 长，江。a！b？) 67 890!\n of the Мир end ."

_CROSSES_A_SPACE = re.compile(r"\S ")


def splits_between_words(vocabulary: Vocabulary) -> bool:
    """Whether a text's ids are those of its parts, if it is cut before each `SPACE_BETWEEN_WORDS`.

    That holds for most tokenizers. It does not for one with tokens of several words, or that opens each text with a
    space of its own.
    """
    with_space = (each for each in vocabulary.spellings if b" " in each[1:])
    if any(_CROSSES_A_SPACE.search(spelling.decode(errors="replace")) for spelling in with_space):
        return False
    first, *later = SPACE_BETWEEN_WORDS.split(PROBE)
    parts = [vocabulary.encode(first), *(vocabulary.encode(f" {word}") for word in later)]
    return np.array_equal(vocabulary.encode(PROBE), np.concatenate(parts))
