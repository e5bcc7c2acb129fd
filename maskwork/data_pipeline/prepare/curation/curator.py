"""The stages that decide which documents go, before any is tokenised.

1. Scan: each segment of each part gets its findings and a file of keys.
2. Match: each bucket of keys gives links between documents.
3. Cluster: one task joins the links, and writes each segment's verdicts.

Parts and segments follow from the input alone, and so does the result.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.curation import minhash
from maskwork.data_pipeline.prepare.curation.benchmarks import Benchmarks
from maskwork.data_pipeline.prepare.curation.clusters import EXACT_COPY, Clusters, links_of
from maskwork.data_pipeline.prepare.curation.filters import Filters
from maskwork.data_pipeline.prepare.curation.keys import CELLS, read_keys, stored_keys
from maskwork.data_pipeline.prepare.curation.options import Curation
from maskwork.data_pipeline.prepare.curation.scanning import Findings, Scanner, segments_of
from maskwork.data_pipeline.prepare.curation.signatures import Signatures, keys_name, sign
from maskwork.data_pipeline.prepare.job import Job, Rebuilt
from maskwork.data_pipeline.prepare.stages import Executor, OnProgress, Stage, Task
from maskwork.data_pipeline.readers import Origin, Piece
from maskwork.data_pipeline.readers.documents import pieces_of
from maskwork.data_pipeline.shard_format import Deduplication, Shard
from maskwork.errors import UserError

BUCKET_KEYS = 1 << 20
_KEYS_PER_REQUEST = 512
"""A bucket takes a few keys from every file. In a huge corpus it grows, so that requests do not grow as the square."""


class Verdicts(NamedTuple):
    """What the stages have decided."""

    job: Job
    segments: dict[int, list[int]]
    """By part, the number of documents in each of its segments."""
    signatures: Signatures | None = None
    """After a deduplication: those of the new documents, and of all that the corpus had."""

    def kept(self, part: int, pieces: Iterable[Piece], on_drop: Callable[[Origin, str, str], None]) -> Iterator[Piece]:
        """Of all of a part's pieces. `on_drop` is told the origin and reason, and the benchmark if that is it."""
        verdicts, is_kept = self._of_part(part), True
        for piece in pieces:
            if piece.opens and piece.text:
                assert piece.origin
                if not (verdict := next(verdicts, None)):
                    raise self._changed(part)
                dropped, changed = verdict
                is_kept = not (dropped or changed)
                if dropped:
                    on_drop(piece.origin, *dropped)
                elif changed:
                    yield from pieces_of([changed], piece.origin)
            if is_kept or not piece.text:
                yield piece
        if next(verdicts, None):
            raise self._changed(part)

    def _changed(self, part: int) -> UserError:
        first = self.job.parts[part][0].name
        return UserError(f"{first}, or a file after it, has changed since it was scanned. Prepare the text anew.")

    def _of_part(self, part: int) -> Iterator[tuple[tuple[str, str] | None, str | None]]:
        folder = self.job.folder
        for segment, size in enumerate(self.segments[part]):
            stored = json.loads(folder.read(f"findings/{part}-{segment}"))
            dropped, changed = Findings(*({int(number): each for number, each in column.items()} for column in stored))
            copies = folder.read(f"copies/{part}-{segment}") if self.signatures else bytes(size)
            for number, copy in enumerate(copies):
                as_copy = ("exact copy" if copy == EXACT_COPY else "near copy", "") if copy else None
                yield dropped.get(number, as_copy), changed.get(number)


@dataclass(frozen=True)
class Curator(Rebuilt):
    job: Job
    curation: Curation
    by_tokens: bool = False

    def run(self, executor: Executor) -> Verdicts:
        job, kind, once = self.job, self.curation.deduplicate, executor.collective.run_on_rank0
        if self.curation.benchmarks:
            once(self._index_benchmarks)
        known = self._sign_earlier(executor, kind) if kind and job.earlier else Signatures()
        scanner = Curator(job, self.curation, known.by_tokens)
        executor.run(scan := Stage("Scanning", job.folder, job.tasks(executor.workers), scanner._scan))
        segments = {part: json.loads(result) for part, result in once(scan.results).items()}
        if not kind:
            return Verdicts(job, segments)

        sizes = {(part, segment): size for part in segments for segment, size in enumerate(segments[part])}
        firsts = dict(zip(sizes, accumulate(sizes.values(), initial=1), strict=False))
        per_document = 1 + known.by_tokens + minhash.BANDS * (kind == "near")
        keys = known.keys | {keys_name(*segment, kind): size * per_document for segment, size in sizes.items()}
        files = dict.fromkeys(known.keys, 0) | {keys_name(*segment, kind): first for segment, first in firsts.items()}
        count = min(CELLS, 1 + sum(keys.values()) // max(BUCKET_KEYS, _KEYS_PER_REQUEST * len(files)))
        buckets = [Task(number) for number in range(count)]
        executor.run(Stage("Matching", job.folder, buckets, partial(self._match, files, count)))
        executor.run(Stage("Clustering", job.folder, [Task(size=count)], partial(self._cluster, sizes, count)))
        return Verdicts(job, segments, known.model_copy(update={"keys": keys}))

    def _index_benchmarks(self) -> None:
        folder = self.job.folder
        if not folder.store.has(folder.work("benchmarks")):
            folder.write("benchmarks", Benchmarks.read(self.curation.benchmarks, self.job.options.encoding).stored())

    def _sign_earlier(self, executor: Executor, kind: Deduplication) -> Signatures:
        """The keys of all that the corpus has. Those that it lacks are made from its shards, once."""
        job, once = self.job, executor.collective.run_on_rank0
        corpus = Corpus(job.folder.location, manifest=job.earlier)
        known = once(lambda: Signatures.of(corpus, job.folder.store, kind))
        if lacking := known.lacking(corpus):
            tasks = [Task(part, size=sum(shard.tokens for shard in shards)) for part, shards in lacking.items()]
            executor.run(stage := Stage("Signing", job.folder, tasks, partial(self._sign, lacking, kind)))
            made = {name: count for each in once(stage.results).values() for name, count in json.loads(each).items()}
            return Signatures(keys=known.keys | made, by_tokens=True)
        return known

    def _sign(self, parts: dict[int, list[Shard]], kind: Deduplication, task: Task, on_progress: OnProgress) -> bytes:
        part = Corpus(self.job.folder.location, manifest=self.job.earlier).of_shards(parts[task.number])
        counts = sign(part, task.number, self.job.folder.store, kind)
        on_progress(task.size)
        return json.dumps(counts).encode()

    @cached_property
    def _scanner(self) -> Scanner:
        curation = self.curation
        return Scanner(
            curation.deduplicate,
            Filters(curation.filters) if curation.filters else None,
            Benchmarks.from_stored(self.job.folder.read("benchmarks")) if curation.benchmarks else None,
            [file.name for file in curation.benchmarks],
            self.job.text_tokenizer if self.by_tokens else None,
            self.job.given.chat_template if self.job.given else None,
        )

    def _scan(self, task: Task, on_progress: OnProgress) -> bytes:
        folder, kind, sizes = self.job.folder, self.curation.deduplicate, list[int]()
        for number, segment in enumerate(segments_of(self.job.pieces(task.number, on_progress), sizes)):
            if number % task.turns == task.turn:
                findings, keys = self._scanner.scan(segment)
                folder.confirm()  # Another job's keys would have the same name.
                folder.write(f"findings/{task.number}-{number}", json.dumps(findings).encode())
                if kind:
                    folder.store.put(keys_name(task.number, number, kind), stored_keys(keys))
        return json.dumps(sizes).encode()

    def _match(self, files: dict[str, int], buckets: int, task: Task, on_progress: OnProgress) -> bytes:
        """`files` gives the number of each one's first document, or 0 if the corpus has them already."""
        folder = self.job.folder
        read = folder.each(lambda name: read_keys(folder.store, name, task.number, buckets), files)
        keys = np.concatenate([each["key"] for each in read])
        documents = np.concatenate(
            [
                (each["document"] + np.int64(first)) * bool(first)
                for each, first in zip(read, files.values(), strict=True)
            ]
        )
        del read
        folder.write(f"links/{task.number}", links_of(keys, documents).astype("<i8").tobytes())
        on_progress(1)
        return b""

    def _cluster(self, sizes: dict[tuple[int, int], int], buckets: int, task: Task, on_progress: OnProgress) -> bytes:
        folder = self.job.folder
        with folder.scratch() as scratch:
            clusters = Clusters(sum(sizes.values()), scratch)
            for bucket in range(buckets):
                clusters.join(np.frombuffer(folder.read(f"links/{bucket}"), "<i8").reshape(-1, 3))
                on_progress(1)

            def write(placed: tuple[tuple[int, int], int]) -> None:
                (part, segment), first = placed
                folder.write(f"copies/{part}-{segment}", clusters.verdicts(first, sizes[part, segment]).tobytes())

            folder.each(write, zip(sizes, accumulate(sizes.values(), initial=1), strict=False))
        return b""
