"""`Step`: the networks and loss terms of a run, and the passes that one global batch takes through them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from maskwork.batch import Batch
from maskwork.collation import Totals
from maskwork.config import Config, ModelConfig, Section
from maskwork.errors import UserError
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import ForwardContext, Model, get_model_spec
from maskwork.models.forward_context import MAIN, Probe, Readout
from maskwork.models.layers.base import Layer
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.heads import LanguageHead
from maskwork.models.losses import LossTerm
from maskwork.models.memory import RecurrentMemory
from maskwork.models.model import READOUT, Network, Output
from maskwork.models.step_values import StepValues
from maskwork.steps.hidden_states import HiddenStateLoss

_NO_PROBES: dict[Layer, list[Probe]] = {}


class Engine(Protocol):
    """Runs micro-batches through this rank's share of the networks. Each gives one `Output`, on every stage."""

    @property
    def model(self) -> Model:
        """This rank's layers of the main network."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def tp(self) -> TensorParallel: ...

    @property
    def cp(self) -> ContextParallel: ...

    def forward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        """Without gradients."""

    def forward_backward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        """Gradient accumulation over all of a step's micro-batches. A step calls it once."""

    def gather_rows(self, tensor: Tensor) -> Tensor:
        """Every replica's tensor of this shape, joined in the order of their rows. All ranks of a stage call it."""

    def sum_over_replicas(self, tensor: Tensor) -> Tensor:
        """The sum of every replica's tensor, in place. All ranks of a stage call it."""

    def from_last_stage(self, tensor: Tensor) -> Tensor:
        """Overwrites the tensor with the last stage's. All ranks call it."""


@dataclass(frozen=True)
class LocalEngine:
    """The engine of one whole model in plain torch, which leaves the gradients in `grad`."""

    model: Model
    device: torch.device
    dtype: torch.dtype
    tp: TensorParallel = field(default_factory=TensorParallel)
    cp: ContextParallel = field(default_factory=ContextParallel)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        return list(map(self.model, micro_batches))

    def forward_backward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        outputs = []
        for ctx in micro_batches:
            output = self.model(ctx)
            output.total.backward()
            outputs.append(output.detached())
        return outputs

    def gather_rows(self, tensor: Tensor) -> Tensor:
        return tensor

    sum_over_replicas = from_last_stage = gather_rows


class Step:
    """The plain step, which trains one model on its own layers' loss terms, and the base of every other.

    A subclass overrides `declare_terms`, `declare_networks` or `run`. It serves every layout, and validation too.
    """

    Settings: ClassVar[type[Section]] = Section
    """Its keys in the section `step`."""

    def __init__(self, model: Model, settings: Any = None) -> None:
        """`model` is the whole main network, whose parameters need have no memory yet."""
        self.model = model
        self.settings: Any = self.Settings() if settings is None else settings
        self._seed, self._dropout = 0, 0.0
        self._values = StepValues()

    @classmethod
    def check(cls, phases: Sequence[Config]) -> None:
        """Raise `UserError` if it cannot train a run with these phases. Nothing has been read or built yet."""

    def declare_networks(self) -> dict[str, Network]:
        """The run's model, and any that `network` builds."""
        return {MAIN: Network(self.model, trained=True)}

    def origins(self) -> dict[str, str]:
        """By network, the saved model that it starts from, as in `model.init_from`. Others start from the seed."""
        return {}

    def declare_terms(self) -> list[LossTerm]:
        """Of two terms with one name the later counts, so a step can give a layer's term another weight."""
        return [term for model, trained in self.networks.values() if trained for term in model.loss_terms]

    def run(self, engine: Engine, micro_batches: Sequence[ForwardContext], learn: bool) -> list[Output]:
        """The passes of this rank's rows. The outputs are those of the micro-batches in turn, once or several times.

        What needs a pass beforehand takes it with `read_ahead`, and hands the results on in the contexts' `given`.
        """
        return engine.forward_backward(micro_batches) if learn else engine.forward(micro_batches)

    def read_ahead(
        self,
        engine: Engine,
        micro_batches: Sequence[ForwardContext],
        readout: Readout,
        network: str = MAIN,
        empty: Callable[[ForwardContext], Tensor] | None = None,
    ) -> list[Tensor]:
        """A pass without gradients before the step's own: what `readout` gives for each micro-batch.

        A trained network has the dropout that its later pass will have, and a frozen one none. Only the last stage
        gets the results, and the others an empty list. With `empty`, which makes room for a result, all stages do.
        """
        changes: dict[str, Any] = {} if self.networks[network].trained else {"dropout": 0.0}
        ahead = [replace(ctx, network=network, readout=readout, probes=_NO_PROBES, **changes) for ctx in micro_batches]
        results = [output.tensors[READOUT] for output in engine.forward(ahead) if output.tensors]
        if empty is None:
            return results
        results = results or list(map(empty, micro_batches))
        joined = engine.from_last_stage(torch.cat([result.flatten() for result in results]))
        parts = joined.split([result.numel() for result in results])
        return [part.view(result.shape) for part, result in zip(parts, results, strict=True)]

    def network(self, name: str, config: ModelConfig, trained: bool) -> Network:
        """Another network, whose tensors are stored with the model's, under names that begin with `name`."""
        params = self.model.params
        return Network(Model(config, get_model_spec(config.family).layers(params / name, config), params), trained)

    def reads_ahead(self) -> Container[str]:
        """The networks that `run` gives to `read_ahead`, for the estimate of time. By default the frozen ones."""
        return [name for name, network in self.networks.items() if not network.trained]

    def waiting(self, work: Workload) -> float:
        """The elements that `read_ahead` leaves on the last stage for each row, for the estimate of memory."""
        return 0

    def flops(self, counts: Totals, rows: int) -> float:
        """The useful arithmetic of a global batch of `rows`. Padding, and scores between documents, do not count."""
        tokens, targets, scores = (float(counts[name].sum()) for name in ("text", "predictions", "document_scores"))
        length = max(1, round(tokens / rows))
        work = Workload(length, max(1, round(targets / rows)), visible_share=scores / max(1, tokens) / length)
        # A backward pass costs two forward passes.
        return rows * sum(
            (3 if trained else 1) * layer.cost(work).flops
            for model, trained in self.networks.values()
            for layer in model.layers
        )

    @cached_property
    def networks(self) -> dict[str, Network]:
        return self.declare_networks()

    @cached_property
    def terms(self) -> dict[str, LossTerm]:
        terms = {term.name: term for term in self.declare_terms()}
        if "hidden" in terms:
            raise UserError("A loss term cannot be called 'hidden', which names the loss on hidden text.")
        return terms

    @cached_property
    def probes(self) -> dict[Layer, list[Probe]]:
        probes: dict[Layer, list[Probe]] = {}
        for term in self.terms.values():
            if isinstance(term, HiddenStateLoss):
                part, probe = term.probe(self.model)
                probes.setdefault(part, []).append(probe)
        return probes

    def begin_phase(self, config: Config) -> None:
        """Compute with these settings from now on."""
        self._seed, self._dropout = config.seed, config.model.dropout
        for model, _ in self.networks.values():
            if isinstance(head := model.head, LanguageHead):
                head.label_smoothing, head.z_loss = config.optimizer.label_smoothing, config.optimizer.z_loss

    def recall(self, tallies: Mapping[str, Sequence[int]]) -> None:
        """Give the layers of the next micro-batches these sums of their tallies."""
        self._values.tallies = tallies

    def micro_batches(
        self,
        engine: Engine,
        batches: Iterable[Batch],
        counts: Totals,
        memory: RecurrentMemory | None = None,
        number: int | None = None,
    ) -> list[ForwardContext]:
        """The forward contexts for training step `number`, or for validation if that is None.

        `counts` are of the whole global batch. The contexts of the call before must not be run again.
        """
        training = number is not None
        divisors = {name: term.divisor(counts[term.per].sum()) for name, term in self.terms.items()}
        self._values.refill(self._seed, number or 0, divisors)
        dropout = self._dropout if training else 0.0
        return [
            ForwardContext(batch, engine.tp, training, dropout, self._values, memory, probes=self.probes, cp=engine.cp)
            for batch in batches
        ]
