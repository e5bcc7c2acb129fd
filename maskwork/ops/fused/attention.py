"""Attention for any back end that brings a forward and a backward kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from maskwork.ops import column_sums, reference
from maskwork.ops.attention_inputs import PositionBias, Rotation, Visibility
from maskwork.ops.main_grad import add_to_main_grads, main_grads
from maskwork.ops.randomness import Dropout

Kept = dict[str, Tensor]
"""What a back end's backward pass needs of its forward pass, such as the softmax's denominators."""


@dataclass(frozen=True)
class Scoring:
    """Everything that attention takes besides q, k and v."""

    visibility: Visibility
    scale: float
    terms: PositionBias
    drop: Dropout | None
    rotations: tuple[Rotation, Rotation] | None = None
    """Those that q and k have had in place. The backward kernels are to turn their gradients back."""
    biased: bool = False
    """Whether the gradients of q, k and v will be summed over the tokens, for their projections' biases."""

    def with_learned(self, tensors: dict[str, Any]) -> "Scoring":
        return replace(self, terms=self.terms and replace(self.terms, **tensors))

    def check_shapes(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Kernels take bare pointers, so a wrong shape would read past a tensor's end."""
        queries, keys = q.shape, k.shape
        if keys != v.shape or (queries[0], queries[3]) != (keys[0], keys[3]) or queries[2] % keys[2]:
            raise ValueError(f"Attention cannot pair q {q.shape} with k {k.shape} and v {v.shape}.")
        named = self.visibility.tensors() | (vars(self.terms) if self.terms else {})
        shapes = {"query": queries[:2], "key": keys[:2]}
        for name, value in (named | {"query_dropout_ids": self.drop.ids if self.drop else None}).items():
            expected = shapes.get(name.partition("_")[0])
            if expected is not None and value is not None and value.shape != expected:
                raise ValueError(f"{name} is {list(value.shape)}, not {list(expected)}.")


class AttentionKernels(Protocol):
    def rotate_in_place(
        self, q: Tensor, k: Tensor, v: Tensor, rotations: tuple[Rotation, Rotation], terms: PositionBias
    ) -> bool:
        """Rotates q and k unseen by autograd, if the backward kernels can turn their gradients back; and says so."""

    def attention_forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Kept]: ...

    def attention_backward(
        self, grad: Tensor, out: Tensor, kept: Kept, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[str, Tensor]:
        """The gradients of "q", "k", "v" and of each name in `terms.learned()`; fp32 will do."""


class FusedAttention:
    """The op `attention`, on a back end's kernels and its op `rotary`."""

    def __init__(self, kernels: AttentionKernels, rotary: Callable[..., tuple[Tensor, ...]] = reference.rotary) -> None:
        self.kernels, self.rotary = kernels, rotary

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        *,
        scale: float,
        terms: PositionBias = None,
        drop: Dropout | None = None,
        rotations: tuple[Rotation, Rotation] | None = None,
    ) -> Tensor:
        visibility.check_suits(terms)
        if rotations and not self.kernels.rotate_in_place(q, k, v, rotations, terms):
            (q, k, v), rotations = self.rotary(q, k, v, *rotations), None
        scoring = Scoring(visibility, scale, terms, drop, rotations, column_sums.are_wanted(q))
        learned = terms.learned().values() if terms else ()
        out: Tensor = _Attention.apply(self.kernels, scoring, q, k, v, *learned)
        return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: AttentionKernels, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor
    ) -> Tensor:
        out, kept = kernels.attention_forward(q, k, v, scoring)
        ctx.kernels, ctx.main_grads, ctx.kept = kernels, main_grads(*learned), list(kept)
        ctx.names = list(scoring.terms.learned()) if scoring.terms else []
        # Floats are held by save_for_backward alone, so that recomputation can free them.
        ctx.scoring = scoring.with_learned(dict.fromkeys(ctx.names))
        ctx.save_for_backward(out, q, k, v, *learned, *kept.values())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, q, k, v, *others = ctx.saved_tensors
        scoring = ctx.scoring.with_learned(dict(zip(ctx.names, others, strict=False)))
        kept = dict(zip(ctx.kept, others[len(ctx.names) :], strict=True))
        gradients = ctx.kernels.attention_backward(grad, out, kept, q, k, v, scoring)
        of_terms = add_to_main_grads(ctx.main_grads, [gradients[name] for name in ctx.names])
        return None, None, gradients["q"], gradients["k"], gradients["v"], *of_terms
