"""The documents of a file, in pieces of bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from maskwork.data_pipeline.readers.encodings import lines_of
from maskwork.data_pipeline.readers.inputs import InputFile
from maskwork.data_pipeline.readers.record import BadRecord, ReadOptions, Record, leaves, plain_name, text_problem
from maskwork.data_pipeline.readers.records import OpenFile, open_file

PIECE = 1 << 13
TEXT_FIELDS = ("text", "txt", "content", "body", "document", "article", "raw_content", "sentence", "context", "passage")

# No tokenizer's word spans the point before a space that follows a word, or the point after Chinese punctuation.
_LAST_SAFE_CUT = re.compile(r".*(?:\S(?= \S)|[。，！？](?=\w))", re.DOTALL)


class Piece(NamedTuple):
    text: str
    """Empty only for a document without text."""
    opens: bool
    """Whether it is the first of its document."""


def read_pieces(
    file: InputFile, options: ReadOptions, on_progress: Callable[[int], None] | None = None
) -> Iterator[Piece]:
    """`on_progress` is told how many more of the file's bytes have been read."""
    with open_file(file, options) as opened:
        reported = 0
        documents = _plain_documents(opened) if opened.format == "text" else _field_documents(opened)
        for count, piece in enumerate(piece for document in documents for piece in _cut(document)):
            yield piece
            if on_progress and count % 64 == 63:
                on_progress(opened.raw.tell() - reported)
                reported = opened.raw.tell()
    if on_progress:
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


def _plain_documents(opened: OpenFile) -> Iterator[Iterable[str]]:
    chunks = _without_bad_lines(opened)
    if opened.options.documents == "file":
        yield chunks
    elif opened.options.documents == "line":
        yield from ([line.removesuffix("\n")] for line in lines_of(chunks, opened.name) if line.strip())
    else:
        blocks = groupby(lines_of(chunks, opened.name), lambda line: bool(line.strip()))
        yield from (_joined(lines) for filled, lines in blocks if filled)


def _joined(lines: Iterator[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield "\n" * bool(index) + line.removesuffix("\n")


def _without_bad_lines(opened: OpenFile) -> Iterator[str]:
    """Whole lines, unless one is very long."""
    number, pending = 1, ""

    def checked(text: str) -> Iterator[str]:
        if not text_problem(text):
            yield text
            return
        for offset, line in enumerate(lines_of(iter([text]), opened.name)):
            if problem := text_problem(line):
                opened.options.on_bad(BadRecord(opened.name, number + offset, problem))
            else:
                yield line

    for chunk in opened.chunks:
        pending += chunk
        end = pending.rfind("\n") + 1 or (len(pending) if len(pending) > 1 << 20 else 0)
        yield from checked(pending[:end])
        number += pending.count("\n", 0, end)
        pending = pending[end:]
    yield from checked(pending)


def _field_documents(opened: OpenFile) -> Iterator[Iterable[str]]:
    field = opened.options.text_field
    for record in opened.records([field] if field else TEXT_FIELDS):
        try:
            if isinstance(record.values, str):
                texts = [record.as_text(record.values, "the record")]
            else:
                field = field or _text_field(record, opened.format == "table")
                values = record.all(field)
                texts = [
                    "\n".join(record.as_text(item, field) for item in (value if isinstance(value, list) else [value]))
                    for value in values
                ]
        except BadRecord as bad:
            opened.options.on_bad(bad)
        else:
            yield from ([text] for text in texts)


def _text_field(record: Record, is_table: bool) -> str:
    fields = dict(leaves(record.values))
    # The shallowest wins: SQuAD's `context`, not the `text` of an answer within it.
    ranked = sorted(
        (path.count("."), TEXT_FIELDS.index(name), path)
        for path in fields
        if (name := plain_name(path.rpartition(".")[2])) in TEXT_FIELDS
    )
    if ranked and (len(ranked) == 1 or ranked[0][:2] != ranked[1][:2]):
        return ranked[0][2]
    strings = [path for path, value in fields.items() if isinstance(value, str)]
    # A table's only column could be a file without a header, whose first row would be lost.
    if len(strings) == 1 and not is_table:
        return strings[0]
    raise record.bad(
        "which field holds the text is not plain. Name it with --text-field; there are: "
        f"{', '.join(strings)[:300] or 'none'}."
    )
