"""The calls into norm.cpp."""

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Arguments, Kernels
from maskwork.ops.fused.norm import NormBackward, NormForward
from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.randomness import Dropout


class CpuNorm(Kernels):
    """The `NormKernels` of this back end."""

    def add_norm_forward(self, tensors: NormForward, drop: Dropout | None, eps: float, rms: bool) -> None:
        held = Arguments()
        adding = (held.values(tensors.x), held.values(tensors.bias), held.values(tensors.residual), held.dropout(drop))
        norming = (held.values(tensors.weight), held.values(tensors.norm_bias), eps, rms)
        outputs = (held.output(tensors.total), held.output(tensors.normed), tensors.moments)
        self.library("add_norm_forward", *tensors.x.shape, *adding, *norming, *outputs)
        held.write_back()

    def add_norm_backward(
        self, tensors: NormBackward, drop: Dropout | None, rms: bool, vectors: VectorGradients
    ) -> list[Tensor | None]:
        if tensors.grad_x.dtype == torch.float32 or tensors.grad_normed is None:
            return vectors.deposit(self._backward(tensors, drop, rms).unbind())
        # The kernel works in fp32. Dropout must get the rounded gradient, as it would at a pipeline's cut.
        rounded = tensors.grad_x if tensors.grad_residual is None else tensors.grad_residual
        _, *of_norm = self._backward(tensors._replace(grad_x=rounded, grad_residual=None), None, rms)
        of_bias, *_ = self._backward(
            NormBackward(rounded, None, None, None, None, None, tensors.grad_x, None), drop, rms
        )
        return vectors.deposit([of_bias, *of_norm])

    def _backward(self, tensors: NormBackward, drop: Dropout | None, rms: bool) -> Tensor:
        """Returns the gradients of the bias, the weight and the norm's bias."""
        held = Arguments()
        rows, channels = tensors.grad_x.shape
        sums = tensors.grad_x.new_empty(3, channels, dtype=torch.float32)
        grad_normed = tensors.grad_normed
        if grad_normed is not None and tensors.grad_twin is not None:
            grad_normed = grad_normed + tensors.grad_twin
        grads = (held.values(tensors.grad_total), held.values(grad_normed))
        saved = (held.values(tensors.total), tensors.moments, held.values(tensors.weight), held.dropout(drop), rms)
        outputs = (held.output(tensors.grad_x), held.output(tensors.grad_residual), sums)
        self.library("add_norm_backward", rows, channels, *grads, *saved, *outputs)
        held.write_back()
        return sums
