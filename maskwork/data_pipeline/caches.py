"""What a rank keeps of its corpora between reads. All sources share it, so its size does not follow their number."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from maskwork.config import StorageConfig
from maskwork.io.block_cache import BlockCache

_BLOCK_BYTES = 256 << 20
_INDEX_BYTES = 64 << 20
FETCHES_AT_ONCE = 16


class MemoryCache:
    """Keeps up to `capacity` bytes, and drops the entries that were used longest ago. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.least_entries = 1
        """This many are kept whatever their size."""
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Any:
        """None if it is not there."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            self.drop(key)
            self._entries[key] = value, size
            self.used += size
            while self.used > self.capacity and len(self._entries) > self.least_entries:
                self.drop(next(iter(self._entries)))

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self.used -= self._entries.pop(key, (None, 0))[1]


class ReadCaches:
    """The blocks that lanes are in, the indices of shards, the folder of remote blocks, and the threads that fetch."""

    def __init__(self) -> None:
        self.blocks, self.indices = MemoryCache(_BLOCK_BYTES), MemoryCache(_INDEX_BYTES)
        self.fetcher = ThreadPoolExecutor(FETCHES_AT_ONCE, "blocks")
        self._on_disk: dict[Path, BlockCache] = {}
        self._lock = threading.Lock()

    def on_disk(self, settings: StorageConfig) -> BlockCache | None:
        """One for each folder, or each source would list it, and count only its own blocks towards the bound."""
        with self._lock:
            if settings.cache and settings.cache not in self._on_disk:
                self._on_disk[settings.cache] = BlockCache(settings.cache, settings.cache_size)
            return self._on_disk[settings.cache] if settings.cache else None
