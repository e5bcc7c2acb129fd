"""A run's checkpoints: which are intact, which is newest, and which may go."""

import logging
import shutil
import time
from collections.abc import Container
from contextlib import suppress
from functools import partial
from pathlib import Path

from maskwork.checkpoint.format import Checkpoint, CheckpointGone, CheckpointManifest, manifest_text
from maskwork.distributed.collective import Collective, ReportedElsewhere
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.manifest import NewerFormat
from maskwork.io.storage import StorageError
from maskwork.runs.layout import CHECKPOINTS, KEEP, MANIFEST, SAVED, step_name
from maskwork.runs.run import Run
from maskwork.runs.upgrade import upgraded_manifest

logger = logging.getLogger(__name__)


class NoneIntact(UserError):
    """There are checkpoints, and each is damaged."""

    def __init__(self, folder: str, problems: str) -> None:
        super().__init__(f"No checkpoint in {folder} is intact. {problems} Restore one, or start a new run.")
        self.problems = problems


class _NoneIntactElsewhere(NoneIntact, ReportedElsewhere):
    """The same on the ranks that do not report it."""


def open_checkpoint(folder: Path) -> Checkpoint:
    """A checkpoint of any format."""
    return Checkpoint(folder, upgraded_manifest)


def verified(checkpoint: Checkpoint, collective: Collective) -> Checkpoint:
    """The same, once the ranks have checked its hashes between them."""
    collective.run_on_all(lambda: checkpoint.verify(collective.rank, collective.size))
    return checkpoint


class CheckpointDir:
    """The `checkpoints` folder of a run.

    A checkpoint is written as `step-N.partial`, and counts once it has been renamed to `step-N`. Before it is deleted
    it is renamed to `step-N.old`. So a crash at any moment leaves no half of a checkpoint under a name that counts.
    """

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / CHECKPOINTS
        self.name = str(self.folder)

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"{step_name(step)}{suffix}"

    def open(self, step: int) -> Checkpoint:
        return open_checkpoint(self.path(step))

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, oldest first."""
        return Run(self.folder.parent).steps()

    def commit(self, manifest: CheckpointManifest, keep: bool = False) -> None:
        """Make a checkpoint count, once every rank has written its file."""
        write_atomically(self.path(manifest.progress.step, ".partial") / MANIFEST, manifest_text(manifest))
        self.commit_part(manifest.progress.step, keep)
        self.note_saved()

    def note_saved(self) -> None:
        with suppress(OSError):
            (self.folder.parent / SAVED).touch()

    def commit_part(self, step: int, keep: bool) -> None:
        """The same on a node that does not see rank 0's folder, and so has its own ranks' files and no manifest."""
        written = self.path(step, ".partial")
        if keep:
            (written / KEEP).touch()
        make_durable(written)
        written.rename(self.path(step))
        make_durable(self.folder)

    def keep_last(self, count: int, spared: Container[int | None]) -> None:
        """Mark all but the newest `count` and the `spared` as old. It renames; `delete_stale` does the slow part."""
        for step in self.steps()[:-count]:
            if step not in spared and not (self.path(step) / KEEP).exists():
                try:
                    self.path(step).rename(self.path(step, ".old"))
                except OSError as error:
                    logger.warning("Cannot remove the old checkpoint %s: %s.", self.path(step), error.strerror)

    def set_aside_after(self, step: int, suffix: str | None = None) -> None:
        """Rename the checkpoints beyond the one that a run resumes from, so that it can write those again."""
        for later in self.steps():
            if later > step:
                self.path(later).rename(self.path(later, suffix or f".damaged-{time.time_ns()}"))

    def delete_stale(self, *suffixes: str) -> None:
        """Delete the folders that end in these suffixes, such as ".old"."""
        for suffix in suffixes:
            for path in self.folder.glob(f"step-*{suffix}"):
                shutil.rmtree(path, ignore_errors=True)

    def verified(self, step: int, collective: Collective) -> Checkpoint:
        return verified(collective.run_on_all(lambda: self.open(step)), collective)

    def newest_unverified(self, complete: bool = False) -> Checkpoint | None:
        """The newest whose manifest can be read. With `complete`, one node's part of a checkpoint does not count."""
        for step in reversed(self.steps()):
            try:
                checkpoint = self.open(step)
            except (NewerFormat, StorageError):
                raise
            except UserError:
                continue
            if not complete or all((checkpoint.folder / file.name).exists() for file in checkpoint.manifest.files):
                return checkpoint
        return None

    def newest(self, collective: Collective | None = None) -> Checkpoint | None:
        """The newest checkpoint whose hashes hold, or None if there is none at all. The ranks share the hashing."""
        collective = collective or Collective()
        damaged: dict[int, str] = {}
        for step in reversed(collective.run_on_rank0(self.steps)):
            own = collective.run_on_all(partial(self._problem, step, collective))
            if not collective.any(own is not None):
                for problem in damaged.values() if collective.rank == 0 else ():
                    logger.warning("DAMAGED CHECKPOINT: %s Using that of step %d instead.", problem, step)
                return self.open(step)
            damaged[step] = str(collective.first_given(own))
        if damaged:
            raise (_NoneIntactElsewhere if collective.rank else NoneIntact)(self.name, " ".join(damaged.values()))
        return None

    def _problem(self, step: int, collective: Collective) -> str | None:
        """What is wrong with this rank's share of a checkpoint's files, if anything."""
        try:
            self.open(step).verify(collective.rank, collective.size)
        except (NewerFormat, CheckpointGone, StorageError):
            raise
        except UserError as error:
            if isinstance(error.__cause__, PermissionError):
                raise  # It may well be intact.
            return str(error)
        return None
