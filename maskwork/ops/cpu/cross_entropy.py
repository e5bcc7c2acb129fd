"""The calls into cross_entropy.cpp."""

import ctypes

from torch import Tensor

from maskwork.ops.cpu.library import Arguments, Kernels, Values, typed_fields
from maskwork.ops.fused.cross_entropy import Chunk, LossSettings


class _Call(ctypes.Structure):
    """`Chunk` of cross_entropy.cpp."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "rows stride"),
        ("logits", Values),
        *typed_fields(ctypes.c_void_p, "labels statistics"),
        *typed_fields(ctypes.c_int64, "first_id columns unsmoothed"),
        *typed_fields(ctypes.c_double, "label_mass smoothing_mass z_loss"),
    )


def _describe(chunk: Chunk, logits: Values, settings: LossSettings) -> _Call:
    return _Call(*chunk.logits.shape, logits, chunk.labels.data_ptr(), chunk.statistics.data_ptr(), *settings)


class CpuCrossEntropy(Kernels):
    """The `CrossEntropyKernels` of this back end."""

    def statistics(self, chunk: Chunk, settings: LossSettings) -> None:
        held = Arguments()
        self.library("cross_entropy_statistics", _describe(chunk, held.values(chunk.logits), settings))

    def gradient(self, chunk: Chunk, settings: LossSettings, loss_weights: Tensor) -> None:
        held = Arguments()
        call = _describe(chunk, held.output(chunk.logits), settings)
        self.library("cross_entropy_gradient", call, loss_weights.contiguous())
        held.write_back()
