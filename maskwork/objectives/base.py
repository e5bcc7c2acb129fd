"""What an objective is given, and what it promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config import ModelConfig
from maskwork.rows import RowFormat, Vocabulary, row_format
from maskwork.rows.packing import REPLY, Packing, Text

Elsewhere = Callable[[int, int, float], Text | None]
"""Given a length, how many tokens the model remembers, and a draw from [0, 1): text that the model does not see.

It is None if there is not enough of that.
"""


@dataclass(frozen=True)
class Window(Text):
    """The segment of a lane that becomes one example. It is in natural order even if read backwards."""

    ends: bool = False
    """Whether a document ends with its last token."""
    history: int = 0
    """Contiguous tokens that this lane has read directly before the window, in reading order."""
    backward: bool = False
    """Whether the lane runs from right to left, so that the next window lies before this one."""
    row: int = 0
    """The row of the global batch that it is for."""
    quantile: float = 0.5
    """Uniform in [0, 1), and spread evenly over the rows of a batch: for drawing a level of noise."""
    held_out: bool = False
    """Whether the example will be scored, and not trained on."""
    elsewhere: Elsewhere | None = None
    """Other text from the same side of the corpus's split."""


@dataclass(frozen=True)
class ObjectiveContext:
    """What an example must fit."""

    length: int
    vocabulary: Vocabulary
    model: ModelConfig
    estimating: bool = False
    """Whether only the objective's sizes are wanted. A user's module is then not imported."""

    @cached_property
    def rows(self) -> RowFormat:
        return row_format(self.model, self.vocabulary)


@dataclass(frozen=True)
class ChatRows:
    """Rows of whole chats that do not see each other. Only replies are predicted, and no token is added."""

    length: int
    vocabulary: Vocabulary

    def __call__(self, chats: Sequence[Text]) -> Example:
        """Without any, the row has one token and no loss."""
        chats = chats or [Text(np.zeros(1, np.int64), np.zeros(1, np.uint8))]
        text, sizes = Text.joined(chats), list(map(len, chats))
        steps, document = np.arange(len(text)), np.arange(len(chats)).repeat(sizes)
        position = steps - np.cumsum([0, *sizes])[document]
        is_predicted = (text.starts & REPLY > 0) & (position > 0)
        labels = np.roll(np.where(is_predicted, text.tokens, PADDING), -1)
        hidden = (labels >= 0) & self._is_text[labels]
        return Example(Tokens(text.tokens, rank=steps, document=document, position=position), steps, labels, hidden)

    @cached_property
    def _is_text(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.vocabulary.size), self.vocabulary.ordinary)


class Objective(ABC):
    """A pure function from a window of text to an example. It knows no device or layout."""

    window: int
    """Tokens that it reads for one example."""
    predictions: int
    """Targets in a typical example, for estimates of cost."""
    shortest_window: int | None = None
    """If it can also make an example of fewer tokens than `window`, such as a text's last: the fewest."""
    packing: Packing | None = None
    """None if each row continues from the one before, whatever its documents."""
    chat_rows: ChatRows | None = None
    """None if it reads a corpus's chats as any other text."""
    next_sentence = False
    """Whether it sets `pair_label`."""
    likelihood: Literal["exact", "bound"] | None = None
    """Whether its loss is the negative log-likelihood of the text, or an upper bound on that."""
    copies = 0
    """The most tokens that a row has beyond `data.seq_len`, as further copies of its text."""
    visible_share = 1.0
    """Of the pairs of a typical row's tokens, the share that private tokens leave visible, for estimates of cost."""
    has_private_tokens = False
    """Whether its rows may have some."""

    def advance(self, window: Window) -> int:
        """Tokens that the lane moves on by, unless the example says. Estimates of an epoch's length use it too."""
        return self.window

    def reads_backward(self, row: int) -> bool:
        """Whether this row of the global batch reads its lane from right to left."""
        return False

    def scored_text(self, example: Example) -> Integers:
        """The tokens of the corpus that the example's loss is about."""
        return example.labels[(example.labels >= 0) & example.hidden]

    @abstractmethod
    def __call__(self, window: Window, rng: np.random.Generator) -> Example: ...


@dataclass(frozen=True)
class WeightedObjective:
    """One part of a mixture of objectives. Its loss is reported under `name`."""

    name: str
    weight: float
    objective: Objective
