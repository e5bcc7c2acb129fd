"""Where objectives and models meet: who sees what, and what is predicted.

A query sees a key of its own document whose visibility rank is not above its own: `key.rank <= query.rank`.
A private key is seen only by queries of exactly its rank.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Integers = NDArray[np.integer[Any]]

PADDING = -1
"""The document of a token that nobody sees, and the label of a target that carries no loss."""

BIAS_BY_INDEX = (
    "T5's and XLNet's position terms go by a token's place in the row, so they cannot put two tokens at one position"
)
"""Why those take no private tokens."""

CHARACTERS = 261
"""How many ids `Tokens.characters` has: the 256 bytes, and five marks that `rows/words.py` defines."""


@dataclass(frozen=True)
class Tokens:
    """One sequence of an example. Each field is an array as long as `ids`, or one value for all of it."""

    ids: Integers
    rank: Integers | int = 0
    """The visibility rank. It has nothing to do with processes."""
    document: Integers | int = 0
    segment: Integers | int = 0
    position: Integers | None = None
    """For learned and rotary positions; by default 0, 1, 2 and so on."""
    characters: Integers | None = None
    """For ELMo: each word's spelling, [length, slots]."""
    private: NDArray[np.bool_] | bool = False
    """Whether the token is seen only by those of exactly its rank, and not by higher ones."""


@dataclass(frozen=True)
class Example:
    """One row of a batch, as an objective makes it."""

    inputs: Tokens
    targets: Integers
    """Where predictions are read: indices into `decoder` if there is one, else into `inputs`."""
    labels: Integers
    hidden: NDArray[np.bool_] | bool = True
    """Which labels are corpus text that the prediction cannot see: no sentinels, end marks or kept tokens."""
    decoder: Tokens | None = None
    pair_label: int = PADDING
    """For next-sentence prediction: 1 if the second segment is random, 0 if it follows the first."""
    backward: bool = False
    """Whether the text runs from right to left."""
    history: int = 0
    """How many tokens directly before `inputs` this lane has fed to the model, and so may be remembered."""
    remember: int = 0
    """How many leading tokens of `inputs` enter the lane's memory afterwards."""
    weights: NDArray[np.floating[Any]] | float = 1.0
    """What each target's loss is multiplied by: an array as long as `labels`, or one value for all."""
    consumed: int | None = None
    """How many tokens of its window the objective used, if not all. The next window starts after those."""
    divisor: int | None = None
    """What the row adds to the count of targets that their loss is divided by; by default its labels."""
    score: float = 0.0
    """In `finetune regress`, the number to predict. Pretraining does not read it."""
    copies: int = 0
    """How many tokens of `inputs` are further copies of its text. They do not count as tokens read."""


@dataclass(frozen=True)
class Pattern:
    """A visibility that torch has kernels for: each document is one run of tokens, whose visibility ranks are all
    equal or all rising.

    It stays on the host, so that attention can choose a kernel without waiting for the device.
    """

    causal: bool
    lengths: tuple[int, ...]
    """Of each run, row after row. Padding makes runs too."""
    padded: bool
    consecutive: bool = False
    """Whether positions are known to rise by one along each document, so that a sliding window may count tokens."""


@dataclass(frozen=True)
class TokenBatch:
    """`Tokens` stacked to [rows, length] and padded on the right. `ids` is int64 and the rest int32."""

    ids: torch.Tensor
    rank: torch.Tensor
    document: torch.Tensor
    segment: torch.Tensor
    position: torch.Tensor
    characters: torch.Tensor | None
    pattern: Pattern | None
    private: torch.Tensor | None = None
    """None if no token is."""


@dataclass(frozen=True)
class Batch:
    """A micro-batch: consecutive rows of the global batch, with the fields of `Example` stacked."""

    first_row: int
    rows: torch.Tensor
    """Each row's number. These rise by one from `first_row`, unless a replica has sorted its rows by length."""
    inputs: TokenBatch
    decoder: TokenBatch | None
    targets: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor
    hidden: torch.Tensor
    pair_label: torch.Tensor
    score: torch.Tensor
    backward: torch.Tensor
    history: torch.Tensor
    remember: torch.Tensor
    directions: tuple[bool, ...]
    """`backward` again, on the host, so that a model can choose its work without waiting for the device."""
    buffer: torch.Tensor
    """The bytes of which all its tensors are views."""

    def __len__(self) -> int:
        return len(self.rows)


def to_device(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """A host array on a device. The copy to a GPU goes through pinned memory, so the host does not wait for it."""
    import torch

    tensor = torch.from_numpy(array)
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
