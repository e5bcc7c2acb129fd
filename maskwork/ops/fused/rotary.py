"""Query-key norms and rotary positions in one pass, for any back end that brings a forward and a backward kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import Rotation
from maskwork.ops.main_grad import VectorGradients


class Turning(NamedTuple):
    """What is done to q and to k. Each pair has the queries' first."""

    rotations: tuple[Rotation, Rotation]
    weights: Sequence[Tensor | None]
    eps: float

    def check_shapes(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Kernels take bare pointers, so a wrong shape would read past a tensor's end."""
        size = q.shape[3]
        if k.shape != v.shape or k.shape[3] != size:
            raise ValueError(f"Rotary positions cannot pair q {q.shape} with k {k.shape} and v {v.shape}.")
        for x, rotation, weight in zip((q, k), self.rotations, self.weights, strict=True):
            if rotation.position.shape != x.shape[:2]:
                raise ValueError(f"The positions are {list(rotation.position.shape)}, not {list(x.shape[:2])}.")
            if size % 2 or rotation.frequencies.shape != (size // 2,):
                raise ValueError(f"{list(rotation.frequencies.shape)} frequencies cannot turn heads of {size}.")
            if weight is not None and weight.shape != (size,):
                raise ValueError(f"A weight of {list(weight.shape)} cannot scale heads of {size}.")


class RotaryKernels(Protocol):
    """What a back end brings. Inputs may have any strides."""

    def rotary_forward(self, q: Tensor, k: Tensor, v: Tensor, turning: Turning) -> Sequence[Tensor]: ...

    def rotary_backward(
        self, grads: Sequence[Tensor], inputs: Sequence[Tensor | None], turning: Turning, weights: VectorGradients
    ) -> Sequence[Tensor | None]:
        """The gradients of q, k and v, and what is left of the two weights' after it has deposited them.

        `inputs` are q and k, each only if it has a norm.
        """


class FusedRotary:
    """The op `rotary`, on a back end's kernels."""

    def __init__(self, kernels: RotaryKernels) -> None:
        self.kernels = kernels

    def rotary(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_rotation: Rotation,
        key_rotation: Rotation,
        *,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = _Rotary.apply(q, k, v, q_weight, k_weight, (query_rotation, key_rotation), float(eps), self.kernels)
        return q, k, v


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, q_weight, k_weight, ctx.rotations, ctx.eps, ctx.kernels = arguments
        turning = Turning(ctx.rotations, (q_weight, k_weight), ctx.eps)
        turning.check_shapes(q, k, v)
        ctx.weights = VectorGradients.of(q_weight, k_weight)
        # A rotation alone is undone without its input.
        ctx.save_for_backward(None if q_weight is None else q, None if k_weight is None else k, q_weight, k_weight)
        return tuple(ctx.kernels.rotary_forward(q, k, v, turning))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *weights = ctx.saved_tensors
        turning = Turning(ctx.rotations, weights, ctx.eps)
        return *ctx.kernels.rotary_backward(grads, (q, k), turning, ctx.weights), None, None, None
