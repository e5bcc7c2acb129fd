"""Saving checkpoints: each rank copies its tensors to the host and writes them from a thread; then rank 0 commits."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from maskwork.checkpoint.format import (
    CheckpointManifest,
    Contents,
    PlaceRecord,
    ShardedStateDict,
    TrainState,
    write_rank_file,
)
from maskwork.distributed.context import DistContext
from maskwork.distributed.section_clock import SectionClock
from maskwork.distributed.stopping import STOP_FILE
from maskwork.errors import RunFailed, Unavailable
from maskwork.model_parallel.param_spec import Box
from maskwork.monitoring.monitor import Monitor
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.run_folder import RunFolder
from maskwork.training.job import Job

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

    def __init__(self, job: Job, world: DistContext, clock: SectionClock, monitor: Monitor, folder: RunFolder) -> None:
        self.job, self.world, self.clock, self.monitor = job, world, clock, monitor
        self.settings = job.config.checkpoint
        self.directory = CheckpointDir(job.config.out)
        self._digests, self._disk = folder.digests, folder.disk
        self._uploader = folder.remote.uploader if folder.remote else None
        if self._uploader:
            monitor.metrics.uploads = self._uploader.state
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
        with self.clock.section("checkpoint"):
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
        """Commit the save under way, if every rank has written its file. Uploads move on, and are never waited for."""
        if pending := self._pending:
            with self.clock.section("checkpoint"):
                wait([pending.file], None if block else 0)
                if not self.world.sum({"writing": not pending.file.done()})["writing"].any():
                    self._pending = None
                    self._conclude(pending)
        if self._uploader and self._uploader.waiting_steps:
            with self.clock.section("checkpoint"):
                self._uploader.poll()

    def finish(self) -> None:
        """Before the job ends: wait for the save under way, and for the store."""
        self.poll(block=True)
        if self._uploader:
            with self.clock.section("checkpoint"):
                self._uploader.finish(self.clock.beat)
                self.world.collective.run_on_all(self._remove_old)
        self._thread.shutdown()

    def save_last(self, state: TrainState, snapshot: Callable[[], Snapshot]) -> None:
        """Save and wait. An earlier save or upload may fail with a warning, but this one must succeed."""
        self.save(state, snapshot)
        self.finish()
        if self.saved_step != state.step:
            kept = f"The run can resume from step {self.saved_step}."
            if self.saved_step is None:
                kept = "There is no checkpoint."
            raise RunFailed(f"The last checkpoint could not be written: {self._problem}. {kept}")
        if (uploader := self._uploader) and (uploader.waiting_steps or uploader.stored_step != state.step):
            missing = " and ".join(f"step {step}" for step in sorted(uploader.waiting_steps or {state.step}))
            newest = "no checkpoint" if uploader.stored_step is None else f"step {uploader.stored_step}"
            where = f"{self.job.config.out}{'' if self._disk.shared else ' on every node'}"
            message = (
                f"The last upload failed. {uploader.problem} {uploader.url} is known to have {newest}, but NOT "
                f"{missing}. Keep the folder {where}, and start the same command again to finish the upload."
            )
            # A restart would finish the upload, but would also go on with a run that somebody wants to stay stopped.
            config = self.job.config
            stays = state.step < config.train.steps and (
                state.step == config.train.stop_at or (config.out / STOP_FILE).exists()
            )
            if not self.world.collective.any(stays or not uploader.outage):
                self.world.collective.raise_on_all(Unavailable(message))
            raise RunFailed(message)
        if uploader:
            logger.info("%s has step %d.", uploader.url, state.step)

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
        if not self._problem:
            self._saved = pending.state
            if self._uploader:
                self._uploader.add(step, own.files, self._is_kept(step), pending.state.best_step)
        collective.run_on_all(lambda: self._tidy(step))  # No rank may begin the next save meanwhile.
        if self._problem:
            self.monitor.save_failed()
            logger.warning("CHECKPOINT FAILED at step %d (%s). The earlier ones are whole.", step, self._problem)
            if pending.live_state.best_step == step:
                # The best is the best that was saved, or later checkpoints would prune that one for nothing.
                saved = self._saved or TrainState()
                pending.live_state.best_step, pending.live_state.best_scores = saved.best_step, saved.best_scores
        else:
            self.monitor.saved(step, time.monotonic() - pending.started)

    def _commit(self, pending: _PendingSave, contents: Contents) -> str:
        """On rank 0: write the manifest. Returns what went wrong, if anything."""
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
            return str(error)
        return ""

    def _tidy(self, step: int) -> None:
        """After rank 0 has committed this step, or has failed to."""
        if self._disk.leads and self._problem:
            self.directory.delete_stale(".partial")
        elif self._disk.leads:
            if self.world.rank:
                with suppress(OSError):  # The upload then reports the files as missing.
                    self.directory.commit_part(step, self._is_kept(step))
            self._remove_old()

    def _remove_old(self) -> None:
        if self._disk.leads and self._saved:
            waiting = self._uploader.waiting_steps if self._uploader else set()
            self.directory.keep_last(self.settings.keep, {self._saved.best_step, *waiting})
            self._thread.submit(self.directory.delete_stale, ".old")
