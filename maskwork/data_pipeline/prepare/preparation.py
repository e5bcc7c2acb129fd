"""`data prepare`: a tokenizer, shards and a manifest, from raw files."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.prepare.appending import check_alike, tokenizer_for
from maskwork.data_pipeline.prepare.curation.options import Curation
from maskwork.data_pipeline.prepare.finishing import Finisher, clean_up, is_finished
from maskwork.data_pipeline.prepare.job import Job, reading
from maskwork.data_pipeline.prepare.job_folder import WORK, JobFolder
from maskwork.data_pipeline.prepare.parts import PartWriter, Tally, split_into_parts
from maskwork.data_pipeline.prepare.stages import Executor, Stage
from maskwork.data_pipeline.prepare.text_tokenizer import ChineseSegmenter, StoredTokenizer
from maskwork.data_pipeline.prepare.tokenizer_sample import sample_text, with_bounded_words
from maskwork.data_pipeline.readers import InputFile, ReadOptions
from maskwork.data_pipeline.shard_format import MANIFEST, UNFINISHED, CorpusManifest
from maskwork.data_pipeline.tokenizer.model_tokenizer import TOKENIZER, ModelTokenizer
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.errors import UserError
from maskwork.io.files import lock_folder, needing_room, refuse_to_overwrite

_FILES_TO_GLIMPSE = 64

logger = logging.getLogger(__name__)


class _Begun(NamedTuple):
    block_tokens: int
    earlier: CorpusManifest | None
    """That of the corpus in the folder."""
    is_finished: bool = False


@dataclass(frozen=True)
class Preparation:
    """One command of `data prepare`. One process begins and finishes it, and an executor runs the stages in between."""

    files: Sequence[InputFile]
    out: Path | str
    """A folder, or as a string the URL of one."""
    tokenizer: Tokenizer | ModelTokenizer | StoredTokenizer | None = None
    """By default one of `vocab_size` entries is trained."""
    vocab_size: int = 32000
    options: ReadOptions = field(default_factory=ReadOptions)
    valid_fraction: float = 0.01
    skip_bad: bool = False
    segmenter: ChineseSegmenter | None = None
    is_for_training: bool = True
    """If not, all of it is scored, and the log says nothing of its split."""
    applies_chat_template: bool = True
    keeps_special: bool = False
    """Whether the special tokens that plain text spells are meant."""
    curation: Curation = field(default_factory=Curation)
    appends: bool = False

    def run(self, executor: Executor | None = None) -> CorpusManifest | None:
        """None if other tasks of an indexed job are still to finish."""
        executor = executor or Executor()
        once = executor.collective.run_on_rank0
        if not 0 <= self.valid_fraction <= 0.5:
            raise UserError(f"--valid-fraction must be between 0 and 0.5, not {self.valid_fraction}.")
        folder = executor.collective.run_on_all(lambda: JobFolder(self.out, self._plan()))
        with ExitStack() as held, needing_room(self.out):
            try:
                begun = once(needing_room(self.out)(lambda: self._begin(folder, held, executor.shares_folder)))
                with executor.taking_part(folder):
                    manifest = (
                        begun.earlier if begun.is_finished else self._run_stages(self._job(folder, begun), executor)
                    )
            except UserError:
                if not (executor.shares_folder and self._finished(folder)):
                    raise
                manifest = None
            # Another task may have finished the job, and taken its files away from under this one.
            manifest = manifest or self._finished(folder)
            if manifest:
                once(lambda: clean_up(folder))
            return manifest

    def _run_stages(self, job: Job, executor: Executor) -> CorpusManifest | None:
        verdicts = None
        if self.curation:
            from maskwork.data_pipeline.prepare.curation.curator import Curator

            verdicts = Curator(job, self.curation).run(executor)
        stage = Stage(
            "Tokenising", job.folder, job.tasks(executor.workers), PartWriter(job, verdicts).write, is_last=True
        )
        if not executor.run(stage):
            return None

        def finish() -> CorpusManifest:
            tallies = {part: Tally.model_validate_json(result) for part, result in stage.results().items()}
            kind, signatures = self.curation.deduplicate, verdicts.signatures if verdicts else None
            return Finisher(
                job, tallies, self.valid_fraction, kind, signatures, self._names(), self.is_for_training
            ).finish()

        return executor.collective.run_on_rank0(needing_room(self.out)(finish))

    def _job(self, folder: JobFolder, begun: _Begun) -> Job:
        parts = dict(enumerate(split_into_parts(self.files), begun.earlier.next_part if begun.earlier else 0))
        settings = self.skip_bad, self.segmenter, self.applies_chat_template, self.keeps_special
        return Job(folder, parts, self.options, self._given, begun.block_tokens, *settings, begun.earlier)

    def _finished(self, folder: JobFolder) -> CorpusManifest | None:
        corpus = Corpus(self.out) if folder.store.has(MANIFEST) else None
        return corpus.manifest if corpus and is_finished(folder, corpus) else None

    @cached_property
    def _given(self) -> StoredTokenizer | None:
        given = (
            StoredTokenizer(self.tokenizer)
            if isinstance(self.tokenizer, Tokenizer | ModelTokenizer)
            else self.tokenizer
        )
        if self.appends and not is_prepared(str(self.out)):
            raise UserError(f"{self.out} holds no corpus to append to. Leave --append out to make one.")
        return tokenizer_for(Corpus(self.out), given) if self.appends else given

    @cached_property
    def _options(self) -> ReadOptions:
        options = reading(self.options, self._given, self.applies_chat_template)
        return replace(options, on_bad=lambda bad: None) if self.skip_bad else options

    def _begin(self, folder: JobFolder, held: ExitStack, is_shared: bool) -> _Begun:
        """Claim the folder and leave the tokenizer in it."""
        store = folder.store
        names = {name for name in store.entries() if not name.startswith(".")}
        is_ours = self.appends or UNFINISHED in names
        if not is_ours and not (is_shared and self._finished(folder)):
            _refuse_to_overwrite(self.out, names)
        block_tokens = self._block_tokens()
        if not (store.remote or is_shared):
            held.enter_context(lock_folder(Path(store.root) if isinstance(self.out, str) else self.out))
        corpus = Corpus(self.out) if (manifest := store.get(MANIFEST)) else None
        if corpus and is_finished(folder, corpus):
            logger.info(f"{self.out} has {self._names()} already.")
            return _Begun(block_tokens, corpus.manifest, is_finished=True)
        if corpus and not self.appends:
            _refuse_to_overwrite(self.out, {MANIFEST})
        if corpus:
            self._check_appending(corpus, block_tokens)
        self._claim(folder, corpus, is_shared)
        if store.get(MANIFEST) != manifest:  # A store has no locks.
            raise UserError(f"Another job has just changed {self.out}. Run this command again.")
        if not (corpus or store.has(folder.work("begun"))):
            tokenizer = self._given or self._trained_tokenizer()
            folder.confirm()
            store.put(TOKENIZER, tokenizer.description.encode())
            folder.write("begun", b"")
        return _Begun(corpus.manifest.block_tokens, corpus.manifest) if corpus else _Begun(block_tokens, None)

    def _claim(self, folder: JobFolder, corpus: Corpus | None, is_shared: bool) -> None:
        """Take the place of another job only if that has nothing to lose."""
        # In this order, because a job that is under way has stored its plan before any of its work.
        has_worked, plan = folder.has_results() or folder.store.has(folder.work("begun")), folder.store.get(UNFINISHED)
        if plan == folder.plan.encode():
            if folder.has_results():
                logger.info("Resuming the unfinished job in %s.", self.out)
            return
        other = JobFolder(self.out, (plan or b"").decode(errors="replace"))
        if plan and other.has_results() and not (corpus and is_finished(other, corpus)):
            remedy = f"Run its command again, or to give it up remove {self.out}/{UNFINISHED}"
            raise UserError(
                f"{self.out} holds an unfinished job with other files or settings. "
                f"{remedy if corpus else 'Remove it, or choose another folder'}."
            )
        # What an earlier try has left speaks of files that may be gone: `rm out/*` spares only the hidden folder.
        if has_worked and is_shared:  # Another task may have begun afresh by the time that this one had removed it.
            raise UserError(f"{self.out}/{WORK} is left of a job that was given up. Remove it, and start again.")
        folder.remove_work(spare_own=not has_worked)
        folder.store.put(UNFINISHED, folder.plan.encode())

    def _check_appending(self, corpus: Corpus, block_tokens: int) -> None:
        manifest = corpus.manifest
        check_alike(corpus, self.options.pair, self.keeps_special, bool(self.segmenter))
        if manifest.deduplicated and not self.curation.deduplicate:
            logger.warning(f"{corpus.name} was deduplicated, and without --deduplicate the new text is not.")
        if block_tokens >= 8 * manifest.block_tokens:
            logger.warning(
                f"{corpus.name} began small, and its blocks of {manifest.block_tokens:,} tokens are slow to read at "
                "this size. Better prepare all the text anew."
            )

    def _trained_tokenizer(self) -> StoredTokenizer:
        logger.info("Training a tokenizer on %s.", self._names())
        sample = with_bounded_words(sample_text(self.files, self._options))
        return StoredTokenizer(train_tokenizer(sample, self.vocab_size))

    def _block_tokens(self) -> int:
        """From a glimpse of the text, which also shows most mistakes before anything is written."""
        glimpse = sum(
            len(text.encode()) for text in sample_text(self.files[:_FILES_TO_GLIMPSE], self._options, 4 << 20)
        )
        glimpsed_all_files = len(self.files) <= _FILES_TO_GLIMPSE
        if not glimpse and glimpsed_all_files:
            raise UserError(f"There is no text in {self._names()}.")
        if glimpse < 1 << 20 and glimpsed_all_files:
            return _block_tokens(glimpse)
        return _block_tokens(max(glimpse, sum(file.size for file in self.files)))

    def _plan(self) -> str:
        """All that decides the shards. An unfinished job resumes only if this is unchanged."""
        options = {key: getattr(self.options, key) for key in ("encoding", "format", "documents", "text_field")}
        tokenizer = self._given.fingerprint if self._given else self.vocab_size
        template = self._given.chat_template if self._given and self.applies_chat_template else None
        options |= {"chinese_words": bool(self.segmenter), "special": self.keeps_special}
        options |= {"separators": self._options.separators, "chats": template and template.description}
        options |= {"pair": repr(self.options.pair), "curation": _digest(self.curation.description)}
        options |= {"on_bad": self.skip_bad, "appends": self.appends}
        return json.dumps({"files": _digest(repr(list(self.files))), "tokenizer": tokenizer, **options})

    def _names(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1:,} more files" if len(self.files) > 1 else "")


def _refuse_to_overwrite(out: Path | str, names: set[str]) -> None:
    if names:
        advice = "Choose another name" + ", or give --append to add to that corpus" * (MANIFEST in names)
        raise UserError(f"{out} already exists, and nothing is overwritten. {advice}.")
    if isinstance(out, Path) and not out.is_dir():
        refuse_to_overwrite(out)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _block_tokens(text_bytes: int) -> int:
    """The size of a block: a power of two near 4 * sqrt(tokens), or an eighth of a tiny corpus.

    Small blocks let a small corpus be shuffled and held out finely; large ones keep requests few.
    """
    tokens = text_bytes / 4
    wanted = max(1, min(4 * math.sqrt(tokens), tokens / 8))
    return int(min(1 << 15, 2 ** round(math.log2(wanted))))
