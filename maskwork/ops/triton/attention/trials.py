"""The calls on which a candidate for attention is checked and timed, for each kind of call."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from maskwork.batch import PADDING
from maskwork.collation import find_pattern
from maskwork.ops import column_sums
from maskwork.ops.attention_inputs import NARROW_RADIUS, Visibility, Window
from maskwork.ops.cases import Case, Cases
from maskwork.ops.selfcheck import OpShapes, as_in_the_model, attention_cases
from maskwork.ops.slices import are_side_by_side, joined

_PATTERNED = ("whole", "packed", "banded")
_WINDOWED = ("banded", "window")
_LONGEST_CHECK = 272
"""Longer than two tiles of any kernel."""


def kinds_in_training(shapes: OpShapes) -> tuple[str, ...]:
    plain = not shapes.attention_dropout and shapes.position_terms == ("none",)
    kinds = [terms for terms in shapes.position_terms if terms != "none"]
    if "none" in shapes.position_terms and shapes.radii:
        kinds = [*(_WINDOWED if plain else ["window"]), *kinds]
    if "none" in shapes.position_terms and None in shapes.windows:
        kinds = [*(["whole", "packed", "none"] if plain else ["none"]), *kinds]
    return tuple(kinds)


def checks(kind: str, cases: Cases, shapes: OpShapes) -> Iterator[Case]:
    """Calls that are small enough to compare with the reference."""
    if kind in _PATTERNED:
        few = replace(shapes, heads=shapes.few_heads, seq_len=min(shapes.seq_len, _LONGEST_CHECK))
        radius = min(*shapes.radii, max(few.seq_len // 4, NARROW_RADIUS + 1)) if kind == "banded" else None
        for causal in (False, True):
            case = _patterned(
                cases, replace(few, causal=causal), 2, radius, packed=kind != "whole", padded=kind != "whole"
            )
            yield as_in_the_model(case, cases, shapes)
    else:
        windows = shapes.windows if kind in ("offset", "segments") else (_radius(kind, shapes),)
        yield from attention_cases(cases, replace(shapes, position_terms=(_terms(kind),), windows=windows))


def layer(kind: str, cases: Cases, shapes: OpShapes, rows: int) -> Case:
    """One layer's call on a micro-batch of the model's real size. It may rotate its own q and k again and again."""
    case = _unrotated_layer(kind, cases, shapes, rows)
    if shapes.rotates_in_attention:
        rotations = 2 * (cases.rotation(rows, shapes.seq_len, shapes.head_size),)
        return Case(case.op, case.arguments | {"rotations": rotations})
    return case


def _unrotated_layer(kind: str, cases: Cases, shapes: OpShapes, rows: int) -> Case:
    radius = _radius(kind, shapes)
    if kind in _PATTERNED:
        return _patterned(cases, shapes, rows, radius, packed=kind != "whole", padded=False)
    # XLNet's permutations leave few tiles full or empty.
    pattern = "mixed" if kind == "segments" else "causal" if shapes.causal else "full"
    keys = shapes.seq_len + shapes.memory
    return cases.attention(
        rows, shapes.seq_len, keys, shapes.heads, shapes.head_size,
        terms=_terms(kind), pattern=pattern, p=shapes.attention_dropout, group=shapes.group, radius=radius,
    )  # fmt: skip


def both_passes(attention: Callable[..., torch.Tensor], case: Case, shapes: OpShapes) -> Callable[[], None]:
    """What is timed. Where q, k and v are slices of one product, their gradients must end up in one buffer too.

    The op `rotary` puts them there at no cost. Where the product has a bias, they must also be summed.
    """
    learned = list(case.learned().values())
    fused, grad = are_side_by_side(*learned[:3]) and not shapes.qk_norm, torch.ones_like(learned[0])
    if shapes.biased_attention:
        column_sums.ask_for(learned[0])

    @torch.enable_grad()
    def run() -> None:
        gradients = torch.autograd.grad(case.call(attention), learned, grad)[:3]
        if fused:
            of_product = joined([x.flatten(0, 1).flatten(1) for x in gradients], 1)
            if shapes.biased_attention:
                column_sums.of(of_product)

    return run


def _terms(kind: str) -> str:
    return "none" if kind == "window" else kind


def _radius(kind: str, shapes: OpShapes) -> int | None:
    return max(shapes.radii) if kind in _WINDOWED else None


def _patterned(cases: Cases, shapes: OpShapes, rows: int, radius: int | None, *, packed: bool, padded: bool) -> Case:
    """A packed row has three documents, cut at places of its own. If `padded`, the first row's last is padding."""
    index = np.tile(np.arange(shapes.seq_len, dtype=np.int32), (rows, 1))
    cuts = np.random.default_rng(0).integers(shapes.seq_len, size=(2 if packed else 0, rows, 1))
    document = (index >= cuts).sum(0, dtype=np.int32)
    if padded:
        document[0, document[0] == document[0, -1]] = PADDING
    rank = index if shapes.causal else np.zeros_like(index)
    documents, ranks, positions = (torch.from_numpy(x).to(cases.device) for x in (document, rank, index))
    window = None if radius is None else Window(radius, positions, positions)
    visibility = Visibility(documents, ranks, documents, ranks, find_pattern(document, rank, index), window)
    heads = [shapes.heads, *2 * [shapes.heads // shapes.group]]
    q, k, v = cases.floats(rows, shapes.seq_len, sum(heads), shapes.head_size).split_with_sizes(heads, 2)
    scoring = {"visibility": visibility, "scale": shapes.head_size**-0.5, "terms": None, "drop": None}
    return Case("attention", {"q": q, "k": k, "v": v} | scoring)
