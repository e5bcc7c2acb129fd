"""A step's data, made ready on the host before the step: read, counted, cut into micro-batches and pinned."""

import mmap
import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from maskwork.collation import PackedBatch, StackedRows, Totals, count_rows, evenly_padded
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture
from maskwork.data_pipeline.loader.positions import DataPosition, Deal
from maskwork.data_pipeline.loader.workers.prefetch import Prefetcher
from maskwork.data_pipeline.loader.workers.process import Parent, Worker
from maskwork.data_pipeline.loader.workers.rows import RowRequest, Share, most_workers, shares_from_workers
from maskwork.distributed.collective import Collective

Bytes = NDArray[np.uint8]

_SHARED_BYTES = 256 << 20
"""Enough for six million tokens."""
_OWN_SHARE = "share"
_LAST_EXCHANGE_SECONDS = 10
"""A process that ends in the middle of an exchange of rows would fail its peers."""


@dataclass(frozen=True)
class HostBatch:
    """One replica's rows of a global batch. The first three fields are those of `LocalBatch`."""

    number: int
    components: list[int]
    cursors: NDArray[np.int64]
    counts: Totals
    micro_batches: list[PackedBatch]
    divisors: NDArray[np.int64]
    """As in `StackedRows`, in the global batch's order."""
    checksum: int
    places: NDArray[np.int64]
    """Where each of those rows is among the micro-batches', which `components` follows."""


def checksum_of(rows: StackedRows) -> int:
    """A sum over the rows, so that those of the replicas add up to the global batch's."""
    ids, labels, lengths = rows.arrays["inputs.ids"], rows.arrays["labels"], rows.lengths
    sizes = enumerate(zip(lengths["inputs"].tolist(), lengths["targets"].tolist(), strict=True))
    return sum(
        zlib.crc32(labels[row, :targets].data, zlib.crc32(ids[row, :size].data)) for row, (size, targets) in sizes
    )


@dataclass(frozen=True)
class BatchPacker:
    """Makes the host batches of one replica."""

    rows: range
    """The replica's rows of the global batch."""
    micro_size: int
    components: int
    """How many the mixture has."""
    device: torch.device
    fixed_up_to: int | None = None
    """As for `StackedRows.pack`."""
    by_length: bool = False
    """Whether rows of like length share a micro-batch, so that little is padding. A task's examples differ widely."""
    uneven: bool = False
    """Whether those micro-batches may differ in their numbers of rows, for still less padding. No graph's can."""

    def pack(self, batch: LocalBatch) -> HostBatch:
        return self.pack_share(Share.of(batch), pinned=self.device.type == "cuda")

    def pack_share(self, share: Share, pinned: bool) -> HostBatch:
        """The share holds all of the replica's rows."""
        rows, components, size = share.rows, share.components, self.micro_size
        places = np.arange(len(rows))
        edges: Sequence[int] = range(0, len(rows) + size, size)
        if self.by_length and size < len(rows):
            rows, order = rows.longest_first(self.rows.start)
            components, places = [components[row] for row in order], np.argsort(order)
            if self.uneven and not self.fixed_up_to:
                edges = evenly_padded(rows.lengths["inputs"], size)
        micro_batches = [
            rows.pack(slice(start, stop), self.rows.start + start, pinned, self.fixed_up_to)
            for start, stop in pairwise(edges)
        ]
        counts = count_rows(rows, components, self.components)
        return HostBatch(
            share.number,
            components,
            share.cursors,
            counts,
            micro_batches,
            share.rows.divisors,
            checksum_of(rows),
            places,
        )


class _Order(NamedTuple):
    """All that has become known of a phase's batches since the packing process was forked."""

    phase: int
    """An index into `DataLoaders.phases`."""
    deals: list[Deal]
    request: RowRequest
    packer: BatchPacker


class DataWorkers:
    """The processes that make a rank's batches, so that the thread that launches kernels has the GIL to itself.

    One process joins, counts and packs the rows, and hands them over in shared memory. The workers that make the rows
    are its children: it has no threads, so it can fork them safely at any time. A thread of the rank only copies each
    batch to pinned memory, and carries a share of the rows to the replica's other ranks.

    Make this before the model, of which a fork would keep a copy.
    """

    def __init__(self, loaders: DataLoaders, workers: int | Literal["auto"]) -> None:
        """`workers` is `data.workers`."""
        self._loaders, self._retries = loaders, 0
        self._fewest, self._most = (1, most_workers()) if workers == "auto" else (workers, workers)
        self._packing: Worker | None = None
        if workers:
            # It has no name, so nothing can be left behind. A page takes memory only once it is written to.
            self._shared = np.frombuffer(mmap.mmap(-1, _SHARED_BYTES), np.uint8)
            self._packing = Worker(self._serve, self._count_retry, has_workers=True)

    def retries(self) -> int:
        """How many failed requests the rank and its workers have made again."""
        return self._retries + self._loaders.retries()

    def close(self) -> None:
        if self._packing:
            self._packing.close()

    @contextmanager
    def batches(
        self,
        mixture: Mixture,
        packer: BatchPacker,
        after: int,
        cursors: NDArray[np.int64],
        skip: Sequence[tuple[int, int]],
        steps: int,
        peers: Collective,
    ) -> Iterator[Prefetcher[HostBatch]]:
        """The next `steps` batches of `Mixture.batches`. A bad shard or a dead worker raises in its batch's place.

        `peers` are the replica's ranks. They need the same rows, so each makes a share of them.
        """
        request = RowRequest(packer.rows, after, cursors, skip).divided(peers.size)[peers.rank]
        if self._packing:
            deals = [source.deal for source in mixture.sources]
            order = _Order(self._loaders.phases.index(mixture), deals, request, packer)
            made = self._received(self._packing, order, peers)
        else:
            made = _made_here(request.shares(mixture), packer, peers)
        batches = Prefetcher(islice(made, steps))  # No exchange is then under way when the next phase begins its own.
        try:
            yield batches
        finally:
            batches.close(wait=_LAST_EXCHANGE_SECONDS if peers.size > 1 else 0)

    def _received(self, packing: Worker, order: _Order, peers: Collective) -> Iterator[HostBatch]:
        """The rank's side of `_serve`."""

        def ask(question: object) -> Any:
            packing.send(question)
            return packing.receive()

        packing.send(order)
        while True:
            batch, places = ask(peers.all_gather_result(lambda: ask(_OWN_SHARE)) if peers.size > 1 else None)
            with _pinning_for(order.packer.device) as pinned:
                buffers = [_copy(self._shared[at] if isinstance(at, slice) else at, pinned) for at in places]
            yield _with_buffers(batch, buffers)

    def _serve(self, rank: Parent) -> None:
        """The packing process. It is given an order, or asked for its share, or for the batch of some shares."""
        question = rank.receive()
        while True:
            order: _Order = question
            mixture = self._loaders.phases[order.phase]
            for source, deal in zip(mixture.sources, order.deals, strict=True):
                source.resume_from(DataPosition(source.name, deal))
            with closing(shares_from_workers(mixture, order.request, self._fewest, self._most, rank.note_retry)) as own:
                while not isinstance(question := rank.receive(), _Order):
                    if question == _OWN_SHARE:
                        rank.send(pickle.dumps(next(own, None), pickle.HIGHEST_PROTOCOL))
                    else:
                        shares = map(pickle.loads, question) if question else [next(own)]
                        rank.send(self._in_shared_memory(order.packer.pack_share(Share.joined(shares), pinned=False)))

    def _in_shared_memory(self, batch: HostBatch) -> tuple[HostBatch, list[slice | Bytes]]:
        """The batch without its buffers, and where each now is. One that does not fit travels in the message."""
        places: list[slice | Bytes] = []
        used = 0
        for buffer in (packed.buffer.numpy() for packed in batch.micro_batches):
            if used + len(buffer) > len(self._shared):
                places.append(buffer)
            else:
                places.append(at := slice(used, used + len(buffer)))
                self._shared[at], used = buffer, at.stop
        return _with_buffers(batch, [None] * len(places)), places

    def _count_retry(self) -> None:
        self._retries += 1


def _made_here(own: Iterator[Share], packer: BatchPacker, peers: Collective) -> Iterator[HostBatch]:
    """Without workers."""
    while True:
        share = Share.joined(peers.all_gather_result(lambda: next(own, None)))
        with _pinning_for(packer.device) as pinned:
            batch = packer.pack_share(share, pinned)
        yield batch


@contextmanager
def _pinning_for(device: torch.device) -> Iterator[bool]:
    """Whether to pin. A new thread starts on GPU 0, where pinning would open a second context."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield device.type == "cuda"


def _copy(data: Bytes, pinned: bool) -> torch.Tensor:
    buffer = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=pinned)
    buffer.numpy()[:] = data  # numpy releases the GIL, and starts no threads.
    return buffer


def _with_buffers(batch: HostBatch, buffers: Sequence[Any]) -> HostBatch:
    pairs = zip(batch.micro_batches, buffers, strict=True)
    return replace(batch, micro_batches=[replace(packed, buffer=buffer) for packed, buffer in pairs])
