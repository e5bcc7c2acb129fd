"""The Triton back end. Matrix products are torch's."""

import os
from typing import Any

import torch
import triton
from torch import Tensor

from maskwork.errors import UserError
from maskwork.ops.fused.activation import FusedActivation
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK, VocabParallelCrossEntropy
from maskwork.ops.fused.distillation import VocabParallelDistillation
from maskwork.ops.fused.grouped import GroupedMatmul
from maskwork.ops.fused.norm import FusedNorm
from maskwork.ops.fused.rotary import FusedRotary
from maskwork.ops.fused.sampling import VocabParallelSampling
from maskwork.ops.matmul import Matmul
from maskwork.ops.triton import launching
from maskwork.ops.triton.activation import TritonActivation
from maskwork.ops.triton.attention.candidates import RoutedAttention
from maskwork.ops.triton.attention.launches import LARGEST_HEAD
from maskwork.ops.triton.cross_entropy import TritonCrossEntropy
from maskwork.ops.triton.logits import TritonLogits
from maskwork.ops.triton.lstm import lstm
from maskwork.ops.triton.norm import TritonNorm
from maskwork.ops.triton.rotary import TritonRotary
from maskwork.ops.triton.row_column_statistics import TritonRowColumnStatistics


class Backend(FusedNorm):
    """The ops of a GPU; or of a CPU, in Triton's interpreter."""

    largest_head = LARGEST_HEAD
    compile_ahead = staticmethod(launching.compile_ahead)

    def __init__(self, device: torch.device) -> None:
        interpreted = bool(triton.knobs.runtime.interpret)
        if device.type == "cpu" and not interpreted:
            raise UserError("It needs a GPU, or TRITON_INTERPRET=1.")
        # Triton warns, at the first compile, that it will stop fusing multiply-adds by default.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        super().__init__(TritonNorm())
        self.description = f"triton {triton.__version__}{' (interpreted)' if interpreted else ''}"
        self.attention = RoutedAttention()
        self.activation = FusedActivation(TritonActivation()).activation
        self.rotary = FusedRotary(TritonRotary()).rotary
        self.lstm = lstm
        self.row_column_statistics = TritonRowColumnStatistics
        matmul = Matmul()
        self.linear, self.linears = matmul.linear, matmul.linears
        self.grouped_linears = GroupedMatmul(matmul).grouped_linears
        loss = VocabParallelCrossEntropy(TritonCrossEntropy(), matmul, LOGITS_PER_CHUNK["cuda"])
        self.linear_cross_entropy, logits = loss.linear_cross_entropy, TritonLogits()
        self.linear_distillation = VocabParallelDistillation(loss, logits).linear_distillation
        self.linear_sample = VocabParallelSampling(logits.noisy_maxima, matmul, loss.logits_per_chunk).linear_sample
        plain_loss = VocabParallelCrossEntropy(TritonCrossEntropy(plain=True), matmul, LOGITS_PER_CHUNK["cuda"])
        self.plain = {
            "attention": RoutedAttention(plain=True),
            "dropout_add_norm": self._with_one_gradient,
            "grouped_linears": GroupedMatmul(matmul, plain=True).grouped_linears,
            "linear_cross_entropy": plain_loss.linear_cross_entropy,
        }

    def _with_one_gradient(self, *given: Any, post_norm: bool = False, **named: Any) -> tuple[Tensor, Tensor]:
        """`dropout_add_norm`, with the two gradients of a post-norm left to autograd to add."""
        total, normed = self.dropout_add_norm(*given, **named)
        return normed if post_norm else total, normed
