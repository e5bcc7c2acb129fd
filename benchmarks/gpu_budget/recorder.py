"""What the host asks of the simulated device, in order: each kernel with its FLOPs and bytes, and each wait."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import T5RelativeBias, Visibility, XLNetRelativeBias
from maskwork.ops.triton import launching
from maskwork.ops.triton.attention.launches import TritonAttention
from tests.simulated_cuda import ops as device
from tests.simulated_cuda import report
from tests.simulated_cuda.graphs import CUDAGraph
from tests.simulated_cuda.streams import current

_SAMPLED_ROWS = 32
_SKIP_UNSEEN_TILES = ("forward", "backward_queries", "backward_keys")


@dataclass
class Kernel:
    name: str
    bytes: int
    flops: int = 0
    """Of a matrix product."""
    fp8_scales: Literal["blocks", "rows"] | None = None
    lanes: float = 1
    """The share of an activation's threads that have an element."""
    attention: "Tiles | None" = None


@dataclass(frozen=True)
class Tiles:
    """The scores that an attention kernel computes: those of each tile in which any query sees any key."""

    scheme: str
    """One of `attention_instructions.SCHEMES`."""
    phase: str
    head_size: int
    full: float
    masked: float


@dataclass(frozen=True)
class Replay:
    """One launch of a CUDA graph."""

    kernels: list[Kernel]


@dataclass(frozen=True)
class HostWait:
    """The host waits until the device has done all that it was given."""


@dataclass(frozen=True)
class RowsMade:
    """A thread of the rank makes the step's rows, and holds the GIL meanwhile."""

    tokens: int


Event = Kernel | Replay | HostWait | RowsMade


@dataclass
class Recorder:
    events: list[Event] = field(default_factory=list)
    _graphs: dict[CUDAGraph, list[Kernel]] = field(default_factory=lambda: defaultdict(list))
    _attending: tuple[str, Tensor, Tensor, Any] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        watchers = [
            (device, "launch", self._torch_op),
            (launching, "launch", self._triton_kernel),
            (report, "count", self._count),
            (TritonAttention, "attention_forward", lambda _, q, k, v, scoring: self._attend("forward", q, k, scoring)),
            (TritonAttention, "attention_backward", lambda *given: self._attend("backward", *given[-4:-2], given[-1])),
            (CUDAGraph, "add", self._captured_op),
            (CUDAGraph, "replay", lambda graph: self.events.append(Replay(self._graphs[graph]))),
        ]
        with ExitStack() as patches:
            for owner, name, watcher in watchers:
                patches.enter_context(mock.patch.object(owner, name, _after(watcher, getattr(owner, name))))
            yield

    def _torch_op(self, name: str, read: list[Tensor], written: list[Tensor]) -> None:
        if name.startswith("triton "):
            return
        kernel = Kernel(name, _bytes(read) + _bytes(written))
        if name in _PRODUCTS:
            left = read[_PRODUCTS[name]]
            kernel.flops = 2 * written[0].numel() * left.shape[-1]
        if name == "_scaled_mm_v2":
            _, right, _, scales = read
            kernel.fp8_scales = "rows" if 128 * scales.numel() >= right.numel() else "blocks"
        self._add(kernel)

    def _captured_op(
        self, _: CUDAGraph, name: str, run: Any, args: Any, kwargs: Any, written: Any, results: Any = (), made: Any = ()
    ) -> None:
        self._torch_op(name, device.tensors_in([*args, *kwargs.values()]), [*made, *written])

    def _triton_kernel(self, function: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        kernel = Kernel(function.__name__, _bytes(device.tensors_in(arguments.values())))
        if kernel.name == "activation":
            channels, block = arguments["channels"], arguments["BLOCK"]
            kernel.lanes = channels / (math.ceil(channels / block) * block)
        if "BLOCK_M" in arguments:
            block = (arguments["BLOCK_M"], arguments["BLOCK_N"]) if kernel.name in _SKIP_UNSEEN_TILES else None
            kernel.attention = _tiles(*self._attending, block)
        self._add(kernel)

    def _add(self, kernel: Kernel) -> None:
        (self._graphs[graph] if (graph := current.stream.capture) else self.events).append(kernel)

    def _attend(self, phase: str, q: Tensor, k: Tensor, scoring: Any) -> None:
        self._attending = phase, q, k, scoring

    def _count(self, what: str, *_: object) -> None:
        if what == "host_waits":
            self.events.append(HostWait())


_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm_v2": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
"""Which of a product's arguments is its left factor."""


def _after(watcher: Any, function: Any) -> Any:
    def watched(*arguments: Any, **named: Any) -> Any:
        watcher(*arguments, **named)
        return function(*arguments, **named)

    return watched


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Views that overlap count once, and so does a dimension that is broadcast."""
    by_storage = defaultdict(list)
    for x in tensors:
        if x.numel():
            steps = list(zip(x.shape, x.stride(), strict=True))
            start, size = x.storage_offset() * x.itemsize, math.prod(n for n, stride in steps if stride) * x.itemsize
            stop = start + (1 + sum((n - 1) * stride for n, stride in steps)) * x.itemsize
            by_storage[id(x.untyped_storage())].append((start, stop, size))
    spans = (zip(*views, strict=True) for views in by_storage.values())
    return sum(min(sum(sizes), max(stops) - min(starts)) for starts, stops, sizes in spans)


def _tiles(phase: str, q: Tensor, k: Tensor, scoring: Any, block: tuple[int, int] | None) -> Tiles:
    """Without the queries and keys of a `block`, all scores count."""
    visibility, (rows, queries, heads, size), scheme = scoring.visibility, q.shape, _scheme(q, k, scoring)
    if block is None:
        return Tiles(scheme, phase, size, full=0, masked=rows * heads * queries * k.shape[1])
    if (name := ("tiles", block)) not in visibility.derived:
        with device.unobserved():
            visibility.derived[name] = _tiles_in_a_row(visibility, *block)
    return Tiles(scheme, phase, size, *(tiles * math.prod(block) * rows * heads for tiles in visibility.derived[name]))


def _scheme(q: Tensor, k: Tensor, scoring: Any) -> str:
    if scoring.terms:
        return {T5RelativeBias: "t5", XLNetRelativeBias: "xlnet"}[type(scoring.terms)]
    if scoring.drop:
        return "bert" if scoring.biased else "plain"
    if scoring.visibility.window:
        return "window"
    return "grouped" if k.shape[2] < q.shape[2] else "global" if scoring.rotations else "gpt"


def _tiles_in_a_row(visibility: Visibility, queries: int, keys: int) -> tuple[float, float]:
    """The mean numbers of tiles that are wholly seen, and partly."""
    full, partial, rows = 0, 0, len(visibility.query_rank)
    sampled = range(0, rows, max(1, rows // _SAMPLED_ROWS))
    for row in sampled:
        seen = _row_of(visibility, row).dense()[0]
        seen = torch.nn.functional.pad(seen, (0, -seen.shape[1] % keys, 0, -len(seen) % queries))
        counts = seen.view(-1, queries, seen.shape[1] // keys, keys).sum((1, 3), dtype=torch.int32)
        full += int((counts == queries * keys).sum())
        partial += int(((counts > 0) & (counts < queries * keys)).sum())
    return full / len(sampled), partial / len(sampled)


def _row_of(value: Any, row: int) -> Any:
    if is_dataclass(value):
        return replace(value, **{each.name: _row_of(getattr(value, each.name), row) for each in fields(value)})
    return value[row : row + 1] if isinstance(value, Tensor) else value
