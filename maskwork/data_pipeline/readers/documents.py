"""The documents of a file, in pieces of bounded size."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

from maskwork.data_pipeline.origins import Origin
from maskwork.data_pipeline.readers.formats import open_file, records_of
from maskwork.data_pipeline.readers.inputs import InputFile
from maskwork.data_pipeline.readers.record import (
    TEXT_FIELDS,
    UNDECODED,
    BadRecord,
    Document,
    Piece,
    ReadOptions,
    Record,
    fields_of,
)
from maskwork.data_pipeline.readers.streams import CHUNK, lines_of, text_of
from maskwork.data_pipeline.readers.text_fields import field_documents

PIECE = 1 << 13

# Words end before a space that follows one, and after Chinese punctuation. Failing those, they end with a line.
_LAST_WORD_END = re.compile(r".*(?:\S(?= \S)|[。，！？](?=\w))|.*\n(?=\S)", re.DOTALL)


def read_pieces(
    file: InputFile, options: ReadOptions, on_progress: Callable[[int], None] = lambda size: None
) -> Iterator[Piece]:
    """`on_progress` is told how many more of the file's bytes have been read."""
    with open_file(file, options) as (kind, content, raw):
        documents: Iterator[Document]
        if pair := options.pair:
            pairs = pair.read(records_of(kind, content, file.name, options, pair.names), options)
            documents = ((record.origin, Piece("\n".join(texts), opens=True, fields=texts)) for record, texts in pairs)
        elif kind == "text":
            documents = _plain_documents(content, file.name, options)
        else:
            records = records_of(kind, content, file.name, options, fields_of(options.text_field) or TEXT_FIELDS)
            documents = field_documents(records, kind, options)
        reported = 0
        for count, piece in enumerate(_pieces(documents, file.name, options)):
            yield piece
            if count % 64 == 63:
                on_progress(raw.tell() - reported)
                reported = raw.tell()
    on_progress(file.size - reported)


def _pieces(documents: Iterator[Document], name: str, options: ReadOptions) -> Iterator[Piece]:
    separators = options.separators
    line = re.compile(rf"^[ \t\ufeff]*({'|'.join(map(re.escape, separators))})[^\S\n]*$\n?", re.MULTILINE)

    def separated(chunks: Iterable[str]) -> Iterator[str | None]:
        for chunk in chunks:
            first, *later = line.split(chunk) if any(map(chunk.__contains__, separators)) else [chunk]
            yield first
            for separator, text in zip(later[::2], later[1::2], strict=True):
                options.say(f"{name}: a line that holds only {separator} ends a document.", about=separator)
                yield from (None, text)

    last, count = None, 0
    for origin, text in documents:
        count, last, own = count if origin == last else 0, origin, origin
        for piece in [text] if isinstance(text, Piece) else pieces_of(separated(text), origin):
            if piece.opens and (count := count + 1) > 1:
                own = Origin(origin.file, f"{origin.id} #{count}")
            yield piece if piece.origin is own else piece._replace(origin=own)


def pieces_of(chunks: Iterable[str | None], origin: Origin) -> Iterator[Piece]:
    """Cut a text between words. None stands for a separator. Blanks alone before or after one are no document."""
    text, opens, is_inside_word, is_separated = "", True, False, False
    for chunk in chunks:
        if chunk is None:
            if text.strip() or not opens:
                yield Piece(text, opens, is_inside_word, origin=origin)
            text, opens, is_inside_word, is_separated = "", True, False, True
            continue
        text, at = text + chunk, 0
        while len(text) - at > PIECE:
            word_end = _LAST_WORD_END.match(text, at, at + PIECE)
            stop = word_end.end() if word_end else at + PIECE
            yield Piece(text[at:stop], opens, is_inside_word, origin=origin)
            at, opens, is_inside_word = stop, False, not word_end
        text = text[at:]
    if text.strip() or not (opens and is_separated):
        yield Piece(text, opens, is_inside_word, origin=origin)


def _plain_documents(utf8: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Document]:
    def good(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        for number, line in lines:
            try:
                yield number, Record(line, name, number).as_text(line, "the line")
            except BadRecord as bad:
                options.skip(bad)

    def whole() -> Iterator[str]:
        text, number = text_of(utf8), 1
        while chunk := text.read(CHUNK) + text.readline(CHUNK):
            is_clean = chunk.isascii() or not UNDECODED.search(chunk)
            yield from [chunk] if is_clean else (line for _, line in good(enumerate(io.StringIO(chunk), number)))
            number += chunk.count("\n")

    unused = " --text-field does not apply to it." if options.text_field else ""
    options.say(f"Reading {name} and any like it as text, one document a {options.documents}.{unused}", about="text")
    if options.documents == "file":
        yield Origin(name, "line 1"), whole()
    elif options.documents == "line":
        yield from ((Origin(name, f"line {n}"), [line]) for n, line in good(lines_of(utf8, name)) if line.strip())
    else:
        gaps = {"", *options.separators}
        for is_gap, block in groupby(good(lines_of(utf8, name)), lambda numbered: numbered[1].strip() in gaps):
            if not is_gap:
                number, first = next(block)
                yield Origin(name, f"line {number}"), chain([first], (f"\n{line}" for _, line in block))
