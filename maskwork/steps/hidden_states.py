"""A loss term on a layer's hidden states, whose author need not know how the model is shared out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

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
        # The layer that ends an encoder hands its output to the decoder in another form.
        readable = {
            layer.name: (layer, following)
            for layer, following in pairwise(model.layers)
            if following.encoder_only or not layer.encoder_only
        }
        if self.layer not in readable:
            raise UserError(
                f"The loss term '{self.name}' reads the layer '{self.layer}', which gives no hidden states in this "
                f"model. Choose one of: {', '.join(readable)}."
            )
        layer, following = readable[self.layer]
        return layer.parts()[-1], partial(self._add, getattr(layer, "stack", SINGLE_STACK), following)

    def _add(self, stack: Stack, following: Layer, states: States, ctx: ForwardContext) -> None:
        own, tokens = following.incoming_tokens(ctx), following.incoming_tokens(ctx.uncut())
        hidden = ctx.tp.gather(stack.read(states), own.count).view(*own.shape, -1)
        hidden, labelled = ctx.cp.gather(hidden, tokens.shape[1]), ctx.batch.labels >= 0
        real = (tokens.document >= 0) & labelled.any(1, keepdim=True)
        if tokens.num_keys:  # What follows the keys is XLNet's query stream.
            hidden, real = hidden[:, : tokens.num_keys], real[:, : tokens.num_keys]
        else:  # A last block has kept only the tokens that the head reads. The targets are the last of them.
            real = real & F.pad(labelled, (real.shape[1] - labelled.shape[1], 0), value=True)
        losses = self.losses(hidden.float())
        if losses.shape != real.shape:
            raise UserError(
                f"The loss term '{self.name}' must give a loss for each token, {list(real.shape)}, and not "
                f"{list(losses.shape)}. The step itself sums them."
            )
        ctx.uncut().add_loss(self, torch.where(real, losses, 0))
