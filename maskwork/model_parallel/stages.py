"""Cutting a list of layers into pipeline stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from maskwork.errors import UserError, did_you_mean


def balanced_stages(costs: Sequence[float], stages: int) -> list[range]:
    """The contiguous split with the cheapest slowest stage; among equals, the most even."""
    total = [0.0, *accumulate(costs)]
    # best[n]: (slowest stage, sum of squares, starts) for the first n layers in the stages so far.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, ())}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (max(slowest, total[end] - total[start]), squares + (total[end] - total[start]) ** 2, (*starts, start))
                for start, (slowest, squares, starts) in best.items()
                if start < end
            )
            for end in range(stage, len(costs) - stages + stage + 1)
        }
    return [range(*bounds) for bounds in pairwise([*best[len(costs)][2], len(costs)])]


def named_stages(layers: Sequence[str], firsts: Sequence[str], stages: int) -> list[range]:
    for name in firsts:
        if name not in layers:
            raise UserError(f"parallel.split names no layer '{name}'. {did_you_mean(name, layers)}")
    bounds = [0, *map(layers.index, firsts), len(layers)]
    if len(firsts) != stages - 1 or any(start >= end for start, end in pairwise(bounds)):
        raise UserError(
            f"parallel.split must name {stages - 1} layers, in order and after the first, from: {', '.join(layers)}."
        )
    return [range(*pair) for pair in pairwise(bounds)]
