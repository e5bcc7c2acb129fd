"""A preparation's last step: the split and the manifest, from what its tasks have left."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.overlap import NOTABLE_SHARE, Found, among, trained_on
from maskwork.data_pipeline.prepare.appending import next_version, with_counts
from maskwork.data_pipeline.prepare.job import Job
from maskwork.data_pipeline.prepare.job_folder import JobFolder
from maskwork.data_pipeline.prepare.parts import DROPPED, Receipt, Tally, dropped_name
from maskwork.data_pipeline.shard_format import (
    FORMAT_VERSION,
    MANIFEST,
    UNFINISHED,
    Chats,
    CorpusManifest,
    Deduplication,
    Pairs,
)
from maskwork.data_pipeline.split import Split, split_by_content, split_of, with_appended
from maskwork.data_pipeline.survey import PHRASE_TOKENS
from maskwork.data_pipeline.tokenizer.model_tokenizer import CONVENTIONS
from maskwork.errors import UserError

if TYPE_CHECKING:
    from maskwork.data_pipeline.prepare.curation.signatures import Signatures

BAD_RECORDS = "bad-records.txt"
_MOST_SOURCES = 1000
"""Of more files than this, what is dropped is counted by folder."""
_SHARD_FILE = re.compile(r"(\d{5,}-\d{5,})\.(tar|index\.json|\w+\.safetensors)")
_PARTIAL_FILE = re.compile(r"\..+\.partial")

logger = logging.getLogger(__name__)


def is_finished(folder: JobFolder, corpus: Corpus) -> bool:
    """Whether this job has made the corpus, or one of its appends."""
    return (folder.store.get(f".finished-{folder.digest}") or b"").decode() in corpus.versions


def clean_up(folder: JobFolder) -> None:
    """Remove what a finished job leaves. Before that, a partial file may be that of another task which is finishing."""
    plan = folder.store.get(UNFINISHED)
    if plan == folder.plan.encode():
        folder.each(folder.store.delete, filter(_PARTIAL_FILE.fullmatch, folder.store.files()))
    if plan in (None, folder.plan.encode()):  # If not, the next job has begun.
        folder.store.delete(UNFINISHED)
        folder.remove_work()


@dataclass(frozen=True)
class Finisher:
    """Until it replaces the manifest, the folder is what it was to any reader."""

    job: Job
    tallies: Mapping[int, Tally]
    """By part."""
    valid_fraction: float
    deduplicated: Deduplication | None
    signatures: "Signatures | None"
    described: str
    """The input, for messages."""
    is_for_training: bool

    @cached_property
    def _tally(self) -> Tally:
        return Tally.total(self.tallies.values())

    def finish(self) -> CorpusManifest:
        job, folder, store = self.job, self.job.folder, self.job.folder.store
        added = self._manifest_of_the_new()
        if job.earlier:
            corpus, split = self._appended(Corpus(folder.location, manifest=job.earlier), added)
        elif added.shards:
            split = split_by_content(corpus := Corpus(folder.location, manifest=added))
        else:
            folder.remove_work()
            reasons = f" that is not dropped: {_listed(_by_reason(added))}" * bool(added.dropped)
            raise UserError(f"There is no text in {self.described}{reasons}.")
        manifest = corpus.manifest
        if split:
            manifest.split_sha256 = split.save(store, len(manifest.earlier))
            if self.is_for_training:
                self._describe(corpus, split)
        if self.signatures and self.deduplicated:
            self.signatures.shards = len(manifest.shards)
            self.signatures.save(corpus.fingerprint, store, self.deduplicated)
        bad_records = self._list_bad_records()
        folder.confirm()
        self._remove_leftovers(manifest)
        store.put(f".finished-{folder.digest}", corpus.fingerprint.encode())
        store.put(MANIFEST, manifest.model_dump_json(indent=1).encode())
        self._report(added, bad_records)
        return manifest

    def _manifest_of_the_new(self) -> CorpusManifest:
        """It may have no shards."""
        job, folder, tally = self.job, self.job.folder, self._tally
        names = [name for name in folder.store.files(folder.work("shards")) if not name.startswith(".")]
        names.sort(key=lambda name: [int(number) for number in name.split("-")])
        receipts = folder.each(lambda name: Receipt.model_validate_json(folder.read(f"shards/{name}")), names)
        shards, blocks = [each.shard for each in receipts if each.shard], sum(each.blocks for each in receipts)
        folder.confirm()  # If another command has finished this job, some receipts may have been removed already.
        if gone := {shard.name for shard in shards}.difference(folder.store.files()):
            raise UserError(
                f"{folder.store.name_of(min(gone))} has been removed since it was written. To start again, remove "
                f"{folder.store.name_of(UNFINISHED)}{'' if job.earlier else ' and all beside it'}."
            )
        chats = Chats.joined(*(each.chats for each in receipts))
        pairs = Pairs.joined(*(each.pairs for each in receipts))
        manifest = CorpusManifest.model_construct(
            documents=sum(each.documents for each in receipts),
            tokens=sum(shard.tokens for shard in shards),
            text_bytes=None if chats or pairs else tally.text_bytes,
            empty_documents=tally.empty_documents,
            bad_records=tally.bad_records,
            unknown_tokens=sum(each.unknown_tokens for each in receipts),
            spelled_special_tokens=dict(sorted((tally.spelled + tally.spelled_in_chats).items())),
            keeps_special_tokens=job.keeps_special,
            chinese_words=bool(job.segmenter),
            deduplicated=self.deduplicated,
            dropped=self._dropped(),
            chats=chats,
            pairs=pairs,
            block_tokens=job.block_tokens,
            valid_blocks=max(1, min(round(blocks * self.valid_fraction), blocks // 2)),
            vocab_size=job.text_tokenizer.tokenizer.get_vocab_size(),
            tokenizer_sha256=_sha256(job.stored_tokenizer),
            parts=max(job.parts) + 1,
            shards=shards,
        )
        if chats and job.given and (conventions := job.given.whole.conventions):
            stored = conventions.model_dump_json(indent=2).encode()
            manifest.format_version, manifest.conventions_sha256 = 3, _sha256(stored)
            if not (job.earlier and job.earlier.conventions_sha256):
                folder.store.put(CONVENTIONS, stored)
        if job.options.pair:
            manifest.format_version, manifest.prompts = FORMAT_VERSION, job.options.pair.prompts
        return manifest

    def _dropped(self) -> dict[str, dict[str, int]]:
        by_folder = sum(map(len, self.job.parts.values())) > _MOST_SOURCES
        counts: dict[str, Counter[str]] = {}
        for key, count in sorted(self._tally.dropped.items()):
            reason, _, file = key.partition("\0")
            counts.setdefault(reason, Counter())[file[: file.rfind("/") + 1] or "./" if by_folder else file] += count
        return {reason: dict(by_source) for reason, by_source in counts.items()}

    def _appended(self, earlier: Corpus, added: CorpusManifest) -> tuple[Corpus, Split | None]:
        folder = self.job.folder
        if not added.shards:
            logger.warning(f"Nothing of {self.described} is left to append.")
            return Corpus(folder.location, manifest=with_counts(earlier.manifest, added)), None
        corpus = Corpus(folder.location, manifest=next_version(earlier, added, folder.store))
        new = Corpus(folder.location, manifest=added)
        return corpus, with_appended(split_of(earlier), earlier, new)

    def _list_bad_records(self) -> str:
        """Returns the name of the list."""
        job, folder = self.job, self.job.folder
        name = f"bad-records-{min(job.parts):05d}.txt" if job.earlier else BAD_RECORDS
        if self._tally.bad_records:
            with folder.scratch() as scratch:
                with (scratch / name).open("wb") as whole:
                    whole.writelines(
                        folder.read(f"bad/{part}") for part, each in self.tallies.items() if each.bad_records
                    )
                folder.move_in(scratch / name, name)
        return name

    def _remove_leftovers(self, manifest: CorpusManifest) -> None:
        """Those of a job that was killed or given up."""
        store, first = self.job.folder.store, min(self.job.parts)
        shards = {shard.name.removesuffix(".tar") for shard in manifest.shards}
        names = [name for name in store.files() if (found := _SHARD_FILE.fullmatch(name)) and found[1] not in shards]
        lists = {f"{DROPPED}/{name}" for name in store.files(DROPPED) if re.fullmatch(r"\d+\.jsonl", name)}
        lists -= {
            dropped_name(part) for part in (*range(first), *(p for p, each in self.tallies.items() if each.dropped))
        }
        self.job.folder.each(store.delete, [*names, *lists])

    def _describe(self, corpus: Corpus, split: Split) -> None:
        held_out, tokens = split.held_out, corpus.manifest.tokens
        whose = corpus.name if self.job.earlier else self.described
        logger.info(f"Of the {tokens:,} tokens of {whose}, {tokens - len(split.training):,} are held out.")
        found = trained_on(
            Found.union(Found(phrases=held_out.phrases)), corpus, split, range(len(corpus.manifest.shards))
        )
        if len(found.phrases) and (share := among(held_out.phrases, found.phrases).mean()) > NOTABLE_SHARE:
            logger.warning(
                f"The text repeats itself: about {share:.0%} of the held-out phrases of {PHRASE_TOKENS} tokens are "
                "also in other text, which is trained on. That lowers the held-out loss. If a file holds many "
                "documents, give --documents to `maskwork data prepare`, so that copies of them are found."
                + " --deduplicate near drops near copies."
                * (self.deduplicated != "near")
            )

    def _report(self, added: CorpusManifest, bad_records: str) -> None:
        tally, out = self._tally, self.job.folder.location
        if by_reason := _by_reason(added):
            logger.info(f"Dropped {by_reason.total():,} documents: {_listed(by_reason)}. See {out}/{DROPPED}/.")
        if added.bad_records:
            logger.warning("Skipped %d bad records; they are listed in %s/%s.", added.bad_records, out, bad_records)
        if added.empty_documents:
            logger.warning("Left out %d documents without text.", added.empty_documents)
        if added.unknown_tokens:
            logger.warning(
                f"The tokenizer cannot spell some of the text: {added.unknown_tokens:,} unknown tokens, of "
                f"{added.tokens:,}. `maskwork data extend-tokenizer` learns the tokens that it lacks."
            )
        if tally.spelled and self.job.keeps_special:
            logger.info(f"Kept these special tokens of the text: {_listed(tally.spelled)}.")
        elif tally.spelled:
            logger.warning(
                f"The text spells special tokens, which were tokenised as ordinary text: {_listed(tally.spelled)}. If "
                "they are meant, as in text that a chat template wrote, give --keep-special-tokens to `data prepare`."
            )
        if tally.spelled_in_chats:
            logger.warning(f"Messages spell special tokens, which stay text: {_listed(tally.spelled_in_chats)}.")


def _by_reason(manifest: CorpusManifest) -> Counter[str]:
    return Counter({reason: sum(by_source.values()) for reason, by_source in manifest.dropped.items()})


def _listed(counts: Counter[str], most: int = 5) -> str:
    listed = ", ".join(f"{spelling} ({count:,})" for spelling, count in counts.most_common(most))
    return listed + f" and {len(counts) - most:,} more" * (len(counts) > most)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
