"""Capturing device work as CUDA graphs, which launch it again at almost no cost to the host.

A capture runs the Python once and no kernel. A replay runs the kernels and no Python, with the addresses and the
numbers that they were given then. So captured work must not wait for the device, copy from the host, or call NCCL, and
whatever is to change must lie in a tensor that is overwritten in place.
"""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar, Generic, ParamSpec, TypeVar
from weakref import WeakSet

import torch

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Captured(Generic[Result]):
    """Captured work. `result` is valid after a replay, and until the next replay of any graph of its `Capturer`."""

    result: Result
    steps: list[Callable[[], object]]
    """Each graph's replay, and what `between_graphs` has put between them."""
    constants: list[object]

    def replay(self) -> Result:
        for step in self.steps:
            step()
        return self.result


class Capturer:
    """Captures work into graphs that share one pool of memory, and so must be replayed one at a time.

    Drop its graphs all together. With any graph, torch frees the cuBLAS workspace of the stream that captured it,
    which the others of that stream use too. So no two capturers have the same stream.
    """

    _living: ClassVar["WeakSet[Capturer]"] = WeakSet()
    _stream: torch.cuda.Stream

    def __init__(self, device: torch.device) -> None:
        taken = [each._stream for each in self._living]
        offered = [torch.cuda.Stream(device) for _ in range(len(taken) + 1)]  # torch hands out 32 streams in turn.
        self._device, self._stream = device, min(offered, key=taken.count)
        self._living.add(self)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Call it on dropping all graphs. A pool ends with its last graph, and cannot be used again."""
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Work on the stream that captures, in order with what comes before and after. The default stream cannot."""
        outer = torch.cuda.current_stream(self._device)
        if outer == self._stream:
            yield
            return
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    def capture(self, work: Callable[[], Result]) -> Captured[Result]:
        """Run `work` once `on_stream` beforehand: libraries set themselves up and Triton compiles at a first call."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # The pool cannot use what the allocator has cached.
        with self.on_stream(), _without_collection(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            recording = _Recording(self._pool)
            _current.recording = recording
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):  # CUDA reports the spoilt capture once more.
                    recording.end()
                raise
            finally:
                _current.recording = None
            recording.end()
        return Captured(result, recording.steps, [*recording.constants, self])


def between_graphs(action: Callable[[], object]) -> None:
    """Call `action`, such as a collective. In a capture, cut the graph here instead, and leave it to each replay."""
    if recording := _current.recording:
        recording.end()
        recording.steps.append(action)
        recording.begin()
    else:
        action()


def device_cache(maxsize: int) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`lru_cache` for tensors on a device. A graph that has read one keeps it, after the cache has let it go."""

    def decorate(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        cached: Callable[..., Result] = functools.lru_cache(maxsize)(make)

        @functools.wraps(make)
        def get(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
            result = cached(*arguments, **named)
            if _current.recording:
                _current.recording.constants.append(result)
            return result

        return get

    return decorate


class _Recording:
    """A capture that is under way."""

    def __init__(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        self.steps: list[Callable[[], object]] = []
        self.constants: list[object] = []
        self._pool = pool
        self.begin()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads still pin batches, write checkpoints and poll NCCL.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self) -> None:
        self._graph.capture_end()
        self.steps.append(self._graph.replay)


class _Current(threading.local):
    recording: _Recording | None = None


_current = _Current()


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector might destroy an old graph or an event, which would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
