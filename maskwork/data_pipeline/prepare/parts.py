"""Turning files into shards, the same bytes however the work is shared out."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer, Tokenized
from maskwork.data_pipeline.readers import BadRecord, InputFile, Piece, ReadOptions, read_pieces
from maskwork.data_pipeline.shard_format import ShardWriter, index_name
from maskwork.distributed.collective import Collective

PART_BYTES = 256 << 20
SHARD_CHARACTERS = 64 << 20
_BATCH_CHARACTERS = 1 << 20
_PIECES_AT_ONCE = 1 << 13
"""The tokenizer's result takes half a kilobyte for a piece, however short, so a batch of short ones is split."""


def split_into_parts(files: Sequence[InputFile]) -> list[list[InputFile]]:
    """Group files into parts of about `PART_BYTES`. Each is read on its own, and has its own series of shards."""
    parts: list[list[InputFile]] = [[]]
    size = 0
    for file in files:
        if size >= PART_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(file)
        size += file.size
    return parts


class Assignment(NamedTuple):
    """A worker's share of one part: every `workers`-th shard, from shard `worker` on."""

    part: int
    worker: int = 0
    workers: int = 1


def assignments_of(collective: Collective, parts: int) -> list[Assignment]:
    """This rank's work. With more ranks than parts, several read the same part."""
    if parts >= collective.size:
        return [Assignment(part) for part in range(collective.rank, parts, collective.size)]
    worker, part = divmod(collective.rank, parts)
    return [Assignment(part, worker, workers=len(range(part, collective.size, parts)))]


@dataclass
class Tally:
    """What the shards do not tell of the text that was read."""

    empty_documents: int = 0
    bad_records: int = 0
    text_bytes: int = 0
    spelled: Counter[str] = field(default_factory=Counter)
    """Special tokens that plain text spells."""
    spelled_in_chats: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def bad_records_of(folder: Path, part: int) -> Path:
    """The file that lists a part's bad records, until those of all parts are joined."""
    return folder / f".{part:05d}.bad-records"


class _Batch(NamedTuple):
    """Pieces to tokenise at once."""

    shard: int
    pieces: list[Piece]
    is_rest: bool
    """Whether it was split off the one before. Starts are marked as if it had not been, so shards do not change."""


@dataclass(frozen=True)
class PartWriter:
    """Reads the files of a part, and writes its shards. Those that an earlier try finished are kept."""

    folder: Path
    tokenizer: TextTokenizer
    block_tokens: int
    options: ReadOptions
    skip_bad: bool
    on_progress: Callable[[int], None]

    def write(self, assignment: Assignment, files: Sequence[InputFile]) -> Tally:
        """Of a part that several workers read, only the first gives a tally."""
        tally, reports = Tally(), assignment.worker == 0
        listing = bad_records_of(self.folder, assignment.part) if reports and self.skip_bad else Path(os.devnull)
        with listing.open("wb") as bad_records:

            def note(bad: BadRecord) -> None:
                tally.bad_records += 1
                bad_records.write(f"{bad}\n".encode(errors="replace"))

            self._write_shards(
                assignment, files, replace(self.options, on_bad=note) if self.skip_bad else self.options, tally
            )
        return tally if reports else Tally()

    def _write_shards(
        self, assignment: Assignment, files: Sequence[InputFile], options: ReadOptions, tally: Tally
    ) -> None:
        pieces = (piece for file in files for piece in read_pieces(file, options, self.on_progress))
        all_batches = _batches(self.tokenizer.recut(pieces), tally, self.tokenizer.special)
        for number, batches in groupby(all_batches, key=attrgetter("shard")):
            name = f"{assignment.part:05d}-{number:05d}.tar"
            if number % assignment.workers == assignment.worker and not (self.folder / index_name(name)).exists():
                self._write_shard(name, batches)

    def _write_shard(self, name: str, batches: Iterator[_Batch]) -> None:
        writer = ShardWriter(self.folder / name, self.block_tokens, self.tokenizer.unknown)
        running: deque[tuple[_Batch, Future[Tokenized]]] = deque()
        before: list[int] = []

        def collect(leave: int) -> None:
            while len(running) > leave:
                batch, tokenized = running.popleft()
                context = before[-1:] if batch.is_rest else []
                text = self.tokenizer.assemble(batch.pieces, tokenized.result(), context)
                offsets = accumulate(tokenized.result().sizes, initial=writer.tokens)
                for piece, offset in zip(batch.pieces, offsets, strict=False):
                    if piece.origin and (piece.opens or not offset):
                        writer.origins.add(offset, piece.origin)
                before[:] = text.tokens[-1:].tolist() or context
                writer.add(text)

        # The tokenizer works on one batch while this thread stores the last and reads the next.
        with writer.file, ThreadPoolExecutor(1) as pool:
            for batch in batches:
                running.append((batch, pool.submit(self.tokenizer.tokenize, batch.pieces)))
                collect(leave=1)
            collect(leave=0)
            writer.finish()


def _batches(pieces: Iterator[Piece], tally: Tally, special: re.Pattern[str]) -> Iterator[_Batch]:
    batch: list[Piece] = []
    shard = in_shard = in_batch = 0
    is_rest = False
    for piece in pieces:
        if not piece.text:
            tally.empty_documents += 1
            continue
        if len(batch) >= _PIECES_AT_ONCE and piece.opens:
            yield _Batch(shard, batch, is_rest)
            batch, is_rest = [], True
        batch.append(piece)
        text = piece.text[piece.context :]
        tally.text_bytes += len(text.encode())
        if spelled := special.findall(text):
            (tally.spelled_in_chats if piece.replies else tally.spelled).update(spelled)
        in_batch += len(text)
        if in_batch >= _BATCH_CHARACTERS or in_shard + in_batch >= SHARD_CHARACTERS:
            yield _Batch(shard, batch, is_rest)
            in_shard += in_batch
            batch, in_batch, is_rest = [], 0, False
            if in_shard >= SHARD_CHARACTERS:
                shard, in_shard = shard + 1, 0
    if batch:
        yield _Batch(shard, batch, is_rest)
