"""A run's copy in an object store. It is laid out as a run folder is, but a store cannot rename.

So there a checkpoint counts once its manifest exists: that is written last, and deleted first.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from maskwork.checkpoint.format import Checkpoint, CheckpointGone, CheckpointManifest, file_hash, read_manifest
from maskwork.errors import UserError
from maskwork.io.downloads import fetch_once
from maskwork.io.manifest import NewerFormat
from maskwork.io.object_store import ObjectStore
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.layout import (
    CHECKPOINTS,
    DESCRIPTION,
    KEEP,
    MANIFEST,
    RECORDS,
    SOURCE_FILES,
    TOKENIZER_FILES,
    checkpoint_name,
    steps_among,
)
from maskwork.runs.upgrade import upgraded_manifest

_DAMAGED = "manifest.damaged-"


class RemoteCheckpoints:
    """Commits and removes the checkpoints in a store. One process does that for a job."""

    def __init__(self, store: ObjectStore) -> None:
        self.store = store

    def newest_manifest(self) -> CheckpointManifest | None:
        """The newest that can be read. The files that it lists are not looked at."""
        for step in reversed(self._folders()):
            if (text := self.store.get(checkpoint_name(step, MANIFEST))) is not None:
                try:
                    return read_manifest(text, self.store.name_of(checkpoint_name(step, MANIFEST)), upgraded_manifest)
                except NewerFormat:
                    raise
                except UserError:
                    continue
        return None

    def has_same(self, run: Path, step: int) -> bool:
        """Whether the store has committed this very checkpoint of a local run."""
        stored, local = self.store.get(checkpoint_name(step, MANIFEST)), CheckpointDir(run).path(step) / MANIFEST
        return stored is not None and local.is_file() and stored == local.read_bytes()

    def sizes(self, run: Path, step: int) -> dict[str, int]:
        """Of the store's copy of a local checkpoint, by file: 0 if it is missing, and for all if its manifest is bad.

        It is empty if the store has another checkpoint of that step.
        """
        entries = self.store.entries(checkpoint_name(step))
        if not self.has_same(run, step):
            try:
                read_manifest(self.store.get(checkpoint_name(step, MANIFEST)) or b"", MANIFEST)
                return {}
            except NewerFormat:
                raise
            except UserError:
                entries = {}
        files = CheckpointDir(run).open(step).manifest.files
        return {file.name: entries[file.name]["size"] if file.name in entries else 0 for file in files}

    def keep(self, step: int) -> None:
        self.store.put(checkpoint_name(step, KEEP), b"")

    def commit(
        self, run: Path, step: int, newest: bool, confirm: Callable[[], None], moved: Callable[[], None]
    ) -> None:
        """Make a checkpoint of this local run count, once its rank files are up. `confirm` may raise to prevent it.

        Only the `newest` takes the run's other files along. An earlier one may come from a node with a stale history.
        """
        checkpoint = CheckpointDir(run).open(step)
        wanted, present = (
            {file.name for file in checkpoint.manifest.files},
            set(self.store.files(checkpoint_name(step))),
        )
        if missing := wanted - present:
            raise UserError(f"{self.store.name_of(checkpoint_name(step, min(missing)))} has not arrived.")
        confirm()
        for name in present - wanted - {MANIFEST}:  # Left by a job of more ranks.
            self.store.delete(checkpoint_name(step, name))
        for name in (*DESCRIPTION, *RECORDS) if newest else ():
            if (run / name).is_file():
                self.store.upload(run / name, name, moved)
            elif name in (*TOKENIZER_FILES[1:], SOURCE_FILES):
                self.store.delete(name)
        if (checkpoint.folder / KEEP).exists():
            self.keep(step)
        confirm()
        self.store.upload(checkpoint.folder / MANIFEST, checkpoint_name(step, MANIFEST), moved)

    def keep_last(self, count: int, run: Path) -> None:
        """Delete all but the newest `count`, the best and those marked KEEP, and what unfinished uploads have left."""
        newest = self.newest_manifest()
        if newest is None:
            return
        folders, spare = self._folders(), count
        for step in reversed(folders):
            if spare and step <= newest.progress.step and self.store.has(checkpoint_name(step, MANIFEST)):
                spare -= 1
            elif step != newest.progress.best_step and not self.store.has(checkpoint_name(step, KEEP)):
                self._remove(step, committed_too=not spare, marked=(CheckpointDir(run).path(step) / KEEP).exists())

    def set_aside(self, step: int) -> None:
        """Rename a damaged checkpoint's manifest. Its files stay, until the run writes that step again."""
        if (text := self.store.get(checkpoint_name(step, MANIFEST))) is not None:
            self.store.put(checkpoint_name(step, f"{_DAMAGED}{time.time_ns()}"), text)
            self.store.delete(checkpoint_name(step, MANIFEST))

    def _remove(self, step: int, committed_too: bool, marked: bool) -> None:
        files = self.store.files(checkpoint_name(step))
        if MANIFEST in files and marked:  # A user has marked the local one since.
            self.keep(step)
        elif (committed_too or MANIFEST not in files) and not any(name.startswith((_DAMAGED, KEEP)) for name in files):
            self.store.delete(checkpoint_name(step, MANIFEST))
            self.store.delete_folder(checkpoint_name(step))

    def _folders(self) -> list[int]:
        return steps_among(self.store.entries(CHECKPOINTS))


class FetchedCheckpoint(Checkpoint):
    """A checkpoint in a store. Each file is downloaded when it is first read, so a node gets only what it needs."""

    def __init__(self, store: ObjectStore, name: str, folder: Path, nearby: Path | None = None) -> None:
        """`name` is its folder in the store. Files in `nearby` that have the right hash need no download."""
        self.store, self.name, self.nearby = store, name, nearby
        self._hashes: dict[str, str] = {}
        super().__init__(folder, upgraded_manifest)
        self._hashes = {file.name: file.sha256 for file in self.manifest.files}

    @contextmanager
    def _reading(self, file: str) -> Iterator[Path]:
        fetch_once(self.folder / file, partial(self._fill, file))
        with super()._reading(file) as path:
            yield path

    def _fill(self, file: str, to: Path) -> bool:
        name, wanted = f"{self.name}/{file}".lstrip("/"), self._hashes.get(file)
        if wanted and self.nearby:
            with suppress(OSError):
                if file_hash(self.nearby / file) == wanted:
                    os.link(self.nearby / file, to)
                    return True
        for _ in range(2):  # It may have been spoilt on its way.
            if not self.store.download(name, to):
                if self.store.has(f"{self.name}/{MANIFEST}".lstrip("/")):
                    raise UserError(f"{self.store.name_of(name)} is missing.")
                raise CheckpointGone(
                    f"{self.store.name_of(self.name)} is gone: a run that is still going deletes its older "
                    "checkpoints. Try again, or name one that checkpoint.keep_every keeps."
                )
            if wanted is None or file_hash(to) == wanted:
                return True
        raise UserError(f"{self.store.name_of(name)} is damaged: its hash is not the one recorded.")


class FetchedDir(CheckpointDir):
    """The checkpoints of these steps in a store, to be read through a local folder."""

    def __init__(self, store: ObjectStore, steps: list[int], folder: Path, nearby: Path | None = None) -> None:
        """`nearby` is a run folder that may have some of the same files."""
        super().__init__(folder)
        self.store, self._steps, self.nearby = store, steps, nearby
        self.name = store.name_of(CHECKPOINTS)

    def steps(self) -> list[int]:
        return self._steps

    def open(self, step: int) -> Checkpoint:
        nearby = CheckpointDir(self.nearby).path(step) if self.nearby else None
        return FetchedCheckpoint(self.store, checkpoint_name(step), self.path(step), nearby)

    def move(self, step: int, run: Path) -> None:
        """Make a checkpoint whose files have all been downloaded one of this run folder's own."""
        for hidden in self.path(step).glob(".*"):
            hidden.unlink()
        CheckpointDir(run).folder.mkdir(exist_ok=True)
        arrived = shutil.move(self.path(step), CheckpointDir(run).path(step, ".partial"))  # It may be another disk.
        Path(arrived).rename(CheckpointDir(run).path(step))
