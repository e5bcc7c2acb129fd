"""The launches of the attention kernels."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import T5RelativeBias, Visibility, XLNetRelativeBias
from maskwork.ops.fused.attention import Kept, Scoring
from maskwork.ops.slices import are_side_by_side, room_side_by_side
from maskwork.ops.triton import hashing, launching
from maskwork.ops.triton.attention import kernels, t5, tiles, xlnet

LARGEST_HEAD = 128
_PADDING: int = tiles.PADDING.value

Arguments = dict[str, Any]


class Tiling(NamedTuple):
    """A program owns `own` queries and walks over the keys, `step` at a time; for dk and dv, the other way round.

    Both are powers of two: `own` up to 128, and `step` up to 64 and at most `own`.
    """

    own: int
    step: int
    warps: int
    stages: int


def default_tiling(dtype: torch.dtype, head_size: int) -> Tiling:
    """In 16 bits, the best all-rounder of those timed on an H100. In fp32, one that spills few registers."""
    if dtype == torch.float32:
        return Tiling(32, 32, 8 if head_size > 32 else 4, 1)
    # Hopper's products need 64 rows for every 4 warps.
    return Tiling(64, 32 if head_size > 64 else 64, 4, 3)


@dataclass(frozen=True)
class TritonAttention:
    """The forward and the backward pass, each with a given tiling or the default one."""

    forward_tiling: Tiling | None = None
    backward_tiling: Tiling | None = None

    def attention_forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Kept]:
        scoring.check_shapes(q, k, v)
        rows, queries, heads, size = q.shape
        tiling = self.forward_tiling or default_tiling(q.dtype, size)
        call = _arguments(q, k, v, scoring) | _by_queries(scoring.visibility, tiling)
        if isinstance(scoring.terms, XLNetRelativeBias):
            call |= _relative_bias(q, call)
        out = q.new_empty(q.shape)
        kept = {"lse": q.new_empty(rows, heads, _padded(queries), dtype=torch.float32)}
        if scoring.drop:
            kept["columns"] = _column_words(scoring.drop.key, _padded(k.shape[1]))
        _launch(kernels.forward, rows * heads * _blocks(queries, tiling.own), call | kept | {"out": out})
        return out, kept

    def attention_backward(
        self, grad: Tensor, out: Tensor, kept: Kept, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[str, Tensor]:
        rows, queries, heads, size = q.shape
        terms, lse = scoring.terms, kept["lse"]
        tiling = self.backward_tiling or default_tiling(q.dtype, size)
        blocks = _blocks(queries, tiling.own)
        dq, dk, dv = _gradients_like(q, k, v)
        given = _arguments(q, k, v, scoring) | _by_queries(scoring.visibility, tiling)
        given |= _strided("dq", "m", dq) | _strided("dk", "n", dk) | _strided("dv", "n", dv)

        gradients = {"q": dq, "k": dk, "v": dv}
        call = given | kept | {"out": out, "dout": grad.contiguous(), "delta": torch.empty_like(lse)}
        if scoring.drop:
            call["multipliers"], call["addends"] = lse.new_empty(2, *lse.shape, dtype=torch.int32)
        if isinstance(terms, T5RelativeBias):
            call |= _room_for_table_gradient(terms, lse, blocks, tiling)
            gradients["table"] = call["dtable"]
        if isinstance(terms, XLNetRelativeBias):
            call |= _relative_bias(q, given)
            call["dbias"] = given["dbias"] = torch.empty_like(call["bias"])
            call["dcontrast"] = given["dcontrast"] = torch.empty_like(lse)
        _launch(kernels.backward_queries, rows * heads * blocks, call)
        by_keys = call | _by_keys(scoring.visibility, tiling)
        _launch(kernels.backward_keys, rows * k.shape[2] * _blocks(k.shape[1], tiling.own), by_keys)

        if isinstance(terms, XLNetRelativeBias):
            gradients |= _relative_gradients(q, terms, given)
        return gradients


TILINGS = {
    "triton": TritonAttention(),
    "triton_wide": TritonAttention(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2)),
    "triton_deep": TritonAttention(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),  # For dropout, and narrow windows.
}
"""Our own candidates for `train.attention`. All but the first are for 16-bit types only."""


def _launch(kernel: Any, programs: int, call: Arguments) -> None:
    """Gives the kernel those arguments that it names. One that this call does not have is None."""
    arguments = {name: call.get(name) for name in kernel.arg_names}
    launching.launch(kernel, (programs,), num_warps=call["warps"], num_stages=call["stages"], **arguments)


def _blocks(length: int, block: int) -> int:
    return (length + block - 1) // block


def _padded(length: int) -> int:
    return _blocks(length, _PADDING) * _PADDING


def _strided(name: str, token: str, x: Tensor) -> Arguments:
    """An activation and its strides. It is copied only if a token's heads and channels are not dense."""
    if x.stride()[2:] != (x.shape[3], 1):
        x = x.contiguous()
    return {name: x, f"stride_{name}b": x.stride(0), f"stride_{name}{token}": x.stride(1)}


def _gradients_like(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Room for dq, dk and dv. Inputs that lie side by side, as one product's do, get gradients that lie so too."""
    if are_side_by_side(q, k, v):
        return room_side_by_side(q, k, v)
    if are_side_by_side(k, v):
        return q.new_empty(q.shape), *room_side_by_side(k, v)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _arguments(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Arguments:
    """What the kernels take of attention's inputs, under the kernels' names."""
    _, queries, heads, size = q.shape
    terms, drop, keys = scoring.terms, scoring.drop, k.shape[1]
    fields = vars(terms) | scoring.visibility.tensors() if terms else scoring.visibility.tensors()
    call: Arguments = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in fields.items()}
    call |= _strided("q", "m", q) | _strided("k", "n", k) | _strided("v", "n", v)
    call |= {"scale": float(scoring.scale), "queries": queries, "keys": keys, "heads": heads, "drop_scale": 1.0}
    call |= {"BIAS": kernels.NO_BIAS.value, "HEAD_DIM": size, "BLOCK_D": max(16, launching.power_of_two(size))}
    call["GROUP"] = heads // k.shape[2]
    if window := scoring.visibility.window:
        call["radius"] = window.radius
    if isinstance(terms, T5RelativeBias):
        call |= {"BIAS": kernels.OFFSET_BIAS.value, "offsets": len(terms.buckets)}
        call["bias"] = _shifted_copies(terms, scoring.visibility)
    if isinstance(terms, XLNetRelativeBias):
        call |= {"BIAS": kernels.DENSE_BIAS.value, "offsets": terms.position_keys.shape[1]}
    return call | launching.dropout_arguments(drop, q) if drop else call


def _column_words(key: Tensor, count: int) -> Tensor:
    """Dropout's words for the keys."""
    table = key.new_empty(count, dtype=torch.int32)
    launching.launch(hashing.tabulate_columns, (count // _PADDING,), table=table, drop_key=key, block=_PADDING)
    return table


def _shifted_copies(terms: T5RelativeBias, visibility: Visibility) -> Tensor:
    """T5's table as `t5.py` reads it. A stack's layers share a table and a visibility, which keeps this."""
    table, offsets = terms.table, len(terms.buckets)
    # An inference tensor has no version. The table is kept too, so that no other tensor can come by its id.
    name = ("copies", id(table), None if table.is_inference() else table._version)
    if name not in visibility.derived:
        heads, width = table.shape[1], _padded(offsets) + 2 * t5.MARGIN.value
        made = table.new_empty(heads, t5.COPIES.value, width)
        launching.launch(
            t5.shift_copies, (heads, width // _PADDING),
            copies=made, table=table.contiguous(), buckets=terms.buckets.contiguous(), offsets=offsets, heads=heads,
        )  # fmt: skip
        visibility.derived[name] = table, made
    copies: Tensor = visibility.derived[name][1]
    return copies


def _room_for_table_gradient(terms: T5RelativeBias, lse: Tensor, blocks: int, tiling: Tiling) -> Arguments:
    """The buffers through which `t5.py` sums it, in their order."""
    (rows, heads, _), offsets = lse.shape, len(terms.buckets)
    width = (_blocks(offsets - 1, tiling.step) + 1) * tiling.step
    residues = (rows * heads * blocks, t5.COPIES.value, t5.MARGIN.value + _padded(width))
    return {
        "scratch": terms.table.new_empty(*lse.shape, width),
        "residues": lse.new_empty(residues),
        "dbias": lse.new_empty(heads, rows * blocks, _padded(offsets)),
        "dtable": lse.new_empty(terms.table.shape),
        "share_count": rows * blocks,
        "bucket_count": len(terms.table),
    }


def _by_queries(visibility: Visibility, tiling: Tiling) -> Arguments:
    """The arguments that make each program own a block of queries."""
    blocks = {"BLOCK_M": tiling.own, "BLOCK_N": tiling.step, "warps": tiling.warps, "stages": tiling.stages}
    return blocks | find_spans(visibility, "query", tiling)


def _by_keys(visibility: Visibility, tiling: Tiling) -> Arguments:
    return {"BLOCK_N": tiling.own, "BLOCK_M": tiling.step} | find_spans(visibility, "key", tiling)


def find_spans(visibility: Visibility, owner: Literal["query", "key"], tiling: Tiling) -> Arguments:
    """The `spans` [rows, blocks, 4] of one side's blocks, and the other side's fields. The visibility keeps them."""
    name = ("spans", owner, tiling.own, tiling.step)
    if name not in visibility.derived:
        fields: Arguments = {"own_in_window": None, "other_in_window": None}
        for field, x in visibility.tensors().items():
            side, _, part = field.partition("_")
            fields[f"{'own' if side == owner else 'other'}_{part}"] = x.contiguous()
        (rows, own_length), other_length = fields["own_rank"].shape, fields["other_rank"].shape[1]
        blocks, window = _blocks(own_length, tiling.own), visibility.window
        made = {
            "spans": fields["own_rank"].new_empty(rows, blocks, 4),
            "other_fields": fields["own_rank"].new_empty(rows, 2, _padded(other_length)),
            "other_positions": window and fields["own_rank"].new_empty(rows, _padded(other_length)),
        }
        launching.launch(
            tiles.find_spans, (rows * blocks,), **made, **fields, own_length=own_length,
            other_length=other_length, radius=window and window.radius, SIGN=1 if owner == "query" else -1,
            BLOCK_OWN=tiling.own, BLOCK_OTHER=tiling.step,
        )  # fmt: skip
        visibility.derived[name] = made
    found: Arguments = visibility.derived[name]
    return found


def _relative_bias(q: Tensor, call: Arguments) -> Arguments:
    """XLNet's terms as the attention kernels take them. Nothing of this is kept between the passes."""
    rows, queries, heads, _ = q.shape
    made = {"bias": q.new_empty(rows, heads, _padded(queries), _padded(call["keys"]))}
    if call["segment_keys"] is not None:
        made["contrast"] = q.new_empty(rows, heads, _padded(queries), dtype=torch.float32)
    content_q = q.new_empty(q.shape)
    programs = rows * heads * _blocks(queries, call["BLOCK_M"])
    _launch(xlnet.relative_bias, programs, call | made | {"content_q": content_q})
    return made | _strided("q", "m", content_q)


def _relative_gradients(q: Tensor, terms: XLNetRelativeBias, call: Arguments) -> dict[str, Tensor]:
    """The gradients of XLNet's terms. They share a buffer, so that one launch zeroes them."""
    rows, queries, heads, _ = q.shape
    learned = terms.learned()
    counts = [x.numel() for x in learned.values()]
    sums = q.new_zeros(sum(counts), dtype=torch.float32)
    call = call | {f"d{name}": part for name, part in zip(learned, sums.split(counts), strict=True)}
    _launch(xlnet.relative_backward_queries, rows * heads * _blocks(queries, call["BLOCK_M"]), call)
    call["BAND"] = min(call["BLOCK_M"], 64)  # Fewer rows would not make one of Hopper's products.
    _launch(xlnet.relative_backward_keys, rows * heads * _blocks(call["offsets"], call["BAND"]), call)
    return {name: call[f"d{name}"].view(x.shape) for name, x in learned.items()}
