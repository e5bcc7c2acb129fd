"""The other ranks, as one rank meets them in collectives on the host.

The three real ranks lie on one branch of the tree, and talk through pipes. A made-up rank has the same value as the one
that asks, but adds nothing to a sum; in a save it has a file of its own. Every message of the real rank is counted.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.checkpoint.format import Contents
from maskwork.distributed.collective import skipping_none
from maskwork.distributed.context import DistContext
from maskwork.distributed.gloo import GlooCollective, children, parent


class Peers:
    """Replaces torch's calls on the job's host group, for the life of this process."""

    def __init__(self, world: DistContext, up: Connection | None, down: Connection | None) -> None:
        self.world, self.up, self.down = world, up, down
        self.real_below = world.size - 1 if world.rank else world.size // 2
        self.bytes_moved, self.made_up_seconds = 0, 0.0
        self.contents_of: Callable[[int], Contents] = lambda rank: Contents()
        self._reducing: tuple[Any, Any] = None, None
        self._reduce, self._broadcast = GlooCollective.reduce, dist.broadcast
        self._all_gather = dist.all_gather
        self._exchange, dist.batch_isend_irecv = dist.batch_isend_irecv, self.exchange
        GlooCollective.reduce = lambda *arguments: self.reduce(*arguments)
        dist.send_object_list = lambda values, **_: self.send_value(*values)
        dist.recv_object_list = lambda values, group, group_src: values.__setitem__(0, self.receive_value(group_src))
        # The fake group copies a piece for each rank. On a cluster that is NCCL's work, and not the host's.
        self._gather_weights = dist.all_gather_into_tensor
        dist.all_gather_into_tensor = self.made_up()(self.gather_weights)
        dist.reduce_scatter_tensor = self.made_up()(dist.reduce_scatter_tensor)
        # torch's collectives of objects call those of tensors, by their names in its own module.
        for module in (dist, dist.distributed_c10d):
            vars(module).update(send=self.send, recv=self.recv, broadcast=self.broadcast, all_gather=self.all_gather)

    @contextmanager
    def made_up(self) -> Iterator[None]:
        """For the work of other ranks, which does not count as this one's."""
        started = time.thread_time()
        yield
        self.made_up_seconds += time.thread_time() - started

    def send(self, tensor: Tensor, *_: object, **options: Any) -> None:
        self.bytes_moved += tensor.nbytes
        self.up.send(tensor.numpy())

    def recv(self, tensor: Tensor, *_: object, group: object = None, group_src: int = 0) -> None:
        tensor.zero_()
        if group is self.world.host_group:
            self.bytes_moved += tensor.nbytes
            if self._leads_to_real(group_src):
                tensor.copy_(torch.from_numpy(self.down.recv()))

    def exchange(self, messages: list[dist.P2POp]) -> Any:
        """What another pipeline stage sends is zeros."""
        for message in messages:
            if message.op is dist.irecv:
                message.tensor.zero_()
        return self._exchange(messages)

    def broadcast(self, tensor: Tensor, *arguments: Any, group: object = None, **options: Any) -> Any:
        """gloo passes it down a binomial tree."""
        if group is not self.world.host_group:
            return self._broadcast(tensor, *arguments, group=group, **options)
        self.bytes_moved += tensor.nbytes * (bool(self.up) + len(children(self.world.rank, self.world.size)))
        if self.up:
            tensor.copy_(torch.from_numpy(self.up.recv()))
        if self.down:
            self.down.send(tensor.numpy())
        return None

    def all_gather(self, outputs: list[Tensor], tensor: Tensor, group: object = None, **options: Any) -> Any:
        """Pickled objects come as bytes. gloo passes each round a ring, so a rank receives all and sends all."""
        if tensor.dtype == torch.uint8:
            self.bytes_moved += 2 * (len(outputs) - 1) * (tensor.nbytes + 8)
        if group is self.world.host_group:
            self._meet()
        return self._all_gather(outputs, tensor, group=group, **options)

    def gather_weights(self, output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        """They are small. Copies of this rank's own share could all be ones, and overflow."""
        work = self._gather_weights(output_tensor, *arguments, **options)
        output_tensor.data.fill_(1e-3)
        return work

    def reduce(self, collective: GlooCollective, value: Any, combine: Any) -> Any:
        self._reducing = value, skipping_none(combine)
        return self._reduce(collective, value, combine)

    def send_value(self, value: object) -> None:
        data = pickle.dumps(value)
        self.bytes_moved += 8 + len(data)
        self.up.send_bytes(data)

    def receive_value(self, child: int) -> Any:
        with self.made_up():
            data = pickle.dumps(self._value_of_subtree(child))
        self.bytes_moved += 8 + len(data)
        return pickle.loads(data)

    def _meet(self) -> None:
        """Wait for the other real ranks."""
        if self.down:
            self.down.recv()
        if self.up:
            self.up.send(None)
            self.up.recv()
        if self.down:
            self.down.send(None)

    def _value_of_subtree(self, rank: int) -> Any:
        if rank == self.real_below:
            return pickle.loads(self.down.recv_bytes())
        value, combine = self._reducing
        value = self.contents_of(rank) if isinstance(value, Contents) else value
        for child in children(rank, self.world.size):
            value = combine(value, self._value_of_subtree(child))
        return value

    def _leads_to_real(self, child: int) -> bool:
        rank = self.real_below
        while rank > child:
            rank = parent(rank)
        return rank == child
