"""Telling a file's format, and reading its records."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from maskwork.data_pipeline.readers.inputs import InputFile, find_inputs
from maskwork.data_pipeline.readers.json_records import read_json
from maskwork.data_pipeline.readers.record import MAX_RECORD, ReadOptions, Record, Row
from maskwork.data_pipeline.readers.streams import COMPRESSED, as_utf8, decompressed, lines_of
from maskwork.data_pipeline.readers.tables import read_table
from maskwork.data_pipeline.readers.tars import read_tar
from maskwork.errors import UserError, require
from maskwork.io.storage import Storage, is_url

_REFUSED = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    rb"\x93NUMPY|MMIDIDX\0|\x89HDF\r\n": "an array, and looks like token ids. Give the text that they were made from",
    rb"%PDF-": "a PDF. Save it as text",
    rb"version \S+/git-lfs\S+\s+oid ": "a Git LFS pointer. Run `git lfs pull`",
}
_BINARY = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1|\xff\xff\xff\xff",
    "tar": rb"(?s).{257}ustar(\0| +\0)",
    "wet": rb"WARC/\d\.\d+\r\n",
}
_BY_SUFFIX = {"json": "json|jsonl|ndjson", "table": "csv|tsv|tab|psv", "parquet": "parquet", "tar": "tar|tgz"}
_BY_TEXT = {
    "wiki": rb'\s*<doc id="[^\r\n]*>[ \t]*[\r\n]',
    # One line of JSON, or a line that the next object follows.
    "json": rb'\s*(\[ *)?\{ *"[^"\n]*" *:[^\r\n]*+(\s*\Z|\s*\{)',
}


@contextmanager
def open_file(file: InputFile, options: ReadOptions) -> Iterator[tuple[str, io.BufferedReader, IO[bytes]]]:
    """A file's format, its content (in UTF-8, unless the format is binary), and the file as it is stored."""
    try:
        if is_url(file.url):
            raw = Storage(file.request or file.url).open(file.size)
        else:  # A descriptor has no name, so xopen goes by the content.
            raw = os.fdopen(os.open(file.url, os.O_RDONLY), "rb")
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}.") from error
    with raw:
        is_parquet = re.match(_BINARY["parquet"], raw.read(5))
        raw.seek(0)
        content: Any = raw if is_parquet else decompressed(raw, file.name)  # Parquet needs a file that can seek.
        head, suffix = content.peek(), Path(COMPRESSED.sub("", file.name)).suffix[1:].lower()
        for magic, what in _REFUSED.items():
            if re.match(magic, head):
                raise UserError(f"{file.name} is {what}.")
        kinds = [options.format] if options.format != "auto" else []
        kinds += [kind for kind, magic in _BINARY.items() if re.match(magic, head)]
        kinds += [kind for kind, suffixes in _BY_SUFFIX.items() if re.fullmatch(suffixes, suffix)]
        if not kinds or kinds[0] not in _BINARY:
            content = as_utf8(content, file.name, options)
            kinds += [kind for kind, opening in _BY_TEXT.items() if re.match(opening, content.peek())] + ["text"]
        yield kinds[0], content, raw


def records_of(
    kind: str, content: io.BufferedReader, name: str, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record]:
    """The records of an open file. Where records are wanted, plain text can only be a table."""
    if kind in ("table", "text"):
        return read_table(lines_of(content, name), name, options, expected)
    readers = {"json": read_json, "tar": read_tar, "parquet": _read_arrow, "arrow": _read_arrow}
    return (readers | {"wet": _read_wet, "wiki": _read_wiki})[kind](content, name, options)


def _read_arrow(content: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    """Parquet, and Arrow's two layouts: a file, and the stream that `datasets` saves."""
    parquet = require("pyarrow.parquet", extra="formats", purpose="Reading Parquet or Arrow")
    arrow = require("pyarrow", extra="formats", purpose="Reading Parquet or Arrow")
    head = content.peek()
    try:
        if re.match(_BINARY["arrow"], head):
            content.read(8 if head.startswith(b"ARROW1") else 0)  # After these bytes, a file is a stream.
            batches = arrow.ipc.open_stream(content)
        else:
            source = content if content.seekable() else io.BytesIO(content.read())
            batches = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=256)
        slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        for number, row in enumerate((row for rows in slices for row in rows.to_pylist()), start=1):
            yield Record(Row(row), name, number, "row")
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is not readable Parquet or Arrow: {error}") from error


def _read_wet(content: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    """Common Crawl's extracted text: a record for each page."""
    warcio = require("warcio", extra="formats", purpose="Reading WET files")
    try:
        for number, page in enumerate(warcio.ArchiveIterator(content, no_record_parse=True), start=1):
            if page.rec_type == "response":
                raise UserError(f"{name} holds web pages, and not their text. Use the crawl's WET files.")
            data = page.raw_stream.read(MAX_RECORD)
            if len(data) != page.length:
                raise UserError(f"{name}, record {number}: it is cut short, or over {MAX_RECORD:,} bytes.")
            if page.rec_type == "conversion":
                key = page.rec_headers.get_header("WARC-Record-ID", "")
                yield Record({"text": data.decode("utf-8", "surrogateescape")}, name, number, "record", key)
    except warcio.exceptions.ArchiveLoadFailed as error:
        raise UserError(f"{name} is damaged or cut short: {error}") from error


def _read_wiki(content: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    """WikiExtractor's output: an article between each `<doc ...>` line and `</doc>`."""
    from xml.sax.saxutils import unescape  # Late, because it imports urllib.

    article, opened_at, size, key = list[str](), 0, 0, ""
    for number, line in lines_of(content, name):
        opens = line.startswith("<doc ")
        if opens and not opened_at:
            article, opened_at, size, key = [], number, 0, "".join(re.findall(r'^<doc id="([^"]*)"', line))
        elif opens or size > MAX_RECORD or (line.strip() and not opened_at):
            raise UserError(f"{name}, line {number}: a <doc> or </doc> is missing. For plain text, use --format text.")
        elif line.rstrip() == "</doc>":
            yield Record({"text": unescape("\n".join(article).strip("\n"))}, name, opened_at, key=key)
            opened_at = 0
        else:
            article.append(line)
            size += len(line) + 1
    if opened_at:
        raise UserError(f"{name} is cut short: the <doc> of line {opened_at} has no end.")


def read_records(path: str | Path, options: ReadOptions, expected: Sequence[str] = ()) -> Iterator[Record]:
    """The records of the files that a path or pattern names. `expected` helps to find a table's header."""
    for file in find_inputs([path]):
        yield from records_in(file, path, options, expected)


def records_in(file: InputFile, path: str | Path, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record]:
    """The records of one of the files that `path` names. The log names each format once for all of them."""
    with open_file(file, options) as (kind, content, _):
        options.say(f"Reading {file.name} as {'table' if kind == 'text' else kind}.", about=f"{path} {kind}")
        yield from records_of(kind, content, file.name, options, expected)


def read_lines(path: str | Path, encoding: str | None = None) -> Iterator[Record]:
    """Each line of a text file, blank ones too. A lone carriage return ends one only in a file without line feeds."""
    for file in find_inputs([path]):
        with open_file(file, ReadOptions(encoding, format="text")) as (_, content, _):
            for number, line in lines_of(content, file.name, newline="\n" if b"\n" in content.peek() else None):
                yield Record(Record(line, file.name, number).as_text(line, "the line"), file.name, number)
