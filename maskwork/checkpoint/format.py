"""The checkpoint format: a safetensors file of boxes from each rank, and a manifest, which commits them."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskwork.errors import UserError
from maskwork.io.files import make_durable
from maskwork.io.manifest import Digest, VersionedModel, parse
from maskwork.model_parallel.param_spec import Box

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

ShardedStateDict = Mapping[tuple[str, Box], Tensor]
"""Matrices by the name of their tensor, such as "weights/embedding.tokens", and their place in it."""


class TrainState(VersionedModel):
    """What the loop counts."""

    step: int = 0
    batches: int = 0
    updates: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    mean_grad_norm: float | None = None
    loss_scale: float | None = None
    steps_at_scale: int = 0
    first_scores: dict[str, float] | None = None
    last_scores: dict[str, float] | None = None
    best_scores: dict[str, float] | None = None
    best_step: int | None = None


class RankFile(VersionedModel):
    name: Annotated[str, Field(pattern=r"^rank-\d+\.safetensors$")]
    sha256: Digest
    boxes: dict[str, list[tuple[int, int, int, int]]]


class CheckpointManifest(VersionedModel):
    format_version: int = FORMAT_VERSION
    saved_at: float
    config: dict[str, Any]
    fingerprints: list[str]
    """Of the sources of data."""
    progress: TrainState
    files: list[RankFile]


def _key(name: str, box: Box) -> str:
    return f"{name}@{box.row},{box.column}"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_rank_file(folder: Path, rank: int, pieces: ShardedStateDict) -> RankFile:
    path = folder / f"rank-{rank:05d}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        save_file({_key(name, box): tensor for (name, box), tensor in pieces.items()}, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    make_durable(path)
    boxes: dict[str, list[tuple[int, int, int, int]]] = {}
    for name, box in pieces:
        boxes.setdefault(name, []).append(box)
    return RankFile(name=path.name, sha256=_sha256(path), boxes=boxes)


def seal(manifest: CheckpointManifest) -> str:
    """The manifest's text. It covers the other files with their hashes, and itself with this one."""
    values = manifest.model_dump(mode="json")
    return json.dumps(values | {"sha256": _digest_of(values)})


def _digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            text = (folder / MANIFEST).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from error
        self.manifest = parse(CheckpointManifest, text, str(folder / MANIFEST), FORMAT_VERSION)
        values = json.loads(text)
        if values.pop("sha256", None) != _digest_of(values):
            raise UserError(f"{folder / MANIFEST} is damaged: its hash is not the one recorded.")
        self._places: dict[str, list[tuple[str, Box]]] = {}
        for file in self.manifest.files:
            for name, boxes in file.boxes.items():
                self._places.setdefault(name, []).extend((file.name, Box(*box)) for box in boxes)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def verify(self, share: int = 0, shares: int = 1) -> None:
        for file in self.manifest.files[share::shares]:
            path = self.folder / file.name
            if not path.is_file() or _sha256(path) != file.sha256:
                raise UserError(
                    f"{path} is {'damaged: its hash is not the one recorded' if path.is_file() else 'missing'}."
                )

    def read(self, name: str, box: Box) -> Tensor:
        out, filled = None, 0
        for file, stored in self._places.get(name, ()):
            if (part := stored.overlap(box)).size:
                # Opened for each read, so that the pages of a large file do not stay in this process.
                with safe_open(self.folder / file, "pt") as tensors:
                    values = tensors.get_slice(_key(name, stored))[part.slices(stored)]
                    out = torch.empty(box.rows, box.columns, dtype=values.dtype) if out is None else out
                    out[part.slices(box)] = values
                    filled += math.prod(values.shape)
        if out is None or filled != box.size:
            raise UserError(f"{self.folder} lacks all or part of {name}.")
        return out


class PrefixedReader:
    """The tensors of one kind, such as the weights, under their own names."""

    def __init__(self, checkpoint: Checkpoint, kind: str) -> None:
        self.checkpoint, self.kind = checkpoint, kind

    def read(self, name: str, box: Box) -> Tensor:
        return self.checkpoint.read(f"{self.kind}/{name}", box)
