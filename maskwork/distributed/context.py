"""Joining the other ranks: CUDA with NCCL where there is a GPU, the CPU with gloo otherwise."""

import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from maskwork.distributed.collective import Collective
from maskwork.errors import UserError

LOOPBACK = ("127.0.0.1", "localhost")
# Ranks wait for a corpus to be prepared, however long that takes. Hangs in training are the watchdog's task.
_PATIENCE = timedelta(days=7)
_JOINING = timedelta(minutes=30)


@dataclass(frozen=True)
class DistContext:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    control: "dist.ProcessGroup | None"
    """On the host even beside NCCL, so that agreeing on a flag never waits for the device."""

    @property
    def collective(self) -> Collective:
        return Collective(self.rank, self.size, self._gather)

    def sum(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.control)
        return values

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values


def default_device(local_rank: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each task only its own GPU.
    count = torch.cuda.device_count()
    if count > 1 and local_rank >= count:
        raise UserError(f"This machine has {count} GPUs, but was given more ranks than that.")
    return torch.device("cuda", local_rank % count)


def address_towards(host: str) -> str:
    """The address of this machine that reaches `host`. Nothing is sent."""
    try:
        family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UserError(f"Cannot reach the first rank's host, {host}: {error}.") from error


@contextmanager
def init_distributed() -> Iterator[DistContext]:
    """Reads torch's variables: RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT. Without them, one rank."""
    environment = os.environ
    rank = int(environment.get("RANK", 0))
    size = int(environment.get("WORLD_SIZE", 1))
    local_rank = int(environment.get("LOCAL_RANK", 0)) + int(environment.pop("MASKWORK_FIRST_DEVICE", 0))
    device = default_device(local_rank)
    # DeepSpeed takes its device from this variable.
    environment["LOCAL_RANK"] = str(local_rank if device.index is None else device.index)
    neighbours = int(environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE") or 1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif neighbours > 1:
        _take_own_cores(local_rank, neighbours)
    master = environment.get("MASTER_ADDR", LOOPBACK[0])
    _choose_interface(master if neighbours < size else LOOPBACK[0])
    # DeepSpeed and megatron-core call collectives by names that torch has since changed.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # DeepSpeed makes its groups with the default time-outs, which would end a hang before the watchdog names it.
    vars(dist.distributed_c10d).update(default_pg_timeout=_PATIENCE, default_pg_nccl_timeout=_PATIENCE)
    store = _store(master, rank, size) if size > 1 else dist.HashStore()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE
    )
    control = dist.new_group(backend="gloo", timeout=_PATIENCE)
    yield DistContext(rank, size, local_rank, device, control)
    # Not after an error: this waits for ranks that may be dead.
    dist.destroy_process_group()


def _take_own_cores(index: int, neighbours: int) -> None:
    """A rank that moves to another core after each wait loses its caches. A launcher's own binding is kept."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // neighbours
    if len(cores) == os.cpu_count() and index < neighbours and share >= torch.get_num_threads():
        os.sched_setaffinity(0, cores[index * share : (index + 1) * share])


def _choose_interface(master: str) -> None:
    """gloo would take the address of the host's name, which is often loopback or on another network."""
    address = address_towards(master)
    if master in LOOPBACK or not address.startswith("127."):
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _store(master: str, rank: int, size: int) -> dist.Store:
    if "MASTER_PORT" not in os.environ:
        raise UserError("WORLD_SIZE is set, but MASTER_PORT is not. Start the ranks with --ranks or with a launcher.")
    port = int(os.environ["MASTER_PORT"])
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((LOOPBACK[0], port)).detach() if hosts and master in LOOPBACK else None
        store = dist.TCPStore(master, port, size, hosts, _JOINING, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        raise UserError(f"The ranks cannot meet at {master}:{port}: {str(error).splitlines()[0]}") from error
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    return (
        store
        if hosts or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        else dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    )
