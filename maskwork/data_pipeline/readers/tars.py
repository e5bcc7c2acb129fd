"""Other people's WebDataset tars. Members are read in memory, and only as text or JSON."""

import io
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, Self, TypeVar

from maskwork.data_pipeline.readers.json_records import read_json
from maskwork.data_pipeline.readers.record import MAX_RECORD, BadRecord, ReadOptions, Record
from maskwork.data_pipeline.readers.streams import COMPRESSED, as_utf8, decompressed, text_of
from maskwork.errors import UserError

Header = TypeVar("Header", bound=tarfile.TarInfo)

_TEXT, _JSON = ("txt", "text", "md"), ("json", "jsonl")


def read_tar(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Record]:
    """A record per sample, with a field per member: `a.txt.gz` and `a.json` give `txt` and `json`."""
    strict = replace(options, on_bad=None)
    for number, (key, members) in enumerate(_samples(stream, name, options), start=1):
        for field in sorted(members.keys() - {*_TEXT, *_JSON}):
            options.say(f"{name}: not reading the .{field} members, which are neither text nor JSON.", about=field)
            del members[field]
        try:
            values = {field: _content(data, f"{key}.{field}", strict) for field, data in members.items()}
        except UserError as error:
            options.skip(BadRecord(f"{name}, sample {number}: {error}"))
        else:
            yield Record(values, name, number, "sample", key)


def _content(member: bytes, name: str, options: ReadOptions) -> Any:
    data = decompressed(io.BytesIO(member), name).read(MAX_RECORD + 1)
    if len(data) > MAX_RECORD:
        raise UserError(f"{name} inflates to over {MAX_RECORD:,} bytes.")
    utf8 = as_utf8(io.BytesIO(data), name, options)
    if name.endswith(_JSON):
        return [record.values for record in read_json(utf8, name, options)]
    return text_of(utf8).read()


def _samples(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Neighbours of one name, by extension. Only the last extension counts: `a.1.txt` and `a.2.txt` stay apart."""
    key, sample, ended = "", dict[str, bytes](), False

    class Strict(tarfile.TarInfo):
        """Refuses a damaged or missing header, which tarfile would take for the end of the archive."""

        @classmethod
        def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
            nonlocal ended
            ended = not any(buf) if buf else ended
            try:
                return _checked(super().frombuf(buf, encoding, errors), name)
            except tarfile.HeaderError as error:
                raise error if ended else UserError(f"{name} is damaged or cut short: {error}.") from None

    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=Strict, ignore_zeros=True) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isreg() and not member.name.rpartition("/")[2].startswith("._"):
                    stem, dot, field = COMPRESSED.sub("", member.name).rpartition(".")
                    stem, field = (stem, field.lower()) if dot and "/" not in field else (member.name, "txt")
                    if sample and (stem != key or field in sample):
                        yield key, sample
                        sample = {}
                    key, sample[field] = stem, (archive.extractfile(_checked(member, name)) or io.BytesIO()).read()
                elif not member.isdir():
                    options.say(f"{name}: leaving out {member.name} and any other link or metadata.", about=name)
    except (tarfile.TarError, RecursionError) as error:
        raise UserError(f"{name} is damaged or cut short: {error}.") from error
    if sample:
        yield key, sample


def _checked(header: Header, name: str) -> Header:
    if header.size > MAX_RECORD or header.issparse():
        raise UserError(f"{name}: {header.name} is sparse or over {MAX_RECORD:,} bytes. Unpack the tar first.")
    return header
