"""ELMo's sampled softmax: its loss and gradients, and that it makes no gradient of the table's size."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maskwork.batch import Example, Tokens
from maskwork.collation import collate
from maskwork.models import ForwardContext
from maskwork.models.step_values import StepValues
from tests.models.support import loaded, random_model

WORDS, NEGATIVES, WIDTH = 601, 40, 32
ROWS = [(False, [0, 600, 7]), (True, [1, 1, -1]), (False, [2, 0, 33])]
"""Each row's direction and labels. Frequent words are among the negatives too."""


@pytest.fixture
def head():
    characters = {"size": 4, "per_word": 6, "filters": [[1, 8]], "highways": 0}
    return loaded(random_model("elmo", layers=1, negatives=NEGATIVES, characters=characters)).head


def loss_of(head, x):
    examples = [
        Example(Tokens(np.zeros(3, int)), np.arange(3), np.array(labels), backward=backward)
        for backward, labels in ROWS
    ]
    return head.loss(x, ForwardContext(collate(examples, 0), training=True, values=StepValues(seed=3, step=5))).total


def word_by_word(table, bias, x):
    def expected(word):
        return NEGATIVES * math.log((word + 2) / (word + 1)) / math.log(WORDS + 1)

    total = 0
    for (backward, labels), logits in zip(ROWS, x @ table.T + bias, strict=True):
        drawn = [int((WORDS + 1) ** draw) - 1 for draw in np.random.default_rng([3, 5, backward]).random(NEGATIVES)]
        for label, logit in zip(labels, logits, strict=True):
            if label >= 0:
                true = logit[label] - math.log(min(1, expected(label)))
                false = [logit[word] - math.log(expected(word)) for word in drawn if word != label]
                total = total + torch.stack([true, *false]).logsumexp(0) - true
    return total


class CountsTables(TorchDispatchMode):
    """Counts the ops that make, or go over, a whole tensor of the table's shape."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten.index_add_.default:
            self.count += getattr(out, "shape", None) == (WORDS, WIDTH)
        return out


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_later_micro_batches_add_only_their_rows_to_the_tables_gradient(head, dtype, tolerance):
    """An fp32 table gets its gradient from the first micro-batch. A bf16 one has it as `main_grad` from the start."""
    table, bias = head.to(dtype).output.weight, head.output.bias
    if dtype == torch.bfloat16:
        table.main_grad = torch.zeros(table.shape)
    x = torch.randn(3, 3, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    tables = []
    for _ in range(3):
        with CountsTables() as counter:
            loss = loss_of(head, x)
            loss.backward()
        tables.append(counter.count)
    assert tables == [dtype == torch.float32, 0, 0]

    inputs = [each.detach().float().requires_grad_() for each in (table, bias, x)]
    expected = word_by_word(*inputs)
    found = [loss, *(getattr(each, "main_grad", each.grad).float() / 3 for each in (table, bias, x))]
    wanted = [expected, *torch.autograd.grad(expected, inputs)]
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
