"""Reading a prepared folder, with every block checked against its hash."""

import functools
import hashlib
import io
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from maskwork.config import StorageConfig
from maskwork.data_pipeline.shard_format import FORMAT_VERSION, MANIFEST, Manifest, ShardIndex, index_name
from maskwork.data_pipeline.tokenizer.loading import parse_tokenizer
from maskwork.errors import UserError
from maskwork.io.block_cache import BlockCache
from maskwork.io.manifest import parse
from maskwork.io.storage import Storage, shown
from maskwork.objectives.base import DOCUMENT, Text


def is_prepared(location: str, settings: StorageConfig | None = None) -> bool:
    storage = Storage(location, settings)
    if storage.remote:
        return not any(mark in location for mark in "*{") and storage.exists(MANIFEST)
    if storage.exists("unfinished.json") and not storage.exists(MANIFEST):
        raise UserError(f"{location} is not fully prepared. Run the same `maskwork data prepare` again to finish it.")
    return storage.exists(MANIFEST)


def _hashes_to(digest: str, what: str) -> Callable[[bytes], None]:
    def check(data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != digest:
            raise OSError(f"{what} is damaged; its hash is not the one recorded")

    return check


class Corpus:
    """Blocks are numbered through all shards, in the order of the text."""

    def __init__(self, location: str | Path, settings: StorageConfig | None = None) -> None:
        self.name = shown(str(location))
        self.storage = Storage(str(location), settings)
        if not is_prepared(str(location), settings):
            raise UserError(f"{self.name} is not a prepared folder: it has no {MANIFEST}. Run `maskwork data prepare`.")
        self.manifest = manifest = parse(
            Manifest, self.storage.read(MANIFEST), self.storage.name_of(MANIFEST), FORMAT_VERSION
        )
        self.shard_tokens = np.array([shard.tokens for shard in manifest.shards], np.int64)
        self.first_blocks = np.concatenate(([0], np.cumsum(-(-self.shard_tokens // manifest.block_tokens))))
        self.blocks = int(self.first_blocks[-1])
        if self.shard_tokens.sum() != manifest.tokens or manifest.valid_blocks > max(1, self.blocks // 2):
            raise UserError(f"{self.storage.name_of(MANIFEST)} is damaged: its counts do not add up.")
        folder = self.storage.settings.cache if self.storage.remote else None
        self.cache = BlockCache(folder, self.storage.settings.cache_size) if folder else None
        self._index = functools.lru_cache(1024)(self._read_index)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        data = self.storage.read("tokenizer.json", check=_hashes_to(self.manifest.tokenizer_sha256, "it"))
        return parse_tokenizer(data, self.name)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for corpora that give the same run."""
        parts = [str(self.manifest.valid_blocks), *(shard.index_sha256 for shard in self.manifest.shards)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def block(self, number: int) -> Text:
        from webdataset.tariterators import tar_file_iterator  # Late, because it imports torch.

        shard = int(np.searchsorted(self.first_blocks, number, "right")) - 1
        data = self._read_block(shard, number - int(self.first_blocks[shard]))
        members = {member["fname"].partition(".")[2]: member["data"] for member in tar_file_iterator(io.BytesIO(data))}
        tokens, starts = (
            np.load(io.BytesIO(members[f"{name}.npy"]), allow_pickle=False) for name in ("tokens", "starts")
        )
        return Text(tokens.astype(np.int64), starts)

    def documents(self) -> Iterator[Iterator[str]]:
        """Each document's text, in parts."""
        runs = self._runs()
        following = next(runs, None)

        def parts() -> Iterator[str]:
            nonlocal following
            context: list[int] = []
            while following is not None:
                # Some decoders treat a text's first token specially, so a later part is decoded behind one.
                ids = following[1]
                known = len(self.tokenizer.decode(context, skip_special_tokens=False))
                yield self.tokenizer.decode(context + ids, skip_special_tokens=False)[known:]
                context, following = following[2], next(runs, None)
                if following and following[0]:
                    return

        while following is not None:
            yield parts()

    def _runs(self) -> Iterator[tuple[bool, list[int], list[int]]]:
        """Stretches of whole words within a document: whether it opens one, its ids, and its last word's."""
        pending = Text(np.empty(0, np.int64), np.empty(0, np.uint8))
        for number in range(self.blocks):
            block = self.block(number)
            text = Text(np.concatenate((pending.tokens, block.tokens)), np.concatenate((pending.starts, block.starts)))
            words = text.starts.nonzero()[0]
            end = len(text) if number == self.blocks - 1 else int(words[-1]) if len(words) else 0
            cuts = sorted({0, *(text.starts[:end] & DOCUMENT).nonzero()[0].tolist(), end})
            for start, stop in pairwise(cuts):
                last_word = max(start, int(words[np.searchsorted(words, stop) - 1]))
                yield (
                    bool(text.starts[start] & DOCUMENT),
                    text.tokens[start:stop].tolist(),
                    text.tokens[last_word:stop].tolist(),
                )
            pending = text.cut(end, len(text))

    def check_size(self, shard: int) -> None:
        entry = self.manifest.shards[shard]
        if (size := self.storage.size(entry.name)) != entry.bytes:
            raise UserError(
                f"{self.storage.name_of(entry.name)} has {size:,} bytes; the manifest says {entry.bytes:,}."
            )

    def verify(self, shard: int) -> None:
        self.check_size(shard)
        for block in range(len(self._index(shard).sha256)):
            self._read_block(shard, block)

    def _read_index(self, shard: int) -> ShardIndex:
        entry = self.manifest.shards[shard]
        name = index_name(entry.name)
        index = parse(ShardIndex, self._read(name, None, entry.index_sha256, "it"), self.storage.name_of(name))
        blocks = self.first_blocks[shard + 1] - self.first_blocks[shard]
        if (index.tokens, len(index.sha256), len(index.offsets)) != (entry.tokens, blocks, blocks + 1):
            raise UserError(f"{self.storage.name_of(name)} does not agree with the manifest.")
        return index

    def _read_block(self, shard: int, block: int) -> bytes:
        index = self._index(shard)
        span = (index.offsets[block], index.offsets[block + 1])
        return self._read(self.manifest.shards[shard].name, span, index.sha256[block], f"block {block}")

    def _read(self, name: str, span: tuple[int, int] | None, digest: str, what: str) -> bytes:
        if self.cache and (data := self.cache.get(digest)):
            return data
        data = self.storage.read(name, span, _hashes_to(digest, what))
        if self.cache:
            self.cache.put(digest, data)
        return data
