"""Where each storage is, and the races on it.

Two accesses race if they overlap, one of them writes, and nothing orders them.

Freed memory follows the rule of torch's caching allocator. A block returns at once to the pool of the stream on which
it was allocated, whatever is still queued on it, and only allocations on that stream draw from the pool. The allocator
waits only for the streams named by `record_stream`, and so for what those have waited for. Which block an allocation
gets depends on sizes that a tiny model does not have, so we take the worst case: a new block inherits the unfinished
accesses of all its pool's blocks.

Freeing memory that another stream uses is therefore no fault in itself. ZeRO-1 and 2 do so at every step: they
allocate `grads_in_partition` on their reduction stream, and free it while reads of it are still queued on the
compute stream. That is safe because they allocate on the reduction stream only after `average_tensor` has made it wait
for the compute stream, which this rule checks in every run.
"""

from collections import defaultdict
from typing import NamedTuple

from tests.simulated_cuda import report
from tests.simulated_cuda.streams import current, host_clock


class Access(NamedTuple):
    tick: int
    site: str


class Span(NamedTuple):
    start: int
    stop: int
    written: bool


class Usage:
    """The bytes of device memory that tensors hold."""

    now = 0
    peak = 0


usage = Usage()
_pools = defaultdict(dict)
"""For each stream, the last access by each stream to any block that was freed into its pool."""


class Memory:
    """The note on a storage that is on a GPU or pinned. Ordinary host memory has none.

    It sits on the storage so that views, `.data = ...` and autograd all keep it.
    """

    def __init__(self, gpu, size, guessed=False):
        self.gpu = gpu
        """The index of the GPU, or None on the host."""
        self.guessed = guessed
        """C++ code made it "on the same device" as a tensor that we cannot see. Its first use settles the place."""
        self.size = 0 if gpu is None else size
        self.pool = None if gpu is None else _pools[current.stream]
        self.inherited = dict(self.pool or {})
        self.recorded_streams = set()
        self.accesses = {}
        self.last_access = {}
        self.usage = usage
        usage.now += self.size
        usage.peak = max(usage.peak, usage.now)

    def __del__(self):
        self.usage.now -= self.size
        if self.pool is None:  # The allocator of pinned memory waits for every copy.
            return
        for stream, access in self.last_access.items():
            if not any(recorded.clock.covers(stream, access.tick) for recorded in self.recorded_streams):
                self.pool[stream] = max(access, self.pool.get(stream, access))

    def access(self, tensor, stream, written, site):
        """Check and note an access by the latest launch on `stream`, or by the host if that is None."""
        is_ordered = host_clock.covers if stream is None else stream.follows
        for other, access in self.inherited.items():
            if other is not stream and not is_ordered(other, access.tick):
                report.fault(f"memory that was freed while in use at {access.site} is reused at {site}")
        start, stop = _bytes_spanned(tensor)
        for other, last in list(self.last_access.items()):
            if other is stream or is_ordered(other, last.tick):
                continue
            for span, access in list(self.accesses[other].items()):
                conflicts = (written or span.written) and span.start < stop and start < span.stop
                if conflicts and not is_ordered(other, access.tick):
                    report.fault(f"a race between {access.site} and {site}")
        if stream is not None:
            access = Access(stream.clock[stream], site)
            self.accesses.setdefault(stream, {})[Span(start, stop, written)] = access
            self.last_access[stream] = access


def memory_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated", None)


def gpu_of(tensor):
    memory = memory_of(tensor)
    return memory.gpu if memory else None


def is_pinned(tensor, device=None):
    memory = memory_of(tensor)
    return memory is not None and memory.gpu is None and not memory.guessed


def place(tensor, gpu, pinned=False, guessed=False):
    """Say where a new tensor's storage is."""
    storage = tensor.untyped_storage()
    is_ordinary = gpu is None and not pinned and not guessed
    storage.simulated = None if is_ordinary else Memory(gpu, storage.nbytes(), guessed)


def touch(tensor, stream, written, site):
    memory = memory_of(tensor)
    if memory and tensor.numel():
        memory.access(tensor, stream, written, site)


def _bytes_spanned(tensor):
    start = tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
