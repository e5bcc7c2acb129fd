"""The counts of small programs, worked out by hand."""

import torch

from tests.simulated_cuda import report
from tests.simulated_cuda.checks.support import run_clean


def in_sections(rank):
    weights = [torch.ones(8, 8, device="cuda") for _ in range(5)]
    x = weights[0]
    with report.section("step"):
        for _ in range(2):
            with report.section("micro-batch"):
                x.view(-1)[3:].add_(1)
                torch.empty_like(x)
                torch.ones(3).sum()
        for weight in weights:
            weight.grad = weight.detach()
        torch.optim.AdamW(weights, fused=True).step()
        torch._foreach_mul_(weights, 2)


def test_launches_are_counted_by_section():
    sections = run_clean(in_sections, sections={"optimizer": "torch.optim.AdamW.step"})["sections"]
    assert [counts["launches"] for counts in sections["micro-batch"]] == [{"add_": 1}] * 2
    (optimizer,), (step,) = sections["optimizer"], sections["step"]
    assert optimizer["launches"]["_fused_adamw_"] == 1
    assert step["launches"] == optimizer["launches"] | {"add_": 2, "_foreach_mul_": 1}


def wait_or_not(rank):
    x, host = torch.ones(4, device="cuda"), torch.ones(4)
    for waiting in (
        lambda: x[0].item(),
        lambda: bool(x.any()),
        x.tolist,
        x.cpu,
        x.nonzero,
        host.cuda,
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: host.copy_(x, non_blocking=True),
        torch.cuda.synchronize,
    ):
        with report.section("waiting"):
            waiting()
    with report.section("not waiting"):
        host.pin_memory().to("cuda", non_blocking=True)
        x.to("cpu", non_blocking=True)
        x[x.long()] * torch.tensor(2.0)
        x[x > 0] = 0
        host.sum().item()


def test_host_waits_are_counted():
    sections = run_clean(wait_or_not)["sections"]
    assert [sum(counts["host_waits"].values()) for counts in sections["waiting"]] == [1] * 11
    assert [counts["host_waits"] for counts in sections["not waiting"]] == [{}]


def multiply(rank):
    flat = torch.ones(200, dtype=torch.bfloat16, device="cuda")
    x = flat[:64].view(8, 8)
    x @ flat[8:72].view(8, 8).T
    x @ flat[2:66].view(8, 8)
    x @ flat[:56].view(7, 8).T
    x[None] @ flat[4:68].view(1, 8, 8)


def test_products_are_counted_by_alignment():
    """An aligned one; a weight behind a bias of two; a result with rows of seven; a batch that starts at 8 bytes."""
    counts = run_clean(multiply)["total"]
    assert counts["products"] == {"16": 1, "4": 1, "2": 1, "8": 1}
    assert len(counts["misaligned"]) == 3
