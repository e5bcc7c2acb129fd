"""From bytes to text with Unix line ends. A legacy encoding is assumed only where the evidence is clear."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from maskwork.data_pipeline.readers.record import MAX_RECORD, say_once
from maskwork.errors import UserError

CHUNK = 1 << 18


_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"), (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
# About a quarter of any Chinese text, and almost none of another encoding read as Chinese.
_COMMON_CHINESE = frozenset("，。、的一是不了在人有我他之中大来來上为為以而这這个個们們也曰")
_COMMON_WESTERN = frozenset(
    "the and of that is with le les et des est une der und die das ist el los que del por che não het een och".split()
)
_WESTERN = frozenset("€‚„…‘’“”•–—™«»°£§©®·¿¡½\xa0àáâãäåæçèéêëìíîïñòóôõöøùúûüßœÀÁÂÄÅÆÇÈÉÊÍÑÓÖØÚÜ")

codecs.register_error("maskwork.mark", lambda error: ("\udcff", error.end))


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
        b"a ".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise UserError(f"'{name}' is not an encoding. Examples: gbk, big5, cp1252, latin-1.") from None


def decode(stream: IO[bytes], name: str, legacy: str | None) -> Iterator[str]:
    """Chunks of text. Bytes that do not decode become lone surrogates."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in _decode(iter(partial(stream.read, CHUNK), b""), name, legacy):
        yield newlines.decode(chunk)
    yield newlines.decode("", final=True)


def lines_of(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Lines with their ends."""
    pending: list[str] = []
    size = number = 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join((*pending, line, "\n"))
            pending, size, number = [], 0, number + 1
        pending.append(rest)
        if (size := size + len(rest)) > MAX_RECORD:
            raise UserError(f"{name}, line {number + 1}: the line is over {MAX_RECORD:,} characters long.")
    if size:
        yield "".join(pending)


def _decode(chunks: Iterator[bytes], name: str, legacy: str | None) -> Iterator[str]:
    sample = next(chunks, b"")
    encoding = _unicode_encoding(sample, name)
    if encoding is None:
        # ASCII reads the same in all the others, so the choice waits for the first byte that tells.
        context = b""
        while sample and sample.isascii():
            yield sample.decode("ascii")
            context, sample = sample, next(chunks, b"")
        sample += next(chunks, b"")
        encoding = "utf-8" if _is_utf8(sample) else legacy or _detect(sample, context, name)
    decoder = codecs.getincrementaldecoder(encoding)("maskwork.mark")
    for chunk in chain([sample], chunks):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def _unicode_encoding(head: bytes, name: str) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even = head[0:4096:2].count(0)
    odd = head[1:4096:2].count(0)
    if (even + odd) * 100 <= min(len(head), 4096):
        return None
    if min(even, odd) * 10 < max(even, odd) and max(even, odd) * 8 > min(len(head), 4096):
        return "utf-16-le" if odd > even else "utf-16-be"
    raise UserError(f"{name} is not text: it is full of zero bytes. Leave it out, or save it as UTF-8.")


def _is_utf8(sample: bytes) -> bool:
    """Also true of UTF-8 with some damage, which another encoding would garble from end to end."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < CHUNK)
    damaged = len(text) - len(text.encode("utf-16-le", "ignore").decode("utf-16-le"))
    return len(text) - len(text.encode("ascii", "ignore")) - damaged >= 2 * damaged


def _detect(sample: bytes, context: bytes, name: str) -> str:
    found = [encoding for encoding in ("gb18030", "cp950") if _is_chinese(sample, encoding)]
    if not found and _is_western(context + sample):
        found = ["cp1252"]
    if len(found) != 1:
        raise UserError(
            f"{name} is not valid Unicode, and its encoding is not clear. "
            "Name it, for example with --encoding gbk, big5 or cp1252."
        )
    names = {"gb18030": "GBK (GB18030)", "cp950": "Big5", "cp1252": "Windows-1252"}
    say_once(logging.WARNING, f"Reading {name} as {names[found[0]]}.")
    return found[0]


def _is_chinese(sample: bytes, encoding: str) -> bool:
    text = codecs.getincrementaldecoder(encoding)("replace").decode(sample)
    wide = [character for character in text if not character.isascii()]
    common = [character for character in wide if character in _COMMON_CHINESE]
    return len(set(common)) >= 3 and len(common) * 12 > len(wide) and text.count("\ufffd") * 1000 <= len(wide)


def _is_western(sample: bytes) -> bool:
    text = sample.decode("cp1252", "replace")
    words = re.findall(r"[^\W\d]+", text.lower())
    common = sum(word in _COMMON_WESTERN for word in words)
    plausible = {character for character in set(text) if not character.isascii()} <= _WESTERN
    garbled = re.search(r"[À-ÿ]{3}|[a-z][À-Þ]", text)
    return plausible and not garbled and common >= 3 and common * 25 > len(words)
