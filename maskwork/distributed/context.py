"""Joining the other ranks: with NCCL on GPUs, and with gloo on CPUs."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from maskwork.config import TrainConfig
from maskwork.distributed.devices import (
    check_one_rank_per_gpu,
    choose_device,
    ranks_on_this_node,
    refuse_unusable_gpus,
    share_cores,
)
from maskwork.distributed.gloo import GlooCollective
from maskwork.distributed.rendezvous import LOOPBACK, allow_sockets, choose_gloo_interface, open_store
from maskwork.distributed.stopping import StopRequests
from maskwork.distributed.threads import backward_in_this_thread, wait_for_idle_threads

# Ranks wait on the host for a corpus to be prepared, however long that takes.
NO_TIMEOUT = timedelta(days=7)
# Our watchdog fires first, because it can name the rank at fault. A collective's own time-out backs it up.
_AFTER_THE_WATCHDOG = timedelta(minutes=2)
# The process group that an error left behind. It is destroyed when the ranks start another run.
_abandoned: list[object] = []


@dataclass(frozen=True)
class DistContext:
    """This process's place in the job."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    host_group: "dist.ProcessGroup | None"
    """All ranks over gloo, even beside NCCL, so that agreeing on a flag never waits for the device."""
    timeout: timedelta = NO_TIMEOUT
    """How long a collective of the model's tensors may take."""

    @property
    def collective(self) -> GlooCollective:
        return GlooCollective.of(self.host_group, self.rank, self.size)

    def sum(self, values: Mapping[str, ArrayLike]) -> dict[str, NDArray[np.float64]]:
        """Sum named numbers or vectors over all ranks, on the host and in one all-reduce."""
        vectors = [np.ravel(value) for value in values.values()]
        joined = np.concatenate(vectors, dtype=np.float64)
        self.collective.sum_in_place(joined)
        ends = np.cumsum([len(vector) for vector in vectors])
        return dict(zip(values, np.split(joined, ends[:-1]), strict=True))


@contextmanager
def init_distributed(settings: TrainConfig | None = None, stops: StopRequests | None = None) -> Iterator[DistContext]:
    """Join the job that RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT describe; without them, run alone."""
    # Left behind, these would tell the process's other libraries that a launcher had started them.
    ours = {"LOCAL_RANK", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    try:
        with backward_in_this_thread(), _joined(settings or TrainConfig(), stops) as world:
            yield world
    finally:
        wait_for_idle_threads()
        for name in ours:
            os.environ.pop(name, None)


@contextmanager
def _joined(settings: TrainConfig, stops: StopRequests | None) -> Iterator[DistContext]:
    environment = os.environ
    rank = int(environment.get("RANK", 0))
    size = int(environment.get("WORLD_SIZE", 1))
    local_rank = int(environment.get("LOCAL_RANK", 0)) + int(environment.pop("MASKWORK_FIRST_DEVICE", 0))
    if settings.device == "auto":
        refuse_unusable_gpus()
    device = choose_device(settings.device, local_rank)
    on_gpu = device.type == "cuda"
    share_cores(device, ranks_on_this_node())
    # DeepSpeed takes its device from this variable.
    environment["LOCAL_RANK"] = str(device.index if on_gpu else local_rank)
    if on_gpu:
        torch.cuda.set_device(device)
    # DeepSpeed and megatron-core call collectives by names that torch has since changed.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    if _abandoned:
        _abandoned.clear()
        dist.destroy_process_group()
    master = environment.get("MASTER_ADDR", LOOPBACK[0]) if size > 1 else LOOPBACK[0]
    allow_sockets(size)
    store = open_store(master, rank, size, stops)
    choose_gloo_interface(store, master, rank, size)
    timeout = timedelta(seconds=settings.hang_timeout) + _AFTER_THE_WATCHDOG if settings.hang_timeout else NO_TIMEOUT
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        host_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        world = DistContext(rank, size, local_rank, device, host_group, timeout)
        if on_gpu:
            check_one_rank_per_gpu(device, world.collective)
        yield world
    except BaseException:
        if size == 1:  # Otherwise this could wait for ranks that are dead.
            dist.destroy_process_group()
        else:
            _abandoned.append(dist.group.WORLD)
        raise
    dist.destroy_process_group()
