"""Every schedule against transformers' own."""

from typing import get_args

import pytest
import torch
import transformers

from maskwork.config import OptimizerConfig
from maskwork.optim.lr_schedule import learning_rate

WARMUP, STEPS = 4, 20
# Ours and the share at which it ends, then theirs.
SCHEDULES = [
    ("cosine", 0, "cosine", {}),
    ("cosine", 0.1, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ("linear", 0, "linear", {}),
    ("linear", 0.1, "polynomial", {"lr_end": 0.1, "power": 1}),
    ("constant", 0.1, "constant_with_warmup", {}),
    ("inverse_sqrt", 0, "inverse_sqrt", {}),
    ("wsd", 0, "warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "linear"}),
    ("wsd", 0.1, "warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "1-sqrt", "min_lr_ratio": 0.1}),
]


def test_no_schedule_is_left_out():
    assert {ours for ours, *_ in SCHEDULES} == set(get_args(OptimizerConfig.model_fields["schedule"].annotation))


@pytest.mark.parametrize(("ours", "final_lr_ratio", "name", "options"), SCHEDULES)
def test_a_schedule_is_that_of_transformers(ours, final_lr_ratio, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(name, optimizer, WARMUP, STEPS, options).lr_lambdas[0]
    settings = OptimizerConfig(name="adamw", lr=0.5, warmup=WARMUP, schedule=ours, final_lr_ratio=final_lr_ratio)
    if ours == "wsd":
        shape = {"linear": "linear", "1-sqrt": "one_minus_sqrt"}[options["decay_type"]]
        settings = settings.changed(warmup=WARMUP / STEPS, decay=0.25, decay_shape=shape)
    # They count steps from 0, and waste the first on a rate of zero. T5's formula counts from 1, as we do.
    after_warmup = range(WARMUP + 1, STEPS + 1) if ours == "inverse_sqrt" else range(WARMUP, STEPS)
    expected = [0.25, 0.5, 0.75, 1, *map(theirs, after_warmup)]
    assert [2 * learning_rate(settings, step, STEPS) for step in range(1, STEPS + 1)] == pytest.approx(expected)


def test_a_schedule_can_lie_within_the_run():
    settings = OptimizerConfig(name="adamw", lr=1, warmup=2, schedule="linear", start_step=10, end_step=16)
    assert [learning_rate(settings, step, 99) for step in range(11, 19)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
