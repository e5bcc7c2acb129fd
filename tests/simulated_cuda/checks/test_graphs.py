"""The simulated device captures and replays as CUDA does."""

from itertools import cycle

import pytest
import torch

from maskwork.distributed.cuda_graphs import Capturer, between_graphs, device_cache
from tests.simulated_cuda import report
from tests.simulated_cuda.checks.support import assert_fault, run_clean


def capture(work):
    return Capturer(torch.device("cuda")).capture(work)


def replays(rank):
    x, total, factor = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda"), [2.0]
    first_x, seen = x, []

    def work():
        total.add_(x * factor[0])
        between_graphs(lambda: seen.append(total[0].item()))
        return total + 1

    graph = capture(work)
    assert total.tolist() == [0] * 3 and graph.result.isnan().all() and not seen, "a capture runs nothing"
    x.fill_(5)
    factor[0], x = 100.0, torch.zeros(3, device="cuda")
    with report.section("replay") as counts:
        graph.replay()
    assert graph.replay().tolist() == [21] * 3 and seen == [10, 20], "numbers and addresses are frozen"
    assert counts.launches["graph"] == 2 and counts.replayed == {"mul": 1, "add_": 1, "add": 1}

    capturer = Capturer(torch.device("cuda"))
    earlier, later = (capturer.capture(lambda: first_x * 2 + 1) for _ in range(2))
    assert later.replay().tolist() == earlier.replay().tolist() == [11] * 3
    assert later.result.isnan().all(), "the graphs of a pool share its memory"

    table = device_cache(1)(lambda size: torch.ones(size, device="cuda"))
    table(3)
    graph = capture(lambda: table(3).sum())
    table(4)
    assert graph.replay().item() == 3

    streams, used = cycle([torch.cuda.Stream() for _ in range(3)]), []
    torch.cuda.Stream = lambda device: next(streams)  # As torch hands out those of its pool.
    for _ in range(7):
        latest = capture(lambda: used.append(torch.cuda.current_stream()))
        graph = latest if len(used) == 1 else graph
    assert used.count(used[0]) == 1, "a stream has the graphs of one capturer, as dropping any frees its workspace"


def test_a_replay_runs_the_captured_kernels_on_the_captured_addresses():
    run_clean(replays)


def wait_in_a_capture(rank):
    x = torch.ones(3, device="cuda")
    capture(lambda: x.sum().item())


def read_what_is_freed(rank):
    inputs = [torch.ones(3, device="cuda")]
    capture(lambda: inputs.pop() * 2).replay()


def copy_a_passing_array(rank):
    pinned = [torch.ones(3, pin_memory=True)]
    capture(lambda: pinned.pop().to("cuda", non_blocking=True)).replay()


def time_in_a_capture(rank):
    capture(torch.cuda.Event(enable_timing=True).record)


def capture_the_default_stream(rank):
    torch.cuda.CUDAGraph().capture_begin()


def accumulate_on_the_default_stream(rank):
    weight = torch.ones(3, device="cuda", requires_grad=True)
    edge = torch.autograd.graph.get_gradient_edge(weight)
    capture(lambda: (weight * 2).sum().backward())
    del edge


FAULTS = {
    wait_in_a_capture: "the host waits for the device during a capture",
    read_what_is_freed: "freed since its capture",
    copy_a_passing_array: "freed since its capture",
    time_in_a_capture: "an event is timed during a capture",
    capture_the_default_stream: "a capture on the default stream",
    accumulate_on_the_default_stream: "would accumulate gradients on another stream",
}


@pytest.mark.parametrize("program", FAULTS)
def test_what_a_capture_forbids_is_a_fault(program):
    assert_fault(program, FAULTS[program])
