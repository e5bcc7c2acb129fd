"""A run's checkpoints: which are whole, which is newest, and which may go."""

import logging
import os
import re
import shutil
import time
from functools import partial
from pathlib import Path

from maskwork.checkpoint.format import MANIFEST, Checkpoint, CheckpointGone, CheckpointManifest, manifest_text
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.manifest import NewerFormat

logger = logging.getLogger(__name__)

KEEP = "KEEP"
"""A checkpoint with this file in its folder is never removed, whatever the settings of a later start."""


class CheckpointDir:
    """The `checkpoints` folder of a run.

    A checkpoint is written as `step-N.partial`, and counts once it has been renamed to `step-N`. Before it is deleted
    it is renamed to `step-N.old`. So a crash at any moment leaves no half of a checkpoint under a name that counts.
    """

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"step-{step:08d}{suffix}"

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, oldest first."""
        try:
            entries = list(self.folder.iterdir()) if os.path.lexists(self.folder) else []
        except OSError as error:
            # Such as a link to a disk that is not mounted. That must not pass for a run without checkpoints.
            problem = f"It is a link to {self.folder.readlink()}. " if self.folder.is_symlink() else ""
            raise UserError(f"Cannot read {self.folder}: {error.strerror}. {problem}Restore that folder.") from error
        matches = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", entry.name) for entry in entries)
        return sorted(int(match[1]) for match in matches if match)

    def commit(self, manifest: CheckpointManifest, keep: bool = False) -> None:
        """Make a checkpoint count, once every rank has written its file."""
        written = self.path(manifest.progress.step, ".partial")
        if keep:
            (written / KEEP).touch()
        write_atomically(written / MANIFEST, manifest_text(manifest))
        make_durable(written)
        written.rename(self.path(manifest.progress.step))
        make_durable(self.folder)

    def keep_last(self, count: int, best: int | None) -> None:
        """Mark all but the newest `count` and the best as old. This only renames; `delete_stale` does the slow part."""
        for step in self.steps()[:-count]:
            if step != best and not (self.path(step) / KEEP).exists():
                try:
                    self.path(step).rename(self.path(step, ".old"))
                except OSError as error:
                    logger.warning("Cannot remove the old checkpoint %s: %s.", self.path(step), error.strerror)

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints beyond the one that a run resumes from, so that it can write those again."""
        for later in self.steps():
            if later > step:
                self.path(later).rename(self.path(later, f".damaged-{time.time_ns()}"))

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
            problems = collective.all_gather_result(partial(self._problem, step, collective))
            if not any(problems):
                for problem in damaged.values() if collective.rank == 0 else ():
                    logger.warning("DAMAGED CHECKPOINT: %s Using that of step %d instead.", problem, step)
                return Checkpoint(self.path(step))
            damaged[step] = next(problem for problem in problems if problem)
        if damaged:
            collective.run_on_rank0(partial(self._refuse, damaged))
        return None

    def _problem(self, step: int, collective: Collective) -> str | None:
        """What is wrong with this rank's share of a checkpoint's files, if anything."""
        try:
            Checkpoint(self.path(step)).verify(collective.rank, collective.size)
        except (NewerFormat, CheckpointGone):
            raise
        except UserError as error:
            if isinstance(error.__cause__, PermissionError):
                raise  # It may well be whole.
            return str(error)
        return None

    def _refuse(self, damaged: dict[int, str]) -> None:
        raise UserError(
            f"No checkpoint in {self.folder} is whole. {' '.join(damaged.values())} Restore one, or start a new run."
        )
