"""`Runner`: from examples to what a model's head makes of them, in one process or on any layout of a run."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork.batch import Example
from maskwork.collation import collate
from maskwork.config import FAMILIES
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.inference.passes import Examples, Pass, Placement, assemble, fill_passes
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import ForwardContext, Model, get_model_spec
from maskwork.models.forward_context import Readout
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead, SpanHead, predictions
from maskwork.models.losses import TARGET
from maskwork.models.model import READOUT
from maskwork.monitoring.progress import ProgressDisplay
from maskwork.steps.step import Engine, LocalEngine

logger = logging.getLogger(__name__)

Job = TypeVar("Job", bound=Sized)
Result = TypeVar("Result")
Compute = Callable[[list[ForwardContext]], list[Tensor]]
"""Gives a tensor for each pass; or none, on a pipeline stage without the head."""

_TOKENS_IN_A_PASS = {"cpu": 2048, "cuda": 16384}
_PASSES_PER_STAGE = 4
"""In one filling of a pipeline."""


@dataclass
class DecodingGraphs:
    """Whether decoding on a GPU replays its step as a CUDA graph. It does once a trial has agreed with plain steps."""

    setting: Literal["auto", "on", "off"] = "auto"
    record: Callable[[Mapping[str, str]], None] = lambda reasons: None
    """Tells a run's status why they are not used."""
    tried: bool = False

    def give_up(self, reason: str) -> None:
        if self.setting == "on":
            raise UserError(f"train.graphs is on, but decoding under a CUDA graph {reason}. Set train.graphs=auto.")
        logger.warning("Decoding under a CUDA graph %s. It runs without one, more slowly.", reason)
        self.setting = "off"
        self.record({"decoding graphs": reason})


@dataclass(frozen=True)
class Runner:
    """Runs examples through an engine: a whole model in plain torch, or a run's own under its layout.

    All ranks call a method together, with the same examples. The replicas share the passes, and every rank gets
    every result. Context peers hold the same weights, so here each is a replica, with whole rows.
    """

    engine: Engine
    packs: bool
    """Whether several examples may share a row. See `can_pack`."""
    tokens: int
    """In one pass."""
    rows: int | None = None
    """The most examples in one pass."""
    mesh: Mesh = field(default_factory=Mesh)
    collective: Collective = field(default_factory=Collective)
    """All ranks of the mesh."""
    whole: bool = True
    """Whether each replica has all of the weights at hand, and so can run without the others or the engine."""
    activity: str | None = None
    """The title under which long work shows its progress. Without one it shows none."""
    graphs: DecodingGraphs = field(default_factory=DecodingGraphs)

    @classmethod
    def of(cls, model: Model, device: torch.device, collective: Collective | None = None, **options: Any) -> Self:
        """For a whole model, of which each rank of `collective` has a copy."""
        engine, collective = LocalEngine(model, device, next(model.parameters()).dtype), collective or Collective()
        mesh = Mesh({"data": collective.size}, collective.rank)
        return cls(engine, can_pack(model), _TOKENS_IN_A_PASS[device.type], mesh=mesh, collective=collective, **options)

    @property
    def model(self) -> Model:
        return self.engine.model

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def predictions(
        self,
        examples: Sequence[Example] | Examples,
        read: Callable[[int, Tensor], Result],
        readout: Readout = predictions,
    ) -> list[Result]:
        """What `read` makes of each example's number and outputs, which are a view of a tensor on the host.

        The outputs are [targets, vocabulary or classes], or from a head that finds spans [2 or more, tokens].
        Another `readout` gives other outputs for the targets.
        """
        finds_spans = self.model.config.head.startswith("qa")

        def compute(passes: list[ForwardContext]) -> list[Tensor]:
            outputs = self.engine.forward([replace(ctx, readout=readout) for ctx in passes])
            return [output.tensors[READOUT] for output in outputs if self.model.head]

        def own(values: Tensor, at: Placement) -> Result:
            return read(at.number, values[at.row, :, at.tokens] if finds_spans else values[at.row, at.targets])

        return self._map(Examples.of(examples), compute, own)

    def losses(self, examples: Sequence[Example] | Examples) -> NDArray[np.float64]:
        """Each example's cross-entropy, summed over its targets."""

        def compute(passes: list[ForwardContext]) -> list[Tensor]:
            return [output.terms[TARGET.name] for output in self.engine.forward(passes) if self.model.head]

        sums = self._map(Examples.of(examples), compute, lambda values, at: float(values[at.row, at.targets].sum()))
        return np.array(sums)

    def stream(self, examples: Examples, compute: Compute) -> Iterator[tuple[Tensor, Placement]]:
        """This replica's examples, each with the tensor of its pass on the host, in fp32.

        The host waits for the device once for each pass, and only when it has made the next one's batch.
        """
        replicas, stages = self.mesh.gradients, self.mesh.pipeline.size
        tokens = (
            min(self.tokens, math.ceil(sum(examples.lengths) / replicas.size)) if replicas.size > 1 else self.tokens
        )
        passes = fill_passes(examples.lengths, tokens, self.rows, self.packs)
        own = passes[replicas.index :: replicas.size]
        # ZeRO-3's replicas gather weights together, so each runs equally many passes. A repeat changes no result.
        own += [] if self.whole else passes[-1:] * (math.ceil(len(passes) / replicas.size) - len(own))
        at_once = _PASSES_PER_STAGE * stages if stages > 1 else 1
        running, overflowed = list[tuple[Tensor, list[Placement]]](), False
        with self._progress([sum(map(len, rows)) for rows in own]) as progress:
            for start in range(0, len(own) + at_once, at_once):
                due = [self._prepared(rows, examples) for rows in own[start : start + at_once]]
                while running:
                    values, placements = running.pop()
                    values = values.cpu().float()
                    overflowed |= bool(values.isnan().any())
                    if not overflowed:
                        yield from ((values, placement) for placement in placements)
                    progress.advance(len(placements))
                if overflowed and self.whole and self.mesh.tensor.size == 1:  # Otherwise others wait for this rank.
                    break
                if due:
                    with torch.no_grad(), as_current(self.device):
                        outputs = compute([ctx for ctx, _ in due])
                    running = list(zip(outputs, (placements for _, placements in due), strict=False))
        if overflowed:
            self.refuse_nan()

    def share(self, jobs: Sequence[Job], work: Callable[["Runner", Job], dict[int, Result]]) -> dict[int, Result]:
        """The results of jobs that take many passes each. Whole replicas share the jobs; others all do each one."""
        alone = replace(self, mesh=Mesh({"tensor": self.mesh.tensor.size}), collective=Collective(), activity=None)
        runner = alone if self.whole else replace(self, activity=None)

        def results(own: Sequence[Job]) -> dict[int, Result]:
            found = dict[int, Result]()
            with self._progress(list(map(len, own))) as progress, as_current(self.device):
                for job in own:
                    found |= work(runner, job)
                    progress.advance(len(job))
            return found

        if not self.whole:
            return results(jobs)
        return self._gathered(lambda: results(jobs[self.mesh.gradients.index :: self.mesh.gradients.size]))

    def context(self, rows: Sequence[Example], **options: Any) -> ForwardContext:
        """One pass over these rows, padded. `options` are fields of `ForwardContext`."""
        return ForwardContext(collate(rows, 0, self.device), self.engine.tp, **options)

    @torch.no_grad()
    def __call__(self, rows: Sequence[Example]) -> Tensor:
        """What the head of a whole model predicts in one pass over these rows, on the device and unchecked."""
        return self.model.predict(self.context(rows)).float()

    def refuse_nan(self) -> NoReturn:
        """From NaN, a search or an argmax would still make an answer."""
        raise UserError(
            f"The model computes NaN in {self.engine.dtype}: its values overflow. "
            "Use a wider precision (train.precision, or --precision), or an earlier checkpoint."
        )

    def _progress(self, parts: Sequence[int]) -> AbstractContextManager[ProgressDisplay]:
        """Work of one part has no progress to show, and neither has a process whose log is off."""
        shown = bool(self.activity) and len(parts) > 1 and logger.isEnabledFor(logging.INFO)
        return closing(ProgressDisplay(self.activity or "", sum(parts), shown=shown))

    def _prepared(self, rows: Pass, examples: Examples) -> tuple[ForwardContext, list[Placement]]:
        made, placements = assemble(rows, examples.make)
        return self.context(made), placements

    def _map(self, examples: Examples, compute: Compute, read: Callable[[Tensor, Placement], Result]) -> list[Result]:
        results = self._gathered(lambda: {at.number: read(values, at) for values, at in self.stream(examples, compute)})
        return [results[number] for number in range(len(examples.lengths))]

    def _gathered(self, work: Callable[[], dict[int, Result]]) -> dict[int, Result]:
        """All ranks' results. Tensor peers have the same ones, and only the first sends them."""

        def own() -> dict[int, Result]:
            results = work()
            return {} if self.mesh.tensor.index else results

        return {number: result for share in self.collective.all_gather_result(own) for number, result in share.items()}


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever its tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def can_pack(model: Model) -> bool:
    """Whether a whole model is known to keep a row's documents apart.

    A recurrent one does not, nor does a head that pools over its row. A user's own layers may do either.
    """
    family, head = model.config.family, model.head
    apart = type(head) is Head or isinstance(head, LanguageHead | ClassifierHead | SpanHead)
    return apart and family in FAMILIES and not get_model_spec(family).recurrent
