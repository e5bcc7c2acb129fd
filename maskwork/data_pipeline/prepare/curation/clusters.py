"""From shared keys to clusters of copies, of which the first document stays.

Documents are numbered from 1, in the order of the input. All that a corpus has before an append counts as number 0.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.survey import Hashes

KEPT, NEAR_COPY, EXACT_COPY = range(3)
_LINKS_AT_ONCE = 1 << 19

Numbers = NDArray[np.int64]


def links_of(keys: Hashes, documents: Numbers) -> Numbers:
    """A row for each key that an earlier document has too: the document, the earliest, and whether it is exact."""
    order = keys.argsort()
    keys, documents = keys[order], documents[order]
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    firsts = np.flatnonzero(is_first)
    earliest = np.minimum.reduceat(documents, firsts).repeat(np.diff(firsts, append=len(keys)))
    is_later = documents != earliest
    return np.stack((documents[is_later], earliest[is_later], (keys[is_later] & np.uint64(1)).astype(np.int64)), 1)


class Clusters:
    """Union-find over arrays in files, of 9 bytes a document, so that memory need not hold them."""

    def __init__(self, documents: int, scratch: Path) -> None:
        self._back = np.memmap(scratch / "back", np.int64, "w+", shape=documents + 1)
        """How far before each document its parent lies; 0 for a cluster's first."""
        self._is_exact = np.memmap(scratch / "exact", np.bool_, "w+", shape=documents + 1)

    def join(self, links: Numbers) -> None:
        for start in range(0, len(links), _LINKS_AT_ONCE):
            later, earlier, is_exact = links[start : start + _LINKS_AT_ONCE].T
            self._is_exact[later[is_exact > 0]] = True
            while len(later):
                later, earlier = np.sort([self._firsts(later), self._firsts(earlier)], 0)[::-1]
                later, earlier = later[later != earlier], earlier[later != earlier]
                np.maximum.at(self._back, later, later - earlier)

    def _firsts(self, documents: Numbers) -> Numbers:
        """Of each one's cluster. Every step halves the paths that it walks."""
        back, at = self._back, documents.copy()
        while len(moving := np.flatnonzero(back[at])):
            children = at[moving]
            parents = children - back[children]
            at[moving] = parents - back[parents]
            back[children] = children - at[moving]
        return at

    def verdicts(self, first: int, count: int) -> NDArray[np.uint8]:
        """`KEPT`, `NEAR_COPY` or `EXACT_COPY`, for so many documents."""
        own = slice(first, first + count)
        return np.where(self._is_exact[own], EXACT_COPY, np.where(self._back[own], NEAR_COPY, KEPT)).astype(np.uint8)
