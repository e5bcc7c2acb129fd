"""The checkpoint format: a safetensors file from each rank, and a manifest that lists and commits them.

Each tensor is seen as a matrix, whole and unsharded, under its one name. A rank writes the boxes (rectangles) of it
that the rank owns, and the manifest's index says where each box lies. Nothing else about the layout is stored, so any
other layout can load the checkpoint: see `Checkpoint.read`.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskwork.checkpoint.index import Index, index_of_file, joined
from maskwork.config.urls import redact_url, without_secrets
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.manifest import Digest, VersionedModel, parse
from maskwork.model_parallel.param_spec import Box

FORMAT_VERSION = 3
"""`runs/upgrade.py` reads the earlier ones."""
MANIFEST = "manifest.json"

ShardedStateDict = Mapping[tuple[str, Box], Tensor]
"""One rank's part of the state dict: values by tensor name, such as "weights/embedding.tokens", and box."""
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Rewrites the values of a stored manifest."""


class CheckpointGone(UserError):
    """A checkpoint was deleted while it was being read. That is no damage."""


class TrainState(VersionedModel):
    """What the training loop counts, and must know again after a resume."""

    step: int = 0
    batches: int = 0
    updates: int = 0
    missed_updates: dict[str, int] = Field(default_factory=dict)
    """By name, how many of them a tensor has been frozen for."""
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    mean_grad_norm: float | None = None
    loss_scale: float | None = None
    steps_at_scale: int = 0
    tallies: dict[str, list[int]] = Field(default_factory=dict)
    """The sums of each `Tally` in the last update's batch, such as the experts' loads, which the next step reads."""
    first_valid_loss: float | None = None
    first_scores: dict[str, float] | None = None
    last_scores: dict[str, float] | None = None
    best_scores: dict[str, float] | None = None
    best_step: int | None = None
    held_out_by_position: bool = False
    """Whether the run began before version 3, and so keeps the held-out text that it had."""


class RankFile(VersionedModel):
    """The manifest's record of one rank's file."""

    name: Annotated[str, Field(pattern=r"^rank-\d+\.safetensors$")]
    sha256: Digest


@dataclass(frozen=True)
class Contents:
    """What some neighbouring ranks have written. `Collective.reduce` joins those of all ranks for the manifest."""

    files: list[RankFile] = field(default_factory=list)
    index: Index = field(default_factory=dict)
    problem: str = ""
    """Why the first of them that failed could not write its file."""

    def joined(self, later: "Contents") -> "Contents":
        return Contents(self.files + later.files, joined(self.index, later.index), self.problem or later.problem)


class PositionRecord(VersionedModel):
    """The manifest's record of how far a source has been read. The place itself is the tensor `places/KEY`."""

    origin: Annotated[str, AfterValidator(redact_url)]
    """Where the source lay."""
    size: int
    """The length of that tensor."""
    in_blocks: bool = False
    """Whether it still counts in the order of version 2: see `loader/epochs.py`."""


class CheckpointManifest(VersionedModel):
    """A checkpoint's manifest.json."""

    format_version: int = FORMAT_VERSION
    saved_at: float
    config: Annotated[dict[str, Any], AfterValidator(without_secrets)]
    """The run's settings."""
    fingerprints: list[str]
    """One for each source of the phase that the run is in, so that a resume notices other data."""
    places: dict[str, PositionRecord] = Field(default_factory=dict)
    """By key, each source that the run has read from."""
    positions_in_blocks: bool = Field(default=False, exclude=True)
    """Whether every data position counts in the order of version 2. Only an upgrade sets it."""
    digests: dict[str, str] = Field(default_factory=dict)
    """Hashes of the run's "tokenizer", of the model at its "start", and of a task's "held_out" examples."""
    progress: TrainState
    files: list[RankFile]
    """In the order of the ranks."""
    index: Index = Field(default_factory=dict)


def _key(name: str, box: Box) -> str:
    """What a box is called inside its safetensors file."""
    return f"{name}@{box.row},{box.column}"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the mode of any new file. The library by itself lets only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(mode)


def write_rank_file(folder: Path, rank: int, state_dict: ShardedStateDict, shards: Mapping[str, Box]) -> Contents:
    """Write a rank's part of a checkpoint to the disk, and describe it. `index_of_file` explains `shards`."""
    path = folder / f"rank-{rank:05d}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        save_tensors({_key(name, box): tensor for (name, box), tensor in state_dict.items()}, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    make_durable(path)
    return Contents([RankFile(name=path.name, sha256=file_hash(path))], index_of_file(rank, state_dict, shards))


def manifest_text(manifest: CheckpointManifest) -> str:
    """The manifest as JSON, with a hash of itself beside those of the rank files."""
    return _sealed(manifest.model_dump(mode="json"))


def read_manifest(text: bytes, origin: str, upgrade: Upgrade = dict) -> CheckpointManifest:
    """The reverse. `origin` names the file in messages, and `upgrade` sees its values once their hash has held."""

    def checked(values: dict[str, Any]) -> dict[str, Any]:
        if values.pop("sha256", None) != _digest_of(values):
            raise UserError(f"{origin} is damaged: its hash is not the one recorded.")
        return upgrade(values)

    return parse(CheckpointManifest, text, origin, FORMAT_VERSION, checked)


def rewrite_manifest(path: Path, change: Upgrade) -> None:
    """Change a stored manifest, which keeps its format."""
    read_manifest(text := path.read_bytes(), str(path))  # A damaged one must not get a fresh hash.
    values = {key: value for key, value in json.loads(text).items() if key != "sha256"}
    if (changed := change(values)) != values:
        write_atomically(path, _sealed(changed))


def _sealed(values: dict[str, Any]) -> str:
    return json.dumps(values | {"sha256": _digest_of(values)})


def _digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """One committed checkpoint, open for loading. Opening reads only its manifest."""

    def __init__(self, folder: Path, upgrade: Upgrade = dict) -> None:
        """A checkpoint that an earlier release may have written needs an `upgrade`."""
        self.folder = folder
        with self._reading(MANIFEST) as path:
            text = path.read_bytes()
        self.manifest = read_manifest(text, str(folder / MANIFEST), upgrade)

    def locate(self, name: str, box: Box) -> Iterator[tuple[str, Box]]:
        """The stored boxes of a tensor that overlap this one, each with the name of its file."""
        files = self.manifest.files
        for stripe in self.manifest.index.get(name, ()):
            for number, stored in stripe.overlapping(box):
                if number >= len(files):
                    raise UserError(f"{self.folder / MANIFEST} is damaged: it puts {name} in a file that it lacks.")
                yield files[number].name, stored

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check the hashes of this rank's share of the files."""
        for file in self.manifest.files[rank::world_size]:
            with self._reading(file.name) as path:
                if file_hash(path) != file.sha256:
                    raise UserError(f"{path} is damaged: its hash is not the one recorded.")

    def check_tokenizer(self, tokenizer: ModelTokenizer, folder: Path) -> None:
        """Refuse another tokenizer than the one that the weights were trained with, if the checkpoint records it."""
        if self.manifest.digests.get("tokenizer", tokenizer.digest) != tokenizer.digest:
            raise UserError(
                f"The tokenizer is not the one that {self.folder} was trained with. "
                f"Put that run's own tokenizer.json, and words.txt if it had one, into {folder}."
            )

    @contextmanager
    def _reading(self, file: str) -> Iterator[Path]:
        """The path of one of its files. A run that is still going may delete them at any moment."""
        path = self.folder / file
        try:
            yield path
        except (OSError, RuntimeError, SafetensorError) as error:  # torch's mapping of a file raises RuntimeError
            if not os.path.lexists(self.folder):
                raise CheckpointGone(
                    f"{self.folder} is gone: a run that is still going deletes its older checkpoints. Try again, or "
                    "copy a checkpoint elsewhere, put the run's tokenizer.json into the copy, and name that."
                ) from error
            problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
            raise UserError(f"{path} {problem}.") from error

    def read(self, name: str, box: Box) -> Tensor:
        """Any box of a stored tensor, put together from the stored boxes that overlap it.

        This is all there is to resharding. A matrix that was saved as a top and a bottom half can be read as a left and
        a right one: each reader takes a quarter from both files. Stored boxes never overlap each other, so the box is
        complete when the sizes of the overlaps add up to its own.
        """
        out = None
        filled = 0
        for file, stored in self.locate(name, box):
            overlap = stored.overlap(box)
            # Opened for each read, so that the pages of a large file do not stay in this process.
            with self._reading(file) as path, safe_open(path, "pt") as tensors:
                values = tensors.get_slice(_key(name, stored))[overlap.slices(within=stored)]
                if out is None:
                    out = torch.empty(box.rows, box.columns, dtype=values.dtype)
                out[overlap.slices(within=box)] = values
            filled += values.numel()
        if out is None or filled != box.size:
            raise UserError(f"{self.folder} lacks all or part of {name}.")
        return out


class PrefixedReader(NamedTuple):
    """The tensors of a checkpoint under one prefix, such as "weights" or an optimizer's moment, by parameter name."""

    checkpoint: Checkpoint
    prefix: str

    def read(self, name: str, box: Box) -> Tensor:
        return self.checkpoint.read(f"{self.prefix}/{name}", box)
