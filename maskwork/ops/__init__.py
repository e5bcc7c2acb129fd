"""The numerical operations of every model. Each is defined by `reference/` and sped up by a back end."""

from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, Rotation, T5RelativeBias, Visibility, Window, XLNetRelativeBias
from maskwork.ops.backends import choose_attention, dispatched, fallbacks, select_backends
from maskwork.ops.randomness import Dropout, dropout_ids, dropout_key
from maskwork.ops.selfcheck import OpShapes
from maskwork.ops.vocab_shard import TeacherLogits, VocabShard

activation = dispatched(reference.activation)
attention = dispatched(reference.attention)
dropout = dispatched(reference.dropout)
dropout_add = dispatched(reference.dropout_add)
dropout_add_norm = dispatched(reference.dropout_add_norm)
embedding = dispatched(reference.embedding)
grouped_linears = dispatched(reference.grouped_linears)
linear = dispatched(reference.linear)
linear_cross_entropy = dispatched(reference.linear_cross_entropy)
linear_distillation = dispatched(reference.linear_distillation)
linear_sample = dispatched(reference.linear_sample)
linears = dispatched(reference.linears)
lstm = dispatched(reference.lstm)
norm = dispatched(reference.norm)
rotary = dispatched(reference.rotary)

__all__ = [
    "Dropout", "OpShapes", "PositionBias", "Rotation", "T5RelativeBias", "TeacherLogits", "Visibility", "VocabShard",
    "Window", "XLNetRelativeBias", "activation", "attention", "choose_attention", "dropout", "dropout_add",
    "dropout_add_norm", "dropout_ids", "dropout_key", "embedding", "fallbacks", "grouped_linears", "linear",
    "linear_cross_entropy", "linear_distillation", "linear_sample", "linears", "lstm", "norm", "rotary",
    "select_backends",
]  # fmt: skip
