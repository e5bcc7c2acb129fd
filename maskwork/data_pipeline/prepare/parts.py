"""Turning files into shards, the same bytes however the work is shared out."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from tokenizers import Encoding

from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import BadRecord, InputFile, Piece, ReadOptions, read_pieces
from maskwork.data_pipeline.shard_format import ShardWriter, index_name
from maskwork.distributed.collective import Collective

PART_BYTES = 256 << 20
SHARD_CHARACTERS = 64 << 20
_BATCH_CHARACTERS = 1 << 20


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
class Omitted:
    """What was read and is not in the shards."""

    empty_documents: int = 0
    bad_records: list[str] = field(default_factory=list)

    def note(self, bad: BadRecord) -> None:
        self.bad_records.append(str(bad))


@dataclass(frozen=True)
class PartWriter:
    """Reads the files of a part, and writes its shards. Those that an earlier try finished are kept."""

    folder: Path
    tokenizer: TextTokenizer
    block_tokens: int
    options: ReadOptions
    skip_bad: bool
    on_progress: Callable[[int], None]

    def write(self, assignment: Assignment, files: Sequence[InputFile]) -> Omitted:
        omitted = Omitted()
        options = replace(self.options, on_bad=omitted.note) if self.skip_bad else self.options
        pieces = (piece for file in files for piece in read_pieces(file, options, self.on_progress))
        for number, batches in groupby(_batches(pieces, omitted), key=itemgetter(0)):
            name = f"{assignment.part:05d}-{number:05d}.tar"
            if number % assignment.workers == assignment.worker and not (self.folder / index_name(name)).exists():
                self._write_shard(name, (batch for _, batch in batches))
        return omitted

    def _write_shard(self, name: str, batches: Iterator[list[Piece]]) -> None:
        writer = ShardWriter(self.folder / name, self.block_tokens, self.tokenizer.unknown)
        running: deque[tuple[list[Piece], Future[list[Encoding]]]] = deque()

        def collect(leave: int) -> None:
            while len(running) > leave:
                pieces, encodings = running.popleft()
                writer.add(self.tokenizer.assemble(pieces, encodings.result()))

        # The tokenizer works on one batch while this thread stores the last and reads the next.
        with writer.file, ThreadPoolExecutor(1) as pool:
            for batch in batches:
                running.append((batch, pool.submit(self.tokenizer.tokenize, batch)))
                collect(leave=1)
            collect(leave=0)
            writer.finish()


def _batches(pieces: Iterator[Piece], omitted: Omitted) -> Iterator[tuple[int, list[Piece]]]:
    """Batches of pieces, each with the number of its shard."""
    batch: list[Piece] = []
    shard = in_shard = in_batch = 0
    for piece in pieces:
        if not piece.text:
            omitted.empty_documents += 1
            continue
        batch.append(piece)
        in_batch += len(piece.text)
        if in_batch >= _BATCH_CHARACTERS or in_shard + in_batch >= SHARD_CHARACTERS:
            yield shard, batch
            in_shard += in_batch
            batch, in_batch = [], 0
            if in_shard >= SHARD_CHARACTERS:
                shard, in_shard = shard + 1, 0
    if batch:
        yield shard, batch
