"""Loss terms that layers add, and the step values that weigh them."""

import gc
import weakref

import numpy as np
import pytest
import torch

from maskwork.collation import collate
from maskwork.errors import UserError
from maskwork.models import ForwardContext
from maskwork.models.step_values import StepValues
from maskwork.steps import LossTerm, Step
from maskwork.steps.reporting import sum_losses
from tests.models.support import loaded, random_model
from tests.objectives.support import choices, example_of

SIZE = LossTerm("size", per="rows", weight=0.5)


def context():
    examples = [example_of(choices("gpt", 12)[0].objective, seed)[1] for seed in range(2)]
    return ForwardContext(collate(examples, 0), training=True)


def add_size(layer, arguments, states):
    ctx = arguments[1]
    ctx.add_loss(SIZE, states.settled().hidden.view(len(ctx.batch), -1).square().mean(1, keepdim=True))


def with_a_term_in_two_blocks(terms=(SIZE,)):
    model = loaded(random_model("gpt", vocab_size=4000))
    for block in model.layers[1:3]:
        block.register_forward_hook(add_size)
        block.loss_terms = terms
    return model


@pytest.mark.parametrize("recompute", [False, True, "light"])
def test_layers_add_to_one_term_once_whatever_is_recomputed(recompute):
    model, ctx = with_a_term_in_two_blocks(), context()
    plain = loaded(random_model("gpt", vocab_size=4000))
    outputs = [states.hidden for _, states in plain.trace(ctx)][1:3]
    expected = plain(ctx).total + 0.5 * sum(x.view(2, -1).square().mean(1).sum() for x in outputs)
    for _ in range(2):  # The first backward pass must leave nothing in the context.
        output = model(ctx, recompute=recompute)
        gradients = torch.autograd.grad(output.total, list(model.parameters()))
    assert output.terms["size"].shape == (2, 2)
    wanted = torch.autograd.grad(expected, list(plain.parameters()))
    torch.testing.assert_close((output.total, gradients), (expected, wanted), rtol=1e-4, atol=1e-4)


def test_a_term_must_be_declared():
    model, ctx = with_a_term_in_two_blocks(terms=()), context()
    with pytest.raises(UserError, match="'size', which is not in its `loss_terms`"):
        sum_losses(Step(model).terms, [ctx], [model(ctx)])
    model.layers[1].loss_terms = (SIZE,)
    assert sum_losses(Step(model).terms, [ctx], [model(ctx)])["size"].sum() > 0


def test_what_a_pass_caches_is_freed_with_it_and_not_with_the_step():
    model, ctx, tables = loaded(random_model("gpt", vocab_size=4000)), context(), []

    def cache_a_table(layer, arguments):
        tables.append(weakref.ref(arguments[1].cached(lambda ctx: torch.ones(3))))

    model.layers[1].register_forward_pre_hook(cache_a_table)
    gc.disable()
    try:
        model(ctx, recompute=True).total.backward()
        assert tables and not any(table() is not None for table in tables)
    finally:
        gc.enable()


def test_step_values_keep_their_addresses_over_steps_and_pages():
    def counting(values, size, dtype):
        return np.arange(size, dtype=dtype) + values.step

    values, kinds = StepValues(step=1), [(1, np.int64), (3, np.float32), (5000, np.int64), (2, np.int16)]
    tensors = [values.get(torch.device("cpu"), counting, *kind) for kind in kinds]
    for step in (1, 7):
        assert [tensor.tolist() for tensor in tensors] == [list(range(step, step + size)) for size, _ in kinds]
        values.refill(0, 7, {})
    assert values.get(torch.device("cpu"), counting, *kinds[1]) is tensors[1]
