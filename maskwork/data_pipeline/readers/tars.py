"""Other people's WebDataset tars. Members are read in memory, and only as text or JSON."""

import io
import logging
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import IO, Any, Self

from maskwork.data_pipeline.readers.compression import SUFFIXES, decompressed
from maskwork.data_pipeline.readers.encodings import decode
from maskwork.data_pipeline.readers.json_records import read_json
from maskwork.data_pipeline.readers.record import MAX_RECORD, BadRecord, ReadOptions, Record
from maskwork.errors import UserError

_TEXT, _JSON = ("txt", "text", "md"), ("json", "jsonl")

logger = logging.getLogger(__name__)


def read_tar(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Record]:
    """A record per sample, with a field per member: `a.txt.gz` and `a.json` give `txt` and `json`."""
    unread: set[str] = set()
    for number, (key, members) in enumerate(_samples(_members(stream, name)), start=1):
        values: dict[str, Any] = {}
        try:
            for field, content in members:
                kind = field.rpartition(".")[2]
                if kind in _TEXT + _JSON:
                    values[field] = _content(content, f"{key}.{field}", kind, options)
                elif field not in unread:
                    unread.add(field)
                    logger.info("%s: not reading the .%s members, which are neither text nor JSON.", name, field)
        except UserError as error:
            options.on_bad(BadRecord(name, number, str(error)))
        else:
            yield Record(values, name, number)


def _content(content: bytes, name: str, kind: str, options: ReadOptions) -> Any:
    data = decompressed(io.BytesIO(content), name)[1].read(MAX_RECORD + 1) if len(content) else b""
    if len(data) > MAX_RECORD:
        raise UserError(f"{name} inflates to over {MAX_RECORD:,} bytes.")
    chunks = decode(io.BytesIO(data), name, options.encoding)
    if kind in _TEXT:
        return "".join(chunks)
    return [record.values for record in read_json(chunks, name, replace(options, on_bad=ReadOptions().on_bad))]


def _samples(members: Iterator[tuple[str, bytes]]) -> Iterator[tuple[str, list[tuple[str, bytes]]]]:
    """Only the last extension names the field, so `doc.1.txt` and `doc.2.txt` stay apart."""

    def split(member: tuple[str, bytes]) -> tuple[str, str]:
        path = member[0]
        stem, dot, field = (path.rpartition(".")[0] if path.lower().endswith(SUFFIXES) else path).rpartition(".")
        return (stem, field.lower()) if dot and "/" not in field else (path, "txt")

    for key, group in groupby(members, lambda member: split(member)[0]):
        sample: dict[str, bytes] = {}
        for member in group:
            if (field := split(member)[1]) in sample:
                yield key, list(sample.items())
                sample = {}
            sample[field] = member[1]
        yield key, list(sample.items())


def _members(stream: IO[bytes], name: str) -> Iterator[tuple[str, bytes]]:
    ended = False

    class Header(tarfile.TarInfo):
        """tarfile takes a damaged or missing header for the end of the archive."""

        @classmethod
        def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
            nonlocal ended
            if not buf and not ended:
                raise UserError(f"{name} is cut short: it lacks a tar's closing blocks.")
            ended = not any(buf)
            try:
                header = super().frombuf(buf, encoding, errors)
            except tarfile.HeaderError as error:
                if ended:
                    raise
                raise UserError(f"{name} is damaged or cut short: {error}.") from None
            if header.size > MAX_RECORD or header.issparse():
                raise UserError(f"{name}: {header.name} is sparse or over {MAX_RECORD:,} bytes. Unpack the tar first.")
            return header

    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=Header, ignore_zeros=True) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size > MAX_RECORD:
                    raise UserError(f"{name}: {member.name} is over {MAX_RECORD:,} bytes. Unpack the tar first.")
                if member.isreg() and not member.name.rpartition("/")[2].startswith("._"):
                    yield member.name, (archive.extractfile(member) or io.BytesIO()).read()
                elif not member.isdir():
                    logger.info("%s: leaving out %s, which is a link or metadata.", name, member.name)
    except (tarfile.TarError, RecursionError) as error:
        raise UserError(f"{name} is damaged or cut short: {error}.") from error
