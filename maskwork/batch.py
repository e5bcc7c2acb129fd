"""Where objectives and models meet: who sees what, and what is predicted.

A query sees a key when both are in the same document and `key.rank <= query.rank`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Integers = NDArray[np.integer[Any]]

PADDING = -1
"""The document of a token that nobody sees, and the label of a target that carries no loss."""

LOSS_TERMS = ("target", "pair")
"""A step's loss is the sum of these terms. Each is the weighted sum of its losses, divided by their number."""


@dataclass(frozen=True)
class Tokens:
    """One sequence of an example. Each field is an array as long as `ids`, or one value for all of it."""

    ids: Integers
    rank: Integers | int = 0
    document: Integers | int = 0
    segment: Integers | int = 0
    position: Integers | None = None
    """For learned position tables; by default 0, 1, 2 and so on."""
    characters: Integers | None = None
    """For ELMo: each word's spelling, [length, slots]."""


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


@dataclass(frozen=True)
class Pattern:
    """A visibility that torch has kernels for: each document is one run of tokens, with one rank or with rising ranks.

    It stays on the host, so that attention can choose a kernel without waiting for the device.
    """

    causal: bool
    lengths: tuple[int, ...]
    """Of each run, row after row. Padding makes runs too."""
    padded: bool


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


@dataclass(frozen=True)
class Batch:
    """A micro-batch: consecutive rows of the global batch, with the fields of `Example` stacked."""

    first_row: int
    rows: torch.Tensor
    inputs: TokenBatch
    decoder: TokenBatch | None
    targets: torch.Tensor
    labels: torch.Tensor
    weights: dict[str, torch.Tensor]
    """By loss term, fp32: [rows, targets] for "target", and [rows, 1] for "pair"."""
    hidden: torch.Tensor
    pair_label: torch.Tensor
    backward: torch.Tensor
    history: torch.Tensor
    remember: torch.Tensor
    directions: tuple[bool, ...]
    """`backward` again, on the host, so that a model can choose its work without waiting for the device."""

    def __len__(self) -> int:
        return len(self.rows)


def find_pattern(document: Integers, rank: Integers) -> Pattern | None:
    """The pattern that these fields, [rows, length], come to, if any."""
    begins = np.ones(document.shape, bool)
    begins[:, 1:] = document[:, 1:] != document[:, :-1]
    real = document[:, 1:] >= 0
    # If the documents' numbers rise, none comes back after another.
    may_return = begins[:, 1:] & real & (document[:, 1:] <= np.maximum.accumulate(document, 1)[:, :-1])
    rises = np.diff(rank)[~begins[:, 1:] & real]
    causal = bool(rises.any())
    if may_return.any() or (causal and (rises <= 0).any()):
        return None
    lengths = np.diff(np.flatnonzero(begins), append=begins.size)
    return Pattern(causal, tuple(lengths.tolist()), padded=bool(document.min() < 0))


def to_device(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """A host array on a device. The copy to a GPU goes through pinned memory, so the host does not wait for it."""
    import torch

    tensor = torch.from_numpy(array)
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def collate(examples: Sequence[Example], first_row: int, device: torch.device | str = "cpu") -> Batch:
    """Stack examples into a batch on a device, through pinned memory if that is a GPU."""

    def send(array: NDArray[Any]) -> torch.Tensor:
        return to_device(array, device)

    def pad(values: Sequence[Any], lengths: Sequence[int], fill: int, dtype: type) -> NDArray[Any]:
        # At least one column, so that a batch without targets runs the same code as any other.
        array: NDArray[Any] = np.full((len(values), max(1, *lengths), *np.shape(values[0])[1:]), fill, dtype)
        for row, (value, length) in enumerate(zip(values, lengths, strict=True)):
            array[row, :length] = value
        return array

    def stack(values: Sequence[Any], lengths: Sequence[int], fill: int, dtype: type) -> torch.Tensor:
        return send(pad(values, lengths, fill, dtype))

    def stack_tokens(rows: Sequence[Tokens]) -> TokenBatch:
        lengths = [len(row.ids) for row in rows]
        positions = [np.arange(len(row.ids)) if row.position is None else row.position for row in rows]
        spelled = [row.characters for row in rows if row.characters is not None]
        rank = pad([row.rank for row in rows], lengths, 0, np.int32)
        document = pad([row.document for row in rows], lengths, PADDING, np.int32)
        return TokenBatch(
            ids=stack([row.ids for row in rows], lengths, 0, np.int64),
            rank=send(rank),
            document=send(document),
            segment=stack([row.segment for row in rows], lengths, 0, np.int32),
            position=stack(positions, lengths, 0, np.int32),
            characters=stack(spelled, lengths, 0, np.int64) if spelled else None,
            pattern=find_pattern(document, rank),
        )

    counts = [len(example.targets) for example in examples]
    decoders = [example.decoder for example in examples if example.decoder is not None]
    directions = tuple(bool(example.backward) for example in examples)
    return Batch(
        first_row=first_row,
        rows=send(np.arange(first_row, first_row + len(examples), dtype=np.int64)),
        inputs=stack_tokens([example.inputs for example in examples]),
        decoder=stack_tokens(decoders) if decoders else None,
        targets=stack([example.targets for example in examples], counts, 0, np.int64),
        labels=stack([example.labels for example in examples], counts, PADDING, np.int64),
        weights={
            "target": stack([example.weights for example in examples], counts, 0, np.float32),
            "pair": send(np.ones((len(examples), 1), np.float32)),
        },
        hidden=stack([example.hidden for example in examples], counts, 0, np.bool_),
        pair_label=send(np.array([example.pair_label for example in examples], np.int64)),
        backward=send(np.array(directions, np.bool_)),
        history=send(np.array([example.history for example in examples], np.int64)),
        remember=send(np.array([example.remember for example in examples], np.int64)),
        directions=directions,
    )
