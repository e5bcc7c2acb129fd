"""torch's own attention kernels, for calls whose visibility has a `pattern`.

They have no position terms, and their dropout has other bits than ours, so they take neither.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from maskwork.batch import to_device
from maskwork.ops.attention_inputs import Visibility


def sdpa(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, *, scale: float, terms: None, drop: None) -> Tensor:
    """For rows that are each one unpadded document, by whichever kernel torch picks."""
    assert visibility.pattern is not None
    causal, grouped = visibility.pattern.causal, k.shape[2] != q.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2).contiguous()


flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(sdpa)
cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa)


def varlen(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, *, scale: float, terms: None, drop: None) -> Tensor:
    """For packed rows and sliding windows too: the whole batch is one row of sequences."""
    pattern = visibility.pattern
    assert pattern is not None
    if "starts" not in visibility.derived:
        visibility.derived["starts"] = to_device(np.cumsum((0, *pattern.lengths), dtype=np.int32), q.device)
        visibility.derived["is_token"] = (visibility.query_document >= 0)[:, :, None, None] if pattern.padded else None
    starts, is_token, longest = visibility.derived["starts"], visibility.derived["is_token"], max(pattern.lengths)
    radius = visibility.window.radius if visibility.window else -1
    out = _varlen_attn()(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts, starts, longest, longest,
        scale=scale, window_size=(radius, 0 if pattern.causal else radius),
    )  # fmt: skip
    assert isinstance(out, Tensor)
    by_row = out.contiguous().view(q.shape)
    # A run of padding has attended to itself. Zeroing its output zeroes its gradients too.
    return by_row.mul(is_token) if pattern.padded else by_row


@functools.cache
def _varlen_attn() -> Callable[..., Any]:
    """Its kernel always takes grouped heads. torch 2.11 has no keyword to ask for them, and later versions need one."""
    from torch.nn.attention.varlen import varlen_attn  # Importing it imports the compiler, which takes seconds.

    grouping: dict[str, Any] = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True)
    return functools.partial(varlen_attn, **grouping)
