"""The calls into cross_entropy.cpp for distillation and for sampling."""

import ctypes

from torch import Tensor

from maskwork.ops.cpu.library import Arguments, Kernels, Values, typed_fields
from maskwork.ops.fused.distillation import DivergenceChunk
from maskwork.ops.randomness import Dropout


class _Call(ctypes.Structure):
    """`DivergenceChunk` of cross_entropy.cpp."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "rows stride"),
        *typed_fields(Values, "student teacher"),
        ("statistics", ctypes.c_void_p),
        *typed_fields(ctypes.c_int64, "columns teacher_columns"),
        ("coldness", ctypes.c_double),
    )


def _describe(chunk: DivergenceChunk, held: Arguments, teacher: Values) -> _Call:
    student, _, statistics, *sizes = chunk
    return _Call(*student.shape, held.values(student), teacher, statistics.data_ptr(), *sizes)


class CpuLogits(Kernels):
    """The `DivergenceKernels` of this back end, and its `NoisyMaxima`."""

    def statistics(self, chunk: DivergenceChunk) -> None:
        held = Arguments()
        self.library("divergence_statistics", _describe(chunk, held, held.values(chunk.teacher)))

    def gradient(self, chunk: DivergenceChunk, loss_weights: Tensor) -> None:
        held = Arguments()
        call = _describe(chunk, held, held.output(chunk.teacher))
        self.library("divergence_gradient", call, loss_weights.contiguous())
        held.write_back()

    def noisy_maxima(self, logits: Tensor, columns: int, noise: Dropout, out: Tensor) -> None:
        held = Arguments()
        self.library("noisy_maxima", held.values(logits), *logits.shape, columns, held.dropout(noise), out)
