"""A run's checkpoints: which are whole, which is newest, and which may go."""

import logging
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
        matches = (re.fullmatch(r"step-(\d+)", entry.name) for entry in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def commit(self, manifest: CheckpointManifest) -> None:
        """Make a checkpoint count, once every rank has written its file."""
        written = self.path(manifest.progress.step, ".partial")
        write_atomically(written / MANIFEST, manifest_text(manifest))
        make_durable(written)
        written.rename(self.path(manifest.progress.step))
        make_durable(self.folder)

    def keep_last(self, count: int, best: int | None) -> None:
        """Mark all but the newest `count` and the best as old. This only renames; `delete_stale` does the slow part."""
        for step in self.steps()[:-count]:
            if step != best:
                self.path(step).rename(self.path(step, ".old"))

    def delete_stale(self, *suffixes: str) -> None:
        """Delete the folders that end in these suffixes, such as ".old"."""
        for suffix in suffixes:
            for path in self.folder.glob(f"step-*{suffix}"):
                shutil.rmtree(path, ignore_errors=True)

    def newest(self, collective: Collective | None = None, set_aside: bool = False) -> Checkpoint | None:
        """The newest checkpoint whose hashes hold, or None if there is none at all. The ranks share the hashing.

        With `set_aside`, newer ones that are damaged are renamed, so that the run can write those steps again.
        """
        collective = collective or Collective()
        damaged: dict[int, str] = {}
        for step in reversed(collective.run_on_rank0(self.steps)):
            problems = collective.all_gather_result(partial(self._problem, step, collective))
            if not any(problems):
                collective.run_on_rank0(partial(self._report, damaged, step, set_aside))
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
            return str(error)
        return None

    def _report(self, damaged: dict[int, str], used: int, set_aside: bool) -> None:
        for step, problem in damaged.items():
            logger.warning("DAMAGED CHECKPOINT: %s Using that of step %d instead.", problem, used)
            if set_aside:
                self.path(step).rename(self.path(step, f".damaged-{time.time_ns()}"))

    def _refuse(self, damaged: dict[int, str]) -> None:
        raise UserError(
            f"No checkpoint in {self.folder} is whole. {' '.join(damaged.values())} Restore one, or start a new run."
        )
