"""Making batches in the background."""

import queue
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Runs an iterator a few items ahead. Its error, or its end, is raised where its next item would come.

    It makes exactly `depth` more items than are taken. So ranks whose iterators exchange data all stop at one item.
    """

    def __init__(self, items: Iterator[Item], depth: int = 4) -> None:
        self._ready: queue.SimpleQueue[Item | BaseException] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self._wanted.put(True)
        self._thread = threading.Thread(target=self._fill, args=(items,), name="prefetch", daemon=True)
        self._thread.start()

    def __next__(self) -> Item:
        self._wanted.put(True)
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        return item

    def close(self, wait: float = 0) -> None:
        """Wait at most that many seconds for the items that are under way."""
        self._wanted.put(False)
        self._thread.join(wait)

    def _fill(self, items: Iterator[Item]) -> None:
        try:
            while self._wanted.get():
                self._ready.put(next(items))
        except BaseException as error:
            self._ready.put(error)
