"""The notes by which a kernel hands a bias's gradient to the product before it."""

import pytest
import torch

from maskwork.ops import column_sums
from maskwork.ops.matmul import Matmul


@pytest.mark.parametrize("bias", [torch.zeros(4), None])
def test_every_view_of_a_product_knows_whether_it_has_a_bias(bias):
    _, k = Matmul().linears(torch.ones(6, 3), 2 * [torch.ones(4, 3, requires_grad=True)], 2 * [bias])
    assert column_sums.are_wanted(k.view(2, 3, 2, 2)) == (bias is not None)


@pytest.mark.parametrize(
    ("use", "noted"),
    [
        (lambda grad: grad.view(6, 4), True),
        (lambda grad: grad.view(6, 4).add_(1), False),
        (lambda grad: grad.view(6, 4) + 1, False),
        (lambda grad: grad.view(6, 4)[:3], False),
        (lambda grad: grad.view(6, 4)[:, :2], False),
        (lambda grad: grad.view(3, 8), False),
    ],
)
def test_a_note_holds_only_for_the_whole_gradient_as_the_kernel_left_it(use, noted):
    grad, partial = torch.arange(24.0).view(2, 3, 4), torch.ones(2, 4)
    column_sums.leave(grad[:, :, :2], partial)
    given = use(grad)
    assert torch.equal(column_sums.of(given), (partial if noted else given).sum(0))
