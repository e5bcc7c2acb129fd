"""Where each document of a shard came from. The file lies beside it, and is no part of a corpus's fingerprint."""

from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


class Origin(NamedTuple):
    """A document's file, without any secret in its URL, and its id there."""

    file: str
    id: str
    """The record's own, or else its place, such as "line 17". A record's later documents end in " #2" and so on."""


class _Strings:
    """Strings end to end in UTF-8, and where each begins. A list of millions would take several times the memory."""

    def __init__(self) -> None:
        self.data, self.edges = bytearray(), array("I", [0])

    def append(self, text: str) -> None:
        self.data += text.encode(errors="backslashreplace")
        self.edges.append(len(self.data))


class OriginsWriter:
    """Collects those of one shard."""

    def __init__(self) -> None:
        self._starts, self._first_documents = array("I"), array("I")
        self._files, self._ids, self._file = _Strings(), _Strings(), ""

    def add(self, offset: int, origin: Origin) -> None:
        """The shard's tokens from this offset on are that document's."""
        if origin.file != self._file:
            self._file = origin.file
            self._files.append(origin.file)
            self._first_documents.append(len(self._starts))
        self._starts.append(offset)
        self._ids.append(origin.id)

    def stored(self) -> bytes | None:
        """None if there are none."""
        arrays = {"starts": self._starts, "first_documents": self._first_documents}
        arrays |= {"file_edges": self._files.edges, "id_edges": self._ids.edges}
        named = {**arrays, "files": self._files.data, "ids": self._ids.data}
        return (
            safetensors.numpy.save({name: np.asarray(each) for name, each in named.items()}) if self._starts else None
        )


class ShardOrigins:
    """Those that an `OriginsWriter` stored."""

    def __init__(self, stored: bytes) -> None:
        self._arrays: dict[str, NDArray[np.uint32]] = safetensors.numpy.load(stored)

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, Origin]]:
        """These offsets of the shard, cut where documents begin."""
        starts = self._arrays["starts"]
        first, last = (starts.searchsorted((start, stop - 1), "right") - 1).tolist()
        for document, (begin, end) in enumerate(pairwise([start, *starts[first + 1 : last + 1].tolist(), stop]), first):
            if begin < end:  # A tokenizer may leave nothing of a document.
                file = int(self._arrays["first_documents"].searchsorted(document, "right")) - 1
                yield begin, end, Origin(self._string("file", file), self._string("id", document))

    def _string(self, kind: str, index: int) -> str:
        start, stop = self._arrays[f"{kind}_edges"][index : index + 2]
        return self._arrays[f"{kind}s"][start:stop].tobytes().decode()
