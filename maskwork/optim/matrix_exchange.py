"""A function of whole matrices, on gradients that ZeRO and tensor parallelism have cut into pieces.

A stage's matrices are dealt out to its ranks in batches of one shape. In a round, one all-to-all brings each rank the
pieces of its batch, the rank applies the function, and another all-to-all returns the results. So each matrix is
computed once, and travels once each way. Every rank derives the same plan from the layout, without a message.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.flat_partition import Cuts, FlatPartition

_MATRICES_AT_ONCE = 6
_ELEMENTS_AT_ONCE = 1 << 25
"""The products of a batch this large fill a GPU, so a larger one would only take memory."""


class Matrix(NamedTuple):
    """A parameter, or one expert's matrix in a stack."""

    spec: ParamSpec
    expert: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.unit_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def column_shards(self, mesh: Mesh) -> int:
        """How many ranks share out its columns. Tensor peers cut an expert's matrix between rows."""
        return 1 if self.spec.is_by_expert else self.spec.shards(mesh, 1).size


Batch = Sequence[Matrix]
Route = list[list[slice]]
"""For each rank of the stage, the spans of a flat vector that go to it, or that come from it."""


def matrices_of(specs: Iterable[ParamSpec]) -> list[Matrix]:
    return [Matrix(spec, unit.expert) for spec in specs for unit in spec.units]


def batch_limit(matrices: Sequence[Matrix]) -> int:
    """The most elements that a rank gathers at once: those of a few of the largest matrix, or of one if it is huge."""
    largest = max((matrix.size for matrix in matrices), default=0)
    return max(largest, min(_MATRICES_AT_ONCE * largest, _ELEMENTS_AT_ONCE))


def deal(matrices: Sequence[Matrix], tied: Container[str], mesh: Mesh) -> list[list[Batch]]:
    """As few rounds as the limit allows, each with at most one batch for each rank."""
    alike, ranks = defaultdict(list), mesh.stage.size
    for matrix in matrices:
        # A product's rounding may depend on the size of its batch, so a tied matrix is alone on every stage.
        alike[matrix.shape, matrix.column_shards(mesh), matrix if matrix.spec.name in tied else None].append(matrix)
    groups, limit = list(alike.values()), batch_limit(matrices)
    counts = [math.ceil(len(group) / (limit // group[0].size)) for group in groups]
    # Ranks that would be idle in the last round take work off the busiest.
    for _ in range(-sum(counts) % ranks):
        if divisible := [index for index, group in enumerate(groups) if counts[index] < len(group)]:
            counts[max(divisible, key=lambda index: _work(groups[index]) / counts[index])] += 1
    # A batch takes from all layers, so that under ZeRO-1 and 2, where a rank holds whole layers, all ranks send.
    batches: list[Batch] = [
        group[first::count] for group, count in zip(groups, counts, strict=True) for first in range(count)
    ]
    batches.sort(key=_work, reverse=True)
    return [batches[first : first + ranks] for first in range(0, len(batches), ranks)]


class _Piece(NamedTuple):
    """What one rank of the stage holds of a matrix."""

    rank: int
    start: int
    """Its place in the matrix, which is gathered as its flattened shards one after another."""
    in_shard: int
    """Its place in the rank's flattened shard of the parameter."""
    length: int
    is_copy: bool
    """A copy is not sent, but gets the result."""


class _Round(NamedTuple):
    """This rank's part in a round. It sends from its gradient into batches, and returns from its batch to gradients."""

    batch: Batch
    send: Route
    receive: Route
    send_back: Route
    receive_back: Route


class MatrixExchange:
    """This rank's part in all rounds, for the matrices of one partition."""

    def __init__(
        self,
        partition: FlatPartition,
        matrices: Sequence[Matrix],
        tied: Container[str],
        group: "dist.ProcessGroup | None",
        device: torch.device,
    ) -> None:
        """`group` has the stage's ranks. `device` is where batches go."""
        self._partition, self._group, self._device, mesh = partition, group, device, partition.mesh
        self._rank, self._ranks = mesh.stage.index, mesh.stage.size
        self._shifts = {fragment.spec.name: fragment.span.start - fragment.start for fragment in partition.fragments}
        self._rounds = [self._plan(batches) for batches in deal(matrices, tied, mesh)]

    def transform_gradients(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        """Replace each matrix's gradient by its result. `function` maps [matrices, rows, columns] to the same."""
        grad = self._partition.grad
        for batch, send, receive, send_back, receive_back in self._rounds:
            flat = torch.empty(sum(matrix.size for matrix in batch), dtype=dtype, device=self._device)
            self._move(grad, send, flat, receive, dtype)
            if batch:
                (rows, columns), shards = batch[0].shape, batch[0].column_shards(self._partition.mesh)
                result = function(flat.view(len(batch), shards, rows, -1).transpose(1, 2).reshape(-1, rows, columns))
                flat = result.view(len(batch), rows, shards, -1).transpose(1, 2).reshape(-1)
            self._move(flat, send_back, grad, receive_back, dtype)

    def _move(self, source: Tensor, outward: Route, target: Tensor, inward: Route, dtype: torch.dtype) -> None:
        """One all-to-all. Under offload, one of the two vectors is on the host."""
        sent_sizes, received_sizes = (
            [sum(span.stop - span.start for span in spans) for spans in route] for route in (outward, inward)
        )
        parts = [source[span] for spans in outward for span in spans]
        sent = (torch.cat(parts) if parts else source.new_empty(0)).to(self._device, dtype)
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        if places := [target[span] for spans in inward for span in spans]:
            torch._foreach_copy_(places, received.to(target.device).split([len(place) for place in places]))

    def _plan(self, batches: list[Batch]) -> _Round:
        routes: list[Route] = [[[] for _ in range(self._ranks)] for _ in range(4)]
        send, receive, send_back, receive_back = routes
        for worker, batch in enumerate(batches):
            for index, matrix in enumerate(batch):
                for piece in self._pieces(matrix, of_all=worker == self._rank):
                    if piece.rank == self._rank:
                        start = self._shifts[matrix.spec.name] + piece.in_shard
                        in_grad = slice(start, start + piece.length)
                        send[worker] += [] if piece.is_copy else [in_grad]
                        receive_back[worker].append(in_grad)
                    if worker == self._rank:
                        start = index * matrix.size + piece.start
                        in_batch = slice(start, start + piece.length)
                        receive[piece.rank] += [] if piece.is_copy else [in_batch]
                        send_back[piece.rank].append(in_batch)
        own = batches[self._rank] if self._rank < len(batches) else []
        return _Round(own, send, receive, send_back, receive_back)

    def _pieces(self, matrix: Matrix, of_all: bool) -> Iterator[_Piece]:
        """Those of all ranks, or only this one's, without the padding that may end a shard."""
        spec, mesh, offset = matrix.spec, self._partition.mesh, 0
        cuts = self._partition.cuts[spec.name]
        if spec.is_by_expert:
            shard = spec.shard(mesh)
            expert_rank, row = divmod(matrix.expert, shard.rows)
            if not of_all and expert_rank != mesh.experts.index:
                return
            mesh, offset = mesh.experts.member(expert_rank), row * shard.columns
            cuts = Cuts(shard.columns, cuts.first + offset, cuts.share)
        replicas = spec.gradient_group(mesh)
        for replica in cuts.holders() if of_all else [replicas.index]:
            held, holder = cuts.held_by(replica), replicas.member(replica)
            for peer in map(holder.tensor.member, range(mesh.tensor.size)) if of_all else [mesh]:
                first = peer.tensor.index * cuts.size if "tensor" in spec.sharding else 0
                if (length := min(held.stop, matrix.size - first) - held.start) > 0:
                    is_copy = spec.copies(peer).index > 0
                    yield _Piece(peer.stage.index, first + held.start, offset + held.start, length, is_copy)


def _work(batch: Batch) -> int:
    """In proportion to the cost of multiplying these matrices by their transposes and back."""
    short, long = sorted(batch[0].shape)
    return len(batch) * short * short * (2 * long + short)
