"""The discriminator's head in replaced-token detection."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.heads import Head, HeadTransform
from maskwork.models.layers.norm import Norm
from maskwork.models.losses import Loss, LossTerm

DETECTION = LossTerm("detection", per="scored_tokens")
REPLACED = "replaced"
"""In `ForwardContext.given`: [rows, length], 1 where a token is not the original."""


class DetectionHead(Head):
    """Says of every token whether it has been replaced."""

    loss_terms = (DETECTION,)

    def __init__(
        self, params: ParamStore, config: ModelConfig, hidden: HeadTransform, norm: Norm | None = None
    ) -> None:
        super().__init__(config, norm=norm)
        self.hidden = hidden
        self.output = Linear(params / "head.replaced", config.width, 1, config.weight_std)

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        batch, replaced = ctx.batch, ctx.given[REPLACED].float()
        scored = (batch.inputs.document >= 0) & (batch.labels >= 0).any(1, keepdim=True)
        losses = F.binary_cross_entropy_with_logits(self.predict(states, ctx), replaced, reduction="none")
        return ctx.loss(DETECTION, torch.where(scored, losses, 0))

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, fp32 [rows, length]."""
        x, tokens = self.read_share(states, ctx)
        logits = self.output(self.hidden(x.flatten(0, 1), ctx)).view(tokens.shape)
        return ctx.cp.gather(logits, ctx.batch.inputs.ids.shape[1]).float()

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.config.width
        return Cost(flops=2 * size * self.config.width, gathered=3 * size)
