"""How each kind of model lays text out in rows."""

from maskwork.rows.encoder_decoder import EncoderDecoderRows
from maskwork.rows.format import Encoded, RowFormat, row_format
from maskwork.rows.permuted import PermutedRows
from maskwork.rows.single_stack import CausalRows, MaskedRows, UnilmRows, gpt2_rows
from maskwork.rows.vocabulary import Vocabulary
from maskwork.rows.words import WordRows

__all__ = [
    "CausalRows",
    "Encoded",
    "EncoderDecoderRows",
    "MaskedRows",
    "PermutedRows",
    "RowFormat",
    "UnilmRows",
    "Vocabulary",
    "WordRows",
    "gpt2_rows",
    "row_format",
]
