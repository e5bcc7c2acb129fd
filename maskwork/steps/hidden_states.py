"""A loss term on a layer's hidden states, whose author need not know how the model is shared out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.collation import Count
from maskwork.errors import UserError
from maskwork.models import ForwardContext, Model
from maskwork.models.forward_context import Probe
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.stack import SINGLE_STACK, Stack
from maskwork.models.losses import LossTerm


class LayerOutput(NamedTuple):
    """Where a probe finds a layer's hidden states."""

    part: Layer
    """The last of the layer's `parts`."""
    stack: Stack
    following: Layer

    def real_tokens(self, ctx: ForwardContext) -> Tensor:
        """Of whole rows, [rows, length]: False for padding, for XLNet's query stream and in rows without targets."""
        tokens, labelled = self.following.incoming_tokens(ctx.uncut()), ctx.batch.labels >= 0
        real = (tokens.document >= 0) & labelled.any(1, keepdim=True)
        if tokens.num_keys:
            real[:, tokens.num_keys :] = False
            return real
        # A last block has kept only the tokens that the head reads. The targets are the last of them.
        return real & F.pad(labelled, (real.shape[1] - labelled.shape[1], 0), value=True)


def layer_outputs(model: Model) -> dict[str, LayerOutput]:
    """By the layers' names. The layer that ends an encoder hands its output to the decoder in another form."""
    return {
        layer.name: LayerOutput(layer.parts()[-1], getattr(layer, "stack", SINGLE_STACK), following)
        for layer, following in pairwise(model.layers)
        if following.encoder_only or not layer.encoder_only
    }


@dataclass(frozen=True)
class HiddenStateLoss(LossTerm):
    """A loss for each token that a layer puts out. Padding, and rows without targets, add nothing.

    It is computed on the stage that has the layer, from the same values on every layout.
    """

    per: Count = "scored_tokens"
    layer: str = field(kw_only=True)
    """The layer's name, such as `blocks.3`."""
    losses: Callable[[Tensor], Tensor] = field(kw_only=True)
    """From the hidden states, fp32 [rows, length, width], to each token's loss, [rows, length]."""

    def probe(self, model: Model) -> tuple[Layer, Probe]:
        """The part of the whole model after which the term is computed, and how."""
        readable = layer_outputs(model)
        if self.layer not in readable:
            raise UserError(
                f"The loss term '{self.name}' reads the layer '{self.layer}', which gives no hidden states in this "
                f"model. Choose one of: {', '.join(readable)}."
            )
        return readable[self.layer].part, partial(self._add, readable[self.layer])

    def _add(self, output: LayerOutput, states: States, ctx: ForwardContext) -> None:
        _, stack, following = output
        own, tokens = following.incoming_tokens(ctx), following.incoming_tokens(ctx.uncut())
        hidden = ctx.tp.gather(stack.read(states), own.count).view(*own.shape, -1)
        hidden, real = ctx.cp.gather(hidden, tokens.shape[1]), output.real_tokens(ctx)
        if tokens.num_keys:  # What follows the keys is XLNet's query stream.
            hidden, real = hidden[:, : tokens.num_keys], real[:, : tokens.num_keys]
        losses = self.losses(hidden.float())
        if losses.shape != real.shape:
            raise UserError(
                f"The loss term '{self.name}' must give a loss for each token, {list(real.shape)}, and not "
                f"{list(losses.shape)}. The step itself sums them."
            )
        ctx.uncut().add_loss(self, torch.where(real, losses, 0))
