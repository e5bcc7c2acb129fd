"""The Triton back end. Matrix products are torch's."""

import os

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from maskwork.errors import UserError
from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, Visibility
from maskwork.ops.fused_activation import FusedActivation
from maskwork.ops.fused_attention import FusedAttention
from maskwork.ops.fused_norm import FusedNorm
from maskwork.ops.matmul import Matmul
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton.activation import TritonActivation
from maskwork.ops.triton.attention import LARGEST_HEAD, TritonAttention
from maskwork.ops.triton.cross_entropy import TritonCrossEntropy
from maskwork.ops.triton.norm import TritonNorm
from maskwork.ops.vocab_parallel_cross_entropy import LOGITS_PER_CHUNK, VocabParallelCrossEntropy


class Backend(FusedNorm):
    """The ops of a GPU; or of a processor, in Triton's interpreter."""

    def __init__(self, device: torch.device) -> None:
        interpreted = bool(triton.knobs.runtime.interpret)
        if device.type == "cpu" and not interpreted:
            raise UserError("It needs a GPU, or TRITON_INTERPRET=1.")
        # Triton warns, at the first compile, that it will stop fusing multiply-adds by default.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        super().__init__(TritonNorm())
        self.description = f"triton {triton.__version__}{' (interpreted)' if interpreted else ''}"
        self.fused = FusedAttention(TritonAttention()).attention
        self.activation = FusedActivation(TritonActivation()).activation
        matmul = Matmul()
        self.linear, self.linears = matmul.linear, matmul.linears
        loss = VocabParallelCrossEntropy(TritonCrossEntropy(), matmul, LOGITS_PER_CHUNK["cuda"])
        self.linear_cross_entropy = loss.linear_cross_entropy

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        *,
        scale: float,
        terms: PositionBias = None,
        drop: Dropout | None = None,
    ) -> Tensor:
        if visibility.pattern and terms is None and drop is None:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(q, k, v, is_causal=visibility.pattern == "causal", scale=scale)
            return out.transpose(1, 2).contiguous()
        attend = self.fused if q.shape[3] <= LARGEST_HEAD else reference.attention
        return attend(q, k, v, visibility, scale=scale, terms=terms, drop=drop)
