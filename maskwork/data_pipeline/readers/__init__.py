"""Other people's files, in any format, as records and as text."""

from maskwork.data_pipeline.origins import Origin
from maskwork.data_pipeline.readers.documents import read_pieces
from maskwork.data_pipeline.readers.formats import read_lines, read_records
from maskwork.data_pipeline.readers.inputs import InputFile, find_inputs
from maskwork.data_pipeline.readers.record import BadRecord, Piece, ReadOptions, Record, fields_of

__all__ = [
    "BadRecord",
    "InputFile",
    "Origin",
    "Piece",
    "ReadOptions",
    "Record",
    "fields_of",
    "find_inputs",
    "read_lines",
    "read_pieces",
    "read_records",
]
