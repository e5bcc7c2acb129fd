"""The documents of a file, in pieces of bounded size."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from maskwork.data_pipeline.readers.formats import open_file, records_of
from maskwork.data_pipeline.readers.inputs import InputFile
from maskwork.data_pipeline.readers.record import TEXT_FIELDS, UNDECODED, BadRecord, ReadOptions, Record, fields_of
from maskwork.data_pipeline.readers.streams import CHUNK, lines_of, text_of
from maskwork.data_pipeline.readers.text_fields import field_documents

PIECE = 1 << 13

# No tokenizer's word spans the point before a space that follows a word, or the point after Chinese punctuation.
_LAST_SAFE_CUT = re.compile(r".*(?:\S(?= \S)|[。，！？](?=\w))", re.DOTALL)


class Piece(NamedTuple):
    """A part of a document, short enough to tokenise at once."""

    text: str
    """Empty only for a document without text."""
    opens: bool
    """Whether it is the first of its document."""


def read_pieces(
    file: InputFile, options: ReadOptions, on_progress: Callable[[int], None] = lambda size: None
) -> Iterator[Piece]:
    """`on_progress` is told how many more of the file's bytes have been read."""
    with open_file(file, options) as (kind, content, raw):
        if kind == "text":
            documents = _plain_documents(content, file.name, options)
        else:
            records = records_of(kind, content, file.name, options, fields_of(options.text_field) or TEXT_FIELDS)
            documents = field_documents(records, kind, options)
        reported = 0
        for count, piece in enumerate(piece for document in documents for piece in _cut(document)):
            yield piece
            if count % 64 == 63:
                on_progress(raw.tell() - reported)
                reported = raw.tell()
    on_progress(file.size - reported)


def _cut(chunks: Iterable[str]) -> Iterator[Piece]:
    text, opens = "", True
    for chunk in chunks:
        text, at = text + chunk, 0
        while len(text) - at > PIECE:
            safe = _LAST_SAFE_CUT.match(text, at, at + PIECE)
            stop = safe.end() if safe else at + PIECE
            yield Piece(text[at:stop], opens)
            at, opens = stop, False
        text = text[at:]
    yield Piece(text, opens)


def _plain_documents(utf8: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Iterable[str]]:
    def good(lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        for number, line in lines:
            try:
                yield Record(line, name, number).as_text(line, "the line")
            except BadRecord as bad:
                options.skip(bad)

    def whole() -> Iterator[str]:
        text, number = text_of(utf8), 1
        while chunk := text.read(CHUNK) + text.readline(CHUNK):
            is_clean = chunk.isascii() or not UNDECODED.search(chunk)
            yield from [chunk] if is_clean else good(enumerate(io.StringIO(chunk), number))
            number += chunk.count("\n")

    unused = " --text-field does not apply to it." if options.text_field else ""
    options.say(f"Reading {name} and any like it as text, one document a {options.documents}.{unused}", about="text")
    if options.documents == "file":
        yield whole()
    elif options.documents == "line":
        yield from ([line] for line in good(lines_of(utf8, name)) if line.strip())
    else:
        blocks = (block for filled, block in groupby(good(lines_of(utf8, name)), lambda x: bool(x.strip())) if filled)
        yield from ((f"\n{line}" if index else line for index, line in enumerate(block)) for block in blocks)
