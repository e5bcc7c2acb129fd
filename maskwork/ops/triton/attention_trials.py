"""The calls on which a candidate for attention is checked and timed, for each kind of call."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from maskwork.batch import PADDING
from maskwork.collation import find_pattern
from maskwork.ops.attention_inputs import Visibility
from maskwork.ops.cases import Case, Cases
from maskwork.ops.selfcheck import OpShapes, attention_cases
from maskwork.ops.triton.attention import side_by_side

_PATTERNED = ("whole", "packed")
_LONGEST_CHECK = 272
"""Longer than two tiles of any kernel."""


def kinds_in_training(shapes: OpShapes) -> tuple[str, ...]:
    plain = not shapes.dropout and shapes.position_terms == ("none",)
    return (*_PATTERNED, "none") if plain else shapes.position_terms


def checks(kind: str, cases: Cases, shapes: OpShapes) -> Iterator[Case]:
    """Calls that are small enough to compare with the reference."""
    if kind in _PATTERNED:
        few = replace(shapes, heads=min(shapes.heads, 2), seq_len=min(shapes.seq_len, _LONGEST_CHECK))
        for causal in (False, True):
            yield _patterned(cases, replace(few, causal=causal), 2, packed=kind == "packed", padded=kind == "packed")
    else:
        yield from attention_cases(cases, replace(shapes, position_terms=(kind,)))


def layer(kind: str, cases: Cases, shapes: OpShapes, rows: int) -> Case:
    """One layer's call on a micro-batch of the model's real size."""
    if kind in _PATTERNED:
        return _patterned(cases, shapes, rows, packed=kind == "packed", padded=False)
    # XLNet's permutations leave few tiles full or empty.
    pattern = "mixed" if kind == "segments" else "causal" if shapes.causal else "full"
    keys = shapes.seq_len + shapes.memory
    return cases.attention(
        rows, shapes.seq_len, keys, shapes.heads, shapes.head_size, terms=kind, pattern=pattern, p=shapes.dropout
    )


def both_passes(attention: Callable[..., torch.Tensor], case: Case) -> Callable[[], None]:
    """What is timed. Where q, k and v are slices of one product, their gradients must end up in one buffer too."""
    learned = list(case.learned().values())
    fused, grad = side_by_side(*learned[:3]), torch.ones_like(learned[0])

    @torch.enable_grad()
    def run() -> None:
        gradients = torch.autograd.grad(case.call(attention), learned, grad)[:3]
        if fused and not side_by_side(*gradients):
            torch.stack(gradients, 2)

    return run


def _patterned(cases: Cases, shapes: OpShapes, rows: int, *, packed: bool, padded: bool) -> Case:
    """A packed row has three documents, cut at places of its own. If `padded`, the first row's last is padding."""
    index = np.tile(np.arange(shapes.seq_len, dtype=np.int32), (rows, 1))
    cuts = np.random.default_rng(0).integers(shapes.seq_len, size=(2 if packed else 0, rows, 1))
    document = (index >= cuts).sum(0, dtype=np.int32)
    if padded:
        document[0, document[0] == document[0, -1]] = PADDING
    rank = index if shapes.causal else np.zeros_like(index)
    fields = [torch.from_numpy(x).to(cases.device) for x in (document, rank)]
    visibility = Visibility(fields[0], fields[1], fields[0], fields[1], find_pattern(document, rank))
    q, k, v = cases.floats(rows, shapes.seq_len, 3, shapes.heads, shapes.head_size).unbind(2)
    scoring = {"visibility": visibility, "scale": shapes.head_size**-0.5, "terms": None, "drop": None}
    return Case("attention", {"q": q, "k": k, "v": v} | scoring)
