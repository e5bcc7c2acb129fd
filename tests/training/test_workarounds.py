import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwork.training.deepspeed.patches import _with_the_same_norm


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_a_gradient_and_its_rows_norms_have_one_norm(rows, columns, dtype):
    gradient = (3000 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))).to(dtype)
    assert abs(_with_the_same_norm(gradient).double().norm() / gradient.double().norm() - 1) < 1e-6
