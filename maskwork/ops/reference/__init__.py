"""Every op in plain torch: the definition that the other back ends are checked against."""

from maskwork.ops.chunked_loss import ChunkedLoss
from maskwork.ops.products import Products
from maskwork.ops.reference.dense_attention import attention
from maskwork.ops.reference.recurrence import lstm
from maskwork.ops.reference.rowwise import activation, dropout, dropout_add, dropout_add_norm, norm

linear = Products().linear
linears = Products().linears
linear_cross_entropy = ChunkedLoss(Products()).linear_cross_entropy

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
