"""CUDA graphs of a micro-batch's passes, for steps in which the host would be the slower side.

Each shape of micro-batch goes through three stages. When it first comes, it is captured. When it comes again in a
later step, with other rows and other dropout, its graph is compared with the plain passes. From then on it is
replayed. If a capture fails or a comparison differs, all graphs are dropped, and the plain passes continue.

No collective is captured. A graph is cut wherever a bucket of gradients is complete, so the sums over replicas overlap
the last backward pass as they do without graphs. Captures and comparisons send nothing, so each rank makes its own.
"""

import inspect
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maskwork.distributed.cuda_graphs import Captured, Capturer
from maskwork.distributed.section_clock import SectionClock
from maskwork.engine.grad_buffer import BufferSync
from maskwork.models import ForwardContext
from maskwork.models.model import Output

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 64
"""Shapes that come after so many others take the plain passes."""
_ROOM = 1.25
"""The plain passes cannot use the graphs' memory. This multiple of it must stay free for them."""
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 2e-2
"""The kernels are the same, but those that add atomically round in another order each time."""


class _Unusable(Exception):
    """Why graphs cannot be used."""


@dataclass
class _Graph:
    ctx: ForwardContext
    """The micro-batch that was captured. A replay reads the next one from its buffer, and from its `given`."""
    captured: Captured[Output]
    made_in: int
    """The number of the step."""
    trusted: bool = False

    def replay(self, ctx: ForwardContext) -> Output:
        self.ctx.batch.buffer.copy_(ctx.batch.buffer)
        for name, tensor in self.ctx.given.items():
            tensor.copy_(ctx.given[name])
        total, terms, tensors = self.captured.replay()
        return Output(None if total is None else total.clone(), _cloned(terms), _cloned(tensors))


class GraphedPasses:
    """Gradient accumulation on a rank that has the whole model, by replaying graphs where it can."""

    def __init__(
        self, capturer: Capturer, forward: Callable[[ForwardContext], Output], sync: BufferSync, clock: SectionClock
    ) -> None:
        """`sync` must have been made on the capturer's stream: autograd keeps to that for a parameter's gradient."""
        self._capturer, self._forward, self._sync, self._clock = capturer, forward, sync, clock
        self._graphs: dict[Hashable, _Graph] = {}
        self._pool_bytes, self._learn = 0, True
        self.enabled = False
        self.problem: str | None = None
        """Why this rank has given up graphs for the rest of the job."""

    def begin_phase(self, enabled: bool) -> None:
        """The graphs hold the settings of the phase before, such as its rate of dropout."""
        self._graphs.clear()
        self._capturer.start_afresh()
        self._pool_bytes, self.enabled = 0, enabled and not self.problem

    def run(self, micro_batches: Sequence[ForwardContext], learn: bool) -> list[Output]:
        """Forward passes, and to `learn` backward ones. Then the gradients must be zero, as when a step begins."""
        self._learn, keys = learn, [_key_of(ctx, learn) for ctx in micro_batches]
        with self._capturer.on_stream():
            if self.enabled:
                self._prepare(dict(zip(keys, micro_batches, strict=True)))
            outputs = []
            for number, (key, ctx) in enumerate(zip(keys, micro_batches, strict=True), start=1):
                graph, last = self._graphs.get(key), number == len(micro_batches)
                self._clock.beat()
                with self._clock.timed_on_device():
                    outputs.append(
                        self._replay(graph, ctx, last) if graph and graph.trusted else self._plain(ctx, last)
                    )
        return outputs

    def _plain(self, ctx: ForwardContext, last: bool = False) -> Output:
        output = self._forward(ctx)
        if self._learn:
            assert output.total is not None
            self._sync.backward(output.total, last)
        return output.detached()

    def _replay(self, graph: _Graph, ctx: ForwardContext, last: bool = False) -> Output:
        self._sync.begin_backward(last and self._learn)
        return graph.replay(ctx)

    def _prepare(self, micro_batches: dict[Hashable, ForwardContext]) -> None:
        """Capture the new shapes, and compare those that have come again. It leaves the gradients zero."""
        try:
            for key, ctx in micro_batches.items():
                graph = self._graphs.get(key)
                if graph is None and key is not None and len(self._graphs) < _MOST_GRAPHS:
                    self._graphs[key] = self._capture(ctx)
                elif graph and not graph.trusted and graph.made_in != ctx.values.step:
                    self._compare(graph, ctx)
        except Exception as error:  # A user's layer may do anything that a capture forbids.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self.problem = cause if isinstance(error, _Unusable) else f"{type(error).__name__}: {cause}"
        else:
            return
        graph = None
        self.begin_phase(enabled=False)
        if self._learn:
            torch._foreach_zero_(self._sync.gradients)
        torch.cuda.empty_cache()

    def _capture(self, ctx: ForwardContext) -> _Graph:
        ctx = replace(ctx, given=_cloned(ctx.given))
        self._trial(self._plain(ctx))  # The warm-up.
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        captured = self._capturer.capture(lambda: self._plain(ctx))
        self._pool_bytes += torch.cuda.memory_reserved() - reserved
        if torch.cuda.mem_get_info()[0] < _ROOM * self._pool_bytes:
            raise _Unusable(f"they take {self._pool_bytes / 2**30:.1f} GiB, which leaves too little for a plain pass")
        return _Graph(ctx, captured, ctx.values.step)

    def _compare(self, graph: _Graph, ctx: ForwardContext) -> None:
        expected, found = self._trial(self._plain(ctx)), self._trial(self._replay(graph, ctx))
        if not all(values.isfinite().all() for values in expected.values()):
            return  # This step will be skipped. A later one decides.
        for name, values in expected.items():
            tolerance = _GRADIENT_TOLERANCE if name == "gradients" else _LOSS_TOLERANCE
            if not agree(found[name], values, tolerance):
                raise _Unusable(f"a replay differs from the plain passes in its {name}")
        if not any(each.trusted for each in self._graphs.values()):
            logger.info("CUDA graphs agree with the plain passes, and replace them from step %d.", ctx.values.step)
        graph.trusted = True

    def _trial(self, output: Output) -> dict[str, Tensor]:
        """The results of a pass that is not to count, and the norm of each gradient, which it sets to zero."""
        found = {f"losses of the term '{name}'": losses for name, losses in output.terms.items()}
        found |= {name: tensor.float() for name, tensor in output.tensors.items()}
        if self._learn:
            assert output.total is not None
            found |= {"loss": output.total, "gradients": torch.stack(torch._foreach_norm(self._sync.gradients))}
            torch._foreach_zero_(self._sync.gradients)
        self._clock.beat()
        return found


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """A value that is zero in theory, such as the gradient of a key's bias, is all rounding."""
    floor = 1e-3 * expected.abs().max()
    return bool(((found - expected).abs() <= tolerance * (expected.abs() + floor)).all())


def _cloned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _key_of(ctx: ForwardContext, learn: bool) -> Hashable:
    """All that a graph freezes of a micro-batch. None if it brings tensors or code of its own, and so has no graph.

    A readout that is a method is the same code in every step. A closure may hold other tensors each time.
    """
    if (ctx.readout and not inspect.ismethod(ctx.readout)) or ctx.inputs_embeds is not None:
        return None
    batch = ctx.batch
    sides = [(side.ids.shape, side.pattern) for side in (batch.inputs, batch.decoder) if side]
    given = [(name, tensor.shape, tensor.dtype) for name, tensor in ctx.given.items()]
    shapes = (len(batch.buffer), batch.targets.shape, *sides, *given)
    code = (learn, ctx.network, ctx.readout, id(ctx.probes))
    return shapes, code, batch.directions, ctx.training, ctx.dropout, ctx.values, ctx.memory
