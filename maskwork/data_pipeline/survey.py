"""What a segment of tokens holds: where its documents start, a hash of each, and a sample of its phrases.

The hash of tokens t1, t2, ... is (t1 + 1) * P + (t2 + 1) * P**2 + ..., modulo 2**64. So that of a long document follows
from those of its parts, wherever blocks and shards cut it. The constants are part of the stored format.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from maskwork.data_pipeline.ranges import Bounds
from maskwork.rows.packing import DOCUMENT, Text

Hashes = NDArray[np.uint64]

PHRASE_TOKENS = 32
_P, _MODULUS = 0x9E3779B97F4A7C15, 2**64
_SAMPLED_BELOW = _MODULUS // 128
"""A phrase is sampled by its hash, and so in every text that has it or in none."""


class Documents(NamedTuple):
    """Whole documents, and their hashes, whose order is random."""

    bounds: Bounds
    hashes: Hashes


class Survey(NamedTuple):
    tokens: int
    starts: NDArray[np.int64]
    """Of its documents."""
    hashes: Hashes
    """Of the tokens before the first start, and then of each document, as far as it lies in this segment."""
    phrase_starts: NDArray[np.int64] = np.empty(0, np.int64)
    phrases: Hashes = np.empty(0, np.uint64)

    @classmethod
    def of(cls, block: Text) -> "Survey":
        size = len(block)
        rising, falling = powers(1 << size.bit_length())
        sums = np.zeros(size + 1, np.uint64)
        np.cumsum((block.tokens.astype(np.uint64) + 1) * rising[:size], out=sums[1:])
        starts = np.flatnonzero(block.starts & DOCUMENT)
        edges = np.concatenate(([0], starts, [size]))
        count = max(0, size + 1 - PHRASE_TOKENS)
        phrases = (sums[PHRASE_TOKENS:] - sums[:count]) * falling[:count]
        sampled = np.flatnonzero(phrases < _SAMPLED_BELOW)
        return cls(size, starts, np.diff(sums[edges]) * falling[edges[:-1]], sampled, phrases[sampled])

    @classmethod
    def joined(cls, parts: Iterable["Survey"]) -> "Survey":
        """Of at least one segment, end to end."""
        starts, hashes, phrase_starts, phrases = [], [], [], []
        tokens = last_start = last_hash = 0
        for part in parts:
            last_hash = (last_hash + pow(_P, tokens - last_start, _MODULUS) * int(part.hashes[0])) % _MODULUS
            if len(part.starts):
                hashes += [np.array([last_hash], np.uint64), part.hashes[1:-1]]
                last_start, last_hash = tokens + int(part.starts[-1]), int(part.hashes[-1])
            starts.append(tokens + part.starts)
            phrase_starts.append(tokens + part.phrase_starts)
            phrases.append(part.phrases)
            tokens += part.tokens
        hashes.append(np.array([last_hash], np.uint64))
        return cls(tokens, *(np.concatenate(column) for column in (starts, hashes, phrase_starts, phrases)))

    def closed_documents(self, first: int) -> Documents:
        """Those that another follows, in a segment that begins at offset `first`."""
        bounds = first + np.stack((self.starts[:-1], self.starts[1:]), 1)
        has_text = bounds[:, 0] < bounds[:, 1]
        return Documents(bounds[has_text], scrambled(self.hashes[1:-1][has_text]))

    def last_document(self) -> "Survey":
        return Survey(self.tokens - int(self.starts[-1]), OPENING.starts, np.array([0, self.hashes[-1]], np.uint64))

    def stored(self) -> bytes:
        return safetensors.numpy.save({name: np.array(value, ndmin=1) for name, value in self._asdict().items()})

    @classmethod
    def from_stored(cls, data: bytes) -> "Survey":
        arrays = safetensors.numpy.load(data)
        return cls(int(arrays["tokens"][0]), *(arrays[name] for name in cls._fields[1:]))


OPENING = Survey(0, np.zeros(1, np.int64), np.zeros(2, np.uint64))
"""A document's start, without any text."""


@functools.cache
def powers(count: int) -> tuple[Hashes, Hashes]:
    """P, P**2 and so on; and 1, 1 / P and so on."""
    inverse = np.full(count, pow(_P, -1, _MODULUS), np.uint64)
    inverse[0] = 1
    return np.full(count, _P, np.uint64).cumprod(), inverse.cumprod()


def scrambled(hashes: Hashes) -> Hashes:
    """SplitMix64's last steps, after which every bit depends on every token."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes
