"""Sums between two CPU ranks of one machine, through shared memory.

gloo sends them through TCP, on the cores that are meant to compute. A sum of two has the same bits either way.
"""

import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.distributed.phase_clock import PhaseClock

_SLOT_BYTES = 1 << 20


@contextmanager
def pairs_sum_in_shared_memory(clock: PhaseClock) -> Iterator[None]:
    """DeepSpeed's sums, megatron's and ours all go through `all_reduce`."""
    through_gloo = dist.all_reduce
    pairs: dict[dist.ProcessGroup | None, _Pair | None] = {}

    def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        suits = op == dist.ReduceOp.SUM and not async_op and tensor.is_contiguous()
        if suits and group not in pairs:
            pairs[group] = _pair_of(group, clock) if dist.get_world_size(group) == 2 else None
        if suits and (pair := pairs[group]):
            return pair.add_up(tensor)
        return through_gloo(tensor, op, group, async_op)

    dist.all_reduce = all_reduce
    try:
        yield
    finally:
        dist.all_reduce = through_gloo
        for pair in filter(None, pairs.values()):
            pair.line.close()


class _Pair:
    """Each rank writes to its two slots in turn, and says so. By then it has read the other's previous slot."""

    def __init__(self, line: socket.socket, own: int, clock: PhaseClock) -> None:
        self.line, self._own, self._clock = line, own, clock
        self._slots, self._turn = _shared_bytes(line, own == 0, 4 * _SLOT_BYTES).view(2, 2, -1), 0

    def add_up(self, tensor: Tensor) -> None:
        for piece in tensor.detach().view(-1).split(_SLOT_BYTES // tensor.itemsize):
            self._turn = 1 - self._turn
            slots = self._slots[self._turn, :, : piece.nbytes].view(piece.dtype)
            slots[self._own].copy_(piece)
            self._meet(tensor.nbytes.to_bytes(8))
            piece.add_(slots[1 - self._own])

    def _meet(self, size: bytes) -> None:
        answer = b""
        with self._clock.phase("waiting"), suppress(ConnectionError):
            self.line.sendall(size)
            answer = self.line.recv(len(size), socket.MSG_WAITALL)
        if answer != size:
            raise ConnectionError(f"The other rank of a sum {'has a tensor of another size' if answer else 'is gone'}.")


def _shared_bytes(line: socket.socket, makes: bool, size: int) -> Tensor:
    """They have no name, so a killed job leaves nothing behind."""
    if makes:
        descriptor = os.memfd_create("maskwork sums")
        os.ftruncate(descriptor, size)
        socket.send_fds(line, [b"."], [descriptor])
    else:
        _, (descriptor,), *_ = socket.recv_fds(line, 1, 1)
    memory = mmap.mmap(descriptor, size)
    os.close(descriptor)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _pair_of(group: "dist.ProcessGroup | None", clock: PhaseClock) -> _Pair | None:
    """None if the second rank cannot reach the first one's socket, as from another container."""
    own = dist.get_rank(group)
    paths, connected = [""], [False]
    with socket.socket(socket.AF_UNIX) as end, ExitStack() as listening:
        if own == 0:
            with suppress(OSError):
                end.bind(f"{listening.enter_context(tempfile.TemporaryDirectory())}/sums")
                end.listen()
                paths = [end.getsockname()]
        dist.broadcast_object_list(paths, group=group, group_src=0)
        if own == 1 and paths[0]:
            connected = [end.connect_ex(paths[0]) == 0]
        dist.broadcast_object_list(connected, group=group, group_src=1)
        if not connected[0]:
            return None
        line = end.accept()[0] if own == 0 else end.dup()
    return _Pair(line, own, clock)
