"""`data prepare`: a tokenizer, shards and a manifest, from raw files."""

import hashlib
import json
import logging
import math
import operator
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.overlap import NOTABLE_SHARE, Found, among, trained_on
from maskwork.data_pipeline.prepare.parts import PartWriter, Tally, assignments_of, bad_records_of, split_into_parts
from maskwork.data_pipeline.prepare.text_tokenizer import ChineseSegmenter, StoredTokenizer, TextTokenizer
from maskwork.data_pipeline.prepare.tokenizer_sample import sample_text, with_bounded_words
from maskwork.data_pipeline.readers import InputFile, ReadOptions
from maskwork.data_pipeline.shard_format import (
    FORMAT_VERSION,
    MANIFEST,
    UNFINISHED,
    Chats,
    CorpusManifest,
    Pairs,
    Shard,
    ShardIndex,
    origins_name,
    survey_name,
)
from maskwork.data_pipeline.split import Split, split_by_content
from maskwork.data_pipeline.survey import PHRASE_TOKENS
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import CONVENTIONS, ModelTokenizer
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.files import lock_folder, needing_room, refuse_to_overwrite, write_atomically
from maskwork.io.manifest import parse

BAD_RECORDS = "bad-records.txt"
_FILES_TO_GLIMPSE = 64
_END_OF_A_TRAINED_TOKENIZER = "</s>"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation:
    """One job of `data prepare`. Rank 0 begins and finishes it, and all ranks write shards in between."""

    files: Sequence[InputFile]
    out: Path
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

    def run(
        self, collective: Collective | None = None, on_progress: Callable[[int], None] = lambda size: None
    ) -> CorpusManifest:
        collective = collective or Collective()
        if not 0 <= self.valid_fraction <= 0.5:
            raise UserError(f"--valid-fraction must be between 0 and 0.5, not {self.valid_fraction}.")
        with ExitStack() as held:
            block_tokens = collective.run_on_rank0(needing_room(self.out)(lambda: self._begin(held)))
            tokenizer = collective.run_on_all(lambda: self._text_tokenizer(collective.rank))
            writer = PartWriter(self.out, tokenizer, block_tokens, self._options, self.skip_bad, on_progress)
            tally = collective.all_reduce(
                collective.run_on_all(lambda: self._write_share(collective, writer)), operator.add
            )
            return collective.run_on_rank0(needing_room(self.out)(lambda: self._finish(writer, tally)))

    @cached_property
    def _given(self) -> StoredTokenizer | None:
        given = self.tokenizer
        return StoredTokenizer(given) if isinstance(given, Tokenizer | ModelTokenizer) else given

    @cached_property
    def _options(self) -> ReadOptions:
        """With what readers need of the tokenizer."""
        if not self._given:
            return replace(self.options, end_token=_END_OF_A_TRAINED_TOKENIZER)
        template = self._given.chat_template if self.applies_chat_template else None
        return replace(self.options, end_token=self._given.end_token, chat_template=template)

    def _begin(self, held: ExitStack) -> int:
        """Claim the folder and leave the tokenizer in it. Returns the size of a block."""
        plan, unfinished = self._plan(), self.out / UNFINISHED
        if not unfinished.is_file() or (self.out / MANIFEST).exists():
            refuse_to_overwrite(self.out)
        options = replace(self._options, on_bad=lambda bad: None) if self.skip_bad else self._options
        glimpse = sum(len(text.encode()) for text in sample_text(self.files[:_FILES_TO_GLIMPSE], options, 4 << 20))
        glimpsed_all_files = len(self.files) <= _FILES_TO_GLIMPSE
        if not glimpse and glimpsed_all_files:
            raise UserError(f"There is no text in {self._names()}.")
        held.enter_context(lock_folder(self.out))
        if unfinished.is_file() and any(self.out.glob("*.index.json")):
            if unfinished.read_text() != plan:
                raise UserError(
                    f"{self.out} holds an unfinished job with other files or settings. Remove it, "
                    "or choose another folder."
                )
            logger.info("Resuming the unfinished job in %s.", self.out)
        else:
            write_atomically(unfinished, plan)
            if not self.tokenizer:
                logger.info("Training a tokenizer on %s.", self._names())
            tokenizer = self._given or StoredTokenizer(
                train_tokenizer(with_bounded_words(sample_text(self.files, options)), self.vocab_size)
            )
            write_atomically(self.out / "tokenizer.json", tokenizer.description)
        if glimpse < 1 << 20 and glimpsed_all_files:
            return _block_tokens(glimpse)
        return _block_tokens(max(glimpse, sum(file.size for file in self.files)))

    def _plan(self) -> str:
        """All that decides the shards. An unfinished job resumes only if this is unchanged."""
        options = {key: getattr(self.options, key) for key in ("encoding", "format", "documents", "text_field")}
        tokenizer = self._given.fingerprint if self._given else self.vocab_size
        files = hashlib.sha256(repr(list(self.files)).encode(errors="replace")).hexdigest()
        template = self._given.chat_template if self._given and self.applies_chat_template else None
        options |= {"chinese_words": bool(self.segmenter), "special": self.keeps_special}
        options |= {"separators": self._options.separators, "chats": template and template.description}
        options |= {"pair": repr(self.options.pair)} if self.options.pair else {}
        return json.dumps({"files": files, "tokenizer": tokenizer, **options, "on_bad": self.skip_bad})

    def _names(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1:,} more files" if len(self.files) > 1 else "")

    def _text_tokenizer(self, rank: int) -> TextTokenizer:
        """That of the folder, which an earlier try may have left."""
        if not (self.out / UNFINISHED).is_file():
            raise UserError(f"Worker {rank} does not see {self.out}. All machines must share that folder.")
        stored = (self.out / "tokenizer.json").read_bytes()
        given = self._given
        if given and not (self.segmenter or self.keeps_special) and stored == given.description.encode():
            return given.for_text
        template = given.chat_template if given else None
        return TextTokenizer(load_tokenizer(self.out), self.segmenter, template, self.keeps_special)

    def _write_share(self, collective: Collective, writer: PartWriter) -> Tally:
        """Write this rank's shards."""
        parts = split_into_parts(self.files)
        try:
            return sum((writer.write(own, parts[own.part]) for own in assignments_of(collective, len(parts))), Tally())
        except OSError as error:
            raise UserError(
                f"Preparing {self.out} failed: {error}. Finished shards are kept for the next try."
            ) from error

    def _finish(self, writer: PartWriter, tally: Tally) -> CorpusManifest:
        """Write the split and the manifest, from the indices of all the shards."""
        shards, blocks, documents, unknown, chats, pairs = [], 0, 0, 0, None, None
        for path in sorted(self.out.glob("*.index.json")):
            data = path.read_bytes()
            index = parse(ShardIndex, data, str(path))
            name = path.name.replace(".index.json", ".tar")
            if index.tokens:
                survey, origins = self.out / survey_name(name), self.out / origins_name(name)
                shard = Shard(
                    name=name,
                    tokens=index.tokens,
                    bytes=index.offsets[-1],
                    index_sha256=_sha256(data),
                    survey_sha256=_sha256(survey.read_bytes()) if survey.is_file() else None,
                    origins_sha256=_sha256(origins.read_bytes()) if origins.is_file() else None,
                )
                shards.append(shard)
            blocks += len(index.sha256)
            documents += index.documents
            unknown += index.unknown_tokens
            chats = Chats.joined(chats, index.chats)
            pairs = Pairs.joined(pairs, index.pairs)
        if not shards:
            raise UserError(f"There is no text in {self._names()}.")
        lists = [bad_records_of(self.out, part) for part in range(len(split_into_parts(self.files)))]
        if tally.bad_records:
            with (self.out / BAD_RECORDS).open("wb") as whole:
                for path in lists:
                    with path.open("rb") as of_part:
                        shutil.copyfileobj(of_part, whole)
        for path in lists:
            path.unlink(missing_ok=True)
        manifest = CorpusManifest(
            documents=documents,
            tokens=sum(shard.tokens for shard in shards),
            text_bytes=None if chats or pairs else tally.text_bytes,
            empty_documents=tally.empty_documents,
            bad_records=tally.bad_records,
            unknown_tokens=unknown,
            spelled_special_tokens=dict(sorted((tally.spelled + tally.spelled_in_chats).items())),
            keeps_special_tokens=self.keeps_special,
            chats=chats,
            pairs=pairs,
            block_tokens=writer.block_tokens,
            valid_blocks=max(1, min(round(blocks * self.valid_fraction), blocks // 2)),
            vocab_size=writer.tokenizer.tokenizer.get_vocab_size(),
            tokenizer_sha256=_sha256((self.out / "tokenizer.json").read_bytes()),
            shards=shards,
        )
        if chats and self._given and (conventions := self._given.whole.conventions):
            manifest.format_version = 3
            write_atomically(self.out / CONVENTIONS, stored := conventions.model_dump_json(indent=2).encode())
            manifest.conventions_sha256 = _sha256(stored)
        if self.options.pair:
            manifest.format_version, manifest.prompts = FORMAT_VERSION, self.options.pair.prompts
        corpus = Corpus(self.out, manifest=manifest)
        split = split_by_content(corpus)
        manifest.split_sha256 = split.save(self.out)
        if self.is_for_training:
            self._describe(corpus, split)
        write_atomically(self.out / MANIFEST, manifest.model_dump_json(indent=1))
        (self.out / UNFINISHED).unlink()
        self._warn(manifest)
        self._report_spellings(tally)
        return manifest

    def _describe(self, corpus: Corpus, split: Split) -> None:
        held_out, tokens = split.held_out, corpus.manifest.tokens
        logger.info(f"Of the {tokens:,} tokens of {self._names()}, {tokens - len(split.training):,} are held out.")
        found = trained_on(
            Found.union(Found(phrases=held_out.phrases)), corpus, split, range(len(corpus.manifest.shards))
        )
        if len(found.phrases) and (share := among(held_out.phrases, found.phrases).mean()) > NOTABLE_SHARE:
            logger.warning(
                f"The text repeats itself: about {share:.0%} of the held-out phrases of {PHRASE_TOKENS} tokens are "
                "also in other text, which is trained on. That lowers the held-out loss. If a file holds many "
                "documents, give --documents to `maskwork data prepare`, so that copies of them are found."
            )

    def _warn(self, manifest: CorpusManifest) -> None:
        if manifest.bad_records:
            logger.warning(
                "Skipped %d bad records; they are listed in %s.", manifest.bad_records, self.out / BAD_RECORDS
            )
        if manifest.empty_documents:
            logger.warning("Left out %d documents without text.", manifest.empty_documents)
        if manifest.unknown_tokens:
            logger.warning("The tokenizer cannot spell some of the text: %d unknown tokens.", manifest.unknown_tokens)

    def _report_spellings(self, tally: Tally) -> None:
        if tally.spelled and self.keeps_special:
            logger.info(f"Kept these special tokens of the text: {_listed(tally.spelled)}.")
        elif tally.spelled:
            logger.warning(
                f"The text spells special tokens, which were tokenised as ordinary text: {_listed(tally.spelled)}. If "
                "they are meant, as in text that a chat template wrote, give --keep-special-tokens to `data prepare`."
            )
        if tally.spelled_in_chats:
            logger.warning(f"Messages spell special tokens, which stay text: {_listed(tally.spelled_in_chats)}.")


def _listed(counts: Counter[str], most: int = 5) -> str:
    listed = ", ".join(f"{spelling} ({count:,})" for spelling, count in counts.most_common(most))
    return listed + f" and {len(counts) - most:,} more" * (len(counts) > most)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _block_tokens(text_bytes: int) -> int:
    """The size of a block: a power of two near 4 * sqrt(tokens), or an eighth of a tiny corpus.

    Small blocks let a small corpus be shuffled and held out finely; large ones keep requests few.
    """
    tokens = text_bytes / 4
    wanted = max(1, min(4 * math.sqrt(tokens), tokens / 8))
    return int(min(1 << 15, 2 ** round(math.log2(wanted))))
