"""The pipeline's schedules, against DeepSpeed's."""

from itertools import chain, product

from maskwork.engine.zero import load_deepspeed
from maskwork.model_parallel.schedules import Work, one_forward_one_backward


def test_1f1b_is_deepspeeds_schedule():
    load_deepspeed("cpu")
    from deepspeed.runtime.pipe import schedule

    works = {
        schedule.RecvActivation: Work.RECEIVE_INPUT,
        schedule.ForwardPass: Work.FORWARD,
        schedule.SendActivation: Work.SEND_OUTPUT,
        schedule.RecvGrad: Work.RECEIVE_GRADIENT,
        schedule.BackwardPass: Work.BACKWARD,
        schedule.SendGrad: Work.SEND_GRADIENT,
    }
    for stages, micro_batches in product(range(1, 7), range(1, 10)):
        for stage in range(stages):
            ours = one_forward_one_backward(stage, stages, micro_batches)
            theirs = chain.from_iterable(schedule.TrainSchedule(micro_batches, stages, stage))
            assert [action.work for action in ours] == [works[type(each)] for each in theirs if type(each) in works]
            for work in {action.work for action in ours}:
                assert [action.micro_batch for action in ours if action.work is work] == list(range(micro_batches))
