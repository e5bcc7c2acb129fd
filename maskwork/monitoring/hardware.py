"""What a device can do, and how much of its memory is in use."""

import resource
import time

import psutil
import torch

from maskwork import ops

# Dense FLOPs a second in 16 bits and in fp32, from the data sheets. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": (756e12, 51e12),
    "H100 NVL": (835e12, 60e12),
    "H100": (989e12, 67e12),
    "H200": (989e12, 67e12),
    "A100": (312e12, 19.5e12),
    "B200": (2250e12, 75e12),
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure where it is known; otherwise the best of a few matrix products."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        for name, (peak_16_bit, peak_fp32) in _PEAKS.items():
            if name in torch.cuda.get_device_name(device):
                return peak_fp32 if dtype == torch.float32 else peak_16_bit
    size = 4096 if on_gpu else 512 if dtype == torch.float32 else 128
    x = torch.ones(size, size, device=device, dtype=dtype)
    best = float("inf")
    for _ in range(4):
        start = time.perf_counter()
        ops.linear(x, x, None)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def memory_in_use(device: str) -> dict[str, int]:
    """Reads counters only, so it works while the device hangs."""
    memory = {
        "host": psutil.Process().memory_info().rss,
        "host_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    if device.startswith("cuda"):
        memory |= {
            "device": torch.cuda.memory_allocated(device),
            "device_peak": torch.cuda.max_memory_allocated(device),
        }
    return memory
