"""Every op in plain torch: the definition that the other back ends are checked against. It shares no code with them."""

from maskwork.ops.reference.activation import activation
from maskwork.ops.reference.attention import attention
from maskwork.ops.reference.cross_entropy import linear_cross_entropy
from maskwork.ops.reference.grouped import grouped_linears
from maskwork.ops.reference.linear import embedding, linear, linears
from maskwork.ops.reference.logits import linear_distillation, linear_sample
from maskwork.ops.reference.lstm import lstm
from maskwork.ops.reference.norm import dropout, dropout_add, dropout_add_norm, norm
from maskwork.ops.reference.rotary import rotary

__all__ = [
    "activation", "attention", "dropout", "dropout_add", "dropout_add_norm", "embedding", "grouped_linears", "linear",
    "linear_cross_entropy", "linear_distillation", "linear_sample", "linears", "lstm", "norm", "rotary",
]  # fmt: skip
