"""The router, which chooses each token's experts, and the losses that keep its choices even.

The balance loss of a layer is E Σ f P, where f is an expert's share of the global batch's assignments and P its mean
probability. Given f, it is a sum over tokens, which micro-batches and ranks simply add up. f is known only once the
step is over, so a step takes that of the step before.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from maskwork import ops
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.layers.stack import Stack
from maskwork.models.losses import LossTerm, Tally
from maskwork.models.step_values import StepValues

_STARVED_BELOW = 0.1
"""Of an even share of the assignments."""


class Choice(NamedTuple):
    """Each token's experts, best first, and the fp32 weights of their outputs: both [tokens, experts per token]."""

    experts: Tensor
    weights: Tensor


class Router(nn.Module):
    """A softmax over all experts in fp32, of which the largest are kept. Of equal logits, the lower index wins.

    It runs within the tensor-parallel region: every rank makes the same choice, and has a part of the gradient.
    """

    def __init__(self, params: ParamStore, config: ExpertsConfig, stack: Stack) -> None:
        super().__init__()
        self.stack, self.per_token, self.rescales = stack, config.experts_per_token, config.rescale_routing
        self.weight = (params / "router").matrix("weight", config.experts, config.width, config.weight_std)
        self.layers = len(config.expert_layers)
        """Each loss is the mean over so many."""
        self.load = Tally(params.prefix.removesuffix(".feed_forward"), size=config.experts)
        self.balance = LossTerm("balance", per="text", weight=config.balance_loss)
        self.z_loss = LossTerm("router_z", per="text", weight=config.router_z_loss)
        self.loss_terms = (self.load, self.balance, *[self.z_loss] * bool(self.z_loss.weight))

    def forward(self, x: Tensor, ctx: ForwardContext) -> Choice:
        weight = ctx.tp.sync_grad(self.weight)
        logits = _WideProduct.apply(x, weight) if x.itemsize < 4 else ops.linear(x, weight)
        # `topk` breaks ties in another way on each device.
        experts = logits.detach().argsort(dim=1, descending=True, stable=True)[:, : self.per_token].contiguous()
        probabilities = logits.softmax(1)
        if ctx.training:
            self._add_losses(logits, probabilities, experts, ctx)
        weights = logits.gather(1, experts).softmax(1) if self.rescales else probabilities.gather(1, experts)
        return Choice(experts, weights)

    def _add_losses(self, logits: Tensor, probabilities: Tensor, experts: Tensor, ctx: ForwardContext) -> None:
        real, assigned = ctx.cached(_real_tokens, self.stack, self.per_token)
        counts = assigned.new_zeros(len(real), self.load.size)
        ctx.add_loss(self.load, counts.scatter_add_(1, experts.view_as(assigned), assigned))
        by_term = {self.balance: (probabilities * ctx.step_value(_relative_load, self.load)).sum(1)}
        if self.z_loss.weight:
            by_term[self.z_loss] = logits.logsumexp(1).square()
        for term, by_token in by_term.items():
            losses = (by_token.view_as(real) * real).sum(1, keepdim=True) / self.layers
            ctx.add_loss(term, ctx.tp.part_of_grad(losses))


def _real_tokens(ctx: ForwardContext, stack: Stack, per_token: int) -> tuple[Tensor, Tensor]:
    """1 for each token that is no padding, [rows, length]; and the same for each of its assignments."""
    real = (stack.tokens(ctx).document >= 0).float()
    return real, real[:, :, None].expand(-1, -1, per_token).flatten(1)


def _relative_load(values: StepValues, load: Tally) -> NDArray[np.float32]:
    """E times f: each expert's assignments over the mean. Before anything is counted, they are even."""
    return _over_the_mean(values.tallies.get(load.name, [0] * load.size)).astype(np.float32)


def _over_the_mean(counts: Sequence[int]) -> NDArray[np.float64]:
    return np.divide(counts, np.mean(counts)) if any(counts) else np.ones(len(counts))


def load_figures(counts: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The fields of a `StepRecord`, from the assignments to each layer's experts."""
    loads = {layer: _over_the_mean(each) for layer, each in counts.items()}
    return {
        "expert_load_min": {layer: float(load.min()) for layer, load in loads.items()},
        "expert_load_max": {layer: float(load.max()) for layer, load in loads.items()},
        "experts_starved": {layer: float((load < _STARVED_BELOW).mean()) for layer, load in loads.items()},
    }


class _WideProduct(torch.autograd.Function):
    """`x @ weight.T` of 16-bit matrices, not rounded, without keeping an fp32 copy of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (x_needed, weight_needed) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(x.dtype)
        return grad @ weight if x_needed else None, grad.T @ x if weight_needed else None
