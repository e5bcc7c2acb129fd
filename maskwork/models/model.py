"""The ordered list of layers, and the ways to run it."""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.heads import Head, Loss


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

    def incoming_shape(self, ctx: ForwardContext) -> tuple[int, int]:
        """The shape of the tensor that the stage before sends: the encoder's states, then the decoder's."""
        first, batch = self.layers[0], ctx.batch
        own = ctx.tp.local_tokens(first.incoming_tokens(ctx).count)
        if batch.decoder is None:
            other_stack = 0
        elif first.encoder_only:
            other_stack = ctx.tp.local_tokens(batch.decoder.ids.numel())
        else:
            other_stack = batch.inputs.ids.numel()  # Every tensor peer holds all of the encoder's output.
        return own + other_stack, self.config.width

    def forward(self, ctx: ForwardContext, incoming: Tensor | None = None, recompute: bool = False) -> Loss | Tensor:
        """The loss; or, from a stage without the head, the one tensor that the next stage takes.

        `recompute` is activation checkpointing: a layer keeps only its input, and runs again in the backward pass.
        """
        states = _token_ids(ctx) if incoming is None else _unpack(incoming, ctx)
        for layer in self.layers[:-1] if self.head else self.layers:
            is_embedding = not states.hidden.is_floating_point()
            if recompute and torch.is_grad_enabled() and not is_embedding:
                states = checkpoint(layer, states, ctx, use_reentrant=False, preserve_rng_state=False)
            else:
                states = layer(states, ctx)
        if self.head:
            loss: Loss = self.head(states, ctx)
            return loss
        return states.hidden.contiguous() if states.decoder is None else torch.cat((states.hidden, states.decoder))

    def trace(self, ctx: ForwardContext) -> Iterator[tuple[Layer, States]]:
        """Runs the layers below the head, and yields each with its output. An encoder that is cached is skipped."""
        states = _token_ids(ctx)
        encoded = bool(ctx.cache and ctx.cache.cross_attention)
        for layer in self.layers[:-1]:
            if not (encoded and layer.encoder_only):
                states = layer(states, ctx)
                yield layer, states

    def backbone(self, ctx: ForwardContext) -> States:
        """The states that the head is given."""
        _, states = deque(self.trace(ctx), maxlen=1).pop()
        return states

    def predict(self, ctx: ForwardContext) -> Tensor:
        assert self.head
        return self.head.predict(self.backbone(ctx), ctx)


def _token_ids(ctx: ForwardContext) -> States:
    return States(ctx.batch.inputs.ids, ctx.batch.decoder.ids if ctx.batch.decoder else None)


def _unpack(packed: Tensor, ctx: ForwardContext) -> States:
    if ctx.batch.decoder is None:
        return States(packed)
    decoder_rows = ctx.tp.local_tokens(ctx.batch.decoder.ids.numel())
    encoder, decoder = packed.split((len(packed) - decoder_rows, decoder_rows))
    return States(encoder, decoder)
