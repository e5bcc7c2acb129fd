"""From a file's bytes to its text, in bounded memory. xopen decompresses, and chardet tells the encoding."""

import codecs
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import chardet
from xopen import xopen

from maskwork.data_pipeline.readers.record import MAX_RECORD, ReadOptions
from maskwork.errors import UserError

CHUNK = 1 << 20
MAX_RATIO = 1000
"""How far a file may inflate, past its first 64 MiB. Text compresses about fourfold."""
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)

# Up to the first of these, a file is ASCII in any encoding. NUL is of UTF-16, and the escape of ISO-2022.
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


class _Chunks(io.RawIOBase):
    """An iterator of bytes as a file. Buffered, its `peek` shows the first chunk."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.pending = filter(None, chunks), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.pending or next(self.chunks, b"")
        size = min(len(buffer), len(data))
        buffer[:size], self.pending = data[:size], data[size:]
        return size


def decompressed(raw: IO[bytes], name: str) -> io.BufferedReader:
    """A file's content. Its first bytes say how it is compressed, whatever its name."""
    is_parallel_zstd = raw.read(4)[1:] == b"*M\x18"  # It begins with a skippable frame, which xopen does not know.
    raw.seek(0)

    def chunks() -> Iterator[bytes]:
        stream = xopen(raw, "rb", threads=0, format="zst" if is_parallel_zstd else None)
        try:
            while (chunk := stream.read(CHUNK)) and stream.tell() <= max(64 << 20, MAX_RATIO * raw.tell()):
                yield chunk
        except UserError:
            raise
        except Exception as error:  # Each decompressor has its own kinds.
            raise UserError(f"{name} is damaged or cut short: {error}.") from error
        if chunk:
            raise UserError(f"{name} inflates more than {MAX_RATIO:,}-fold. If it is real text, unpack it first.")

    return io.BufferedReader(_Chunks(chunks()), CHUNK)


def as_utf8(stream: IO[bytes], name: str, options: ReadOptions) -> io.BufferedReader:
    """A file's text in UTF-8, with a lone surrogate for each byte that does not decode."""

    def chunks() -> Iterator[bytes]:
        rest = iter(partial(stream.read, CHUNK), b"")
        for chunk in rest:
            is_plain = chunk.isascii() and b"\0" not in chunk and b"\x1b" not in chunk  # quicker than the search
            if is_plain or not (found := _BEYOND_ASCII.search(chunk)):
                yield chunk
                continue
            chunk += next(rest, b"")
            encoding = _encoding_of(chunk[max(0, found.start() // 4 * 4 - 256) :][: 1 << 14], name, options)
            try:
                for text in codecs.iterdecode(chain([chunk], rest), encoding, "surrogateescape"):
                    yield text.encode("utf-8", "surrogatepass")
            except UnicodeError as error:
                raise UserError(f"{name} is not valid {encoding}: {error}. Name the right --encoding.") from None

    return io.BufferedReader(_Chunks(chunks()), CHUNK)


def _encoding_of(sample: bytes, name: str, options: ReadOptions) -> str:
    """What chardet says. The user's encoding is for the files that are not Unicode."""
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)["encoding"] or ""
    if found and not _is_plausible(sample, found):
        found = ""
    if found.startswith("utf") or (found == "ascii" and not options.encoding):
        return found.replace("ascii", "utf-8")
    if options.encoding and (found or b"\0" not in sample or b"\0" in "a".encode(options.encoding)):
        return options.encoding
    if not found:
        is_ids = _looks_like_ids(sample) or re.search(r"(?i)\.(bin|ds|tokens)\b", name)
        advice = "It looks like token ids: give the text that they were made from" if is_ids else "Leave it out"
        raise UserError(f"{name} is not text. {advice}, or name its encoding, such as --encoding utf-16-le.")
    # Any other encoding would garble all of a UTF-8 file that has a few stray bytes.
    intact = sample.decode("utf-8", "ignore")
    if sum(not character.isascii() for character in intact) >= 2 * (len(sample) - len(intact.encode())) > 0:
        raise UserError(f"{name} mixes UTF-8 with other bytes. To find or skip those lines, give --encoding utf-8.")
    example = "".join(re.findall(r"\w{0,9}[^\0-\x7f].{0,20}", sample.decode(found, "ignore"))[:1])
    options.say(f"Reading {name} as {found}: {example!r}. If that is wrong, name its --encoding.", logging.WARNING)
    return found


def _is_plausible(sample: bytes, encoding: str) -> bool:
    """Whether this reads as text. Any array of small numbers is valid UTF-16 or UTF-32, so those need a closer look."""
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return True
    text = sample.decode(encoding, "replace")
    if not encoding.startswith(("utf-16", "utf-32")):
        return len(_CONTROL.findall(text)) <= 2 + len(text) / 10
    odd = len(_CONTROL.findall(text)) + sum(unicodedata.category(character) in ("Cn", "Co") for character in text)
    scripts = Counter(unicodedata.name(character, "").partition(" ")[0] for character in text if character.isalpha())
    # Text has few control characters. Nearly all its letters are of a few scripts, and it has blanks unless it is CJK.
    is_coherent = sum(count for _, count in scripts.most_common(6)) >= 0.95 * scripts.total()
    has_words = sum(map(str.isspace, text)) >= len(text) // 300 or scripts["CJK"] > len(text) / 5
    return odd <= len(text) / 100 and is_coherent and has_words


def _looks_like_ids(sample: bytes) -> bool:
    """Whether it is an array of small numbers, whose high bytes are often zero."""
    low, high = sorted(sample[start::2].count(0) for start in (0, 1))
    return high > 4 * low or high > len(sample) / 5


def text_of(utf8: IO[bytes], newline: str | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(utf8, "utf-8", "surrogatepass", newline)


def lines_of(utf8: IO[bytes], name: str, newline: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines, without their ends."""
    for number, line in enumerate(iter(partial(text_of(utf8, newline).readline, MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{name}, line {number}: the line is over {MAX_RECORD:,} characters long.")
        yield number, line.rstrip("\r\n")
