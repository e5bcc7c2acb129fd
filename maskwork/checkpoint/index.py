"""Which rank file holds which part of a tensor, in a form whose size does not grow with the number of ranks.

Under ZeRO-3 each of a thousand ranks holds a piece of every tensor, so a list of boxes would have millions of entries.
But the pieces are equally long and follow each other, and one `Stripe` describes them all.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from maskwork.model_parallel.param_spec import Box


class Stripe(NamedTuple):
    """A range of a tensor's elements that is dealt out to files, `share` to each. The last may get fewer.

    Elements are counted row by row within a band of columns: all columns, or those of one tensor rank.
    """

    column: NonNegativeInt
    columns: PositiveInt
    start: NonNegativeInt
    stop: PositiveInt
    share: PositiveInt
    file: NonNegativeInt
    """The first one's place in the manifest, which is its rank."""
    file_step: PositiveInt = 1

    @classmethod
    def of_box(cls, box: Box, file: int) -> "Stripe":
        return cls(box.column, box.columns, box.row * box.columns, (box.row + box.rows) * box.columns, box.size, file)

    @property
    def files(self) -> int:
        return -(-(self.stop - self.start) // self.share)

    def boxes(self, piece: int) -> list[Box]:
        """Those that its file number `piece`, counted from 0, stores."""
        start = self.start + piece * self.share
        band = Box(0, -(-self.stop // self.columns), self.column, self.columns)
        return [box for _, box in band.cut(start, min(self.share, self.stop - start))]

    def overlapping(self, wanted: Box) -> Iterator[tuple[int, Box]]:
        """The stored boxes that overlap this one, each with its file. Other files cost nothing."""
        part = wanted.overlap(Box(wanted.row, wanted.rows, self.column, self.columns))
        first = part.row * self.columns + part.column - self.column
        last = first + (part.rows - 1) * self.columns + part.columns - 1
        first, last = max(first, self.start) - self.start, min(last, self.stop - 1) - self.start
        for piece in range(first // self.share, last // self.share + 1) if part.size and first <= last else ():
            for box in self.boxes(piece):
                if box.overlap(wanted).size:
                    yield self.file + piece * self.file_step, box

    def followed_by(self, other: "Stripe") -> "Stripe | None":
        """Both as one, if the other goes on in the same way."""
        files = self.files
        step = self.file_step if files > 1 else other.file - self.file
        adjacent = (other.column, other.columns, other.start) == (self.column, self.columns, self.stop)
        is_next = step > 0 and (other.file, other.start) == (self.file + files * step, self.start + files * self.share)
        alike = other.share <= self.share if other.files == 1 else (other.share, other.file_step) == (self.share, step)
        return self._replace(stop=other.stop, file_step=step) if adjacent and is_next and alike else None


Index = dict[str, list[Stripe]]
"""By tensor name."""


def index_of_file(file: int, stored: Iterable[tuple[str, Box]], shards: Mapping[str, Box]) -> Index:
    """The index of one file's boxes. `shards` has, for tensors that ZeRO cuts, the box that it cuts them from."""
    by_name: dict[str, list[Box]] = {}
    for name, box in stored:
        if box.size:
            by_name.setdefault(name, []).append(box)
    return {name: _stripes(file, boxes, shards.get(name, boxes[0])) for name, boxes in by_name.items()}


def joined(first: Index, second: Index) -> Index:
    """The index of the files of both."""
    return first | {name: _merged(first[name] + each) if name in first else each for name, each in second.items()}


def _stripes(file: int, boxes: Sequence[Box], shard: Box) -> list[Stripe]:
    """One stripe, if that gives back exactly these boxes. Otherwise one for each."""
    start = boxes[0].row * shard.columns + boxes[0].column - shard.column
    size = sum(box.size for box in boxes)
    stripe = Stripe(shard.column, shard.columns, start, start + size, size, file)
    return [stripe] if start >= 0 and stripe.boxes(0) == boxes else [Stripe.of_box(box, file) for box in boxes]


def _merged(stripes: list[Stripe]) -> list[Stripe]:
    first, *others = sorted(stripes)
    merged = [first]
    for stripe in others:
        if both := merged[-1].followed_by(stripe):
            merged[-1] = both
        else:
            merged.append(stripe)
    return merged
