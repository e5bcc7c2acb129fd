"""Turning files into shards, the same bytes however the work is shared out."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field

from maskwork.data_pipeline.prepare.job import Job
from maskwork.data_pipeline.prepare.stages import OnProgress, Task
from maskwork.data_pipeline.prepare.text_tokenizer import Tokenized
from maskwork.data_pipeline.readers import BadRecord, InputFile, Origin, Piece
from maskwork.data_pipeline.shard_format import Chats, Pairs, Shard, ShardWriter
from maskwork.io.manifest import VersionedModel

if TYPE_CHECKING:
    from maskwork.data_pipeline.prepare.curation.curator import Verdicts

DROPPED = "dropped"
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


class Tally(VersionedModel):
    """What the shards do not tell of the text that was read."""

    empty_documents: int = 0
    bad_records: int = 0
    text_bytes: int = 0
    spelled: Counter[str] = Field(default_factory=Counter)
    """Special tokens that plain text spells."""
    spelled_in_chats: Counter[str] = Field(default_factory=Counter)
    dropped: Counter[str] = Field(default_factory=Counter)
    """By reason and file, with a NUL between them."""

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            for name, value in tally:
                if isinstance(value, Counter):
                    getattr(total, name).update(value)
                else:
                    setattr(total, name, getattr(total, name) + value)
        return total


class Receipt(VersionedModel):
    """What the manifest needs of a shard. It is written last, and marks the shard as finished."""

    shard: Shard | None
    """None if the tokenizer has left nothing of its text."""
    blocks: int
    documents: int
    unknown_tokens: int
    chats: Chats | None
    pairs: Pairs | None


def dropped_name(part: int) -> str:
    """The file that lists a part's dropped documents."""
    return f"{DROPPED}/{part:05d}.jsonl"


class _Batch(NamedTuple):
    """Pieces to tokenise at once."""

    shard: int
    pieces: list[Piece]
    is_rest: bool
    """Whether it was split off the one before. Starts are marked as if it had not been, so shards do not change."""


@dataclass(frozen=True)
class PartWriter:
    """Reads the files of a part, and writes its shards. Those that an earlier try finished are kept."""

    job: Job
    verdicts: "Verdicts | None"

    def write(self, task: Task, on_progress: OnProgress) -> bytes:
        """Returns the part's tally. Of several tasks that read a part, the first lists what is left out."""
        folder, part, tally = self.job.folder, task.number, Tally()
        with folder.scratch() as scratch:
            with (scratch / "bad").open("wb") as bad_records, (scratch / DROPPED).open("w") as dropped:

                def note_bad(bad: BadRecord) -> None:
                    tally.bad_records += 1
                    bad_records.write(f"{bad}\n".encode(errors="replace"))

                def note_dropped(origin: Origin, reason: str, benchmark: str) -> None:
                    tally.dropped[f"{reason}\0{origin.file.encode(errors='backslashreplace').decode()}"] += 1
                    overlap = {"benchmark": benchmark} if benchmark else {}
                    dropped.write(json.dumps(origin._asdict() | {"reason": reason} | overlap) + "\n")

                pieces = self.job.pieces(part, on_progress, note_bad)
                self._write_shards(
                    task, self.verdicts.kept(part, pieces, note_dropped) if self.verdicts else pieces, tally
                )
            if tally.bad_records and not task.turn:
                folder.move_in(scratch / "bad", folder.work(f"bad/{part}"))
            if tally.dropped and not task.turn:
                folder.confirm()
                folder.move_in(scratch / DROPPED, dropped_name(part))
        return tally.model_dump_json().encode()

    def _write_shards(self, task: Task, pieces: Iterator[Piece], tally: Tally) -> None:
        folder, tokenizer = self.job.folder, self.job.text_tokenizer
        for number, batches in groupby(
            _batches(tokenizer.recut(pieces), tally, tokenizer.special), attrgetter("shard")
        ):
            name = f"{task.number:05d}-{number:05d}"
            if number % task.turns == task.turn and not folder.store.has(folder.work(f"shards/{name}")):
                with folder.scratch() as scratch:
                    receipt = self._write_shard(scratch / f"{name}.tar", batches)
                    folder.confirm()
                    for file in sorted(scratch.iterdir()):
                        folder.move_in(file, file.name)
                folder.write(f"shards/{name}", receipt.model_dump_json().encode())

    def _write_shard(self, path: Path, batches: Iterator[_Batch]) -> Receipt:
        tokenizer = self.job.text_tokenizer
        writer = ShardWriter(path, self.job.block_tokens, tokenizer.unknown)
        running: deque[tuple[_Batch, Future[Tokenized]]] = deque()
        before: list[int] = []

        def collect(leave: int) -> None:
            while len(running) > leave:
                batch, tokenized = running.popleft()
                context = before[-1:] if batch.is_rest else []
                text = tokenizer.assemble(batch.pieces, tokenized.result(), context)
                offsets = accumulate(tokenized.result().sizes, initial=writer.tokens)
                for piece, offset in zip(batch.pieces, offsets, strict=False):
                    if piece.origin and (piece.opens or not offset):
                        writer.origins.add(offset, piece.origin)
                before[:] = text.tokens[-1:].tolist() or context
                writer.add(text)

        # The tokenizer works on one batch while this thread stores the last and reads the next.
        with writer.file, ThreadPoolExecutor(1) as pool:
            for batch in batches:
                running.append((batch, pool.submit(tokenizer.tokenize, batch.pieces)))
                collect(leave=1)
            collect(leave=0)
            shard = writer.finish()
        counts = {"blocks": len(writer.digests), "documents": writer.documents, "unknown_tokens": writer.unknown_tokens}
        return Receipt(shard=shard, chats=writer.chats, pairs=writer.pairs, **counts)


def _batches(pieces: Iterator[Piece], tally: Tally, special: re.Pattern[str]) -> Iterator[_Batch]:
    batch: list[Piece] = []
    shard = in_shard = in_batch = text_bytes = 0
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
        text_bytes += len(text.encode())
        if spelled := special.findall(text):
            (tally.spelled_in_chats if piece.replies else tally.spelled).update(spelled)
        in_batch += len(text)
        if in_batch >= _BATCH_CHARACTERS or in_shard + in_batch >= SHARD_CHARACTERS:
            yield _Batch(shard, batch, is_rest)
            in_shard += in_batch
            batch, in_batch, is_rest = [], 0, False
            if in_shard >= SHARD_CHARACTERS:
                shard, in_shard = shard + 1, 0
    tally.text_bytes += text_bytes
    if batch:
        yield _Batch(shard, batch, is_rest)
