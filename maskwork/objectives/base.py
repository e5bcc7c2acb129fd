"""What an objective is given, and what it promises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example, Integers

# Bits of `Text.starts`. A document's first token also starts a sentence, and a sentence's a word.
WORD = 1
SENTENCE = 2
DOCUMENT = 4


@dataclass(frozen=True)
class Vocabulary:
    """The special ids of a tokenizer. One that it lacks is None or empty."""

    size: int
    special: frozenset[int]
    pad: int | None = None
    eos: int | None = None
    cls: int | None = None
    sep: int | None = None
    mask: int | None = None
    sentinels: tuple[int, ...] = ()
    """`<extra_id_0>`, `<extra_id_1>` and so on."""
    modes: tuple[int, ...] = ()
    """UL2's `[NLU]`, `[NLG]` and `[S2S]`."""


@dataclass(frozen=True)
class Text:
    """Corpus tokens in their natural order, with what starts at each. No special id is among them."""

    tokens: Integers
    starts: NDArray[np.uint8]


@dataclass(frozen=True)
class Window(Text):
    """The stretch of a lane that becomes one example. It is in natural order even if read backwards."""

    block: Text
    """The stored block in which the window's first token in reading order lies: a source of other text."""
    offset: int
    """Index in `block` of `tokens[0]`. The window may overhang the block, so this can be negative."""
    history: int = 0
    """Contiguous tokens that this lane has read directly before the window, in reading order."""
    backward: bool = False
    """Whether the lane runs from right to left, so that the next window lies before this one."""


class Objective(ABC):
    """A pure function from a window of text to an example. It knows no model, device or layout."""

    window: int
    """Tokens that it reads for one example."""

    def advance(self, window: Window) -> int:
        """Tokens that the lane moves on by afterwards."""
        return self.window

    def reads_backward(self, row: int) -> bool:
        """Whether this row of the global batch reads its lane from right to left."""
        return False

    @abstractmethod
    def __call__(self, window: Window, rng: np.random.Generator) -> Example: ...


@dataclass(frozen=True)
class Choice:
    """One part of a mixture of objectives. Its loss is reported under `name`."""

    name: str
    weight: float
    objective: Objective
