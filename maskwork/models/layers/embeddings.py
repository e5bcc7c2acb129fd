"""The first layer of a model: from token ids to vectors."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork import ops
from maskwork.batch import TokenBatch
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelEmbedding
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.token_meta import TokenMeta


class TokenEmbedding(Layer):
    """What the embedding layers of all families share: the table of tokens, and dropout at the end."""

    def __init__(self, params: ParamStore, config: ModelConfig, std: float) -> None:
        super().__init__("embedding")
        self.width = config.width
        self.tokens = VocabParallelEmbedding(params, config, std)

    def add_to(self, base: "TokenEmbedding") -> None:
        """From now on its tables hold only a difference from those of `base`, which it does not train."""
        self.tokens.base = base.tokens.weight

    def embed_inputs(self, ids: Tensor, ctx: ForwardContext) -> Tensor:
        """The vectors of this context peer's share of the input's tokens, unless the caller has given its own."""
        if ctx.inputs_embeds is None:
            vectors: Tensor = self.tokens(ctx.cp.share(ids), ctx.tp)
            return vectors
        return ctx.cp.share(ctx.inputs_embeds).flatten(0, 1)

    def dropout(self, x: Tensor, tokens: TokenMeta, ctx: ForwardContext) -> Tensor:
        return ops.dropout(x, ctx.drop(self.name, tokens.local_dropout_ids(ctx)))


class PlainEmbedding(TokenEmbedding):
    """Tokens alone, without dropout, for a model whose attention knows the positions."""

    def __init__(self, params: ParamStore, config: ModelConfig, norm: Norm | None = None, scale: float = 1.0) -> None:
        super().__init__(params, config, config.weight_std)
        self.norm, self.scale = norm, scale

    def forward(self, states: States, ctx: ForwardContext) -> States:
        x = ctx.tp.scatter(self.embed_inputs(states.hidden, ctx))
        if self.scale != 1:
            x = x * _rounded(self.scale, x.dtype)
        return States(self.norm(x, ctx.tp) if self.norm else x)

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.width
        return Cost(by_token=size if self.norm else 0, output=size, exchanged=size)


@functools.cache
def _rounded(number: float, dtype: torch.dtype) -> float:
    """Gemma was trained with its embedding's scale in the weights' type: 55.5 for the root of 3,072 in bf16."""
    return float(torch.tensor(number, dtype=dtype, device="cpu"))


class Embedding(TokenEmbedding):
    """The sum of token, learned position and segment embeddings, as in BERT and GPT-2."""

    def __init__(self, params: ParamStore, config: ModelConfig, normed: bool) -> None:
        super().__init__(params, config, config.weight_std)
        params, width, std = params / self.name, config.width, config.weight_std
        if config.max_positions is None:
            raise UserError("Learned positions need a table. Give the family the setting positions.")
        self.positions = params.random("positions", config.max_positions, width, std=std)
        self.segments = params.random("segments", config.token_types, width, std=std) if config.token_types else None
        self.norm = Norm(params / "norm", config) if normed else None
        self.base_positions: Tensor | None = None

    def add_to(self, base: TokenEmbedding) -> None:
        assert isinstance(base, Embedding)
        super().add_to(base)
        self.base_positions = base.positions

    def embed_positions(self, inputs: TokenBatch) -> Tensor:
        x = F.embedding(position := inputs.position.flatten(), self.positions)
        return x if self.base_positions is None else x + F.embedding(position, self.base_positions.detach())

    def forward(self, states: States, ctx: ForwardContext) -> States:
        inputs = ctx.batch.inputs
        positions = ctx.cp.share(self.embed_positions(inputs).unflatten(0, inputs.ids.shape))
        x = self.embed_inputs(states.hidden, ctx) + positions.flatten(0, 1)
        if self.segments is not None:
            x = x + F.embedding(ctx.cp.share(inputs.segment).flatten(), self.segments)
        x = ctx.tp.scatter(x)
        if self.norm:
            x = self.norm(x, ctx.tp)
        return States(self.dropout(x, self.incoming_tokens(ctx), ctx))

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.width
        return Cost(by_token=size, output=size, exchanged=size)
