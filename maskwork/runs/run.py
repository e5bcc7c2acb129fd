"""Reading a run, from its folder or from its copy in an object store. `writer.py` is the other side."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskwork.config import Settings, StorageConfig, validate
from maskwork.config.urls import is_url, redact_url, without_secrets
from maskwork.config.yaml_text import parse_yaml
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.downloads import cached_folder, fetch_once
from maskwork.io.files import LOCK
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import Storage
from maskwork.runs.history import batch_line, read_history
from maskwork.runs.layout import (
    BATCHES,
    CHECKPOINTS,
    CONFIG,
    DESCRIPTION,
    HISTORY,
    MANIFEST,
    RUN_ID,
    STATUS,
    checkpoint_name,
    steps_among,
)
from maskwork.runs.status import Status, has_heartbeat, status_of_folder
from maskwork.runs.upgrade import is_stored, upgraded_settings

if TYPE_CHECKING:
    from maskwork.checkpoint.format import Checkpoint
    from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
    from maskwork.runs.directory import CheckpointDir

READING = StorageConfig(retries=5)
"""For a command that has no `data.storage`."""
_BYTES_A_REQUEST = 1 << 16


class Run:
    """A run as a reader sees it. It takes no lock, so a job may be writing there.

    Only the methods that give a checkpoint import torch.
    """

    def __init__(self, location: Path | str | ObjectStore) -> None:
        """A folder, a URL, or a store that is open already."""
        self._location = location
        self._url = url = location.location if isinstance(location, ObjectStore) else str(location)
        self.folder = None if is_url(url) else Path(url)
        self.name = redact_url(url) if self.folder is None else url

    @classmethod
    def around(cls, path: Path) -> Path | None:
        """The nearest run folder that this path lies in."""
        for folder in path.resolve().parents:
            with suppress(UserError):
                if cls(folder).exists():
                    return folder
        return None

    def exists(self) -> bool:
        """Whether there is a run here. Many a project has a config.yaml and a `checkpoints`, so those prove nothing."""
        present = self._present(RUN_ID, STATUS, CONFIG, CHECKPOINTS, LOCK)
        status = Status.parse(self._read(STATUS)) if STATUS in present else None
        if RUN_ID in present or (status and status.restarts is not None):
            return True
        if CONFIG not in present:
            return False
        if self.steps():
            return True
        text = self._read(CONFIG) if present & {CHECKPOINTS, LOCK} else None
        with suppress(UserError):
            return text is not None and is_stored(parse_yaml(text, CONFIG))
        return False

    def settings(self) -> dict[str, Any] | None:
        """Its config.yaml, upgraded and not validated; None if there is none."""
        if (text := self._read(CONFIG)) is None:
            return None
        values = parse_yaml(text, f"{self.name}/{CONFIG}")
        return upgraded_settings(without_secrets(values)) if isinstance(values, dict) else None

    def status(self) -> Status:
        """How it stands now."""
        if self.folder is None:  # Any URL will do for this, and the answer must be quick.
            status = Status.parse(Storage(self._url, StorageConfig(retries=1)).read(STATUS))
            if not (status and status.alive_at):
                raise UserError(f"{self.name} is not a run's checkpoint.remote: its {STATUS} is of another kind.")
            return status.or_dead()
        if not (has_heartbeat(self.folder) or Status.read(self.folder) or self.exists()):
            problem = f"has no {STATUS} of maskwork's" if self.folder.exists() else "does not exist"
            raise UserError(f"{self.name} is not a run: it {problem}. Give the folder that was `out`.")
        settings = None
        with suppress(UserError):  # A config.yaml that was cut at a line's end may be valid, but lacks a section.
            settings = validate(Settings, values) if is_stored(values := self.settings() or {}) else None
        return status_of_folder(self.folder, settings).or_dead()

    def history(self) -> Iterator[dict[str, Any]]:
        """Each step's line of metrics.jsonl."""
        path = self._local_copy([HISTORY], self._version()) / HISTORY
        return (line for line, _ in (read_history(path) if path.is_file() else ()))

    def batch_line(self, step: int) -> bytes:
        """The last line of batches.jsonl up to this step, if there is one. The file is not read through."""
        if self.folder:
            with suppress(FileNotFoundError), (self.folder / BATCHES).open("rb") as file:
                return batch_line(file, step)[0]
            return b""

        def read() -> bytes:
            with store.fs.open(store.path_of(BATCHES), "rb", block_size=_BYTES_A_REQUEST, cache_type="bytes") as file:
                return batch_line(file, step)[0]

        store = self._store
        return store.retry(read, store.name_of(BATCHES)) if store.has(BATCHES) else b""

    def tokenizer(self) -> "ModelTokenizer":
        from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer

        return ModelTokenizer.load(self._local_copy(DESCRIPTION, self._version()))

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, oldest first. In a store, those are the ones with a manifest."""
        if self.folder is None:
            steps = steps_among(self._store.entries(CHECKPOINTS))
            return [step for step in steps if self._store.has(checkpoint_name(step, MANIFEST))]
        folder = self.folder / CHECKPOINTS
        try:
            return steps_among(entry.name for entry in folder.iterdir()) if os.path.lexists(folder) else []
        except OSError as error:
            # Such as a link to a disk that is not mounted. That must not pass for a run without checkpoints.
            problem = f"It is a link to {folder.readlink()}. " if folder.is_symlink() else ""
            raise UserError(f"Cannot read {folder}: {error.strerror}. {problem}Restore that folder.") from error

    def checkpoint(self, step: int | None = None, collective: Collective | None = None) -> "Checkpoint":
        """That of this step; by default the best if the run scores them, and otherwise the newest that is intact.

        Its hashes are verified, and the ranks of `collective` share that work.
        """
        collective = collective or Collective()
        try:
            checkpoints = self._checkpoints((*DESCRIPTION, HISTORY, BATCHES), collective, step)
            if step is None:
                # The newest is verified only if it may be the answer: from a store, that takes a download.
                step = collective.run_on_rank0(lambda: _earlier_best(checkpoints.newest_unverified()))
            if step is None:
                if (newest := checkpoints.newest(collective)) is None:
                    raise UserError(f"The run {self.name} has no checkpoint yet.")
                if (step := _earlier_best(newest)) is None:
                    return newest
            if step not in (steps := collective.run_on_rank0(checkpoints.steps)):
                others = f" It has those of: {', '.join(map(str, steps))}." if steps else ""
                raise UserError(f"{self.name} has no checkpoint of step {step}.{others}")
            return checkpoints.verified(step, collective)
        except UserError as error:
            # A node's folder may have only its own ranks' files, and one that was wiped lacks an earlier best.
            with suppress(UserError, KeyError, TypeError):
                if self.folder and (url := (self.settings() or {})["checkpoint"]["remote"]):
                    error.args = (f"{error} The run keeps its checkpoints in {url} too: name that URL as the model.",)
            raise

    def newest_unverified(self) -> "Checkpoint | None":
        """The newest checkpoint whose manifest can be read, beside the run's tokenizer. No weights are looked at."""
        return self._checkpoints(DESCRIPTION, Collective()).newest_unverified() if self.steps() else None

    def unverified(self, step: int) -> "Checkpoint":
        """The checkpoint of one of `steps`. Only what is read of it is looked at."""
        return self._checkpoints((), Collective(), step).open(step)

    @cached_property
    def _store(self) -> ObjectStore:
        return self._location if isinstance(self._location, ObjectStore) else ObjectStore(self._url, READING)

    def _present(self, *names: str) -> set[str]:
        if self.folder is None:
            return self._store.entries().keys() & names
        return {name for name in names if os.path.lexists(self.folder / name)}

    def _read(self, name: str) -> bytes | None:
        if self.folder is None:
            return self._store.get(name)
        with suppress(OSError):
            return (self.folder / name).read_bytes()
        return None

    def _checkpoints(self, beside: Sequence[str], collective: Collective, step: int | None = None) -> "CheckpointDir":
        """Those of a store are read through the user's cache, where the files `beside` them are put too."""
        from maskwork.runs.directory import CheckpointDir
        from maskwork.runs.remote import FetchedDir

        if self.folder:
            return CheckpointDir(self.folder)
        steps, version = collective.run_on_rank0(lambda: (self.steps(), self._version(step)))
        return FetchedDir(self._store, steps, collective.run_on_all(lambda: self._local_copy(beside, version)))

    def _version(self, step: int | None = None) -> bytes:
        """It changes with what a store holds for this step, by default for the newest."""
        steps = [] if self.folder else self.steps() if step is None else [step]
        return self.name.encode() + ((steps and self._read(checkpoint_name(steps[-1], MANIFEST))) or b"")

    def _local_copy(self, names: Sequence[str], version: bytes) -> Path:
        """A folder with those of these files that the run has."""
        return self.folder or fetch(self._store, names, cached_folder(version))


def fetch(store: ObjectStore, names: Sequence[str], folder: Path) -> Path:
    """Download into `folder` those of these files that the store has."""
    for name in names:
        fetch_once(folder / name, partial(store.download, name))
    return folder


def check_out(settings_file: Path, out: object) -> None:
    """Refuse the config.yaml of a run that was moved or copied, which still names the old folder as its `out`."""
    folder = settings_file.parent
    if settings_file.name == CONFIG and out and Path(str(out)).resolve() != folder.resolve() and Run(folder).exists():
        raise UserError(
            f"{settings_file} lies in a run, but its `out` is another folder, {out}. Add out={folder} to resume "
            f"this run, or out={out} to write there."
        )


def _earlier_best(checkpoint: "Checkpoint | None") -> int | None:
    """The best step, if that is not this checkpoint's own. Step 0 is no result."""
    progress = checkpoint.manifest.progress if checkpoint else None
    return progress.best_step if progress and progress.best_step not in (0, progress.step) else None
