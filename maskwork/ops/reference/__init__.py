"""Every op in plain torch: the definition that the other back ends are checked against."""

from maskwork.ops.matmul import Matmul
from maskwork.ops.reference.dense_attention import attention
from maskwork.ops.reference.recurrence import lstm
from maskwork.ops.reference.rowwise import activation, dropout, dropout_add, dropout_add_norm, norm
from maskwork.ops.vocab_parallel_cross_entropy import VocabParallelCrossEntropy

linear = Matmul().linear
linears = Matmul().linears
linear_cross_entropy = VocabParallelCrossEntropy(Matmul()).linear_cross_entropy

__all__ = [
    "activation",
    "attention",
    "dropout",
    "dropout_add",
    "dropout_add_norm",
    "linear",
    "linear_cross_entropy",
    "linears",
    "lstm",
    "norm",
]
