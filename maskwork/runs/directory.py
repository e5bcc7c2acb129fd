"""A run's checkpoints: which are whole, which is newest, and which may go."""

import logging
import os
import re
import shutil
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from maskwork.checkpoint.format import MANIFEST, Checkpoint, CheckpointGone, CheckpointManifest, manifest_text
from maskwork.distributed.collective import Collective, ReportedElsewhere
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.manifest import NewerFormat
from maskwork.io.storage import StorageError

logger = logging.getLogger(__name__)

KEEP = "KEEP"
"""A checkpoint with this file in its folder is never removed, whatever the settings of a later start."""
SAVED = ".saved"
"""A run folder has this file once it has had a checkpoint. It lies outside `checkpoints`, which may be another disk."""


class NoneWhole(UserError):
    """There are checkpoints, and each is damaged."""

    def __init__(self, folder: str, problems: str) -> None:
        super().__init__(f"No checkpoint in {folder} is whole. {problems} Restore one, or start a new run.")
        self.problems = problems


class _NoneWholeElsewhere(NoneWhole, ReportedElsewhere):
    """The same on the ranks that do not report it."""


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps of those names that are a checkpoint's, in order."""
    matches = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


class CheckpointDir:
    """The `checkpoints` folder of a run.

    A checkpoint is written as `step-N.partial`, and counts once it has been renamed to `step-N`. Before it is deleted
    it is renamed to `step-N.old`. So a crash at any moment leaves no half of a checkpoint under a name that counts.
    """

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.name = str(self.folder)

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"{step_name(step)}{suffix}"

    def open(self, step: int) -> Checkpoint:
        return Checkpoint(self.path(step))

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, oldest first."""
        try:
            entries = list(self.folder.iterdir()) if os.path.lexists(self.folder) else []
        except OSError as error:
            # Such as a link to a disk that is not mounted. That must not pass for a run without checkpoints.
            problem = f"It is a link to {self.folder.readlink()}. " if self.folder.is_symlink() else ""
            raise UserError(f"Cannot read {self.folder}: {error.strerror}. {problem}Restore that folder.") from error
        return steps_among(entry.name for entry in entries)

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
            raise (_NoneWholeElsewhere if collective.rank else NoneWhole)(self.name, " ".join(damaged.values()))
        return None

    def _problem(self, step: int, collective: Collective) -> str | None:
        """What is wrong with this rank's share of a checkpoint's files, if anything."""
        try:
            self.open(step).verify(collective.rank, collective.size)
        except (NewerFormat, CheckpointGone, StorageError):
            raise
        except UserError as error:
            if isinstance(error.__cause__, PermissionError):
                raise  # It may well be whole.
            return str(error)
        return None
