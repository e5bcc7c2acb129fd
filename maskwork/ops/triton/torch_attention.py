"""torch's own attention kernels, for calls whose visibility has a `pattern`.

They have no position terms, and their dropout has other bits than ours, so they take neither.
"""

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
    grouping = _grouping(q, k)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=visibility.pattern.causal, scale=scale, **grouping)
    return out.transpose(1, 2).contiguous()


flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(sdpa)
cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa)


def varlen(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, *, scale: float, terms: None, drop: None) -> Tensor:
    """For packed rows and sliding windows too: the whole batch is one row of sequences."""
    from torch.nn.attention.varlen import varlen_attn  # Importing it imports the compiler, which takes seconds.

    pattern = visibility.pattern
    assert pattern is not None
    if "starts" not in visibility.derived:
        visibility.derived["starts"] = to_device(np.cumsum((0, *pattern.lengths), dtype=np.int32), q.device)
        visibility.derived["is_token"] = (visibility.query_document >= 0)[:, :, None, None] if pattern.padded else None
    starts, is_token, longest = visibility.derived["starts"], visibility.derived["is_token"], max(pattern.lengths)
    reach = visibility.window.reach if visibility.window else -1
    out = varlen_attn(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts, starts, longest, longest,
        scale=scale, window_size=(reach, 0 if pattern.causal else reach), **_grouping(q, k),
    )  # fmt: skip
    assert isinstance(out, Tensor)
    by_row = out.contiguous().view(q.shape)
    # A run of padding has attended to itself. Zeroing its output zeroes its gradients too.
    return by_row.mul(is_token) if pattern.padded else by_row


def _grouping(q: Tensor, k: Tensor) -> dict[str, Any]:
    """Given only where it is needed, as `varlen_attn` has this keyword only in newer versions of torch."""
    return {} if k.shape[2] == q.shape[2] else {"enable_gqa": True}
