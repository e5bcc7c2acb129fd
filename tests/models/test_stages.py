"""A model cut anywhere is the same model, and the later stage knows what it will be sent."""

import pytest
import torch

from maskwork.collation import collate
from maskwork.models import ForwardContext
from maskwork.models.layers.cost import Workload
from tests.corpus import TRANSFORMERS
from tests.models.support import loaded, random_model
from tests.objectives.support import choices, example_of


def loss_and_gradients(model, loss):
    return loss.total, torch.autograd.grad(loss.total, list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_every_cut_gives_the_same_loss_and_gradients(family):
    model = loaded(random_model(family, vocab_size=4000))
    examples = [example_of(choices(family, 19)[0].objective, seed)[1] for seed in range(3)]
    ctx = ForwardContext(collate(examples, 0, torch.device("cpu")), training=True, dropout=0.1)
    expected, parts = loss_and_gradients(model, model(ctx)), len(model.parts())
    for cut in range(1, parts):
        first, second = model.stage(range(cut)), model.stage(range(cut, parts))
        sent, room = first(ctx).tensors, second.empty_incoming(ctx, torch.float32)
        assert [(name, x.shape) for name, x in sent.items()] == [(name, x.shape) for name, x in room.items()], cut
        torch.testing.assert_close(loss_and_gradients(model, second(ctx, sent)), expected, rtol=1e-4, atol=1e-4)


def test_a_stage_keeps_whole_blocks_whole():
    model = loaded(random_model("gpt"))
    stage = model.stage(range(2, 6))
    assert [layer.name for layer in stage.layers] == ["blocks.0.feed_forward", "blocks.1", "blocks.2"]
    assert [len(layer.parts()) for layer in stage.layers] == [1, 2, 1]
    work = Workload(32, 32)
    assert sum(layer.cost(work).flops for layer in stage.layers) == sum(part.cost(work).flops for part in stage.parts())
