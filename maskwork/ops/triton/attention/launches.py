"""The launches of the attention kernels."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops import column_sums
from maskwork.ops.attention_inputs import (
    MOST_KEYS_TABULATED,
    NARROW_RADIUS,
    PositionBias,
    Rotation,
    T5RelativeBias,
    Visibility,
    XLNetRelativeBias,
)
from maskwork.ops.fused.attention import Kept, Scoring
from maskwork.ops.slices import are_side_by_side, room_side_by_side
from maskwork.ops.triton import hashing, launching, rotary
from maskwork.ops.triton.attention import kernels, masks, t5, tiles, xlnet, xlnet_sorted

LARGEST_HEAD = 256
_LARGEST_HEAD_IN_ONE_LAUNCH = 128
_MOST_KEYS_UNSORTED = 64
"""Rows of a single tile gain less from alignment than XLNet's sort costs in launches."""
_REGISTERS_FOR_THREE_PROGRAMS = 168
"""With heads of 64 and no bias, two kernels would take a few more, and then only two programs would fit an SM."""
_PADDING: int = tiles.PADDING.value

Arguments = dict[str, Any]
Side = Literal["query", "key"]
R = TypeVar("R")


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
        return Tiling(16, 16, 8, 1) if head_size > 128 else Tiling(32, 32, 8 if head_size > 32 else 4, 1)
    # Hopper's products need 64 rows for every 4 warps.
    return Tiling(64, 32 if head_size > 64 else 64, 4, 2 if head_size > 128 else 3)


@dataclass(frozen=True)
class TritonAttention:
    """The forward and the backward pass, each with a given tiling or the default one."""

    forward_tiling: Tiling | None = None
    backward_tiling: Tiling | None = None
    plain: bool = False
    """Do without inline assembly, tabulated masks and sorted queries; leave rotations and column sums to others."""

    def rotate_in_place(
        self, q: Tensor, k: Tensor, v: Tensor, rotations: tuple[Rotation, Rotation], terms: PositionBias
    ) -> bool:
        halves_fit_a_block = q.shape[3] == _block_d(q.shape[3])
        return self._finishes_gradients(terms) and halves_fit_a_block and rotary.rotate_in_place(q, k, v, rotations)

    def attention_forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Kept]:
        scoring.check_shapes(q, k, v)
        if scoring.scale <= 0:  # The kernels find a row's largest score before they scale it.
            raise ValueError(f"Attention's scale must be positive, not {scoring.scale}.")
        rows, queries, heads, size = q.shape
        tiling = self.forward_tiling or default_tiling(q.dtype, size)
        call = self._arguments(q, k, v, scoring, tiling)
        if isinstance(scoring.terms, XLNetRelativeBias):
            call |= _relative_bias(q, call)
        out = q.new_empty(q.shape)
        kept = {"lse": q.new_empty(rows, heads, _padded(queries), dtype=torch.float32)}
        if scoring.drop:
            kept["columns"] = _column_words(scoring.drop.key, _padded(k.shape[1]))
        _launch_by_queries(kernels.forward, call | kept | {"out": out})
        return out, kept

    def attention_backward(
        self, grad: Tensor, out: Tensor, kept: Kept, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[str, Tensor]:
        terms, lse = scoring.terms, kept["lse"]
        tiling = self.backward_tiling or default_tiling(q.dtype, q.shape[3])
        call = self._arguments(q, k, v, scoring, tiling) | kept
        call |= {"out": out, "dout": grad.contiguous(), "delta": torch.empty_like(lse)}
        call |= _room_for_gradients(q, k, v, tiling, summed=scoring.biased and self._finishes_gradients(terms))
        gradients = {name: call[f"d{name}"] for name in "qkv"}
        if scoring.drop:
            call["multipliers"], call["addends"] = lse.new_empty(2, *lse.shape, dtype=torch.int32)
        for name, rotation in zip("qk", scoring.rotations or (), strict=False):
            call[f"{name}_cos"], call[f"{name}_sin"] = rotation.cos_sin
        by_keys = self._blocks_of("key", scoring.visibility, tiling, covering="order" in call)

        if isinstance(terms, XLNetRelativeBias):
            # The gradients of the terms share a buffer, so that one launch zeroes them.
            learned = terms.learned()
            counts = [x.numel() for x in learned.values()]
            for name, part in zip(learned, lse.new_zeros(sum(counts)).split(counts), strict=True):
                call[f"d{name}"] = gradients[name] = part.view(learned[name].shape)
            if "order" in call:
                _sorted_backward(q, call, by_keys)
            else:
                _relative_backward(q, call, by_keys)
            return gradients
        if terms:
            call |= _room_for_table_gradient(terms, lse, _blocks(q.shape[1], tiling.own), tiling)
            call["padded_position"] = _padded_rows(scoring.visibility, terms.query_position)
            gradients["table"] = call["dtable"]
        _launch_by_queries(kernels.backward_queries, call)
        _launch_backward_keys(call | by_keys)
        return gradients

    def _blocks_of(self, owner: Side, visibility: Visibility, tiling: Tiling, covering: bool = False) -> Arguments:
        """The arguments that make each program own a block of queries, or of keys."""
        found, window = find_spans(visibility, owner, tiling), visibility.window
        if covering:
            found = found | {"spans": _covering_spans(visibility, tiling)}
        if not self.plain and visibility.key_rank.shape[1] <= MOST_KEYS_TABULATED:
            make = functools.partial(_tabulate_visible, visibility, owner, tiling, found)
            found = found | {"visible": _once(visibility, ("visible",), [found["spans"]], make)}
        narrow = not self.plain and window is not None and window.radius <= NARROW_RADIUS
        blocks = ("BLOCK_M", "BLOCK_N") if owner == "query" else ("BLOCK_N", "BLOCK_M")
        # With one loop in `backward_keys`, ptxas would wait after each of Hopper's products.
        first_kind = tiles.MASKED if narrow and owner == "query" else tiles.FULL
        return found | {blocks[0]: tiling.own, blocks[1]: tiling.step, "FIRST_KIND": first_kind.value}

    def _finishes_gradients(self, terms: PositionBias) -> bool:
        """Whether the backward kernels may turn gradients back and sum them. XLNet's dq is completed after them."""
        return not self.plain and not isinstance(terms, XLNetRelativeBias)

    def _arguments(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, tiling: Tiling) -> Arguments:
        visibility, terms = scoring.visibility, scoring.terms
        call = _inputs(q, k, v, scoring) | self._blocks_of("query", visibility, tiling)
        call |= {"warps": tiling.warps, "stages": tiling.stages}
        call["PTX"] = not self.plain and launching.runs_assembly()
        small_tiles = q.itemsize == 2 and tiling.own <= 64
        call["few_registers"] = not self.plain and terms is None and small_tiles and q.shape[3] <= 64
        if isinstance(terms, XLNetRelativeBias) and not self.plain and k.shape[1] > _MOST_KEYS_UNSORTED:
            call |= _sorted_queries(terms, visibility, call, tiling)
        whole_tiles = "order" in call or (isinstance(terms, T5RelativeBias) and not self.plain)
        call["TRANSPOSE_BY_PRODUCT"] = whole_tiles and small_tiles
        return call


TILINGS = {
    "triton": TritonAttention(),
    "triton_wide": TritonAttention(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2)),
    "triton_deep": TritonAttention(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),  # For dropout, and narrow windows.
}
"""Our own candidates for `train.attention`. All but the first are for 16-bit types only."""


def _launch(kernel: Any, programs: int, call: Arguments) -> None:
    """Gives the kernel those arguments that it names. One that this call does not have is None."""
    arguments = {name: call.get(name) for name in kernel.arg_names}
    if call["few_registers"] and kernel in (kernels.forward, kernels.backward_queries):
        arguments["maxnreg"] = _REGISTERS_FOR_THREE_PROGRAMS
    launching.launch(kernel, (programs,), num_warps=call["warps"], num_stages=call["stages"], **arguments)


def _launch_by_queries(kernel: Any, call: Arguments) -> None:
    _launch(kernel, len(call["q"]) * call["heads"] * _blocks(call["queries"], call["BLOCK_M"]), call)


def _launch_backward_keys(call: Arguments) -> None:
    rows, keys, kv_heads, size = call["k"].shape
    # dv comes first, as dk's launch may overwrite the bias.
    for left_out in ({"dk": None}, {"dv": None}) if size > _LARGEST_HEAD_IN_ONE_LAUNCH else ({},):
        _launch(kernels.backward_keys, rows * kv_heads * _blocks(keys, call["BLOCK_N"]), call | left_out)


def _block_d(head_size: int) -> int:
    return max(16, launching.power_of_two(head_size))


def _blocks(length: int, block: int) -> int:
    return (length + block - 1) // block


def _padded(length: int) -> int:
    return _blocks(length, _PADDING) * _PADDING


def _strided(name: str, token: str, x: Tensor) -> Arguments:
    """An activation and its strides. It is copied only if a token's heads and channels are not dense."""
    if x.stride()[2:] != (x.shape[3], 1):
        x = x.contiguous()
    return {name: x, f"stride_{name}b": x.stride(0), f"stride_{name}{token}": x.stride(1)}


def _room_for_gradients(q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, *, summed: bool) -> Arguments:
    """dq, dk and dv. Inputs that lie side by side, as one product's do, get gradients that lie so too.

    If `summed`, each buffer also gets room for the sums of its blocks of tokens.
    """
    inputs, call = {"q": q, "k": k, "v": v}, Arguments()
    for names in ("qkv",) if are_side_by_side(q, k, v) else ("q", "kv") if are_side_by_side(k, v) else "qkv":
        parts = room_side_by_side(*(inputs[name] for name in names))
        for name, part in zip(names, parts, strict=True):
            call |= _strided(f"d{name}", "m" if name == "q" else "n", part)
        if summed:
            (rows, length, _, size), widths = parts[0].shape, [part.shape[2] for part in parts]
            sums = q.new_empty(rows * _blocks(length, tiling.own), sum(widths) * size, dtype=torch.float32)
            column_sums.leave(parts[0], sums)
            for name, part in zip(names, sums.split([heads * size for heads in widths], 1), strict=True):
                call |= {f"d{name}_sums": part, f"stride_d{name}_sums": sums.shape[1]}
    return call


def _inputs(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Arguments:
    """What the kernels take of attention's inputs, under the kernels' names."""
    _, queries, heads, size = q.shape
    terms, drop, keys = scoring.terms, scoring.drop, k.shape[1]
    fields = vars(terms) | scoring.visibility.tensors() if terms else scoring.visibility.tensors()
    call: Arguments = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in fields.items()}
    call |= _strided("q", "m", q) | _strided("k", "n", k) | _strided("v", "n", v)
    call |= {"scale": float(scoring.scale), "queries": queries, "keys": keys, "heads": heads, "drop_scale": 1.0}
    call |= {"BIAS": kernels.NO_BIAS.value, "HEAD_DIM": size, "BLOCK_D": _block_d(size)}
    call["GROUP"] = heads // k.shape[2]
    if window := scoring.visibility.window:
        call["radius"] = window.radius
    if isinstance(terms, T5RelativeBias):
        call |= {"BIAS": kernels.OFFSET_BIAS.value, "offsets": len(terms.buckets)}
        call["bias"] = _once(scoring.visibility, ("copies",), [terms.table], lambda: _shifted_copies(terms))
    if isinstance(terms, XLNetRelativeBias):
        call |= {"BIAS": kernels.DENSE_BIAS.value, "offsets": terms.position_keys.shape[1]}
        if terms.query_segment is not None and terms.key_segment is not None:
            call["query_segment"] = _padded_rows(scoring.visibility, terms.query_segment)
            call["key_segment"] = _padded_rows(scoring.visibility, terms.key_segment)
    return call | launching.dropout_arguments(drop, q) if drop else call


def _column_words(key: Tensor, count: int) -> Tensor:
    """Dropout's words for the keys."""
    table = key.new_empty(count, dtype=torch.int32)
    launching.launch(hashing.tabulate_columns, (count // _PADDING,), table=table, drop_key=key, block=_PADDING)
    return table


def _once(visibility: Visibility, name: tuple[Hashable, ...], tensors: Sequence[Tensor], make: Callable[[], R]) -> R:
    """What `make` gives for these very tensors. The visibility keeps it for all the layers that share them."""
    # An inference tensor has no version. The tensors are kept too, so that no others can come by their ids.
    name = (*name, *((id(x), None if x.is_inference() else x._version) for x in tensors))
    if name not in visibility.derived:
        visibility.derived[name] = make(), tensors
    made: R = visibility.derived[name][0]
    return made


def _padded_rows(visibility: Visibility, values: Tensor) -> Tensor:
    padding = (0, -values.shape[1] % _PADDING)
    return _once(visibility, ("padded",), [values], lambda: F.pad(values, padding).contiguous())


def _shifted_copies(terms: T5RelativeBias) -> Tensor:
    """T5's table as `t5.py` reads it."""
    offsets, heads = len(terms.buckets), terms.table.shape[1]
    width = _padded(offsets) + 2 * t5.MARGIN.value
    copies = terms.table.new_empty(heads, t5.COPIES.value, width)
    launching.launch(
        t5.shift_copies, (heads, width // _PADDING),
        copies=copies, table=terms.table.contiguous(), buckets=terms.buckets.contiguous(), offsets=offsets, heads=heads,
    )  # fmt: skip
    return copies


def _room_for_table_gradient(terms: T5RelativeBias, lse: Tensor, blocks: int, tiling: Tiling) -> Arguments:
    """The buffers through which `t5.py` sums it, in their order."""
    (rows, heads, _), offsets = lse.shape, len(terms.buckets)
    width = (_blocks(offsets - 1, tiling.step) + 1) * tiling.step
    residues = (rows * heads * blocks, t5.COPIES.value, _PADDING + _padded(width))
    return {
        "scratch": terms.table.new_empty(*lse.shape, width),
        "residues": lse.new_empty(residues),
        "dbias": lse.new_empty(heads, rows * blocks, _padded(offsets)),
        "dtable": lse.new_empty(terms.table.shape),
        "share_count": rows * blocks,
        "bucket_count": len(terms.table),
    }


def find_spans(visibility: Visibility, owner: Side, tiling: Tiling) -> Arguments:
    """The `spans` [rows, blocks, 4] of one side's blocks, and the other side's fields. Private keys add a second."""

    def find() -> Arguments:
        sides = _sides(visibility, owner, tiling)
        like, other_length = sides["own_rank"], _padded(sides["other_length"])
        made = {
            "spans": like.new_empty(len(like), _blocks(sides["own_length"], tiling.own), 4),
            "other_fields": like.new_empty(len(like), 2, other_length),
            "other_positions": visibility.window and like.new_empty(len(like), other_length),
        }
        _launch_by_spans(tiles.find_spans, sides | made)
        if visibility.key_private is not None:
            wide_spans = made["spans"]
            made["spans"], made["second_spans"] = torch.empty_like(wide_spans), torch.empty_like(wide_spans)
            made["key_private"] = _padded_rows(visibility, visibility.key_private)
            _launch_by_spans(masks.narrow_spans, sides | made | {"wide_spans": wide_spans})
        return made

    return _once(visibility, ("spans", owner, tiling.own, tiling.step), [], find)


def _tabulate_visible(visibility: Visibility, owner: Side, tiling: Tiling, found: Arguments) -> Tensor:
    sides, (rows, blocks, _) = _sides(visibility, owner, tiling), found["spans"].shape
    words = _blocks(sides["other_length"], tiling.step) * _blocks(tiling.step, masks.WORD.value)
    visible: Tensor = found["spans"].new_empty(rows, blocks, words, tiling.own)
    _launch_by_spans(masks.tabulate_visible, sides | found | {"visible": visible})
    return visible


def _launch_by_spans(kernel: Any, given: Arguments) -> None:
    launching.launch(kernel, (given["spans"].numel() // 4,), **{name: given.get(name) for name in kernel.arg_names})


def _sides(visibility: Visibility, owner: Side, tiling: Tiling) -> Arguments:
    """The visibility, as a kernel takes it whose programs own blocks of one side."""
    sides: Arguments = {}
    for field, x in visibility.tensors().items():
        side, _, part = field.partition("_")
        sides[f"{'own' if side == owner else 'other'}_{part}"] = x.contiguous()
    sides |= {"own_length": sides["own_rank"].shape[1], "other_length": sides["other_rank"].shape[1]}
    sides |= {"radius": visibility.window and visibility.window.radius, "SIGN": 1 if owner == "query" else -1}
    return sides | {"BLOCK_OWN": tiling.own, "BLOCK_OTHER": tiling.step}


def _sorted_queries(terms: XLNetRelativeBias, visibility: Visibility, call: Arguments, tiling: Tiling) -> Arguments:
    sizes = (call["heads"], tiling.own, tiling.step)
    order = _once(
        visibility,
        ("order", terms.zero, len(terms.position_keys), *sizes),
        [terms.query_position, terms.table_of_row],
        lambda: xlnet_sorted.sort_queries(terms, call["spans"], *sizes),
    )
    return {"order": order, "slots": order.shape[1], "RUN": xlnet_sorted.RUN}


def _relative_bias(q: Tensor, call: Arguments) -> Arguments:
    """XLNet's terms as the attention kernels take them. Nothing of this is kept between the passes."""
    rows, queries, heads, _ = q.shape
    made = {"bias": q.new_empty(rows, heads, _padded(queries), _padded(call["keys"]))}
    if call["segment_keys"] is not None:
        made["contrast"] = q.new_empty(rows, heads, _padded(queries), dtype=torch.float32)
    content_q = q.new_empty(q.shape)
    call = call | made | {"content_q": content_q}
    if "order" in call:
        _launch(xlnet_sorted.sorted_bias, heads * call["slots"] // call["BLOCK_M"], call)
    else:
        _launch_by_queries(xlnet.relative_bias, call)
    return made | _strided("q", "m", content_q)


def _relative_backward(q: Tensor, call: Arguments, by_keys: Arguments) -> None:
    made = _relative_bias(q, call)
    call = call | {"dbias": torch.empty_like(made["bias"]), "dcontrast": torch.empty_like(call["lse"])}
    _launch_by_queries(kernels.backward_queries, call | made)
    _launch_backward_keys(call | made | by_keys)
    _launch_by_queries(xlnet.relative_backward_queries, call)
    call["BAND"] = _band(call)
    _launch(xlnet.relative_backward_keys, len(q) * call["heads"] * _blocks(call["offsets"], call["BAND"]), call)


def _sorted_backward(q: Tensor, call: Arguments, by_keys: Arguments) -> None:
    heads, slots = call["heads"], call["slots"]
    call = call | {"position_q": q.new_empty(heads, slots, q.shape[3]), "BAND": _band(call)}
    made = _relative_bias(q, call)
    call["dscores"] = made["bias"]
    _launch_by_queries(kernels.prepare_backward, call)
    _launch_backward_keys(call | made | by_keys)
    _launch(xlnet_sorted.sorted_backward_queries, heads * slots // call["BLOCK_M"], call)
    _launch_by_queries(xlnet_sorted.content_backward_queries, call)
    bands = _blocks(call["offsets"], call["BAND"])
    _launch(xlnet_sorted.sorted_backward_keys, heads * slots // call["RUN"] * bands, call)


def _band(call: Arguments) -> int:
    """The offsets of a program that sums the position keys' gradient. One of Hopper's products needs 64."""
    return min(int(call["BLOCK_M"]), 64)


def _covering_spans(visibility: Visibility, tiling: Tiling) -> Tensor:
    """The keys' spans, for a `backward_keys` that overwrites the bias with its gradient."""
    of_keys, of_queries = find_spans(visibility, "key", tiling), find_spans(visibility, "query", tiling)
    sizes = (visibility.query_rank.shape[1], visibility.key_rank.shape[1], tiling.own, tiling.step)
    return _once(
        visibility,
        ("covering", *sizes),
        [],
        lambda: xlnet_sorted.widen_key_spans(of_keys["spans"], of_queries["spans"], *sizes),
    )
