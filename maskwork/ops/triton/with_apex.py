"""The Triton back end with apex's norms, for `train.backend=apex`."""

import torch
from torch import Tensor

from maskwork.errors import UserError
from maskwork.ops import triton
from maskwork.ops.apex import nvidia_module


class Backend(triton.Backend):
    """apex has an RMSNorm without a bias and a LayerNorm with one. Any other norm stays Triton's."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        norms = nvidia_module("apex.normalization.fused_layer_norm", "fused_layer_norm_cuda")
        if norms is None:
            raise UserError("NVIDIA's apex is not built with its CUDA extensions. PyPI's `apex` is another package.")
        self.norms, self.description = norms, f"{self.description} with apex's norms"

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool) -> Tensor:
        if rms != (bias is None):
            return super().norm(x, weight, bias, eps, rms=rms)
        shape = weight.shape
        normed: Tensor = (
            self.norms.fused_rms_norm_affine(x, weight, shape, eps)
            if rms
            else self.norms.fused_layer_norm_affine(x, weight, bias, shape, eps)
        )
        return normed
