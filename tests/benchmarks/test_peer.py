"""The model in transformers that our steps are timed against."""

import math

import pytest
import torch

from benchmarks.peer import config_of, peer_step
from tests.test_release import STORED


@pytest.mark.parametrize("family", ["xlnet", "t5", "bert", "gpt"])
def test_the_peer_of_a_run_learns_its_batch_in_micro_batches(family):
    """The stored BERT has the next-sentence head, without whose label transformers gives no loss."""
    torch.manual_seed(0)
    step = peer_step(config_of(STORED / family / "config.yaml", "model.dropout=0"), micro_size=2)
    _, second, third = step(), step(), step()  # XLNet's first step begins without memory.
    assert math.isfinite(second) and third < second
