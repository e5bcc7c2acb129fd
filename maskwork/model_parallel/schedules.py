"""Pipeline schedules: what a rank does in one step, as a list of actions.

Under 1F1B a stage runs forward passes until the pipeline is full, and then one forward and one backward pass in turn.
Three stages take four micro-batches forward (F) and backward (B) so, with time running to the right:

    stage 0   F0  ..  F1  ..  F2  B0  F3  B1  ..  B2  ..  B3
    stage 1   ..  F0  ..  F1  B0  F2  B1  F3  B2  ..  B3
    stage 2   ..  ..  F0  B0  F1  B1  F2  B2  F3  B3

A rank holds one stage. There is no interleaving of several (Megatron's virtual stages), so only more micro-batches
shrink the idle share.
"""

from enum import Enum, auto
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


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Action]:
    """1F1B, in the order of DeepSpeed's `TrainSchedule`.

    Neighbours post their messages in the same order, as NCCL demands: first the gradient, and then the activation.
    """
    in_flight = stages - stage  # A backward pass follows the forward pass of the micro-batch this far on, less one.
    actions = []
    for ahead in range(micro_batches + in_flight):
        behind = ahead - in_flight + 1
        actions += [
            (Work.SEND_GRADIENT, behind - 1),
            (Work.RECEIVE_INPUT, ahead),
            (Work.FORWARD, ahead),
            (Work.RECEIVE_GRADIENT, behind),
            (Work.SEND_OUTPUT, ahead),
            (Work.BACKWARD, behind),
        ]
    return _possible(actions, stage, stages, micro_batches)


def forward_only(stage: int, stages: int, micro_batches: int) -> list[Action]:
    works = (Work.RECEIVE_INPUT, Work.FORWARD, Work.SEND_OUTPUT)
    return _possible([(work, index) for index in range(micro_batches) for work in works], stage, stages, micro_batches)


def _possible(actions: list[tuple[Work, int]], stage: int, stages: int, micro_batches: int) -> list[Action]:
    """Without micro-batches that do not exist, and without messages past either end of the pipeline."""
    absent = {Work.RECEIVE_INPUT, Work.SEND_GRADIENT} if stage == 0 else set()
    absent |= {Work.SEND_OUTPUT, Work.RECEIVE_GRADIENT} if stage == stages - 1 else set()
    return [Action(work, stage, index) for work, index in actions if work not in absent and 0 <= index < micro_batches]
