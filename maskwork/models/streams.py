"""What the rows of a matrix of hidden states stand for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from maskwork import ops
from maskwork.batch import TokenBatch
from maskwork.models.forward_pass import Pass

States = tuple[Tensor, ...]
"""What passes from layer to layer: matrices [rows * length, width]. T5 has the encoder's and the decoder's."""


@dataclass(frozen=True)
class Stream:
    """Each tensor is [rows, length]."""

    places: Tensor
    document: Tensor
    rank: Tensor
    segment: Tensor
    index: Tensor
    """Where the token stands among the keys."""
    content: int
    """How many leading tokens of a row are keys too. XLNet's query stream follows them."""

    @property
    def tokens(self) -> int:
        return self.places.numel()

    def tensors(self) -> tuple[Tensor, ...]:
        return self.places, self.document, self.rank, self.segment, self.index

    def pick(self, columns: Tensor) -> "Stream":
        places, document, rank, segment, index = (x.gather(1, columns) for x in self.tensors())
        return Stream(places, document, rank, segment, index, 0)

    def flat(self, columns: Tensor) -> Tensor:
        """The matrix rows of the tokens at these columns."""
        rows, length = self.places.shape
        return (columns + length * torch.arange(rows, device=columns.device)[:, None]).flatten()

    def local_places(self, run: Pass) -> Tensor:
        return run.tensor.scatter(self.places.flatten())


StreamOf = Callable[[Pass], Stream]
Readout = Callable[[Pass], Tensor]
"""The columns that a head reads, [rows, count]."""


def _stream(run: Pass, tokens: TokenBatch, number: int, start: int) -> Stream:
    rows, length = tokens.ids.shape
    index = torch.arange(start, start + length, dtype=torch.int32, device=tokens.ids.device).repeat(rows, 1)
    return Stream(
        ops.places(run.batch.rows[:, None], index, number), tokens.document, tokens.rank, tokens.segment, index, length
    )


def input_stream(run: Pass) -> Stream:
    return _stream(run, run.batch.inputs, 0, 0)


def decoder_stream(run: Pass) -> Stream:
    assert run.batch.decoder is not None
    return _stream(run, run.batch.decoder, 1, run.cache.length if run.cache else 0)


def two_streams(run: Pass) -> Stream:
    """XLNet: the content, then a query per target, which sees only what comes earlier in the order."""
    content = run.once(input_stream)
    query = content.pick(run.batch.targets)
    query = Stream(
        ops.places(run.batch.rows[:, None], query.index, 2),
        query.document,
        query.rank - 1,
        query.segment,
        query.index,
        0,
    )
    places, document, rank, segment, index = (
        torch.cat(pair, 1) for pair in zip(content.tensors(), query.tensors(), strict=True)
    )
    return Stream(places, document, rank, segment, index, content.content)


def targets(run: Pass) -> Tensor:
    return run.batch.targets


def first_and_targets(run: Pass) -> Tensor:
    return torch.nn.functional.pad(run.batch.targets, (1, 0))


def query_columns(run: Pass) -> Tensor:
    rows, count = run.batch.targets.shape
    length = run.batch.inputs.ids.shape[1]
    return torch.arange(length, length + count, device=run.batch.targets.device).repeat(rows, 1)


def picked(run: Pass, stream: StreamOf, readout: Readout) -> tuple[Stream, Tensor]:
    """The tokens that a head reads, and their matrix rows."""
    whole, columns = run.once(stream), readout(run)
    return whole.pick(columns), whole.flat(columns)
