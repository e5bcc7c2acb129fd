"""Saving: each rank copies its pieces to host memory and writes them from a thread; then rank 0 commits."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import torch

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import CheckpointManifest, RankFile, ShardedStateDict, TrainState, write_rank_file
from maskwork.errors import RunFailed
from maskwork.monitoring.monitor import Monitor
from maskwork.training.state import own_pieces
from maskwork.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pending:
    progress: TrainState
    started: float
    file: Future[RankFile]


class CheckpointManager:
    """All ranks call the same methods at the same steps. The thread runs no collective."""

    def __init__(self, trainer: Trainer, monitor: Monitor, saved_step: int | None) -> None:
        self.trainer, self.monitor, self.saved_step = trainer, monitor, saved_step
        self.config, self.world = trainer.config, trainer.world
        self.directory = CheckpointDir(trainer.config.out)
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.pending = list[_Pending]()
        self.staging: ShardedStateDict = {}
        self.problem = ""

    def save(self) -> None:
        with self.trainer.clock.phase("checkpoint"):
            self.poll(block=True)
            if self.trainer.progress.step == self.saved_step:
                return
            progress = self.trainer.progress.model_copy()
            started = time.monotonic()
            pieces = own_pieces(self.trainer)
            if self.config.checkpoint.background or self.world.device.type != "cpu":
                pieces = self._on_host(pieces)
            folder = self.directory.path(progress.step, ".partial")
            self.pending.append(
                _Pending(progress, started, self.thread.submit(write_rank_file, folder, self.world.rank, pieces))
            )
            self.poll(block=not self.config.checkpoint.background)

    def poll(self, block: bool = False) -> None:
        """Commit the save under way, if every rank has written its file."""
        if not self.pending:
            return
        with self.trainer.clock.phase("checkpoint"):
            file = self.pending[0].file
            wait([file], None if block else 0)
            if not self.world.sum(np.array([float(not file.done())]))[0]:
                self._conclude(self.pending.pop())

    def save_last(self) -> None:
        self.save()
        self.poll(block=True)
        self.thread.shutdown()
        if self.saved_step != self.trainer.progress.step:
            kept = (
                "There is no checkpoint."
                if self.saved_step is None
                else f"The run can resume from step {self.saved_step}."
            )
            raise RunFailed(f"The last checkpoint could not be written: {self.problem}. {kept}")

    def _on_host(self, pieces: ShardedStateDict) -> ShardedStateDict:
        """Into buffers that are kept, because getting fresh memory costs more than the copy."""
        pinned = self.world.device.type == "cuda"
        self.staging = self.staging or {
            key: torch.empty(values.shape, dtype=values.dtype, pin_memory=pinned) for key, values in pieces.items()
        }
        for key, values in pieces.items():
            self.staging[key].copy_(values, non_blocking=True)
        if pinned:
            torch.cuda.synchronize()
        return self.staging

    def _conclude(self, pending: _Pending) -> None:
        error = pending.file.exception()
        collective, step = self.world.collective, pending.progress.step
        outcomes = collective.gather(f"rank {collective.rank}: {error}" if error else pending.file.result())
        self.problem = collective.run_on_rank0(lambda: self._commit(pending.progress, outcomes))
        if self.problem:
            self.monitor.save_failed()
            logger.warning("CHECKPOINT FAILED at step %d (%s). The earlier ones are whole.", step, self.problem)
        else:
            self.saved_step = step
            self.monitor.saved(step, time.monotonic() - pending.started)

    def _commit(self, progress: TrainState, outcomes: list[RankFile | str]) -> str:
        files = [outcome for outcome in outcomes if isinstance(outcome, RankFile)]
        try:
            if len(files) < len(outcomes):
                raise OSError(next(outcome for outcome in outcomes if isinstance(outcome, str)))
            self.monitor.sync()
            config = self.config.model_dump(mode="json")
            fingerprints = self.trainer.job.loaders.fingerprints
            self.directory.commit(
                CheckpointManifest(
                    saved_at=time.time(), config=config, fingerprints=fingerprints, progress=progress, files=files
                )
            )
        except OSError as error:
            self.directory.delete_stale(".partial")
            return str(error)
        self.directory.keep_last(self.config.checkpoint.keep, progress.best_step)
        self.thread.submit(self.directory.delete_stale, ".old")
        return ""
