"""The parts that every family is built from."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.token_meta import States, TokenMeta, input_stream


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
        self.memory_shapes: dict[str, tuple[int, ...]] = {}
        """The shape of what it carries along each lane, by name."""

    def parts(self) -> list["Layer"]:
        """Layers that do its work one after another, between which a pipeline may split too."""
        return [self]

    def entering(self, ctx: ForwardContext) -> TokenMeta:
        """The tokens of the state that it works on."""
        return ctx.cached(input_stream)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        raise NotImplementedError

    def cost(self, work: Workload) -> Cost:
        raise NotImplementedError


class Linear(nn.Module):
    def __init__(
        self, params: ParamStore, inputs: int, outputs: int, std: float, bias: bool = True, split: int | None = None
    ) -> None:
        """`split` is 0 to shard the outputs, or 1 the inputs."""
        super().__init__()
        self.weight = params.random("weight", outputs, inputs, std=std, split=split)
        self.bias = params.constant("bias", outputs, split=0 if split == 0 else None) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def product(self, x: Tensor) -> Tensor:
        """Without the bias, for a fused op to add."""
        return ops.linear(x, self.weight, None)


def project(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    return ops.linears(x, [layer.weight for layer in layers], [layer.bias for layer in layers])


class Norm(nn.Module):
    def __init__(self, params: ParamStore, config: ModelConfig, rms: bool = False) -> None:
        super().__init__()
        self.eps, self.rms = config.norm_eps or 0.0, rms
        self.weight = params.constant("weight", config.width, value=1)
        self.bias = None if rms else params.constant("bias", config.width)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return ops.norm(x, *self._parameters_for(ctx), self.eps, rms=self.rms)

    def of_sum(
        self, x: Tensor, bias: Tensor | None, residual: Tensor, drop: ops.Dropout | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """`residual + dropout(x + bias)`, and its norm."""
        return ops.dropout_add_norm(x, bias, residual, drop, *self._parameters_for(ctx), self.eps, rms=self.rms)

    def _parameters_for(self, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        return ctx.tp.sync_grad_in_sp(self.weight), None if self.bias is None else ctx.tp.sync_grad_in_sp(self.bias)


def token_table(params: ParamStore, config: ModelConfig, std: float, name: str = "embedding.tokens") -> nn.Parameter:
    assert config.vocab_size
    return params.random(name, config.vocab_size, config.width, std=std, split=0)


def look_up(table: Tensor, ids: Tensor, ctx: ForwardContext) -> Tensor:
    """Rows of a table that is sharded by id, for all tokens: [tokens, width]."""
    ids = ids.flatten()
    if ctx.tp.size == 1:
        return ops.embedding(table, ids)
    local = ids - ctx.tp.index * len(table)
    held = local.clamp(0, len(table) - 1)
    return ctx.whole().tp.reduce_from_tp_region(ops.embedding(table, held) * (held == local)[:, None])


def input_vectors(table: Tensor, ctx: ForwardContext) -> Tensor:
    return look_up(table, ctx.batch.inputs.ids, ctx) if ctx.word_vectors is None else ctx.word_vectors.flatten(0, 1)


def send(values: list[int] | list[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Host values on a tensor's device, without waiting for it."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return (host.pin_memory() if like.is_cuda and torch.cuda.is_available() else host).to(
        like.device, non_blocking=True
    )
