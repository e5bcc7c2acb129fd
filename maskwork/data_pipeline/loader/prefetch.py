"""Making batches in the background."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Runs an endless iterator a few items ahead. Its error is raised where its next item would come."""

    def __init__(self, items: Iterator[Item], depth: int = 4) -> None:
        self._ready: queue.Queue[Item | Exception] = queue.Queue(depth)
        self._closed = threading.Event()
        threading.Thread(target=self._fill, args=(items,), name="prefetch", daemon=True).start()

    def __next__(self) -> Item:
        item = self._ready.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self._closed.set()
        with suppress(queue.Empty):
            self._ready.get_nowait()

    def _fill(self, items: Iterator[Item]) -> None:
        try:
            for item in items:
                self._ready.put(item)
                if self._closed.is_set():
                    return
        except Exception as error:
            self._ready.put(error)
