"""CUDA graphs: a capture notes each kernel with its numbers and its addresses, and a replay runs just those again.

As under CUDA, a capture leaves no values behind. Its ops do run, so that the later ones get shapes and valid indices,
but what they wrote outside the graph's pool is put back, and the floats that they made become NaN.

A graph holds no tensor. Memory from outside the pool that is freed before a replay is a fault. A later capture may
have been given the memory that an earlier one had freed, so a replay spoils the results of its pool's later graphs.
"""

from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_cuda import ops, report
from tests.simulated_cuda.memory import memory_of, touch
from tests.simulated_cuda.streams import current, default_stream


class Pool:
    def __init__(self):
        self.graphs = []
        self.blocks = {}
        """By storage that a capture has allocated: its bytes."""
        self.spare = {}
        """What stands in for those that have since been freed."""


class Address:
    """Where a tensor was at the capture."""

    def __init__(self, tensor):
        self.storage, self.dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def held(self):
        """The tensor, if anything still holds its memory."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        return None if storage is None else self._on(storage)

    def tensor(self, pool, site):
        if (tensor := self.held()) is not None:
            return tensor
        if self.storage not in pool.blocks:
            raise report.fault(f"a graph uses memory that has been freed since its capture at {site}")
        if self.storage not in pool.spare:
            pool.spare[self.storage] = torch.UntypedStorage(pool.blocks[self.storage])
        return self._on(pool.spare[self.storage])

    def _on(self, storage):
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class Kernel(NamedTuple):
    name: str
    site: str
    run: object
    arguments: tuple
    made: list
    """For each tensor that `run` returns, its address if it is a new one."""
    written: list


class CUDAGraph:
    is_dry = False

    def __init__(self, keep_graph=False):
        self._kernels, self._floats, self._overwritten = [], [], []
        self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current.stream is default_stream or current.stream.capture:
            raise report.fault(f"a capture on the default stream, or within another, at {report.call_site()}")
        self._pool = pool or Pool()
        self._pool.graphs.append(self)
        current.stream.capture = self

    def capture_end(self):
        current.stream.capture = None
        with ops.unobserved():
            for tensor, values in reversed(self._overwritten):
                _without_repeats(tensor).copy_(values)
            self._overwritten = []
            self._spoil()

    def replay(self):
        report.count("launches", "graph")
        current.stream.tick()
        with ops.unobserved(), torch.no_grad():
            for later in self._pool.graphs[self._pool.graphs.index(self) + 1 :]:
                later._spoil()
            for kernel in self._kernels:
                report.count("replayed", kernel.name)
                if not self.is_dry:
                    self._run(kernel)

    def will_write(self, tensors):
        """Before a captured kernel runs."""
        with ops.unobserved():
            for tensor in () if self.is_dry else tensors:
                if StorageWeakRef(tensor.untyped_storage()) not in self._pool.blocks:
                    self._overwritten.append((tensor.data, _without_repeats(tensor.data).clone()))

    def allocated(self, tensors):
        for tensor in tensors:
            self._pool.blocks[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            if tensor.is_floating_point() and not self.is_dry:
                self._floats.append(Address(tensor))

    def add(self, name, run, args, kwargs, written, results=(), made=()):
        """After a captured kernel has run."""
        site = report.call_site()

        def frozen(tensor):
            if memory_of(tensor):
                return Address(tensor)
            if tensor.dim():
                raise report.fault(f"a graph would read host memory that is not pinned, at {site}")
            with ops.unobserved():
                return tensor.clone()  # CUDA takes a scalar on the host by value.

        addresses = [Address(x) if any(x is new for new in made) else None for x in results]
        arguments = tree_map_only(torch.Tensor, frozen, (args, kwargs))
        self._kernels.append(Kernel(name, site, run, arguments, addresses, list(map(Address, written))))

    def _run(self, kernel):
        def tensor_at(address):
            return address.tensor(self._pool, kernel.site)

        args, kwargs = tree_map_only(Address, tensor_at, kernel.arguments)
        results = ops.tensors_in([kernel.run(*args, **kwargs)])
        for address, values in zip(kernel.made, results, strict=False):
            if address:
                tensor_at(address).copy_(values)
        for tensor in ops.tensors_in(tree_leaves((args, kwargs))):
            touch(tensor, current.stream, False, kernel.site)
        for tensor in map(tensor_at, kernel.written):
            touch(tensor, current.stream, True, kernel.site)

    def _spoil(self):
        for tensor in (address.held() for address in self._floats):
            if tensor is not None:
                tensor.fill_(torch.nan)


def _without_repeats(tensor):
    """An expanded tensor cannot be written to."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def install(is_dry):
    CUDAGraph.is_dry = is_dry
    get_gradient_edge = torch.autograd.graph.get_gradient_edge

    def noting_the_stream(tensor):
        """The node that accumulates a parameter's gradient always runs on the stream on which it was made."""
        edge, made_on = get_gradient_edge(tensor), current.stream

        def check(_):
            if current.stream.capture and current.stream is not made_on:
                site = report.call_site()
                raise report.fault(f"a captured backward pass would accumulate gradients on another stream, at {site}")

        edge.node.register_prehook(check)
        return edge

    torch.autograd.graph.get_gradient_edge = noting_the_stream
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph_pool_handle=Pool,
        is_current_stream_capturing=lambda: current.stream.capture is not None,
    )
