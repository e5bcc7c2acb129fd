"""Tensors are where CUDA would have them, and a host tensor in a device op is a fault."""

import contextlib
import functools
import threading

import numpy as np
import pytest
import torch

from tests.simulated_cuda.checks.support import assert_fault, run_clean

MIXES = {
    "a factory": (lambda x: x + torch.arange(3), "a host tensor in the device op add at checks/test_tensors.py"),
    "numpy's memory": (lambda x: x * torch.from_numpy(np.ones(3)), "a host tensor in the device op mul"),
    "a list of tensors": (lambda x: torch.cat([x, x.cpu()]), "a host tensor in the device op cat"),
    "a host total": (lambda x: torch.zeros(()).add_(x.sum()), "a host tensor in the device op add_"),
    "device indices": (lambda x: torch.ones(3)[x.long()], "a host tensor in the device op index"),
    "two GPUs": (lambda x: x + x.to("cuda:1"), "a tensor of another GPU in the device op add"),
    "numpy": (np.asarray, "a device tensor is given to numpy"),
    "a missing GPU": (lambda x: torch.cuda.set_device(8), "invalid device ordinal"),
}


def mix(name, rank):
    wrong, _ = MIXES[name]
    with contextlib.suppress(RuntimeError):
        wrong(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("name", MIXES)
def test_a_mix_of_devices_fails_the_run_even_if_the_error_is_caught(name):
    _, fault = MIXES[name]
    assert_fault(functools.partial(mix, name), fault)


def mix_in_a_thread(rank):
    thread = threading.Thread(target=mix, args=("a factory", rank))
    thread.start()
    thread.join()


def mix_in_a_backward_pass(rank):
    x = torch.ones(3, device="cuda", requires_grad=True)
    x.register_hook(lambda gradient: gradient * torch.ones(3))
    x.sum().backward()


@pytest.mark.parametrize("program", [mix_in_a_thread, mix_in_a_backward_pass])
def test_nowhere_is_out_of_sight(program):
    assert_fault(program, "a host tensor in the device op")


def move_about(rank):
    torch.cuda.set_device(1)
    second = torch.device("cuda:1")
    host = torch.arange(6.0, requires_grad=True)
    x = host.to("cuda", torch.float64)
    assert (x.device, x.dtype, x.is_cuda, x.is_cpu, x.cuda() is x) == (second, torch.float64, True, False, True)
    for made in (x[2:], x.new_zeros(2), torch.ones_like(x), torch.zeros(2, device=1), x * torch.tensor(2), x[[0]]):
        assert made.device == second
    assert x.new_zeros(2, device="cpu").is_cpu and x.to("meta").is_meta
    x.retain_grad()
    x[1:3].square().sum().backward()
    assert x.grad.device == second and host.grad.is_cpu and host.grad.tolist() == [0, 2, 4, 0, 0, 0]

    layer = torch.nn.Linear(2, 2).cuda()
    with torch.inference_mode():
        assert layer(torch.ones(1, 2).cuda()).half().device == second
    layer.weight.data = torch.ones(2, 2)
    assert layer.weight.is_cpu

    total, half = torch.ones(2, 2, device="cuda"), torch.full((2, 2), 3.0, device="cuda").bfloat16()
    torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    assert total.tolist() == [[19, 19], [19, 19]]


def test_a_place_follows_views_casts_gradients_and_swaps():
    assert run_clean(move_about)["faults"] == {}


def look_at_the_gpus(rank):
    assert torch.cuda.device_count() == 3
    assert len({torch.cuda.get_device_properties(index).uuid for index in range(3)}) == 3
    x = torch.empty(100, device="cuda")
    assert torch.cuda.mem_get_info() == (600, 1000)
    del x
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 400)


def test_the_gpus_are_as_described():
    run_clean(look_at_the_gpus, count=3, total_memory=1000)
