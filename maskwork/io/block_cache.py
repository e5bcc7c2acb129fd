"""A bounded folder of blocks read from URLs, named by their hashes. Ranks may share it."""

import hashlib
import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from maskwork.io.files import make_folder


class BlockCache:
    """Keeps up to `capacity` bytes, and drops the blocks that were used longest ago."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = folder / "maskwork-blocks", capacity
        self.lock = threading.Lock()
        make_folder(self.folder)
        self.added = 0
        """Bytes written since the folder was last listed."""
        self._evict()

    def get(self, digest: str) -> bytes | None:
        """The block with this hash, unless it is absent or damaged."""
        with suppress(OSError):
            data = (self.folder / digest).read_bytes()
            (self.folder / digest).touch()
            if hashlib.sha256(data).hexdigest() == digest:
                return data
        return None

    def put(self, digest: str, data: bytes) -> None:
        # A cache that cannot be written is only slower.
        with self.lock, suppress(OSError):
            if self.added + len(data) > self.capacity // 10:
                self._evict(len(data))
            if len(data) <= self.capacity:
                partial = self.folder / f"{digest}.{os.getpid()}"
                partial.write_bytes(data)
                partial.replace(self.folder / digest)
                self.added += len(data)

    def _evict(self, needed: int = 0) -> None:
        """Delete old blocks until a tenth of the capacity is free, so that the folder is seldom listed."""
        self.added = 0
        entries = []
        for path in self.folder.iterdir():
            with suppress(OSError):
                if re.fullmatch(r"[0-9a-f]{64}(\.\d+)?", path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in entries) + max(needed, self.capacity // 10) - self.capacity
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size
