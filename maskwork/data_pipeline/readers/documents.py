"""The documents of a file, in pieces of bounded size."""

import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from maskwork.data_pipeline.readers.formats import open_file, records_of
from maskwork.data_pipeline.readers.inputs import InputFile
from maskwork.data_pipeline.readers.record import (
    TEXT_FIELDS,
    UNDECODED,
    BadRecord,
    ReadOptions,
    Record,
    as_list,
    fields_of,
    is_null,
    plain_name,
)
from maskwork.data_pipeline.readers.streams import CHUNK, lines_of, text_of

PIECE = 1 << 13

_MAX_NAMED = 100
"""Fields of a file that the log names. Records with keys of their own would flood it."""
_ALPACA = ("instruction", "input", "context", "output", "response")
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
            documents = _field_documents(records, kind, options)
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


def _field_documents(records: Iterator[Record], kind: str, options: ReadOptions) -> Iterator[Iterable[str]]:
    """A document for each value of the text field. A list of strings is one document, a line each."""
    fields: list[str] = []
    seen: set[str] = set()
    for record in records:
        try:
            if isinstance(record.values, str):
                options.say(f"Reading {record.file} and any like it as {kind}, one document a string.", about="strings")
                texts = [record.as_text(record.values, "the record")]
            elif len(fields := fields or _text_fields(record, kind, options)) > 1:
                texts = [record.paragraphs(_ALPACA)]
            elif "{" in fields[0]:
                texts = [record.text(fields[0])]
            else:
                values = list(map(as_list, record.all(fields[0])))
                if any(len(value) > 1 for value in values):
                    options.say(f"{record.place}: joining the list '{fields[0]}' into one document.", about="list")
                texts = ["\n".join(record.as_text(item, fields[0]) for item in value) for value in values]
        except BadRecord as bad:
            options.skip(bad)
        else:
            if isinstance(record.values, dict) and not record.values.keys() <= seen and len(seen) < _MAX_NAMED:
                _name_later_fields(record, fields, seen, options)
            yield from ([text] for text in texts)


def _name_later_fields(record: Record, fields: list[str], seen: set[str], options: ReadOptions) -> None:
    """Warn of unread text in fields that were absent or null until now. The log has named the first record's."""
    new = {key: value for key, value in record.values.items() if key not in seen and not is_null(value)}
    used = set(map(plain_name, _ALPACA if len(fields) > 1 else fields_of(*fields)))
    unread = [key for key, value in new.items() if isinstance(value, str) and plain_name(key) not in used]
    if seen and unread:
        message = f"{record.place}: there is text in {unread!s:.300} too, which is not read. See --text-field."
        options.say(message, logging.WARNING, about=f"unread {unread}")
    seen.update(new)


def _text_fields(record: Record, kind: str, options: ReadOptions) -> list[str]:
    """The one field with the text, or the several of an instruction and its answer."""
    strings = [path for path, value in record.fields().items() if isinstance(value, str | None)]
    names = {path: plain_name(path.rpartition(".")[2]) for path in record.fields()}
    # The shallowest wins: SQuAD's `context`, not the `text` of an answer within it.
    ranks = {path: (path.count("."), TEXT_FIELDS.index(name)) for path, name in names.items() if name in TEXT_FIELDS}
    if options.text_field:
        chosen = [options.text_field]
    elif record.first_of(["text", "instruction"]) == "instruction" and record.first_of(["output", "response"]):
        chosen = [name for name in _ALPACA if record.first_of([name])]
    else:
        # A table's only column could lack a header, and its first row would be lost.
        chosen = [path for path in ranks if ranks[path] == min(ranks.values())] or strings * (kind != "table")
        if len(chosen) != 1:
            raise record.bad(f"which field holds the text is not plain. Name it with --text-field: {strings!s:.300}.")
    options.say(
        f"Reading {record.file} and any like it as {kind}, from {record.describe(chosen)}.", about=f"{kind} {chosen}"
    )
    return chosen
