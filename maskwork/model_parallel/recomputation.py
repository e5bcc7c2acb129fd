"""Light recomputation: the backward pass computes again those tensors that take one pass over memory, and no product.

Whoever makes such a tensor marks it `cheap`. Within `dropping_cheap_tensors`, autograd keeps its recipe in its place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

Recipe = Callable[[], Tensor]


def cheap(x: Tensor, recipe: Recipe) -> Tensor:
    """`x`, which `recipe` gives again, bit for bit, from tensors that the backward pass keeps anyway."""
    vars(x)["recipe"] = recipe
    return x


def cheap_from(source: Tensor, x: Tensor, derive: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, which is `derive(source)`, and so is cheap if that is."""
    recipe = vars(source).get("recipe")
    return cheap(x, lambda: derive(recipe())) if recipe else x


def dropping_cheap_tensors() -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(x: Tensor) -> Tensor | Recipe:
    # An op's own output would hold its graph in a cycle. A parameter stays itself, so that ZeRO-3 can free it.
    return vars(x).get("recipe") or (x if x.is_leaf else x.detach())


def _unpack(packed: Tensor | Recipe) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()
