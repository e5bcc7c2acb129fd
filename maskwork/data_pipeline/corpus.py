"""Reading a prepared folder, with every block checked against its hash."""

import functools
import hashlib
import io
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
from tokenizers import Tokenizer

from maskwork.config import StorageConfig
from maskwork.data_pipeline.caches import FETCHES_AT_ONCE, ReadCaches
from maskwork.data_pipeline.origins import Origin, ShardOrigins
from maskwork.data_pipeline.ranges import Bounds, cut_at
from maskwork.data_pipeline.shard_format import (
    FORMAT_VERSION,
    MANIFEST,
    UNFINISHED,
    CorpusManifest,
    Shard,
    ShardIndex,
    index_name,
    manifest_name,
    not_fully_prepared,
    origins_name,
    split_name,
    survey_name,
)
from maskwork.data_pipeline.survey import Survey
from maskwork.data_pipeline.tokenizer.loading import parse_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import CONVENTIONS, TOKENIZER
from maskwork.data_pipeline.tokenizer.published import Conventions
from maskwork.errors import UserError, may_pass
from maskwork.io.files import user_cache, write_atomically
from maskwork.io.manifest import parse
from maskwork.io.storage import Storage, is_url, redact_url
from maskwork.rows.packing import DOCUMENT, FIELD, REPLY, WORD, Text

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_INDEX_BYTES_PER_BLOCK = 160
"""An offset and a hash, as Python holds them."""
_SLOW_TO_SURVEY = 1 << 20
"""Tokens in a shard from which on its survey, once made, is kept in the user's cache."""


def for_each_location(work: Callable[[str], Result], locations: Iterable[str]) -> dict[str, Result]:
    """The result for each location. Several URLs are asked at once, so that their round trips do not add up."""
    distinct = list(dict.fromkeys(locations))
    if sum(map(is_url, distinct)) < 2:
        return {location: work(location) for location in distinct}
    with ThreadPoolExecutor(FETCHES_AT_ONCE) as pool:
        return dict(zip(distinct, pool.map(work, distinct), strict=True))


def is_prepared(location: str, settings: StorageConfig | None = None) -> bool:
    """Whether this is a prepared folder, and not raw text. One whose preparation did not finish is refused."""
    storage = Storage(location, settings)
    if storage.remote:
        return not any(mark in location for mark in "*{") and storage.exists(MANIFEST)
    if storage.exists(UNFINISHED) and not storage.exists(MANIFEST):
        raise not_fully_prepared(location)
    return storage.exists(MANIFEST)


class PreparedFolders:
    """Tells prepared folders from raw text, and reads each one's manifest once."""

    def __init__(self, settings: StorageConfig) -> None:
        self._settings, self._caches = settings, ReadCaches()
        self._found: dict[str, Corpus | None] = {}

    def among(self, locations: Sequence[str]) -> dict[str, "Corpus"]:
        self._found |= for_each_location(self._open, (each for each in locations if each not in self._found))
        return {location: corpus for location in locations if (corpus := self._found[location])}

    def versions(self, locations: Sequence[str]) -> dict[str, list[str]]:
        return {location: corpus.versions for location, corpus in self.among(locations).items()}

    def _open(self, location: str) -> "Corpus | None":
        return Corpus(location, self._settings, self._caches) if is_prepared(location, self._settings) else None


def _hashes_to(digest: str, what: str) -> Callable[[bytes], None]:
    def check(data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != digest:
            raise OSError(f"{what} is damaged; its hash is not the one recorded")

    return check


def _last_word_start(text: Text) -> int:
    return int(np.flatnonzero(text.starts & WORD).max(initial=0))


class Corpus:
    """A prepared folder, local or remote. Its blocks are numbered through all shards, in the order of the text."""

    def __init__(
        self,
        location: str | Path,
        settings: StorageConfig | None = None,
        caches: ReadCaches | None = None,
        manifest: CorpusManifest | None = None,
    ) -> None:
        """`manifest` is that of a folder which is still being prepared."""
        self.name, self.caches = redact_url(str(location)), caches or ReadCaches()
        self.storage = Storage(str(location), settings)
        if not (manifest or is_prepared(str(location), settings)):
            raise UserError(f"{self.name} is not a prepared folder: it has no {MANIFEST}. Run `maskwork data prepare`.")
        self.manifest = manifest = manifest or parse(
            CorpusManifest, self.storage.read(MANIFEST), self.storage.name_of(MANIFEST), FORMAT_VERSION
        )
        self.shard_tokens = np.array([shard.tokens for shard in manifest.shards], np.int64)
        shard_blocks = (self.shard_tokens + manifest.block_tokens - 1) // manifest.block_tokens
        self.first_blocks = np.concatenate(([0], np.cumsum(shard_blocks)))
        """The number of each shard's first block, and then the number of blocks."""
        self.first_tokens = [0, *accumulate(shard.tokens for shard in manifest.shards)]
        """The offset of each shard's first token, and then the number of tokens."""
        self.blocks = int(self.first_blocks[-1])
        if self.shard_tokens.sum() != manifest.tokens or manifest.valid_blocks > max(1, self.blocks // 2):
            raise UserError(f"{self.storage.name_of(MANIFEST)} is damaged: its counts do not add up.")

    def reopen(self, caches: ReadCaches, on_retry: Callable[[], None]) -> None:
        """In a forked process, which has neither the threads nor the connections that the old ones need."""
        self.caches, self.storage = caches, Storage(self.storage.location, self.storage.settings, on_retry=on_retry)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer()

    def read_tokenizer(self) -> Tokenizer:
        return parse_tokenizer(self._read_tokenizer_file(), self.name)

    def read_conventions(self) -> Conventions | None:
        """A corpus with chats keeps those of its tokenizer, which hold the template."""
        digest = self.manifest.conventions_sha256
        return Conventions.model_validate_json(self.read_file(CONVENTIONS, digest)) if digest else None

    def _read_tokenizer_file(self) -> bytes:
        return self.storage.read(TOKENIZER, check=_hashes_to(self.manifest.tokenizer_sha256, "it"))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for corpora that give the same run."""
        parts = [str(self.manifest.valid_blocks), *(shard.index_sha256 for shard in self.manifest.shards)]
        parts += [version.fingerprint for version in self.manifest.earlier]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    @property
    def versions(self) -> list[str]:
        """Its fingerprint as it was first prepared, and after each append."""
        return [*(version.fingerprint for version in self.manifest.earlier), self.fingerprint]

    def after(self, appends: int | None) -> "Corpus":
        """The corpus as it was after so many appends; with None, as it is."""
        earlier, name = self.manifest.earlier, manifest_name(appends or 0)
        if appends is None or appends == len(earlier):
            return self
        if appends > len(earlier):
            raise UserError(f"{self.name} has had {len(earlier)} appends, and not {appends}.")
        stored = self.read_file(name, earlier[appends].manifest_sha256)
        return self._with(parse(CorpusManifest, stored, self.storage.name_of(name)))

    def of_shards(self, shards: list[Shard]) -> "Corpus":
        """Some whole parts, as a corpus that can be read but has no split."""
        sizes = {"shards": shards, "tokens": sum(shard.tokens for shard in shards), "valid_blocks": 1}
        return self._with(self.manifest.model_copy(update=sizes | {"split_sha256": None, "earlier": []}))

    def _with(self, manifest: CorpusManifest) -> "Corpus":
        return Corpus(self.storage.location, self.storage.settings, self.caches, manifest)

    @property
    def block_bytes(self) -> int:
        """What a full block takes in memory."""
        return self.manifest.block_tokens * (3 if self.manifest.vocab_size <= 1 << 16 else 5)

    def block_at(self, offset: int) -> tuple[int, int, int]:
        """The number of the block that holds the token at this offset, and the offsets at which it starts and stops."""
        shard, size = bisect_right(self.first_tokens, offset) - 1, self.manifest.block_tokens
        number, index = divmod(offset - self.first_tokens[shard], size)
        start = offset - index
        return int(self.first_blocks[shard]) + number, start, min(start + size, self.first_tokens[shard + 1])

    def block_bounds(self) -> Bounds:
        starts = (np.arange(*shard, self.manifest.block_tokens) for shard in pairwise(self.first_tokens))
        return cut_at(*starts, self.manifest.tokens)

    def block(self, number: int) -> Text:
        """Its tokens have the stored type, of 16 or 32 bits."""
        from webdataset.tariterators import tar_file_iterator  # Late, because it imports torch.

        shard = int(np.searchsorted(self.first_blocks, number, "right")) - 1
        data = self._read_block(shard, number - int(self.first_blocks[shard]))
        members = {member["fname"].partition(".")[2]: member["data"] for member in tar_file_iterator(io.BytesIO(data))}
        tokens = np.load(io.BytesIO(members["tokens.npy"]), allow_pickle=False)
        starts = np.load(io.BytesIO(members["starts.npy"]), allow_pickle=False)
        return Text(tokens, starts)

    def survey(self, shard: int) -> Survey:
        """The latest are kept, because a split and the search for copies go through all of them several times."""
        entry = self.manifest.shards[shard]
        survey: Survey | None = self.caches.indices.get(entry.index_sha256)
        if survey is None:
            if entry.survey_sha256:
                survey = Survey.from_stored(self.read_file(survey_name(entry.name), entry.survey_sha256))
            else:
                survey = self._make_survey(shard)
            self.caches.indices.put(entry.index_sha256, survey, 16 * (len(survey.starts) + len(survey.phrases)))
        return survey

    def _make_survey(self, shard: int) -> Survey:
        """For a shard of format 1, by reading all of it."""
        entry = self.manifest.shards[shard]
        kept = user_cache("surveys") / entry.index_sha256
        if kept.is_file():
            return Survey.from_stored(kept.read_bytes())
        if is_slow := entry.tokens >= _SLOW_TO_SURVEY:
            logger.info("Finding the documents of %s, once: it is of format 1.", self.storage.name_of(entry.name))
        survey = Survey.joined(Survey.of(self.block(number)) for number in range(*self.first_blocks[shard : shard + 2]))
        if is_slow:
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(kept, survey.stored())
        return survey

    def origins(self, start: int, stop: int) -> list[tuple[int, int, Origin | None]]:
        """A range of offsets, cut where documents begin, with each one's origin. Earlier releases' shards have none."""
        found: list[tuple[int, int, Origin | None]] = []
        for shard in range(bisect_right(self.first_tokens, start) - 1, bisect_right(self.first_tokens, stop - 1)):
            first, origins = self.first_tokens[shard], self._origins(shard)
            low, high = max(start, first) - first, min(stop, self.first_tokens[shard + 1]) - first
            for begin, end, origin in origins.between(low, high) if origins else [(low, high, None)]:
                if found and not begin and found[-1][2] == origin:  # It continues from the shard before.
                    begin = found.pop()[0] - first
                found.append((first + begin, first + end, origin))
        return found

    def _origins(self, shard: int) -> ShardOrigins | None:
        entry = self.manifest.shards[shard]
        origins: ShardOrigins | None = self.caches.indices.get(entry.origins_sha256)
        if entry.origins_sha256 and not origins:
            stored = self.read_file(origins_name(entry.name), entry.origins_sha256)
            self.caches.indices.put(entry.origins_sha256, origins := ShardOrigins(stored), len(stored))
        return origins

    def read_file(self, name: str, digest: str) -> bytes:
        return self._read(name, None, digest, "it")

    def documents(self) -> Iterator[Iterator[str]]:
        """Each document's text, in parts."""
        return ((text for text, _ in parts) for parts in self.marked_documents())

    def marked_documents(self) -> Iterator[Iterator[tuple[str, bool]]]:
        """Each document's text in parts, each with whether it belongs to a reply."""
        for _, segments in groupby(self._segments(), key=itemgetter(0)):
            yield self._decode(segment for _, segment in segments)

    def _segments(self) -> Iterator[tuple[int, Text]]:
        """The corpus in segments of whole words, each with the number of the document that it lies in."""
        pending = Text(np.empty(0, np.int64), np.empty(0, np.uint8))
        document = 0
        for number in range(self.blocks):
            text = Text.joined([pending, self.block(number)])
            # A block's last word may continue in the next block.
            end = len(text) if number == self.blocks - 1 else _last_word_start(text)
            openings = np.flatnonzero(text.starts[:end] & DOCUMENT).tolist()
            turns = (np.flatnonzero(np.diff(text.starts[:end] & REPLY)) + 1).tolist()
            turns += np.flatnonzero(text.starts[:end] & FIELD).tolist()
            for start, stop in pairwise(sorted({0, *openings, *turns, end})):
                if text.starts[start] & DOCUMENT:
                    document += 1
                yield document, text.cut(start, stop)
            pending = text.cut(end, len(text))

    def _decode(self, segments: Iterator[Text]) -> Iterator[tuple[str, bool]]:
        """The text of each segment. Some decoders treat a first token specially, so each follows the word before it."""
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=False)
        previous_word: list[int] = []
        for segment in segments:
            if segment.starts[0] & FIELD:  # The texts of a pair get a line each.
                previous_word = []
                yield "\n", False
            text = decode(previous_word + segment.tokens.tolist())[len(decode(previous_word)) :]
            yield text, bool(segment.starts[0] & REPLY)
            previous_word = segment.tokens[_last_word_start(segment) :].tolist()

    def check_size(self, shard: int) -> None:
        entry = self.manifest.shards[shard]
        if (size := self.storage.size(entry.name)) != entry.bytes:
            raise UserError(
                f"{self.storage.name_of(entry.name)} has {size:,} bytes; the manifest says {entry.bytes:,}."
            )

    def verify(
        self, on_progress: Callable[[int], None] = lambda size: None, is_trusted: Callable[[str], bool] | None = None
    ) -> list[str]:
        """Check all files against the manifest, and say what is wrong with each bad shard. Other damage is raised.

        A shard whose name `is_trusted` is not read through: only its size and the files beside it are checked.
        """
        self._read_tokenizer_file()
        self.read_conventions()
        for appends in range(len(self.versions)):
            if digest := self.after(appends).manifest.split_sha256:
                self.read_file(split_name(appends), digest)
        problems = []
        for number, shard in enumerate(self.manifest.shards):
            try:
                self.check_size(number)
                blocks = len(self._index(number).sha256)
                for name_of, digest in ((survey_name, shard.survey_sha256), (origins_name, shard.origins_sha256)):
                    if digest:
                        self.read_file(name_of(shard.name), digest)
                for block in range(0 if is_trusted and is_trusted(shard.name) else blocks):
                    self._read_block(number, block)
            except UserError as error:
                if may_pass(error):
                    raise
                problems.append(str(error))
            on_progress(shard.bytes)
        return problems

    def _index(self, shard: int) -> ShardIndex:
        index: ShardIndex | None = self.caches.indices.get((self.storage, shard))
        if index is None:
            index = self._read_index(shard)
            self.caches.indices.put((self.storage, shard), index, _INDEX_BYTES_PER_BLOCK * len(index.offsets))
        return index

    def _read_index(self, shard: int) -> ShardIndex:
        entry = self.manifest.shards[shard]
        name = index_name(entry.name)
        index = parse(ShardIndex, self.read_file(name, entry.index_sha256), self.storage.name_of(name))
        blocks = self.first_blocks[shard + 1] - self.first_blocks[shard]
        if (index.tokens, len(index.sha256), len(index.offsets)) != (entry.tokens, blocks, blocks + 1):
            raise UserError(f"{self.storage.name_of(name)} does not agree with the manifest.")
        return index

    def _read_block(self, shard: int, block: int) -> bytes:
        index = self._index(shard)
        span = (index.offsets[block], index.offsets[block + 1])
        return self._read(self.manifest.shards[shard].name, span, index.sha256[block], f"block {block}")

    def _read(self, name: str, span: tuple[int, int] | None, digest: str, what: str) -> bytes:
        cache = self.caches.on_disk(self.storage.settings) if self.storage.remote else None
        if cache and (data := cache.get(digest)):
            return data
        data = self.storage.read(name, span, _hashes_to(digest, what))
        if cache:
            cache.put(digest, data)
        return data
