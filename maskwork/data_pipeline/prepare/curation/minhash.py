"""MinHash with FineWeb's settings: 14 bands of 8 hashes, over phrases of 5 words in which numbers are alike.

Two documents whose phrases have Jaccard similarity J share a band with probability 1 - (1 - J**8)**14. A corpus stores
its bands, so the constants are part of its format.
"""

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.prepare.curation.words import Words
from maskwork.data_pipeline.survey import Hashes, scrambled

PHRASE_WORDS, BANDS, HASHES_PER_BAND = 5, 14, 8

_FACTORS = scrambled(np.arange(1, BANDS * HASHES_PER_BAND + 1, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
"""Multiplying by an odd number permutes the phrases' hashes. At 32 bits, the processor does 8 or 16 at once."""
_ANY_NUMBER = np.uint64(0x2545F4914F6CDD1D)
_ANY_FIGURES = (
    Words.of(["0 " * PHRASE_WORDS])._replace(hashes=_ANY_NUMBER.repeat(PHRASE_WORDS)).phrases(PHRASE_WORDS)[0]
)
"""The phrase of nothing but numbers."""


def _phrases(words: Words) -> tuple[Hashes, NDArray[np.int64]]:
    """A hash of each phrase, and its text's index.

    A text of under 5 words is one phrase, and keeps its numbers, accents and symbols: little else tells it from
    another. A phrase of nothing but numbers keeps them too, or any two tables of figures would be copies.
    """
    is_short = words.counts < PHRASE_WORDS
    is_alike = words.is_number & ~is_short.repeat(words.counts)
    alike = words._replace(hashes=np.where(is_alike, _ANY_NUMBER, words.hashes))
    phrases, texts = alike.phrases(PHRASE_WORDS, or_whole=True)
    if (is_figures := phrases == _ANY_FIGURES).any():
        phrases[is_figures] = words.phrases(PHRASE_WORDS, or_whole=True)[0][is_figures]
    return phrases + (words.marks * is_short)[texts], texts


def minima(words: Words) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """The texts that have words, and for each its least phrase under every permutation."""
    phrases, texts = _phrases(words)
    firsts = np.flatnonzero(np.diff(texts, prepend=-1))
    # Permutations take the two halves in turn, so that a band of a single phrase still has all 64 bits.
    halves = phrases.astype(np.uint32), (phrases >> np.uint64(32)).astype(np.uint32)
    least, permuted = np.empty((len(_FACTORS), len(firsts)), np.uint32), np.empty_like(halves[0])
    for index, factor in enumerate(_FACTORS):
        np.minimum.reduceat(np.multiply(halves[index % 2], factor, out=permuted), firsts, out=least[index])
    return texts[firsts], least.T


def bands(least: NDArray[np.uint32]) -> Hashes:
    """From each document's minima, a hash of each of its bands."""
    by_band = least.reshape(-1, BANDS, HASHES_PER_BAND)
    hashes = np.broadcast_to(scrambled(np.arange(1, BANDS + 1, dtype=np.uint64)), by_band.shape[:2])
    for index in range(HASHES_PER_BAND):
        hashes = scrambled(hashes + by_band[:, :, index])
    return hashes
