"""Which device a rank computes on, and which of the host's cores it uses."""

import logging
import operator
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from maskwork.distributed.collective import Collective
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def choose_device(wanted: str = "auto", local_rank: int = 0) -> torch.device:
    """The device for `train.device`. `check_one_rank_per_gpu` later refuses ranks that got the same GPU."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("train.device is cuda, but torch finds no GPU. Check `maskwork doctor`, or leave the key out.")
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # A scheduler may show each rank only its own GPU, which is then number 0.
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def refuse_unusable_gpus() -> None:
    """Under a driver that is too old, torch counts the GPUs and cannot use them. `auto` would then take CPUs."""
    if not torch.cuda.is_available() and (count := torch.cuda.device_count()):
        raise UserError(
            f"This machine has {count} GPU(s), but CUDA {torch.version.cuda} does not start on them. Check the driver "
            "with `nvidia-smi`, or set train.device=cpu to run on CPUs."
        )


def check_one_rank_per_gpu(device: torch.device, collective: Collective) -> None:
    """Refuse two ranks on one GPU before NCCL does, with a message that names the fix."""
    host = socket.gethostname()
    places = collective.reduce([(host, str(torch.cuda.get_device_properties(device).uuid))], operator.add) or []

    def check() -> None:
        ranks_by_host = Counter(name for name, _ in places)
        gpus_by_host = Counter(name for name, _ in set(places))
        for name, ranks in ranks_by_host.items():
            if ranks > gpus_by_host[name]:
                raise UserError(
                    f"{name} has {ranks} ranks on {gpus_by_host[name]} GPU(s), and NCCL needs a GPU for each rank. "
                    f"Start {gpus_by_host[name]} there, or add train.device=cpu to try the layout on CPUs."
                )
        if "SLURM_JOB_ID" in os.environ and ranks_by_host[host] > torch.cuda.device_count():
            logger.warning(
                "Each task sees only its own GPU. If NCCL then fails with 'invalid device ordinal', ask Slurm for "
                "--gpus-per-node instead of --gpus-per-task."
            )

    collective.run_on_rank0(check)


@contextmanager
def tf32_products(device: torch.device, allowed: bool) -> Iterator[None]:
    """Apply `train.tf32` to matrix products and to convolutions, for which torch would allow it unasked."""
    if allowed and device.type != "cuda":
        raise UserError("train.tf32 is for GPUs, and this run is on CPUs. Set train.tf32=false.")
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    # Reading `allow_tf32` raises once `fp32_precision` has been set, as transformers does. Writing it sets both.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"  # Or it would inherit the setting of all back ends.
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def ranks_on_this_node() -> int:
    """torchrun sets the first variable, and `deepspeed` the second."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def share_cores(device: torch.device, local_ranks: int) -> None:
    """Give this rank its share of the host's threads, on the cores nearest its GPU.

    Otherwise every rank starts a thread per core. OMP_NUM_THREADS and a launcher's own binding are kept.
    """
    if "OMP_NUM_THREADS" not in os.environ and local_ranks > 1:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // local_ranks))
    unbound = len(os.sched_getaffinity(0)) == os.cpu_count()
    if device.type == "cuda" and local_ranks > 1 and unbound and (near := _cores_near(device)):
        os.sched_setaffinity(0, near)


def _cores_near(device: torch.device) -> set[int]:
    """The cores of a GPU's NUMA node; none where the kernel does not say, as in some containers."""
    gpu: Any = torch.cuda.get_device_properties(device)
    path = _PCI_DEVICES / f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" / "local_cpus"
    mask = int(path.read_text().replace(",", ""), 16) if path.is_file() else 0
    return {core for core in os.sched_getaffinity(0) if mask >> core & 1}
