"""The C++ back end, and all else that only speeds up one process on a CPU."""

import torch

from maskwork.errors import UserError
from maskwork.ops.cpu.activation import CpuActivation
from maskwork.ops.cpu.attention import CpuAttention
from maskwork.ops.cpu.cross_entropy import CpuCrossEntropy
from maskwork.ops.cpu.library import Library
from maskwork.ops.cpu.logits import CpuLogits
from maskwork.ops.cpu.lstm import CpuLstm
from maskwork.ops.cpu.matmul import CpuMatmul, InPlaceMatmul, own_matmul_is_faster
from maskwork.ops.cpu.norm import CpuNorm
from maskwork.ops.cpu.rotary import CpuRotary
from maskwork.ops.fused.activation import FusedActivation
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK, VocabParallelCrossEntropy
from maskwork.ops.fused.distillation import VocabParallelDistillation
from maskwork.ops.fused.grouped import GroupedMatmul
from maskwork.ops.fused.norm import FusedNorm
from maskwork.ops.fused.rotary import FusedRotary
from maskwork.ops.fused.sampling import VocabParallelSampling
from maskwork.ops.gather_rows import gather_rows


class Backend(FusedNorm):
    """Every op, on one build of the kernels: by default the widest that this CPU runs."""

    def __init__(self, device: torch.device, build: str | None = None, own_matmul: bool | None = None) -> None:
        if device.type != "cpu":
            raise UserError("It runs on CPUs only.")
        library = Library(build)
        if own_matmul is None:
            own_matmul = own_matmul_is_faster(library.build)
        super().__init__(CpuNorm(library))
        matmul = CpuMatmul(library) if own_matmul else InPlaceMatmul()
        self.description = f"cpu ({library.build}, {'own' if own_matmul else 'torch'} matmul)"
        self.linear, self.linears, self.embedding = matmul.linear, matmul.linears, gather_rows
        self.activation = FusedActivation(CpuActivation(library)).activation
        self.rotary = FusedRotary(CpuRotary(library)).rotary
        self.attention = FusedAttention(CpuAttention(library), self.rotary).attention
        self.grouped_linears = GroupedMatmul(matmul).grouped_linears
        loss = VocabParallelCrossEntropy(CpuCrossEntropy(library), matmul, LOGITS_PER_CHUNK["cpu"])
        self.linear_cross_entropy, logits = loss.linear_cross_entropy, CpuLogits(library)
        self.linear_distillation = VocabParallelDistillation(loss, logits).linear_distillation
        self.linear_sample = VocabParallelSampling(logits.noisy_maxima, matmul, loss.logits_per_chunk).linear_sample
        self.lstm = CpuLstm(library, matmul).lstm
