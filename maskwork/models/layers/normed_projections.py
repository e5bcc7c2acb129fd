"""OLMoE's attention, whose queries and keys are normalised across all heads."""

from typing import Any

import torch
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.attention import Projections
from maskwork.models.layers.cost import Cost


class NormedProjections(Projections):
    """An RMSNorm on a token's whole query, and one on its whole key. Tensor ranks exchange their sums of squares."""

    def __init__(self, params: ParamStore, config: ModelConfig, **options: Any) -> None:
        super().__init__(params, config, **options)
        self.eps = config.norm_eps
        self.q_norm = params.constant("query_norm.weight", self.heads * self.head_size, value=1, tp_dim=0)
        self.k_norm = params.constant("key_norm.weight", self.kv_heads * self.head_size, value=1, tp_dim=0)

    def qkv(self, x: Tensor, num_tokens: int, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().qkv(x, num_tokens, ctx)
        return self._normed(q, self.q_norm, self.heads, ctx), k, v

    def _by_kv_head(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        return super()._by_kv_head(self._normed(k, self.k_norm, self.kv_heads, ctx), v, ctx)

    def _normed(self, x: Tensor, weight: Tensor, heads: int, ctx: ForwardContext) -> Tensor:
        if ctx.tp.size == 1:
            return ops.norm(x, weight, None, self.eps, rms=True)
        own = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square()
        mean_square = ctx.tp.share_channels(own).sum(1, keepdim=True) / (heads * self.head_size)
        normed: Tensor = (x * (mean_square + self.eps).rsqrt()).to(x.dtype)
        return normed * weight

    def cost(self, incoming: int, queries: int, keys: int) -> Cost:
        kept = (queries * self.heads + keys * self.kv_heads) * self.head_size  # the norms' inputs
        return Cost(by_channel=kept).then(super().cost(incoming, queries, keys))
