"""Saving checkpoints: each rank copies its tensors to the host and writes them from a thread; then rank 0 commits."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import torch

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import (
    CheckpointManifest,
    Contents,
    PlaceRecord,
    ShardedStateDict,
    TrainState,
    write_rank_file,
)
from maskwork.distributed.context import DistContext
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.errors import RunFailed
from maskwork.model_parallel.param_spec import Box
from maskwork.monitoring.monitor import Monitor
from maskwork.training.job import Job
from maskwork.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """What a rank hands over to be saved: views of its tensors, and what the manifest says of the data."""

    tensors: ShardedStateDict
    fingerprints: list[str]
    places: dict[str, PlaceRecord]
    shards: dict[str, Box]
    """As `write_rank_file` takes them."""


@dataclass(frozen=True)
class _PendingSave:
    """A checkpoint whose files are being written."""

    state: TrainState
    snapshot: Snapshot
    live_state: TrainState
    """The trainer's own counters, which move on meanwhile."""
    started: float
    file: Future[Contents]


class CheckpointManager:
    """Saves a run's checkpoints, and removes old ones. `Trainer.load_state_dict` loads them.

    All ranks call the same methods at the same steps. The writing thread runs no collective.
    """

    def __init__(self, job: Job, world: DistContext, clock: PhaseClock, monitor: Monitor, folder: RunFolder) -> None:
        self.job, self.world, self.clock, self.monitor = job, world, clock, monitor
        self.settings = job.config.checkpoint
        self.directory = CheckpointDir(job.config.out)
        self._digests = folder.digests
        self._saved = folder.checkpoint.manifest.progress if folder.checkpoint and not folder.parent else None
        """The counters in the newest committed checkpoint."""
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: _PendingSave | None = None
        self._staging: ShardedStateDict = {}
        self._problem = ""

    @property
    def saved_step(self) -> int | None:
        return self._saved.step if self._saved else None

    def is_due(self, step: int) -> bool:
        return bool(self.settings.every and step % self.settings.every == 0) or self._is_kept(step)

    def _is_kept(self, step: int) -> bool:
        return bool(self.settings.keep_every and step and step % self.settings.keep_every == 0)

    def save(self, state: TrainState, snapshot: Callable[[], Snapshot]) -> None:
        """Start to save this step, once the save before it is done."""
        with self.clock.phase("checkpoint"):
            self.poll(block=True)
            if state.step == self.saved_step:
                return
            started = time.monotonic()
            taken = snapshot()
            tensors = taken.tensors
            if self.settings.background or self.world.device.type != "cpu":
                tensors = self._copy_to_host(tensors)
            folder = self.directory.path(state.step, ".partial")
            file = self._thread.submit(write_rank_file, folder, self.world.rank, tensors, taken.shards)
            self._pending = _PendingSave(state.model_copy(), taken._replace(tensors={}), state, started, file)
            self.poll(block=not self.settings.background)

    def poll(self, block: bool = False) -> None:
        """Commit the save under way, if every rank has written its file."""
        pending = self._pending
        if pending is None:
            return
        with self.clock.phase("checkpoint"):
            wait([pending.file], None if block else 0)
            if not self.world.sum({"writing": not pending.file.done()})["writing"].any():
                self._pending = None
                self._conclude(pending)

    def save_last(self, state: TrainState, snapshot: Callable[[], Snapshot]) -> None:
        """Save and wait. An earlier save may fail with a warning, but this one must succeed."""
        self.save(state, snapshot)
        self.poll(block=True)
        self._thread.shutdown()
        if self.saved_step != state.step:
            kept = f"The run can resume from step {self.saved_step}."
            if self.saved_step is None:
                kept = "There is no checkpoint."
            raise RunFailed(f"The last checkpoint could not be written: {self._problem}. {kept}")

    def _copy_to_host(self, tensors: ShardedStateDict) -> ShardedStateDict:
        """The buffers are kept for the next save, because getting fresh memory costs more than the copy."""
        on_gpu = self.world.device.type == "cuda"
        # A new phase may have other lanes.
        self._staging = {key: buffer for key, buffer in self._staging.items() if key in tensors} | {
            key: torch.empty(values.shape, dtype=values.dtype, pin_memory=on_gpu)
            for key, values in tensors.items()
            if key not in self._staging
        }
        for key, values in tensors.items():
            self._staging[key].copy_(values, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()
        return self._staging

    def _conclude(self, pending: _PendingSave) -> None:
        collective, step = self.world.collective, pending.state.step
        error = pending.file.exception()
        own = Contents(problem=f"rank {collective.rank}: {error}") if error else pending.file.result()
        contents = collective.reduce(own, Contents.joined)
        self._problem = collective.run_on_rank0(lambda: self._commit(pending, contents or own))
        if self._problem:
            self.monitor.save_failed()
            logger.warning("CHECKPOINT FAILED at step %d (%s). The earlier ones are whole.", step, self._problem)
            if pending.live_state.best_step == step:
                # The best is the best that was saved, or later checkpoints would prune that one for nothing.
                saved = self._saved or TrainState()
                pending.live_state.best_step, pending.live_state.best_scores = saved.best_step, saved.best_scores
        else:
            self._saved = pending.state
            self.monitor.saved(step, time.monotonic() - pending.started)

    def _commit(self, pending: _PendingSave, contents: Contents) -> str:
        """On rank 0: write the manifest and remove old checkpoints. Returns what went wrong, if anything."""
        state = pending.state
        try:
            if contents.problem:
                raise OSError(contents.problem)
            self.monitor.sync()
            manifest = CheckpointManifest(
                saved_at=time.time(),
                config=self.job.config.model_dump(mode="json"),
                fingerprints=pending.snapshot.fingerprints,
                places=pending.snapshot.places,
                digests=self._digests,
                progress=state,
                files=contents.files,
                index=contents.index,
            )
            self.directory.commit(manifest, keep=self._is_kept(state.step))
        except OSError as error:
            self.directory.delete_stale(".partial")
            return str(error)
        self.directory.keep_last(self.settings.keep, state.best_step)
        self._thread.submit(self.directory.delete_stale, ".old")
        return ""
