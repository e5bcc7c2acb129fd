"""Pipeline schedules: what each rank does in one step, as a list of actions.

Under 1F1B a rank runs forward passes until the pipeline is full, and then one forward and one backward pass in turn.
Three ranks take four micro-batches forward (F) and backward (B) so, with time running to the right:

    rank 0   F0  F1  F2  ..  ..  B0  F3  B1  ..  B2  ..  B3
    rank 1   ..  F0  F1  ..  B0  F2  B1  F3  B2  ..  B3
    rank 2   ..  ..  F0  B0  F1  B1  F2  B2  F3  B3

Interleaving gives each rank several stages (Megatron's virtual stages): of p ranks, rank r holds r, r + p and so on.
The pipeline then fills and drains in passes that are shorter by that factor.
"""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple


class Work(Enum):
    RECEIVE_INPUT = auto()
    FORWARD = auto()
    SEND_OUTPUT = auto()
    RECEIVE_GRADIENT = auto()
    BACKWARD = auto()
    SEND_GRADIENT = auto()


class Action(NamedTuple):
    work: Work
    stage: int
    micro_batch: int


_DURATION = {Work.FORWARD: 1, Work.BACKWARD: 2}
_MESSAGE = {
    Work.FORWARD: (Work.SEND_OUTPUT, +1, Work.RECEIVE_INPUT),
    Work.BACKWARD: (Work.SEND_GRADIENT, -1, Work.RECEIVE_GRADIENT),
}
"""What follows a pass: its send, the way to the stage that needs the result, and that stage's receive."""


@dataclass(frozen=True)
class Schedule:
    """Interleaved 1F1B, for any number of micro-batches. With one stage on each rank it is plain 1F1B."""

    ranks: int
    interleave: int
    micro_batches: int
    forward_only: bool = False

    @property
    def stages(self) -> int:
        return self.ranks * self.interleave

    @property
    def idle(self) -> float:
        """A rank's idle time over its working time, if all stages take equally long."""
        too_few = max(0, self.ranks - self.micro_batches)  # The first rank then waits for each round to come back.
        return (self.ranks - 1 + (self.interleave - 1) * too_few) / (self.interleave * self.micro_batches)

    def in_flight(self, rank: int) -> int:
        """The most forward passes of a rank, each of one stage, that wait for their backward passes."""
        later = self.ranks - 1 - rank
        if self.interleave > 1:  # As in Megatron, twice as many for the later ranks, which gives messages time.
            later = 2 * later + (self.interleave - 1) * -(-self.micro_batches // self._rounds)
        return min(later + 1, self.interleave * self.micro_batches)

    def passes(self, rank: int) -> list[Action]:
        """A rank's forward and backward passes, in order."""
        own = range(rank, self.stages, self.ranks)
        forward = list(self._in_rounds(Work.FORWARD, own))
        if self.forward_only:
            return forward
        backward, ahead = list(self._in_rounds(Work.BACKWARD, own[::-1])), self.in_flight(rank) - 1
        steady = [action for pair in zip(forward[ahead:], backward, strict=False) for action in pair]
        return [*forward[:ahead], *steady, *backward[len(forward) - ahead :]]

    def actions(self, rank: int) -> list[Action]:
        """A rank's passes, and the messages between them. A receive is posted early, and its pass waits for it."""
        return _actions(self, rank)

    @property
    def _rounds(self) -> int:
        """Each takes its micro-batches through all stages. With fewer in it than there are ranks, ranks would wait."""
        return max(1, self.micro_batches // self.ranks)

    def _in_rounds(self, work: Work, stages: range) -> Iterator[Action]:
        bounds = (-(-self.micro_batches * number // self._rounds) for number in range(self._rounds + 1))
        for start, stop in pairwise(bounds):
            yield from (Action(work, stage, index) for stage in stages for index in range(start, stop))


@functools.lru_cache(16)
def _actions(schedule: Schedule, rank: int) -> list[Action]:
    """Both ends post a message at the moment when its pass would end.

    So all ranks take their messages in one order. They cannot deadlock, even if each send waits for its receive, and
    neighbours agree on the order within their link, as NCCL demands.
    """
    timed = []
    for (work, stage, index), end in _ends(schedule).items():
        send, way, receive = _MESSAGE[work]
        actions = [((end - _DURATION[work], schedule.stages), Action(work, stage, index))]
        if 0 <= stage + way < schedule.stages:
            actions += [((end, stage), Action(send, stage, index)), ((end, stage), Action(receive, stage + way, index))]
        timed += [(moment, action) for moment, action in actions if action.stage % schedule.ranks == rank]
    return [action for _, action in sorted(timed, key=lambda pair: pair[0])]


def _ends(schedule: Schedule) -> dict[Action, int]:
    """When each pass would end, if it started as soon as its rank was free and its input was there."""
    to_do = [deque(schedule.passes(rank)) for rank in range(schedule.ranks)]
    free, woken = [0] * schedule.ranks, deque(range(schedule.ranks))
    ends: dict[Action, int] = {}
    while woken:
        rank = woken.pop()
        while to_do[rank]:
            work, stage, index = to_do[rank][0]
            _, way, _ = _MESSAGE[work]
            arrival = ends.get(Action(work, stage - way, index)) if 0 <= stage - way < schedule.stages else 0
            if arrival is None:
                break
            free[rank] = ends[to_do[rank].popleft()] = max(free[rank], arrival) + _DURATION[work]
            woken.append((rank + way) % schedule.ranks)
    assert not any(to_do), f"{schedule} would deadlock."
    return ends
