"""Saving checkpoints: each rank copies its tensors to the host and writes them from a thread; then the run commits."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import torch

from maskwork.checkpoint.format import Contents, PositionRecord, ShardedStateDict, TrainState, write_rank_file
from maskwork.config import Config
from maskwork.distributed.context import DistContext
from maskwork.distributed.section_clock import SectionClock
from maskwork.errors import RunFailed
from maskwork.model_parallel.param_spec import Box
from maskwork.monitoring.monitor import Monitor
from maskwork.runs.writer import RunWriter

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """What a rank hands over to be saved: views of its tensors, and what the manifest says of the data."""

    tensors: ShardedStateDict
    fingerprints: list[str]
    places: dict[str, PositionRecord]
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
    """Saves the trainer's state while training continues. `Trainer.load_state_dict` loads them.

    All ranks call the same methods at the same steps. The writing thread runs no collective.
    """

    def __init__(
        self, config: Config, world: DistContext, clock: SectionClock, monitor: Monitor, writer: RunWriter
    ) -> None:
        self.world, self.clock, self.monitor, self.writer = world, clock, monitor, writer
        self.settings = config.checkpoint
        monitor.watch_uploads(writer.uploads)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: _PendingSave | None = None
        self._staging: ShardedStateDict = {}
        self._problem = ""
        self._begun_at = time.monotonic()
        """When the last save began; before the first, when the job's training did."""
        self.interval_is_over = False
        """Whether the step under way must be saved. The trainer sets it, from the `interval_ends` of all ranks."""

    @property
    def saved_step(self) -> int | None:
        return self.writer.saved.step if self.writer.saved else None

    def interval_ends(self, step_seconds: float) -> bool:
        """Whether `checkpoint.interval` would be over after a step of this length. Only rank 0's clock counts.

        While a save is being written the answer is no, so a slow disk makes saves rarer, and holds up no step.
        """
        interval = self.settings.interval
        if not interval or self._pending or self.world.rank:
            return False
        return time.monotonic() + step_seconds - self._begun_at >= interval

    def is_due(self, step: int) -> bool:
        every = self.settings.every
        return self.interval_is_over or bool(every and step % every == 0) or self.writer.keeps_forever(step)

    def save(self, state: TrainState, snapshot: Callable[[], Snapshot]) -> None:
        """Start to save this step, once the save before it is done."""
        with self.clock.section("checkpoint"):
            self.poll(block=True)
            if state.step == self.saved_step:
                return
            self._begun_at = started = time.monotonic()
            try:
                taken = snapshot()
            except RunFailed as error:  # All ranks refuse this state. The last good checkpoint still goes to the store.
                self.finish()
                raise RunFailed(f"{error} {self._what_is_kept()}") from None
            tensors = taken.tensors
            if self.settings.background or self.world.device.type != "cpu":
                tensors = self._copy_to_host(tensors)
            folder = self.writer.folder_for(state.step)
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
        if self.writer.is_uploading:
            with self.clock.section("checkpoint"):
                self.writer.poll_uploads()

    def finish(self) -> None:
        """Before the job ends: wait for the save under way, and for the store."""
        self.poll(block=True)
        with self.clock.section("checkpoint"):
            self.writer.flush(self.clock.beat)
        self._thread.shutdown()

    def save_last(self, state: TrainState, snapshot: Callable[[], Snapshot]) -> None:
        """Save and wait. An earlier save or upload may fail with a warning, but this one must succeed."""
        self.save(state, snapshot)
        self.finish()
        if self.saved_step != state.step:
            raise RunFailed(f"The last checkpoint could not be written: {self._problem}. {self._what_is_kept()}")
        self.writer.check_uploaded(state.step)

    def _what_is_kept(self) -> str:
        step = self.saved_step
        return "There is no checkpoint." if step is None else f"The run can resume from step {step}."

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
        step, error = pending.state.step, pending.file.exception()
        own = Contents(problem=f"rank {self.world.rank}: {error}") if error else pending.file.result()
        self.monitor.sync()
        self._problem = self.writer.commit(pending.state, own, pending.snapshot.fingerprints, pending.snapshot.places)
        if self._problem:
            self.monitor.save_failed()
            logger.warning("CHECKPOINT FAILED at step %d (%s). The earlier ones are intact.", step, self._problem)
            if pending.live_state.best_step == step:
                # The best is the best that was saved, or later checkpoints would prune that one for nothing.
                saved = self.writer.saved or TrainState()
                pending.live_state.best_step, pending.live_state.best_scores = saved.best_step, saved.best_scores
        else:
            self.monitor.saved(step, time.monotonic() - pending.started)
