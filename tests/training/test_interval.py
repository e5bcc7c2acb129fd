"""`checkpoint.interval`, on a clock that the test moves."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from maskwork.runs.run import Run
from tests.corpus import tiny
from tests.ranks import assert_same_run, launch


def ten_minutes_a_step(rank):
    """On rank 0. The other ranks' clocks run faster, and must not count."""
    from maskwork.training import checkpointer
    from maskwork.training.trainer import Trainer

    train_step, clock = Trainer.train_step, SimpleNamespace(now=0.0)

    def timed(trainer, *arguments):
        clock.now += 600 * (1 + 9 * rank)
        return replace(train_step(trainer, *arguments), step_seconds=600)

    Trainer.train_step, checkpointer.time = timed, SimpleNamespace(monotonic=lambda: clock.now)


@pytest.mark.slow
def test_ranks_save_together_when_the_interval_is_over_and_every_save_begins_a_new_one(corpus, trained, tmp_path):
    run, store = tmp_path / "run", f"file://{tmp_path}/store"
    saving = ("checkpoint.interval=30m", "checkpoint.every=7", "checkpoint.keep=9", "checkpoint.background=false")
    command = tiny("gpt", corpus, run, "train.steps=16", *saving, f"checkpoint.remote={store}")
    launch(*command, "train.stop_at=11", ranks=2, before=ten_minutes_a_step).ok()
    assert Run(run).steps() == [3, 6, 7, 10, 11]
    launch(*command, "checkpoint.keep=3", "checkpoint.interval=20m", before=ten_minutes_a_step).ok()
    assert Run(run).steps() == [13, 14, 16] and Run(store).steps()[-1] == 16
    assert_same_run(run, trained("gpt", "train.steps=16"))
