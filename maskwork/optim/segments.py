"""A flat partition as a few long segments, so that one launch works on many parameters."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.optim.flat_partition import FlatPartition, ParamFragment

Key = TypeVar("Key")

VECTOR = 64
"""Elements of which a multiple fills whole cache lines, and whole vectors of any CPU."""


class Segment(NamedTuple):
    """The same elements of the master weights, their gradient and the optimizer's state."""

    weights: Tensor
    grad: Tensor
    state: list[Tensor]


class Selection:
    """Some of a partition's parameters, with state that has a value for each of their weights."""

    def __init__(
        self, partition: FlatPartition, names: Container[str], kinds: Sequence[str] = (), initial: float = 0.0
    ) -> None:
        """Makes the state of these kinds, and lists it in `partition.state`."""
        self._partition = partition
        # The state lies as the weights do, less the other parameters. So each fragment is shifted by those before it.
        self._shifts: dict[str, int] = {}
        left_out = 0
        for fragment in partition.fragments:
            if fragment.spec.name in names:
                self._shifts[fragment.spec.name] = left_out
            else:
                left_out += fragment.length
        self._fragments = [fragment for fragment in partition.by_unit if fragment.spec.name in names]
        self._state = [partition.master.new_full((len(partition.master) - left_out,), initial) for _ in kinds]
        for kind, state in zip(kinds, self._state, strict=True):
            pieces = partition.state.setdefault(kind, [])
            for fragment in (each for each in partition.fragments if each.spec.name in names):
                values = state[_shifted(fragment.span, self._shifts[fragment.spec.name])]
                pieces += fragment.pieces(values, partition.mesh)

    def segments(self) -> list[Segment]:
        """As few as hold the selected parameters."""
        return [segment for _, segment in self.segments_by(lambda fragment: None)]

    def segments_by(self, key: Callable[[ParamFragment], Key]) -> list[tuple[Key, Segment]]:
        """A segment for each run of neighbouring units with the same key."""
        master, grad = self._partition.master, self._partition.grad
        return [
            (value, Segment(master[span], grad[span], [state[_shifted(span, shift)] for state in self._state]))
            for (value, shift), span in runs(self._fragments, lambda f: (key(f), self._shifts[f.spec.name]))
        ]

    def descend(self, rates: Callable[[ParamFragment], tuple[float, float]]) -> None:
        """`weights -= rate * direction + decay * weights`, where the direction has replaced the gradient.

        `rates` gives a unit's rate and decay. However many differ, a GPU takes three launches.
        """
        if by_rates := self.segments_by(rates):
            weights, directions = [each.weights for _, each in by_rates], [each.grad for _, each in by_rates]
            if any(decay for (_, decay), _ in by_rates):
                torch._foreach_mul_(weights, [1 - decay for (_, decay), _ in by_rates])
            torch._foreach_mul_(directions, [rate for (rate, _), _ in by_rates])
            torch._foreach_sub_(weights, directions)


def runs(fragments: list[ParamFragment], key: Callable[[ParamFragment], Key]) -> list[tuple[Key, slice]]:
    """Neighbouring fragments with the same key, as that key and one span."""
    found = []
    for value, group in groupby(fragments, key):
        members = list(group)
        if members[-1].span.stop > members[0].span.start:
            found.append((value, slice(members[0].span.start, members[-1].span.stop)))
    return found


@contextmanager
def in_whole_vectors(segments: list[Segment]) -> Iterator[list[Segment]]:
    """The same elements, with the last few of each segment in padded copies that are then written back.

    torch's CPU kernels round a ragged end differently. Stages cut a tied tensor at different places, so its copies
    would drift apart.
    """
    pieces: list[Segment] = []
    copies: list[tuple[Tensor, Tensor]] = []
    for segment in segments:
        length = len(segment.weights)
        rest = length % VECTOR if segment.weights.is_cpu else 0
        if length > rest:
            pieces.append(_cut(segment, slice(length - rest)) if rest else segment)
        if rest:
            ends = [x[-rest:] for x in (segment.weights, segment.grad, *segment.state)]
            weights, grad, *state = padded = [F.pad(end, (0, VECTOR - rest)) for end in ends]
            pieces.append(Segment(weights, grad, state))
            copies += zip(ends, padded, strict=True)
    yield pieces
    for end, copy in copies:
        end.copy_(copy[: len(end)])


def _cut(segment: Segment, span: slice) -> Segment:
    return Segment(segment.weights[span], segment.grad[span], [x[span] for x in segment.state])


def _shifted(span: slice, shift: int) -> slice:
    return slice(span.start - shift, span.stop - shift)
