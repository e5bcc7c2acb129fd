"""The prepared format: WebDataset tars of token blocks, an index, a survey and origins beside each, and a manifest."""

import hashlib
import io
import os
import tarfile
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from maskwork.data_pipeline.origins import OriginsWriter
from maskwork.data_pipeline.survey import Survey
from maskwork.errors import UserError
from maskwork.io.files import write_atomically
from maskwork.io.manifest import Digest, VersionedModel
from maskwork.rows.packing import CHAT, DOCUMENT, FIELD, REPLY, Text

FORMAT_VERSION = 4
"""A corpus has the lowest version whose readers get it right: 4 with pairs or after an append, 3 with chats, or else 2.

Version 1 has no surveys and no split. Any version may lack origins.
"""
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
"""Holds a preparation's settings until its manifest is written."""

Deduplication = Literal["exact", "near"]


class Chats(VersionedModel):
    """Counts of the conversations that a chat template wrote. Lengths are in tokens."""

    count: PositiveInt
    reply_tokens: NonNegativeInt
    longest: PositiveInt
    shortest_prompt: NonNegativeInt
    """The fewest tokens that any has before its first reply."""

    @classmethod
    def of(cls, text: Text) -> "Chats | None":
        """Those in a text that cuts none."""
        firsts = np.flatnonzero(text.starts & DOCUMENT)
        is_chat = text.starts[firsts] & CHAT > 0
        if not is_chat.any():
            return None
        replies = np.append(np.flatnonzero(text.starts & REPLY), len(text))
        return cls(
            count=int(is_chat.sum()),
            reply_tokens=len(replies) - 1,
            longest=int(np.diff(firsts, append=len(text))[is_chat].max()),
            shortest_prompt=int((replies[replies.searchsorted(firsts)] - firsts)[is_chat].min()),
        )

    @classmethod
    def joined(cls, *parts: "Chats | None") -> "Chats | None":
        if not (found := list(filter(None, parts))):
            return None
        return cls(
            count=sum(each.count for each in found),
            reply_tokens=sum(each.reply_tokens for each in found),
            longest=max(each.longest for each in found),
            shortest_prompt=min(each.shortest_prompt for each in found),
        )


class Pairs(VersionedModel):
    """The extremes of a corpus whose documents are pairs, each with any hard negatives."""

    most_texts: PositiveInt
    longest: PositiveInt
    """In tokens, with all its texts."""
    longest_text: PositiveInt

    @classmethod
    def of(cls, text: Text) -> "Pairs | None":
        """Those of a text that cuts none."""
        if not (text.starts & FIELD).any():
            return None
        firsts, texts = np.flatnonzero(text.starts & DOCUMENT), np.flatnonzero(text.starts & (DOCUMENT | FIELD))
        return cls(
            most_texts=int(np.diff(texts.searchsorted(firsts), append=len(texts)).max()),
            longest=int(np.diff(firsts, append=len(text)).max()),
            longest_text=int(np.diff(texts, append=len(text)).max()),
        )

    @classmethod
    def joined(cls, *parts: "Pairs | None") -> "Pairs | None":
        found = list(filter(None, parts))
        return cls(**{key: max(getattr(each, key) for each in found) for key in cls.model_fields}) if found else None


class ShardIndex(VersionedModel):
    """The file beside a shard. Block i lies in bytes offsets[i] to offsets[i + 1], and has the hash sha256[i]."""

    tokens: NonNegativeInt
    documents: NonNegativeInt
    unknown_tokens: NonNegativeInt
    offsets: list[NonNegativeInt]
    sha256: list[Digest]
    chats: Chats | None = None
    pairs: Pairs | None = None


class Shard(VersionedModel):
    """A shard's entry in the manifest."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*\.tar$")]
    tokens: PositiveInt
    bytes: PositiveInt
    index_sha256: Digest
    survey_sha256: Digest | None = None
    origins_sha256: Digest | None = None

    @property
    def part(self) -> int:
        """The number of the group of files that it was made from. No document continues in another part."""
        return int(self.name.removesuffix(".tar").partition("-")[0])


class Version(VersionedModel):
    """A corpus as it was before an append."""

    fingerprint: Digest
    manifest_sha256: Digest


class CorpusManifest(VersionedModel):
    """A prepared folder's manifest.json."""

    format_version: int = 2
    documents: NonNegativeInt
    tokens: PositiveInt
    text_bytes: NonNegativeInt | None = None
    """The size of the text in UTF-8. A corpus with chats has none, as only a part of it is ever scored."""
    empty_documents: NonNegativeInt = 0
    bad_records: NonNegativeInt = 0
    unknown_tokens: NonNegativeInt = 0
    spelled_special_tokens: dict[str, PositiveInt] = Field(default_factory=dict)
    """How often the text spells each special token."""
    keeps_special_tokens: bool = False
    """Whether those became the tokens, but for any in a chat's messages."""
    chinese_words: bool | None = None
    """Whether a segmenter marked the words; None if that was not recorded."""
    deduplicated: Deduplication | None = None
    """How the latest text was."""
    dropped: dict[str, dict[str, PositiveInt]] = Field(default_factory=dict)
    """Documents, by reason and by source."""
    chats: Chats | None = None
    pairs: Pairs | None = None
    prompts: tuple[str, str] = ("", "")
    """With pairs: the text that was put before each query, and before each other text."""
    block_tokens: PositiveInt
    """The size of every block but a shard's last."""
    valid_blocks: PositiveInt
    """How much text to hold out, in blocks."""
    vocab_size: PositiveInt
    tokenizer_sha256: Digest
    conventions_sha256: Digest | None = None
    split_sha256: Digest | None = None
    earlier: list[Version] = Field(default_factory=list)
    """One for each append."""
    parts: NonNegativeInt = 0
    """How many have been read, with any that gave no shard."""
    shards: Annotated[list[Shard], Field(min_length=1)]

    @property
    def next_part(self) -> int:
        return max(self.parts, self.shards[-1].part + 1)


def not_fully_prepared(folder: str) -> UserError:
    return UserError(f"{folder} is not fully prepared. Run the same `maskwork data prepare` again to finish it.")


def manifest_name(appends: int) -> str:
    """Where the manifest is kept that a corpus had after so many appends, once it has more."""
    return f"manifest-{appends}.json"


def split_name(appends: int) -> str:
    return f"split-{appends}.safetensors" if appends else "split.safetensors"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.json"


def survey_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".survey.safetensors"


def origins_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".origins.safetensors"


class ShardWriter:
    """Writes one shard, a block at a time."""

    def __init__(self, path: Path, block_tokens: int, unknown: int) -> None:
        self.path, self.block_tokens, self.unknown = path, block_tokens, unknown
        self.file = path.with_suffix(".partial").open("wb")
        self.pending: Text | None = None
        self.offsets = [0]
        self.digests: list[hashlib._Hash] = []
        self.surveys: list[Survey] = []
        self.origins = OriginsWriter()
        self.tokens = self.documents = self.unknown_tokens = 0
        self.chats: Chats | None = None
        self.pairs: Pairs | None = None

    def add(self, text: Text) -> None:
        self.tokens += len(text)
        self.documents += int(np.count_nonzero(text.starts & DOCUMENT))
        self.unknown_tokens += int(np.count_nonzero(text.tokens == self.unknown))
        self.chats = Chats.joined(self.chats, Chats.of(text))
        self.pairs = Pairs.joined(self.pairs, Pairs.of(text))
        if self.pending:
            text = Text.joined([self.pending, text])
        whole = len(text) // self.block_tokens * self.block_tokens
        for start in range(0, whole, self.block_tokens):
            self._write(text.cut(start, start + self.block_tokens))
        self.pending = text.cut(whole, len(text))

    def finish(self) -> Shard | None:
        """Write the last, short block, and the files beside the shard. The tar's closing bytes are in that block.

        Returns its entry for the manifest. A shard without tokens has none, and leaves no files.
        """
        if self.pending:
            self._write(self.pending)
        with self.file:
            if not self.digests:
                Path(self.file.name).unlink()
                return None
            closing = bytes(2 * tarfile.BLOCKSIZE)
            self.digests[-1].update(closing)
            self.offsets[-1] += self.file.write(closing)
            self.file.flush()
            os.fsync(self.file.fileno())
        Path(self.file.name).replace(self.path)
        index = ShardIndex(
            tokens=self.tokens,
            documents=self.documents,
            unknown_tokens=self.unknown_tokens,
            offsets=self.offsets,
            sha256=[digest.hexdigest() for digest in self.digests],
            chats=self.chats,
            pairs=self.pairs,
        )
        name, origins = self.path.name, self.origins.stored()
        return Shard(
            name=name,
            tokens=self.tokens,
            bytes=self.offsets[-1],
            # A corpus's fingerprint is a hash of these files, so one without chats does not mention them.
            index_sha256=self._write_beside(index_name(name), index.model_dump_json(exclude_none=True).encode()),
            survey_sha256=self._write_beside(survey_name(name), Survey.joined(self.surveys).stored()),
            origins_sha256=self._write_beside(origins_name(name), origins) if origins else None,
        )

    def _write_beside(self, name: str, content: bytes) -> str:
        """Returns the file's hash."""
        write_atomically(self.path.with_name(name), content)
        return hashlib.sha256(content).hexdigest()

    def _write(self, block: Text) -> None:
        self.surveys.append(Survey.of(block))
        parts = []
        for field, array in (("tokens", block.tokens), ("starts", block.starts)):
            content = io.BytesIO()
            np.save(content, array, allow_pickle=False)
            header = tarfile.TarInfo(f"{self.path.stem}-{len(self.digests):06d}.{field}.npy")
            header.size = content.tell()
            parts += [header.tobuf(tarfile.USTAR_FORMAT), content.getvalue(), bytes(-header.size % tarfile.BLOCKSIZE)]
        sample = b"".join(parts)
        self.digests.append(hashlib.sha256(sample))
        self.offsets.append(self.offsets[-1] + self.file.write(sample))
