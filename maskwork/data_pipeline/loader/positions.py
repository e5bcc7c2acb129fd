"""How far a source has been read, in a form that does not depend on the number of lanes.

An offset counts a source's tokens, or its examples, through all epochs: the second epoch follows the first.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.ranges import Ranges


@dataclass(frozen=True)
class Deal:
    """What a source's lanes were given when they were cut: all that was unread."""

    number: int = 0
    """How often they had been cut before."""
    start: int = 0
    """The offset from which on nothing had been read."""
    left: Ranges = field(default_factory=Ranges)
    """What earlier lanes left unread before that offset. The new lanes share it out, and read it first."""


@dataclass(frozen=True)
class DataPosition:
    """How far a source has been read: its deal and, if its lanes have ended, each one's last cursor and direction."""

    origin: str
    """Where the source lay."""
    deal: Deal = field(default_factory=Deal)
    cursors: tuple[int, ...] = ()
    backward: tuple[bool, ...] = ()
    in_blocks: bool = False
    """Whether its offsets count in the order of checkpoint formats 1 and 2, which shuffled blocks."""

    def stored(self) -> NDArray[np.int64]:
        deal = self.deal
        parts = ((deal.number, deal.start, len(self.cursors)), self.cursors, self.backward, deal.left.bounds.ravel())
        return np.concatenate([np.asarray(part, np.int64) for part in parts])

    @classmethod
    def from_stored(cls, origin: str, stored: NDArray[np.int64], in_blocks: bool = False) -> "DataPosition":
        number, start, lanes = stored[:3].tolist()
        cursors, backward, bounds = np.split(stored[3:], (lanes, 2 * lanes))
        deal = Deal(number, start, Ranges(bounds))
        return cls(origin, deal, tuple(cursors.tolist()), tuple(map(bool, backward)), in_blocks)
