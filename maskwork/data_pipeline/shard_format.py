"""The prepared format: WebDataset tars of token blocks, an index and a survey beside each, and a manifest."""

import hashlib
import io
import os
import tarfile
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from maskwork.data_pipeline.survey import Survey
from maskwork.io.files import write_atomically
from maskwork.io.manifest import Digest, VersionedModel
from maskwork.rows.packing import DOCUMENT, Text

FORMAT_VERSION = 2
"""Version 1 has the same shards and indices, but no surveys and no split."""
MANIFEST, SPLIT = "manifest.json", "split.safetensors"
UNFINISHED = "unfinished.json"
"""Holds a preparation's settings until its manifest is written."""


class ShardIndex(VersionedModel):
    """The file beside a shard. Block i lies in bytes offsets[i] to offsets[i + 1], and has the hash sha256[i]."""

    tokens: NonNegativeInt
    documents: NonNegativeInt
    unknown_tokens: NonNegativeInt
    offsets: list[NonNegativeInt]
    sha256: list[Digest]


class Shard(VersionedModel):
    """A shard's entry in the manifest."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*\.tar$")]
    tokens: PositiveInt
    bytes: PositiveInt
    index_sha256: Digest
    survey_sha256: Digest | None = None


class CorpusManifest(VersionedModel):
    """A prepared folder's manifest.json."""

    format_version: int = FORMAT_VERSION
    documents: NonNegativeInt
    tokens: PositiveInt
    text_bytes: NonNegativeInt | None = None
    """The size of the text in UTF-8."""
    empty_documents: NonNegativeInt = 0
    bad_records: NonNegativeInt = 0
    unknown_tokens: NonNegativeInt = 0
    block_tokens: PositiveInt
    """The size of every block but a shard's last."""
    valid_blocks: PositiveInt
    """How much text to hold out, in blocks."""
    vocab_size: PositiveInt
    tokenizer_sha256: Digest
    split_sha256: Digest | None = None
    shards: Annotated[list[Shard], Field(min_length=1)]


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.json"


def survey_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".survey.safetensors"


class ShardWriter:
    """Writes one shard, a block at a time. The index is written last, and marks the shard as finished."""

    def __init__(self, path: Path, block_tokens: int, unknown: int) -> None:
        self.path, self.block_tokens, self.unknown = path, block_tokens, unknown
        self.file = path.with_suffix(".partial").open("wb")
        self.pending: Text | None = None
        self.offsets = [0]
        self.digests: list[hashlib._Hash] = []
        self.surveys: list[Survey] = []
        self.tokens = self.documents = self.unknown_tokens = 0

    def add(self, text: Text) -> None:
        self.tokens += len(text)
        self.documents += int(np.count_nonzero(text.starts & DOCUMENT))
        self.unknown_tokens += int(np.count_nonzero(text.tokens == self.unknown))
        if self.pending:
            text = Text.joined([self.pending, text])
        whole = len(text) // self.block_tokens * self.block_tokens
        for start in range(0, whole, self.block_tokens):
            self._write(text.cut(start, start + self.block_tokens))
        self.pending = text.cut(whole, len(text))

    def finish(self) -> None:
        """Write the last, short block, the survey and the index. The tar's closing bytes are part of that block."""
        if self.pending:
            self._write(self.pending)
        with self.file:
            if self.digests:
                closing = bytes(2 * tarfile.BLOCKSIZE)
                self.digests[-1].update(closing)
                self.offsets[-1] += self.file.write(closing)
            self.file.flush()
            os.fsync(self.file.fileno())
        if self.digests:
            Path(self.file.name).replace(self.path)
            write_atomically(self.path.with_name(survey_name(self.path.name)), Survey.joined(self.surveys).stored())
        else:
            Path(self.file.name).unlink()
        index = ShardIndex(
            tokens=self.tokens,
            documents=self.documents,
            unknown_tokens=self.unknown_tokens,
            offsets=self.offsets,
            sha256=[digest.hexdigest() for digest in self.digests],
        )
        write_atomically(self.path.with_name(index_name(self.path.name)), index.model_dump_json())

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
