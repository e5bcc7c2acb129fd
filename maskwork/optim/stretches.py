"""A flat partition as a few long stretches, so that one launch works on many parameters."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.flat_partition import FlatPartition, ParamFragment

Key = TypeVar("Key")

VECTOR = 64
"""Elements of which a multiple fills whole cache lines, and whole vectors of any processor."""


class Stretch(NamedTuple):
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
        self._fragments = [fragment for fragment in partition.fragments if fragment.spec.name in names]
        self._state = [partition.master.new_full((len(partition.master) - left_out,), initial) for _ in kinds]
        for kind, state in zip(kinds, self._state, strict=True):
            pieces = partition.state.setdefault(kind, [])
            for fragment in self._fragments:
                values = state[_shifted(fragment.span, self._shifts[fragment.spec.name])]
                pieces += fragment.pieces(values, partition.mesh)

    def stretches(self) -> list[Stretch]:
        """As few as hold the selected parameters."""
        return [stretch for _, stretch in self.stretches_by(lambda spec: None)]

    def stretches_by(self, key: Callable[[ParamSpec], Key]) -> list[tuple[Key, Stretch]]:
        """A stretch for each run of neighbouring parameters with the same key."""
        master, grad = self._partition.master, self._partition.grad
        return [
            (value, Stretch(master[span], grad[span], [state[_shifted(span, shift)] for state in self._state]))
            for (value, shift), span in runs(self._fragments, lambda f: (key(f.spec), self._shifts[f.spec.name]))
        ]

    def descend(self, rates: Callable[[ParamSpec], tuple[float, float]]) -> None:
        """`weights -= rate * direction + decay * weights`, where the direction has replaced the gradient.

        `rates` gives a parameter's rate and decay. However many differ, a GPU takes three launches.
        """
        if by_rates := self.stretches_by(rates):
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
def in_whole_vectors(stretches: list[Stretch]) -> Iterator[list[Stretch]]:
    """The same elements, with the last few of each stretch in padded copies that are then written back.

    torch's CPU kernels round a ragged end differently. Stages cut a tied tensor at different places, so its copies
    would drift apart.
    """
    pieces: list[Stretch] = []
    copies: list[tuple[Tensor, Tensor]] = []
    for stretch in stretches:
        length = len(stretch.weights)
        rest = length % VECTOR if stretch.weights.is_cpu else 0
        if length > rest:
            pieces.append(_cut(stretch, slice(length - rest)) if rest else stretch)
        if rest:
            ends = [x[-rest:] for x in (stretch.weights, stretch.grad, *stretch.state)]
            weights, grad, *state = padded = [F.pad(end, (0, VECTOR - rest)) for end in ends]
            pieces.append(Stretch(weights, grad, state))
            copies += zip(ends, padded, strict=True)
    yield pieces
    for end, copy in copies:
        end.copy_(copy[: len(end)])


def _cut(stretch: Stretch, span: slice) -> Stretch:
    return Stretch(stretch.weights[span], stretch.grad[span], [x[span] for x in stretch.state])


def _shifted(span: slice, shift: int) -> slice:
    return slice(span.start - shift, span.stop - shift)
