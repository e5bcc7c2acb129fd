"""The pipeline's schedules: their order against DeepSpeed's and Megatron's, and runs with blocking messages."""

import warnings
from collections import deque
from itertools import accumulate, chain, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.engine.zero import load_deepspeed
from maskwork.model_parallel.schedules import Action, Schedule, Work

PARTNER = {
    Work.SEND_OUTPUT: (Work.RECEIVE_INPUT, 1),
    Work.RECEIVE_INPUT: (Work.SEND_OUTPUT, -1),
    Work.SEND_GRADIENT: (Work.RECEIVE_GRADIENT, -1),
    Work.RECEIVE_GRADIENT: (Work.SEND_GRADIENT, 1),
}
ORDER = [Work.RECEIVE_INPUT, Work.FORWARD, Work.SEND_OUTPUT, Work.RECEIVE_GRADIENT, Work.BACKWARD, Work.SEND_GRADIENT]
schedules = st.builds(Schedule, st.integers(2, 9), st.integers(1, 4), st.integers(1, 30), st.booleans())


def partner(action):
    work, way = PARTNER[action.work]
    return Action(work, action.stage + way, action.micro_batch)


def test_plain_1f1b_has_deepspeeds_order():
    load_deepspeed("cpu")
    from deepspeed.runtime.pipe import schedule

    works = {schedule.ForwardPass: Work.FORWARD, schedule.BackwardPass: Work.BACKWARD}
    for ranks, micro_batches in product(range(1, 7), range(1, 10)):
        for rank in range(ranks):
            theirs = chain.from_iterable(schedule.TrainSchedule(micro_batches, ranks, rank))
            ours = Schedule(ranks, 1, micro_batches).passes(rank)
            assert [action.work for action in ours] == [works[type(each)] for each in theirs if type(each) in works]


@pytest.mark.slow
def test_interleaving_has_megatrons_order():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.pipeline_parallel.schedules import get_schedule_table

    for ranks, interleave, rounds in product((2, 3, 8), (2, 3), (1, 2, 5)):
        schedule, table = (
            Schedule(ranks, interleave, rounds * ranks),
            get_schedule_table(rounds * ranks, interleave, ranks),
        )
        for rank in range(ranks):
            passes = schedule.passes(rank)
            forward = [(each.micro_batch, each.stage // ranks) for each in passes if each.work is Work.FORWARD]
            backward = [(each.micro_batch, each.stage // ranks) for each in passes if each.work is Work.BACKWARD]
            assert forward == table and backward == [(index, interleave - 1 - chunk) for index, chunk in table]
            warm_up = 2 * (ranks - rank - 1) + (interleave - 1) * ranks
            assert [each.work for each in passes].index(Work.BACKWARD) == min(warm_up + 1, len(table))


def assert_runs(schedule):
    """Each message holds up both of its ranks until the other has come to it."""
    queues = [deque(schedule.actions(rank)) for rank in range(schedule.ranks)]
    done = {key: [] for key in product(range(schedule.stages), range(schedule.micro_batches))}
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                assert queue[0].stage % schedule.ranks == rank
                taken = [queue]
                if queue[0].work in PARTNER:
                    taken.append(queues[partner(queue[0]).stage % schedule.ranks])
                    if not taken[1] or taken[1][0] != partner(queue[0]):
                        break
                for work, stage, index in (each.popleft() for each in taken):
                    done[stage, index].append(work)
        assert sum(map(len, queues)) < left, "deadlock"
    for (stage, _), works in done.items():
        absent = {Work.RECEIVE_INPUT, Work.SEND_GRADIENT} if stage == 0 else set()
        absent |= {Work.SEND_OUTPUT, Work.RECEIVE_GRADIENT} if stage == schedule.stages - 1 else set()
        assert works == [work for work in ORDER[: 3 if schedule.forward_only else 6] if work not in absent]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(schedules)
def test_every_pass_runs_once_after_its_input_and_nothing_deadlocks(schedule):
    assert_runs(schedule)


@pytest.mark.slow
def test_a_deep_pipeline_does_not_deadlock():
    assert_runs(Schedule(32, 4, 70))


def duration(schedule):
    """Of a step whose forward passes take 1 on each stage, and whose backward passes take 2."""
    queues, clocks, ends = [deque(schedule.passes(rank)) for rank in range(schedule.ranks)], [0] * schedule.ranks, {}
    while any(queues):
        for rank, queue in enumerate(queues):
            if queue:
                work, stage, index = queue[0]
                source = stage - 1 if work is Work.FORWARD else stage + 1
                arrival = ends.get((work, source, index)) if source in range(schedule.stages) else 0
                if arrival is not None:
                    clocks[rank] = ends[queue.popleft()] = max(clocks[rank], arrival) + (
                        1 if work is Work.FORWARD else 2
                    )
    return max(clocks)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(2, 9), st.integers(1, 4), st.integers(1, 30))
def test_interleaving_divides_the_idle_time_and_the_planner_knows_what_it_holds(ranks, interleave, micro_batches):
    schedule, working = Schedule(ranks, interleave, micro_batches), 3 * interleave * micro_batches
    assert (duration(schedule) - working) / working == pytest.approx(schedule.idle)
    if micro_batches >= ranks:
        assert schedule.idle == pytest.approx((ranks - 1) / micro_batches / interleave)
    for rank in range(ranks):
        held = accumulate(1 if each.work is Work.FORWARD else -1 for each in schedule.passes(rank))
        assert max(held) == schedule.in_flight(rank)
