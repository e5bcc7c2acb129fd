"""Attention with the whole matrix of scores written out."""

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import PositionBias, Rotation, T5RelativeBias, Visibility, XLNetRelativeBias
from maskwork.ops.randomness import Dropout
from maskwork.ops.reference.precision import widen
from maskwork.ops.reference.rotary import rotary


def attention(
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
    """Softmax attention of q [B, Lq, H, D] over k and v [B, Lk, G, D]; contiguous [B, Lq, H, D].

    G divides H, and query head h reads key-value head `h // (H / G)`. A query that sees nothing gets zeros.
    With `rotations`, of the queries and of the keys, q and k are rotated first. A back end may do that in place, so
    the caller must not read them again.
    """
    visibility.check_suits(terms)
    if rotations:
        q, k, v = rotary(q, k, v, *rotations)
    k, v = (widen(x).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = _scores(widen(q), k, scale, terms)
    seen = visibility.dense()[:, None]
    sees_any = seen.any(-1, keepdim=True)
    # A row without keys stays unmasked, to keep NaN out of the softmax, and is zeroed after it.
    probabilities = scores.masked_fill(~seen & sees_any, -torch.inf).softmax(-1) * sees_any
    if drop is not None:
        probabilities = torch.where(drop.keep_scores(q.shape[2], k.shape[1]), probabilities * drop.scale, 0)
    return torch.einsum("bhij,bjhd->bihd", probabilities, v).to(q.dtype).contiguous()


def _scores(q: Tensor, k: Tensor, scale: float, terms: PositionBias) -> Tensor:
    if isinstance(terms, XLNetRelativeBias):
        return scale * _relative_scores(q, k, terms)
    scores = scale * torch.einsum("bihd,bjhd->bhij", q, k)
    if terms is None:
        return scores
    by_offset = widen(terms.table).index_select(0, terms.buckets).T[None, :, None, :].expand(*scores.shape[:3], -1)
    return scores + _at_keys(by_offset, terms, k.shape[1])


def _relative_scores(q: Tensor, k: Tensor, terms: XLNetRelativeBias) -> Tensor:
    position_keys = widen(terms.position_keys).index_select(0, terms.table_of_row)
    by_offset = torch.einsum("bihd,bnhd->bhin", q + terms.position_bias, position_keys)
    scores = torch.einsum("bihd,bjhd->bhij", q + terms.content_bias, k) + _at_keys(by_offset, terms, k.shape[1])
    if terms.segment_keys is None:
        return scores
    assert terms.segment_bias is not None and terms.query_segment is not None and terms.key_segment is not None
    by_segment = torch.einsum("bihd,shd->bhis", q + terms.segment_bias, widen(terms.segment_keys))
    differs = terms.query_segment[:, None, :, None] != terms.key_segment[:, None, None, :]
    return scores + torch.where(differs, by_segment[..., 1:], by_segment[..., :1])


def _at_keys(by_offset: Tensor, terms: T5RelativeBias | XLNetRelativeBias, keys: int) -> Tensor:
    """From a value per query and offset [B, H, Lq, n] to one per query and key [B, H, Lq, Lk]."""
    index = torch.arange(keys, device=by_offset.device) - terms.query_position[:, None, :, None] + terms.zero
    return by_offset.gather(3, index.clamp(0, by_offset.shape[3] - 1).expand(*by_offset.shape[:3], keys))
