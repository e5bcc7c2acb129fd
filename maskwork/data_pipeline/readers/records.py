"""Opening a file of any format."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from maskwork.data_pipeline.readers.compression import SUFFIXES, decompressed
from maskwork.data_pipeline.readers.encodings import decode, lines_of
from maskwork.data_pipeline.readers.inputs import InputFile, find_inputs
from maskwork.data_pipeline.readers.json_records import is_json_lines, read_json
from maskwork.data_pipeline.readers.record import BadRecord, Format, ReadOptions, Record, text_problem
from maskwork.data_pipeline.readers.tables import read_table
from maskwork.data_pipeline.readers.tars import read_tar
from maskwork.errors import UserError, require
from maskwork.io.storage import Storage, is_url

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "table"),
    ".parquet": "parquet",
    ".tar": "tar",
    ".tgz": "tar",
}
_FOREIGN = {b"PK\x03\x04": "a zip archive or an Office file", b"%PDF-": "a PDF", b"ARROW1": "an Arrow file"}


@dataclass(frozen=True)
class OpenFile:
    name: str
    format: Format
    raw: IO[bytes]
    stream: IO[bytes]
    chunks: Iterator[str]
    options: ReadOptions

    def records(self, expected: Sequence[str]) -> Iterator[Record]:
        if self.format == "json":
            return read_json(self.chunks, self.name, self.options)
        if self.format == "tar":
            return read_tar(self.stream, self.name, self.options)
        if self.format == "parquet":
            return _read_parquet(self.stream, self.name)
        return read_table(lines_of(self.chunks, self.name), self.name, self.options, expected)


@contextmanager
def open_file(file: InputFile, options: ReadOptions) -> Iterator[OpenFile]:
    try:
        raw = Storage(file.url).open(file.size) if is_url(file.url) else Path(file.url).open("rb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}.") from error
    with raw:
        head, stream = decompressed(raw, file.name)
        kind = _format_of(head, file.name) if options.format == "auto" else options.format
        chunks = decode(stream, file.name, options.encoding)
        if kind == "auto":
            start = "".join(islice(chunks, 4))
            chunks = chain([start], chunks)
            long_object = "\n" not in start.strip() and re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', start)
            kind = "json" if is_json_lines(start) or long_object else "text"
        yield OpenFile(file.name, kind, raw, stream, chunks, options)


def _format_of(head: bytes, name: str) -> Format:
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {what}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:100] + head[257:265]:
        return "tar"
    path = Path(name.lower())
    return _BY_SUFFIX.get((path.with_suffix("") if path.suffix in SUFFIXES else path).suffix, "auto")


def _read_parquet(stream: IO[bytes], name: str) -> Iterator[Record]:
    arrow, parquet = (
        require(module, extra="formats", purpose="Reading Parquet") for module in ("pyarrow", "pyarrow.parquet")
    )
    try:
        table = parquet.ParquetFile(
            stream if stream.seekable() else io.BytesIO(stream.read()), buffer_size=1 << 20, pre_buffer=False
        )
        rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Record(row, name, number)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is not readable Parquet: {error}") from error


def read_records(path: str | Path, options: ReadOptions, expected: Sequence[str] = ()) -> Iterator[Record]:
    """The records of the files that a path or pattern names. `expected` helps to find a table's header."""
    for file in find_inputs([path]):
        with open_file(file, options) as opened:
            yield from opened.records(expected)


def read_lines(path: str | Path, encoding: str | None = None) -> Iterator[Record]:
    """Each line of a text file, blank ones too, without its end."""
    for file in find_inputs([path]):
        with open_file(file, ReadOptions(encoding, format="text")) as opened:
            for number, line in enumerate(lines_of(opened.chunks, file.name), start=1):
                if problem := text_problem(line):
                    raise BadRecord(file.name, number, problem)
                yield Record(line.removesuffix("\n"), file.name, number)
