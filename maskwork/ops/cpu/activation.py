"""The calls into activation.cpp, which has a pair of kernels for each activation."""

import ctypes

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Arguments, DropoutCall, Kernels, Values, typed_fields
from maskwork.ops.fused.activation import ActivationInputs
from maskwork.ops.main_grad import VectorGradients


class _Call(ctypes.Structure):
    """`Activation` of activation.cpp."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "rows channels stride"),
        *typed_fields(Values, "x bias gate"),
        ("drop", DropoutCall),
    )


def _describe(held: Arguments, inputs: ActivationInputs) -> _Call:
    rows, channels = inputs.x.shape
    tensors = (held.values(inputs.x), held.values(inputs.bias), held.values(inputs.gate))
    return _Call(rows, channels, channels, *tensors, held.dropout(inputs.drop))


class CpuActivation(Kernels):
    """The `ActivationKernels` of this back end."""

    def activation_forward(self, inputs: ActivationInputs, out: Tensor) -> None:
        held = Arguments()
        self.library(f"{inputs.kind}_forward", _describe(held, inputs), held.output(out))
        held.write_back()

    def activation_backward(
        self,
        inputs: ActivationInputs,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_gate: Tensor | None,
        bias: VectorGradients,
    ) -> Tensor | None:
        held = Arguments()
        grad_bias = None if inputs.bias is None else grad_x.new_empty(grad_x.shape[1], dtype=torch.float32)
        outputs = (held.output(grad_x), held.output(grad_gate), grad_bias)
        self.library(f"{inputs.kind}_backward", _describe(held, inputs), held.values(grad_out), *outputs)
        held.write_back()
        return bias.deposit([grad_bias])[0]
