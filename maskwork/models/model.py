"""The ordered list of layers, and the ways to run it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer
from maskwork.models.layers.heads import Head, Loss
from maskwork.models.layers.token_meta import States


class Model(nn.Module):
    """All the layers, or one pipeline stage of them."""

    def __init__(self, config: ModelConfig, layers: list[Layer], store: ParamStore) -> None:
        super().__init__()
        self.config, self.layers, self.store = config, layers, store
        self.registered = nn.ModuleList(layers)

    def parts(self) -> list[Layer]:
        return [part for layer in self.layers for part in layer.parts()]

    def stage(self, span: range) -> "Model":
        """A span of `parts`. Layers that lie wholly within it stay whole."""
        chosen, layers = set(self.parts()[span.start : span.stop]), []
        for layer in self.layers:
            held = [part for part in layer.parts() if part in chosen]
            layers += [layer] if held == layer.parts() else held
        return Model(self.config, layers, self.store)

    @property
    def head(self) -> Head | None:
        return self.layers[-1] if isinstance(self.layers[-1], Head) else None

    @property
    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for layer in self.layers for name, shape in layer.memory_shapes.items()}

    def incoming_shape(self, ctx: ForwardContext) -> tuple[int, int]:
        """Of the tensor that the stage before sends. Past the encoder, every tensor peer holds all of its output."""
        first, batch = self.layers[0], ctx.batch
        rows = ctx.tp.share(first.entering(ctx).tokens)
        if batch.decoder is not None:
            rows += ctx.tp.share(batch.decoder.ids.numel()) if first.encoder_only else batch.inputs.ids.numel()
        return rows, self.config.width

    def forward(self, ctx: ForwardContext, incoming: Tensor | None = None, recompute: bool = False) -> Loss | Tensor:
        """The loss; or, from a stage without the head, the one tensor that the next stage takes."""
        states = () if incoming is None else _unpack(incoming, ctx)
        for layer in self.layers[: -1 if self.head else None]:
            again = recompute and bool(states) and torch.is_grad_enabled()
            states = (
                checkpoint(layer, states, ctx, use_reentrant=False, preserve_rng_state=False)
                if again
                else layer(states, ctx)
            )
        if self.head:
            loss: Loss = self.head(states, ctx)
            return loss
        return torch.cat(states) if len(states) > 1 else states[0].contiguous()

    def trace(self, ctx: ForwardContext) -> Iterator[tuple[Layer, States]]:
        """Each layer below the head, with its output."""
        states: States = ()
        encoded = bool(ctx.cache and ctx.cache.encoded)
        for layer in self.layers[:-1]:
            if not (encoded and layer.encoder_only):
                states = layer(states, ctx)
                yield layer, states

    def predict(self, ctx: ForwardContext) -> Tensor:
        assert self.head
        states: States = ()
        for _, states in self.trace(ctx):  # noqa: B007
            pass
        return self.head.predict(states, ctx)


def _unpack(packed: Tensor, ctx: ForwardContext) -> States:
    if ctx.batch.decoder is None:
        return (packed,)
    decoder = ctx.tp.share(ctx.batch.decoder.ids.numel())
    return tuple(packed.split((len(packed) - decoder, decoder)))
