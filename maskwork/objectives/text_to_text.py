"""Examples in which a model reads one text and writes another."""

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example, Integers, Tokens

# UniLM's token types for the two sides.
SOURCE_SEGMENT, TARGET_SEGMENT = 4, 5


def encoder_decoder(inputs: Integers, labels: Integers, start: int, hidden: NDArray[np.bool_] | bool = True) -> Example:
    """An example for an encoder-decoder. The decoder reads the labels, shifted behind `start`."""
    steps = np.arange(len(labels))
    shifted = np.concatenate(([start], labels[:-1]), dtype=np.int64)
    return Example(Tokens(inputs), steps, labels, hidden, decoder=Tokens(shifted, rank=steps))


def source_then_target(ids: Integers, source: int) -> Tokens:
    """UniLM's row for both texts: the first `source` tokens see each other, and each later one those before it."""
    rank = np.arange(len(ids))
    segment = np.full(len(ids), TARGET_SEGMENT)
    rank[:source] = 0
    segment[:source] = SOURCE_SEGMENT
    return Tokens(ids, rank=rank, segment=segment)
