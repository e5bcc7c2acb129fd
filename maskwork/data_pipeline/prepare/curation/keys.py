"""Files of keys, by which copies are found: two documents that share a key are copies.

A file is sorted by key, behind a table of where each of 4,096 cells of the keys' range begins. So a task can read one
range of cells from all files, and find all matches in it.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskwork.data_pipeline.survey import Hashes
from maskwork.io.storage import Storage

CELLS = 1 << 12
KEY = np.dtype([("key", "<u8"), ("document", "<u4")])
"""A key is odd if it stands for the whole text, and even for a band. Documents count from the file's first."""
_TABLE_BYTES = 4 * (CELLS + 1)

Keys = NDArray[Any]


def keys_of(hashes: Hashes, documents: ArrayLike, are_exact: bool) -> Keys:
    keys = np.empty(hashes.size, KEY)
    keys["key"], keys["document"] = hashes.ravel() & ~np.uint64(1) | np.uint64(are_exact), documents
    return keys


def stored_keys(keys: Keys) -> bytes:
    keys = keys[keys["key"].argsort(kind="stable")]
    table = (keys["key"] // np.uint64(2**64 // CELLS)).searchsorted(np.arange(CELLS + 1, dtype=np.uint64))
    return b"".join((table.astype("<u4").tobytes(), keys.tobytes()))


def read_keys(storage: Storage, name: str, bucket: int, buckets: int) -> Keys:
    """Those in one of so many equal ranges."""
    first, last = (edge * CELLS // buckets for edge in (bucket, bucket + 1))
    table = np.frombuffer(storage.read(name, (4 * first, 4 * last + 4)), "<u4")
    start, stop = (_TABLE_BYTES + KEY.itemsize * int(edge) for edge in table[[0, -1]])
    return np.frombuffer(storage.read(name, (start, stop)) if start < stop else b"", KEY)
