"""A run's checkpoints: which are whole, which is newest, and which may go."""

import logging
import re
import shutil
import time
from functools import partial
from pathlib import Path

from maskwork.checkpoint.format import MANIFEST, Checkpoint, CheckpointManifest, seal
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.manifest import NewerFormat

logger = logging.getLogger(__name__)


class CheckpointDir:
    """A checkpoint is written under another name, and counts once it has been renamed."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"step-{step:08d}{suffix}"

    def steps(self) -> list[int]:
        names = (entry.name for entry in self.folder.glob("step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name))

    def commit(self, manifest: CheckpointManifest) -> None:
        written = self.path(manifest.progress.step, ".partial")
        write_atomically(written / MANIFEST, seal(manifest))
        make_durable(written)
        written.rename(self.path(manifest.progress.step))
        make_durable(self.folder)

    def keep_last(self, keep: int, best: int | None) -> None:
        """Only renames; `delete_stale` does the slow part."""
        for step in self.steps()[:-keep]:
            if step != best:
                self.path(step).rename(self.path(step, ".old"))

    def delete_stale(self, *suffixes: str) -> None:
        for suffix in suffixes:
            for path in self.folder.glob(f"step-*{suffix}"):
                shutil.rmtree(path, ignore_errors=True)

    def newest(self, collective: Collective | None = None, set_aside: bool = False) -> Checkpoint | None:
        """The newest one whose hashes hold. The team shares the checking."""
        collective = collective or Collective()
        damaged: dict[int, str] = {}
        for step in reversed(collective.run_on_rank0(self.steps)):
            problems = [
                problem for problem in collective.all_gather_result(partial(self._problem, step, collective)) if problem
            ]
            if not problems:
                collective.run_on_rank0(partial(self._report, damaged, step, set_aside))
                return Checkpoint(self.path(step))
            damaged[step] = problems[0]
        if damaged:
            collective.run_on_rank0(partial(self._refuse, damaged))
        return None

    def _problem(self, step: int, collective: Collective) -> str | None:
        try:
            Checkpoint(self.path(step)).verify(collective.rank, collective.size)
        except NewerFormat:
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
