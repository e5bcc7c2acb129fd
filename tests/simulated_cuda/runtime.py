"""`torch.cuda`, for the simulated device."""

import os
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.simulated_cuda import report, streams
from tests.simulated_cuda.memory import usage
from tests.simulated_cuda.streams import current
from tests.simulated_cuda.tensors import gpu_named


def _nothing(*args, **options):
    pass


def _reset_peak(device=None):
    usage.peak = usage.now


def install(gpu):
    major = 9 if gpu.bf16 else 7

    def checked_index(device):
        index = current.gpu if device is None else gpu_named(device)
        if index not in range(gpu.count):
            raise report.fault(f"invalid device ordinal: {device} of {gpu.count} GPUs, at {report.call_site()}")
        return index

    def set_device(device):
        current.gpu = checked_index(device)

    @contextmanager
    def use_device(device):
        outer = current.gpu
        set_device(device)
        try:
            yield
        finally:
            current.gpu = outer

    def properties(device=None):
        first = 0 if gpu.shared else int(os.environ.get("RANK", 0)) * gpu.count
        return SimpleNamespace(
            name=gpu.name,
            uuid=uuid.UUID(int=1 + first + checked_index(device)),
            total_memory=gpu.total_memory,
            pci_domain_id=0xFFFF,
            pci_bus_id=checked_index(device),
            pci_device_id=0,
            major=major,
            minor=0,
            multi_processor_count=132,
        )

    vars(torch.cuda).update(
        is_available=lambda: gpu.count > 0,
        device_count=lambda: gpu.count,
        current_device=lambda: current.gpu,
        set_device=set_device,
        device=use_device,
        get_device_properties=properties,
        get_device_name=lambda device=None: gpu.name,
        get_device_capability=lambda device=None: (major, 0),
        is_bf16_supported=lambda including_emulation=True: gpu.bf16 or including_emulation,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        current_stream=lambda device=None: current.stream,
        default_stream=lambda device=None: streams.default_stream,
        synchronize=streams.synchronize,
        mem_get_info=lambda device=None: (gpu.total_memory - usage.now, gpu.total_memory),
        memory_allocated=lambda device=None: usage.now,
        memory_reserved=lambda device=None: usage.now,
        max_memory_allocated=lambda device=None: usage.peak,
        max_memory_reserved=lambda device=None: usage.peak,
        memory_stats=lambda device=None: {},
        reset_peak_memory_stats=_reset_peak,
        empty_cache=_nothing,
        init=_nothing,
        # Random ops draw from the CPU's generator.
        manual_seed=_nothing,
        manual_seed_all=_nothing,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    # DeepSpeed decorates some functions with it. They run eagerly.
    torch.compile = lambda function=None, **options: function or (lambda decorated: decorated)
