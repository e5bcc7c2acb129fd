"""Decompression, chosen by a file's first bytes and bounded."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import IO, Any

from maskwork.errors import UserError, require

MAX_RATIO = 1000
"""Text compresses about fourfold. The limit applies past `_RATIO_FREE` bytes."""
_RATIO_FREE = 64 << 20

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a cut file for a short one."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.zstd = require("zstandard", extra="formats", purpose="Reading zstd files")
        self.raw, self.pending, self.frame = raw, memoryview(b""), self._new_frame()

    def _new_frame(self) -> Any:
        return self.zstd.ZstdDecompressor(max_window_size=2**31).decompressobj()

    def readinto(self, buffer: Any) -> int:
        while not self.pending:
            # Small reads bound what one call can inflate to.
            data = (self.frame.unused_data if self.frame.eof else b"") or self.raw.read(4096)
            if not data:
                if self.frame.eof:
                    return 0
                raise EOFError("it ends in the middle of a frame")
            self.frame = self._new_frame() if self.frame.eof else self.frame
            try:
                self.pending = memoryview(self.frame.decompress(data))
            except self.zstd.ZstdError as error:
                raise OSError(error) from error
        size = min(len(buffer), len(self.pending))
        buffer[:size], self.pending = self.pending[:size], self.pending[size:]
        return size


_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _Zstd,
}


class _Guarded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], raw: IO[bytes], name: str) -> None:
        self.stream, self.raw, self.label, self.produced = stream, raw, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self.label} is damaged or cut short: {error}.") from error
        self.produced += len(data)
        if self.produced > max(_RATIO_FREE, MAX_RATIO * self.raw.tell()):
            raise UserError(f"{self.label} inflates more than {MAX_RATIO:,}-fold. If it is real text, unpack it first.")
        buffer[: len(data)] = data
        return len(data)


def decompressed(raw: IO[bytes], name: str) -> tuple[bytes, IO[bytes]]:
    """The first bytes of a seekable file's content, and a stream of all of it."""
    head = raw.read(4096)
    raw.seek(0)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)
    if opener is None:
        return head, raw
    head = io.BufferedReader(_Guarded(opener(raw), raw, name)).read(4096)
    raw.seek(0)
    return head, io.BufferedReader(_Guarded(opener(raw), raw, name), 1 << 16)
