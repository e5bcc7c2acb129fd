"""The calls into the attention kernels."""

import ctypes

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import T5RelativeBias, XLNetRelativeBias
from maskwork.ops.cpu.library import Arguments, DropoutCall, Kernels, Values, typed_fields
from maskwork.ops.fused.attention import Kept, Scoring


class _Call(ctypes.Structure):
    """`Attention` of scores.h."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "batch queries keys heads kv_heads size"),
        ("scale", ctypes.c_double),
        *typed_fields(Values, "q k v"),
        *typed_fields(ctypes.c_void_p, "query_document query_rank key_document key_rank key_private"),
        *typed_fields(ctypes.c_void_p, "query_in_window key_in_window"),
        ("radius", ctypes.c_int64),
        ("drop", DropoutCall),
        ("query_position", ctypes.c_void_p),
        *typed_fields(ctypes.c_int64, "zero offsets"),
        *typed_fields(ctypes.c_void_p, "table content_bias position_bias segment_bias segment_keys"),
        ("position_keys", Values),
        *typed_fields(ctypes.c_void_p, "table_of_row query_segment key_segment"),
    )


class _Gradients(ctypes.Structure):
    """`AttentionGradients` of attention_backward.cpp."""

    _fields_ = (
        *typed_fields(Values, "out grad_out"),
        ("lse", ctypes.c_void_p),
        *typed_fields(Values, "q k v"),
        *typed_fields(ctypes.c_void_p, "table position_keys vectors"),
    )


class CpuAttention(Kernels):
    """The `AttentionKernels` of this back end."""

    def rotate_in_place(self, *arguments: object) -> bool:
        return False

    def attention_forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Kept]:
        scoring.check_shapes(q, k, v)
        held = Arguments()
        rows, queries, heads, _ = q.shape
        out = q.new_empty(q.shape)
        lse = q.new_empty(rows, heads, queries, dtype=torch.float32)
        self.library("attention_forward", _describe(held, q, k, v, scoring), held.output(out), lse)
        held.write_back()
        return out, {"lse": lse}

    def attention_backward(
        self, grad: Tensor, out: Tensor, kept: Kept, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[str, Tensor]:
        held = Arguments()
        terms, lse = scoring.terms, kept["lse"]
        rows, _, heads, size = q.shape
        grads = {"q": q.new_empty(q.shape), "k": k.new_empty(k.shape), "v": v.new_empty(v.shape)}
        call = _Gradients(held.values(out), held.values(grad), lse.data_ptr(), *map(held.output, grads.values()))
        if isinstance(terms, T5RelativeBias):
            table = lse.new_zeros(rows, heads, len(terms.buckets))
            call.table = table.data_ptr()
        elif terms:
            by_row = lse.new_zeros(rows, *terms.position_keys.shape[1:])
            vectors = lse.new_zeros(rows, 5, heads, size)
            call.position_keys = by_row.data_ptr()
            call.vectors = vectors.data_ptr()
        self.library("attention_backward", _describe(held, q, k, v, scoring), call)
        held.write_back()
        if isinstance(terms, T5RelativeBias):
            grads["table"] = lse.new_zeros(terms.table.shape).index_add_(0, terms.buckets, table.sum(0).T)
        elif terms:
            grads["position_keys"] = _by_table(by_row, terms)
            grads["content_bias"], grads["position_bias"], grads["segment_bias"], *by_segment = vectors.sum(0)
            grads["segment_keys"] = torch.stack(by_segment)
        return grads


def _by_table(by_row: Tensor, terms: XLNetRelativeBias) -> Tensor:
    """The gradient of the position keys, from that of each row's use of them."""
    if by_row.shape[0] == terms.position_keys.shape[0] == 1:
        return by_row
    return by_row.new_zeros(terms.position_keys.shape).index_add_(0, terms.table_of_row.long(), by_row)


def _describe(held: Arguments, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> _Call:
    (rows, queries, heads, size), (_, keys, kv_heads, _), terms = q.shape, k.shape, scoring.terms
    call = _Call(rows, queries, keys, heads, kv_heads, size, scoring.scale, *map(held.values, (q, k, v)))
    if window := scoring.visibility.window:
        call.radius = window.radius
    call.drop = held.dropout(scoring.drop)
    for name, value in scoring.visibility.tensors().items():
        setattr(call, name, held.pointer(value, torch.int32))
    if terms:
        call.query_position = held.pointer(terms.query_position, torch.int32)
        call.zero = terms.zero
    if isinstance(terms, T5RelativeBias):
        call.table = held.pointer(terms.table.index_select(0, terms.buckets).T)
        call.offsets = len(terms.buckets)
    elif isinstance(terms, XLNetRelativeBias):
        call.position_keys = held.values(terms.position_keys)
        call.offsets = terms.position_keys.shape[1]
        for name in ("content_bias", "position_bias", "segment_bias", "segment_keys"):
            setattr(call, name, held.pointer(getattr(terms, name)))
        for name in ("table_of_row", "query_segment", "key_segment"):
            setattr(call, name, held.pointer(getattr(terms, name), torch.int32))
    return call
