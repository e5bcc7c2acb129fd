"""Triton's kernels run on the simulated device, and are checked and counted."""

import torch
import triton
import triton.language as tl

from tests.simulated_cuda import report
from tests.simulated_cuda.checks.support import assert_fault, run_clean


@triton.jit
def _twice(x):
    return 2 * x


@triton.jit
def double(source, target):
    at = tl.arange(0, 4)
    tl.store(target + at, _twice(tl.load(source + at)))


def launch_a_kernel(rank):
    x, doubled = torch.ones(4, device="cuda"), torch.empty(4, device="cuda")
    with report.section("kernel"):
        double[(1,)](x, doubled)
    assert doubled.tolist() == [2] * 4


def launch_on_a_host_tensor(rank):
    double[(1,)](torch.ones(4), torch.empty(4, device="cuda"))


def read_a_kernels_result_too_early(rank):
    x, doubled = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    double[(1,)](x, doubled)
    with torch.cuda.stream(torch.cuda.Stream()):
        doubled.sum()


def test_a_triton_kernel_is_a_launch_like_any_other():
    (counts,) = run_clean(launch_a_kernel, triton=True)["sections"]["kernel"]
    assert counts["launches"] == {"triton double": 1}
    assert_fault(launch_on_a_host_tensor, "a host tensor is given to the kernel double", triton=True)
    assert_fault(read_a_kernels_result_too_early, "a race between", triton=True)
