"""The launches of the attention kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from maskwork.ops.attention_inputs import T5RelativeBias, XLNetRelativeBias
from maskwork.ops.fused_attention import Scoring
from maskwork.ops.triton import attention_kernels as kernels
from maskwork.ops.triton import launching

LARGEST_HEAD = 128


class TritonAttention:
    def attention_forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        call = _call(q, k, v, scoring) | _tiling(q, scoring, backward=False)
        out = q.new_empty(q.shape)
        lse = q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
        launching.launch(kernels.forward, _grid(q, call["BLOCK_M"]), out=out, lse=lse, **call)
        return out, lse

    def attention_backward(
        self, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[str, Tensor]:
        call = _call(q, k, v, scoring) | _tiling(q, scoring, backward=True)
        terms = scoring.terms
        call |= {"lse": lse, "dout": grad.contiguous(), "delta": torch.empty_like(lse)}
        found = {"q": q.new_empty(q.shape), "k": k.new_empty(k.shape), "v": v.new_empty(v.shape)}
        grid = _grid(q, call["BLOCK_M"])
        table = vectors = None
        if isinstance(terms, T5RelativeBias):
            table = lse.new_zeros(len(q), *terms.table.shape)
        elif terms:
            table = lse.new_zeros(terms.position_keys.shape)
            vectors = lse.new_empty(len(q) * grid[1], 4, *q.shape[2:])
        launching.launch(kernels.backward_queries, grid, out=out, dq=found["q"], dtable=table, dvectors=vectors, **call)
        launching.launch(kernels.backward_keys, _grid(k, call["BLOCK_N"]), dk=found["k"], dv=found["v"], **call)
        if table is None:
            return found
        if vectors is None:
            return found | {"table": table.sum(0)}
        content, position, segment, same = vectors.sum(0)
        return found | {
            "position_keys": table,
            "content_bias": content,
            "position_bias": position,
            "segment_bias": segment,
            "segment_keys": torch.stack((same, -same)),
        }


def _grid(x: Tensor, tile: int) -> tuple[int, int]:
    return len(x) * x.shape[2], triton.cdiv(x.shape[1], tile)


def _tiling(q: Tensor, scoring: Scoring, backward: bool) -> dict[str, int]:
    """Chosen from the compiler's counts of registers, spills and shared memory, not from timings."""
    padded = max(16, triton.next_power_of_2(q.shape[3]))
    relative = isinstance(scoring.terms, XLNetRelativeBias)
    if q.dtype == torch.float32:
        return {"D": padded, "BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 8 if padded > 32 else 4, "num_stages": 1}
    narrow = backward or relative or padded > 64
    return {
        "D": padded,
        "BLOCK_M": 64,
        "BLOCK_N": 32 if narrow else 64,
        "num_warps": 8 if backward and (relative or padded > 64) else 4,
        "num_stages": 2,
    }


def _call(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> dict[str, Any]:
    scoring.check_shapes(q, k, v)
    terms, (_, queries, heads, size) = scoring.terms, q.shape
    tensors: dict[str, Tensor | None] = dict.fromkeys(
        ("table", "table_of_row", "vectors", "query_position", "query_segment", "key_segment")
    )
    tensors |= {"q": q, "k": k, "v": v, **scoring.visibility.tensors()}
    numbers = {"TERMS": kernels.NO_TERMS.value, "zero": 0, "offsets": 0}
    if isinstance(terms, T5RelativeBias):
        tensors |= {"table": terms.table.float(), "query_position": terms.query_position}
        numbers = {"TERMS": kernels.OFFSET_BIAS.value, "zero": terms.zero, "offsets": terms.table.shape[1]}
    elif terms:
        tensors |= _relative(terms, scoring)
        numbers = {"TERMS": kernels.RELATIVE.value, "zero": terms.zero, "offsets": terms.position_keys.shape[1]}
    shape = {"scale": float(scoring.scale), "queries": queries, "keys": k.shape[1], "heads": heads, "SIZE": size}
    return (
        {name: launching.dense(x) for name, x in tensors.items()}
        | numbers
        | shape
        | launching.dropout_arguments(scoring.drop, q)
    )


def _relative(terms: XLNetRelativeBias, scoring: Scoring) -> dict[str, Tensor | None]:
    """Without segments, a segment term of zero stands in."""
    segment_vectors = [torch.zeros_like(terms.content_bias)] * 3
    segments: tuple[Tensor | None, Tensor | None] = scoring.visibility.query_rank, scoring.visibility.key_rank
    if terms.segment_bias is not None and terms.segment_keys is not None:
        segment_vectors = [terms.segment_bias, *terms.segment_keys]
        segments = (terms.query_segment, terms.key_segment)
    return {
        "table": terms.position_keys,
        "table_of_row": terms.table_of_row,
        "vectors": torch.stack([terms.content_bias, terms.position_bias, *segment_vectors]),
        "query_position": terms.query_position,
        "query_segment": segments[0],
        "key_segment": segments[1],
    }
