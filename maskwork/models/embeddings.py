"""The first layer of the families with learned positions."""

import torch.nn.functional as F

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.layers import Cost, Layer, Norm, Workload, input_vectors, token_table
from maskwork.models.streams import States, input_stream


class Embedding(Layer):
    def __init__(self, make: Parameters, config: ModelConfig, normed: bool) -> None:
        super().__init__("embedding")
        self.width = config.width
        self.tokens = token_table(make, config, config.init_std)
        own = make / self.name
        self.positions = own.random("positions", config.positions or 0, config.width, std=config.init_std)
        self.segments = (
            own.random("segments", config.segments, config.width, std=config.init_std) if config.segments else None
        )
        self.norm = Norm(own / "norm", config) if normed else None

    def forward(self, states: States, run: Pass) -> States:
        inputs = run.batch.inputs
        x = input_vectors(self.tokens, run) + F.embedding(inputs.position.flatten(), self.positions)
        if self.segments is not None:
            x = x + F.embedding(inputs.segment.flatten(), self.segments)
        x = run.tensor.scatter(x)
        if self.norm:
            x = self.norm(x, run)
        return (ops.dropout(x, run.drop(self.name, run.once(input_stream).local_places(run))),)

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.width
        return Cost(by_token=size, output=size, exchanged=size)
