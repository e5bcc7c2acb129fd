"""The first layer of the families with learned positions."""

import torch.nn.functional as F

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Cost, Layer, Norm, Workload, input_vectors, token_table
from maskwork.models.layers.token_meta import States, input_stream


class Embedding(Layer):
    def __init__(self, params: ParamStore, config: ModelConfig, normed: bool) -> None:
        super().__init__("embedding")
        self.width = config.width
        self.tokens = token_table(params, config, config.init_std)
        own = params / self.name
        self.positions = own.random("positions", config.positions or 0, config.width, std=config.init_std)
        self.segments = (
            own.random("segments", config.segments, config.width, std=config.init_std) if config.segments else None
        )
        self.norm = Norm(own / "norm", config) if normed else None

    def forward(self, states: States, ctx: ForwardContext) -> States:
        inputs = ctx.batch.inputs
        x = input_vectors(self.tokens, ctx) + F.embedding(inputs.position.flatten(), self.positions)
        if self.segments is not None:
            x = x + F.embedding(inputs.segment.flatten(), self.segments)
        x = ctx.tp.scatter(x)
        if self.norm:
            x = self.norm(x, ctx)
        return (ops.dropout(x, ctx.drop(self.name, ctx.cached(input_stream).local_places(ctx))),)

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.width
        return Cost(by_token=size, output=size, exchanged=size)
