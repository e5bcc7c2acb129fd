"""The ordered list of layers, and the ways to run it."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskwork.batch import TokenBatch
from maskwork.config import ModelConfig
from maskwork.config.training import Recompute
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.recomputation import dropping_cheap_tensors
from maskwork.models.forward_context import INPUT_IDS, ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.heads import Head
from maskwork.models.losses import Loss, LossTerm
from maskwork.models.memory import RecurrentMemory
from maskwork.ops.matmul import UnreadProduct

READOUT = "readout"
"""The name of a `Readout`'s result among the last stage's tensors."""


class Output(NamedTuple):
    """What a model, or one pipeline stage of it, makes of a micro-batch."""

    total: Tensor | None
    """This rank's part of the step's loss; None if none of its layers has a loss."""
    terms: dict[str, Tensor]
    """As in `Loss`. The mean over context peers counts, so that all may give a head's losses whole."""
    tensors: dict[str, Tensor]
    """The states for the next stage, by their names in `States`; or from the last stage a `READOUT`, if any."""

    def detached(self) -> "Output":
        total = None if self.total is None else self.total.detach()
        return Output(total, self.terms, {name: tensor.detach() for name, tensor in self.tensors.items()})


class Model(nn.Module):
    """All the layers, or one pipeline stage of them."""

    def __init__(self, config: ModelConfig, layers: list[Layer], params: ParamStore) -> None:
        super().__init__()
        self.config, self.layers, self.params = config, layers, params
        self.registered = nn.ModuleList(layers)

    def reconfigure(self, config: ModelConfig) -> None:
        """Take the settings of another phase of the run. No parameter changes."""
        self.config = config
        for layer in self.layers:
            layer.reconfigure(config)

    def parts(self) -> list[Layer]:
        """The pieces between which a pipeline may be split."""
        return [part for layer in self.layers for part in layer.parts()]

    def stage(self, span: range) -> "Model":
        """A span of `parts`. Layers that lie wholly within it stay whole."""
        chosen, layers = set(self.parts()[span.start : span.stop]), []
        for layer in self.layers:
            held = [part for part in layer.parts() if part in chosen]
            layers += [layer] if held == layer.parts() else held
        return Model(self.config, layers, self.params)

    @property
    def head(self) -> Head | None:
        return self.layers[-1] if isinstance(self.layers[-1], Head) else None

    @property
    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for layer in self.layers for name, shape in layer.memory_shapes.items()}

    @property
    def loss_terms(self) -> list[LossTerm]:
        """Those that its modules declare."""
        return _terms_of(self.registered)

    def empty_memory(
        self, rows: range, device: torch.device, dtype: torch.dtype, cp: ContextParallel
    ) -> RecurrentMemory | None:
        """For these rows of the global batch. Only in pretraining does a row continue the one before it."""
        return RecurrentMemory(self.memory_shapes, rows, device, dtype, cp) if self.config.head == "lm" else None

    def empty_incoming(self, ctx: ForwardContext, dtype: torch.dtype) -> dict[str, Tensor]:
        """Room for the tensors that the stage before sends. Every stage has the batch, and so knows their shapes."""
        first, batch = self.layers[0], ctx.batch
        own = ctx.tp.local_tokens(first.incoming_tokens(ctx).count)

        def shared(side: TokenBatch) -> int:
            return len(batch) * ctx.cp.share_length(side.ids.shape[1])

        if batch.decoder is None:
            tokens = {"hidden": own}
        elif first.encoder_only:
            tokens = {"hidden": own, "decoder": ctx.tp.local_tokens(shared(batch.decoder))}
        else:  # Every tensor peer holds the same part of the encoder's output.
            tokens = {"hidden": shared(batch.inputs), "decoder": own}
        return {name: batch.rows.new_empty(count, self.config.width, dtype=dtype) for name, count in tokens.items()}

    def forward(
        self, ctx: ForwardContext, incoming: dict[str, Tensor] | None = None, recompute: Recompute = False
    ) -> Output:
        """`recompute` is `parallel.recompute`, or activation checkpointing."""
        ctx = ctx.for_one_pass()
        states = States(incoming["hidden"], incoming.get("decoder")) if incoming else _token_ids(ctx)
        for layer in self.layers[:-1] if self.head else self.layers:
            states = _run(layer, states, ctx, recompute)
            for probe in ctx.probes.get(layer.parts()[-1], ()):
                probe(states.settled(), ctx)

        if not self.head:
            states = states.settled()
            return _output(ctx, {"hidden": states.hidden, "decoder": states.decoder})
        result = self.head(_given_to(self.head, states), ctx)
        return _output(ctx, {}, result) if isinstance(result, Loss) else _output(ctx, {READOUT: result})

    def trace(self, ctx: ForwardContext) -> Iterator[tuple[Layer, States]]:
        """Runs the layers below the head, and yields each with its output. An encoder that is cached is skipped."""
        return ((layer, states.settled()) for layer, states in self._outputs(ctx))

    def _outputs(self, ctx: ForwardContext) -> Iterator[tuple[Layer, States]]:
        states = _token_ids(ctx)
        encoded = bool(ctx.cache and ctx.cache.cross_attention)
        for layer in self.layers[:-1]:
            if not (encoded and layer.encoder_only):
                states = _run(layer, states, ctx)
                yield layer, states

    def backbone(self, ctx: ForwardContext) -> States:
        """The states that the head is given."""
        _, states = deque(self._outputs(ctx), maxlen=1).pop()
        return _given_to(self.layers[-1], states)

    def predict(self, ctx: ForwardContext) -> Tensor:
        assert self.head
        return self.head.predict(self.backbone(ctx), ctx)


class Network(NamedTuple):
    """A whole model, as one of those that a step runs. A frozen one has no gradients and no optimizer's state."""

    model: Model
    trained: bool


def _terms_of(module: nn.Module) -> list[LossTerm]:
    return list(dict.fromkeys(term for each in module.modules() for term in getattr(each, "loss_terms", ())))


def _given_to(layer: Layer, states: States) -> States:
    return states if layer.takes_pending else states.settled()


def _run(layer: Layer, states: States, ctx: ForwardContext, recompute: Recompute = False) -> States:
    states, is_embedding = _given_to(layer, states), not states.hidden.is_floating_point()
    if not recompute or not torch.is_grad_enabled() or is_embedding:
        states = layer(states, ctx)
    elif recompute == "light":
        with dropping_cheap_tensors():
            states = layer(states, ctx)
    else:
        weight = None if _terms_of(layer) else layer.last_weight()  # A loss term may read the last product.
        passes = nullcontext(), nullcontext() if weight is None else UnreadProduct(weight)
        states = checkpoint(
            layer, states, ctx, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: passes
        ).settled()  # The next layer then keeps one tensor, and not two.
    return states


def _token_ids(ctx: ForwardContext) -> States:
    return States(ctx.given.get(INPUT_IDS, ctx.batch.inputs.ids), ctx.batch.decoder.ids if ctx.batch.decoder else None)


def _output(ctx: ForwardContext, tensors: dict[str, Tensor | None], *of_head: Loss) -> Output:
    """Ends a pass. What a recomputed layer adds to the losses afterwards is never read."""
    losses = [*of_head, *ctx.added_losses]
    ctx.added_losses.clear()  # A recomputed layer's graph holds the context, which must not hold the graph in turn.
    total, terms = functools.reduce(Loss.plus, losses) if losses else (None, {})
    if total is not None and ctx.cp.size > 1:  # The peers' gradients are summed, and it is their mean loss that counts.
        total = total / ctx.cp.size
    return Output(total, terms, {name: tensor for name, tensor in tensors.items() if tensor is not None})
