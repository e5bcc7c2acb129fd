"""Sharing examples out over forward passes, each filled with about as many tokens."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskwork.batch import Example
from maskwork.rows.packing import joined_documents

Pass = list[list[int]]
"""The numbers of the examples in each of its rows."""

_PACKED_ROW = 256
"""Tokens. Little of such a row stays empty, and attention that computes whole rows wastes little on it."""


class Examples(NamedTuple):
    """Examples whose lengths are known beforehand, so that each can be made when its pass is due."""

    lengths: Sequence[int]
    make: Callable[[int], Example]

    @classmethod
    def of(cls, examples: "Sequence[Example] | Examples") -> "Examples":
        if isinstance(examples, Examples):
            return examples
        return cls([len(example.inputs.ids) for example in examples], examples.__getitem__)


class Placement(NamedTuple):
    """Where an example lies in the batch of its pass."""

    number: int
    row: int
    tokens: slice
    targets: slice


def fill_passes(lengths: Sequence[int], tokens: int, most: int | None, packed: bool) -> list[Pass]:
    """Passes of up to `tokens`, padding included, and of up to `most` examples. The longest examples come first.

    If `packed`, what is left of a row goes to the longest example that fits there. Otherwise a row has one example.
    """
    waiting = defaultdict[int, list[int]](list)
    for number in reversed(range(len(lengths))):
        waiting[lengths[number]].append(number)
    sizes, passes = sorted(waiting), list[Pass]()
    while sizes:
        width = max(sizes[-1], min(tokens, _PACKED_ROW)) if packed else sizes[-1]
        rows, left = list[list[int]](), most or len(lengths)
        while sizes and left and (not rows or (len(rows) + 1) * width <= tokens):
            if not packed and 4 * sizes[-1] < 3 * width and 8 * len(rows) * width >= tokens:
                break  # Another pass costs less than the padding would.
            row, free = list[int](), width
            while left and (packed or not row) and (fitting := bisect_right(sizes, free)):
                size = sizes[fitting - 1]
                row.append(waiting[size].pop())
                free, left = free - size, left - 1
                if not waiting[size]:
                    del sizes[fitting - 1]
            rows.append(row)
        passes.append(rows)
    return passes


def assemble(rows: Pass, make: Callable[[int], Example]) -> tuple[list[Example], list[Placement]]:
    """A pass's rows, and where each example is in them."""
    made = [list(map(make, numbers)) for numbers in rows]
    placements = [
        Placement(number, row, tokens, targets)
        for row, (numbers, examples) in enumerate(zip(rows, made, strict=True))
        for number, tokens, targets in zip(
            numbers,
            _spans([len(example.inputs.ids) for example in examples]),
            _spans([len(example.targets) for example in examples]),
            strict=True,
        )
    ]
    return [_packed(examples) if len(examples) > 1 else examples[0] for examples in made], placements


def _spans(lengths: Sequence[int]) -> Iterator[slice]:
    start = 0
    for length in lengths:
        yield slice(start, start := start + length)


def _packed(examples: Sequence[Example]) -> Example:
    """One row in which each example is a document, so that none sees another."""
    decoders = [example.decoder for example in examples if example.decoder]
    read = _spans([len((example.decoder or example.inputs).ids) for example in examples])
    return Example(
        joined_documents([example.inputs for example in examples]),
        np.concatenate([example.targets + span.start for example, span in zip(examples, read, strict=True)]),
        np.concatenate([example.labels for example in examples]),
        decoder=joined_documents(decoders) if decoders else None,
    )
