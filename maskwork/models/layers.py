"""The parts that every family is built from."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.streams import States, Stream, input_stream


@dataclass(frozen=True)
class Workload:
    """A typical row."""

    length: int
    targets: int


class Cost(NamedTuple):
    """Of one row. Activations are counted in elements, as kept for the backward pass."""

    flops: float = 0
    """Useful ones, of the forward pass."""
    by_token: float = 0
    """Activations that only sequence parallelism shares out."""
    by_channel: float = 0
    """Activations that tensor parallelism shares out."""
    gathered: float = 0
    """Activations that every tensor peer holds in any case."""
    output: float = 0
    exchanged: float = 0
    """Elements that the tensor group sums, forward and backward."""


class Layer(nn.Module):
    """The unit that ZeRO-3 gathers and that is recomputed."""

    encoder_only = False
    """Whether decoding with a cache can skip it after the first step."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.remembers: dict[str, tuple[int, ...]] = {}
        """The shape of what it carries along each lane, by name."""

    def parts(self) -> list["Layer"]:
        """Layers that do its work one after another, between which a pipeline may split too."""
        return [self]

    def entering(self, run: Pass) -> Stream:
        """The tokens of the state that it works on."""
        return run.once(input_stream)

    def forward(self, states: States, run: Pass) -> States:
        raise NotImplementedError

    def cost(self, work: Workload) -> Cost:
        raise NotImplementedError


class Linear(nn.Module):
    def __init__(
        self, make: Parameters, inputs: int, outputs: int, std: float, bias: bool = True, split: int | None = None
    ) -> None:
        """`split` is 0 to shard the outputs, or 1 the inputs."""
        super().__init__()
        self.weight = make.random("weight", outputs, inputs, std=std, split=split)
        self.bias = make.constant("bias", outputs, split=0 if split == 0 else None) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def product(self, x: Tensor) -> Tensor:
        """Without the bias, for a fused op to add."""
        return ops.linear(x, self.weight, None)


def project(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    return ops.linears(x, [layer.weight for layer in layers], [layer.bias for layer in layers])


class Norm(nn.Module):
    def __init__(self, make: Parameters, config: ModelConfig, rms: bool = False) -> None:
        super().__init__()
        self.eps, self.rms = config.norm_eps or 0.0, rms
        self.weight = make.constant("weight", config.width, value=1)
        self.bias = None if rms else make.constant("bias", config.width)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        return ops.norm(x, *self._parameters_for(run), self.eps, rms=self.rms)

    def of_sum(
        self, x: Tensor, bias: Tensor | None, residual: Tensor, drop: ops.Dropout | None, run: Pass
    ) -> tuple[Tensor, Tensor]:
        """`residual + dropout(x + bias)`, and its norm."""
        return ops.dropout_add_norm(x, bias, residual, drop, *self._parameters_for(run), self.eps, rms=self.rms)

    def _parameters_for(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        return run.tensor.replicated(self.weight), None if self.bias is None else run.tensor.replicated(self.bias)


def token_table(make: Parameters, config: ModelConfig, std: float, name: str = "embedding.tokens") -> nn.Parameter:
    assert config.vocab_size
    return make.random(name, config.vocab_size, config.width, std=std, split=0)


def look_up(table: Tensor, ids: Tensor, run: Pass) -> Tensor:
    """Rows of a table that is sharded by id, for all tokens: [tokens, width]."""
    ids = ids.flatten()
    if run.tensor.size == 1:
        return ops.table_rows(table, ids)
    local = ids - run.tensor.index * len(table)
    held = local.clamp(0, len(table) - 1)
    return run.whole().tensor.leave(ops.table_rows(table, held) * (held == local)[:, None])


def input_vectors(table: Tensor, run: Pass) -> Tensor:
    return look_up(table, run.batch.inputs.ids, run) if run.word_vectors is None else run.word_vectors.flatten(0, 1)


def send(values: list[int] | list[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Host values on a tensor's device, without waiting for it."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return (host.pin_memory() if like.is_cuda and torch.cuda.is_available() else host).to(
        like.device, non_blocking=True
    )
