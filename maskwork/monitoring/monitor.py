"""The trainer's one contact with monitoring."""

import importlib.util
import logging
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch

from maskwork.config import Config
from maskwork.distributed.collective import Collective
from maskwork.distributed.section_clock import SectionClock
from maskwork.monitoring.batch_log import BatchLine, BatchLog
from maskwork.monitoring.record import HeldOutLoss, RunInfo, StepRecord
from maskwork.monitoring.sinks.callback import CallbackSink, OnStep
from maskwork.monitoring.sinks.jsonl import JsonlSink
from maskwork.monitoring.sinks.prometheus import PrometheusMetrics, Validated
from maskwork.monitoring.sinks.prometheus_endpoint import Endpoint, write_targets
from maskwork.monitoring.sinks.tensorboard import TensorBoardSink
from maskwork.monitoring.sinks.terminal import TerminalSink, results_line
from maskwork.monitoring.sinks.tracking import Tracker, TrackerSink
from maskwork.runs.layout import BATCHES, HISTORY, RunFiles
from maskwork.runs.status import Uploads

logger = logging.getLogger(__name__)


class Sink(Protocol):
    """A place for each step's record. Only rank 0 has sinks."""

    def record(self, record: StepRecord) -> None: ...

    def close(self) -> None: ...


class Monitor:
    """Serves this rank's metrics, and on rank 0 hands each step's record to the sinks."""

    def __init__(
        self, config: Config, run: RunInfo, clock: SectionClock, collective: Collective, data_retries: Callable[[], int]
    ) -> None:
        self.config, self.run = config, run
        self.metrics = PrometheusMetrics(config, run, clock, data_retries)
        self.endpoint = Endpoint(config.monitoring, run, self.metrics)
        targets = collective.reduce([self.endpoint.target], operator.add) or []
        self.history: JsonlSink | None = None
        self.batches = BatchLog(config.out)
        self.sinks: dict[str, Sink] = {}
        self._failed: set[str] = set()
        if run.rank == 0:
            write_targets(config.out, targets)
            if self.endpoint.address:
                logger.info("Metrics: http://%s/metrics", self.endpoint.address)
            with self._tolerating(HISTORY):
                self.sinks[HISTORY] = self.history = JsonlSink(config.out, run.step)
            with self._tolerating("the terminal"):
                self.sinks["the terminal"] = TerminalSink(run.phases)
            if config.monitoring.tensorboard and importlib.util.find_spec("tensorboard"):
                with self._tolerating("TensorBoard's events"):
                    self.sinks["TensorBoard's events"] = TensorBoardSink(config.out, run.step)

    def add_users_sinks(self, trackers: Mapping[str, Tracker], on_step: OnStep | None) -> None:
        for name, tracker in trackers.items():
            with self._tolerating(name):
                self.sinks[name] = TrackerSink(name, tracker, self.config.out, self.run.step)
        if on_step and self.run.rank == 0:
            self.sinks["on_step"] = CallbackSink(on_step)

    @contextmanager
    def _tolerating(self, output: str) -> Iterator[None]:
        """No output is worth the run. Its first failure is a warning, and it is tried again at the next step."""
        try:
            yield
        except (Exception, SystemExit) as error:  # rich exits when a pipe breaks
            if output not in self._failed:
                self._failed.add(output)
                logger.warning("Cannot write to %s (%s: %s). Training continues.", output, type(error).__name__, error)

    def before_training(self, held_out: HeldOutLoss | None, scores: dict[str, float]) -> None:
        loss, by_set = (held_out.loss, held_out.by_set) if held_out else (None, {})
        self.metrics.validated = Validated(loss, by_set, scores)
        if line := results_line(loss, by_set, scores, digits=2 if scores else 3):
            logger.info("Before training: %s", line)

    def begin_phase(self, number: int, config: Config) -> None:
        if self.metrics.last:
            logger.info("Phase %d begins after step %d.", number, self.metrics.last.step)
        self.metrics.begin_phase(number, config)

    def computed(self, count_flops: Callable[[], float]) -> None:
        """`count_flops` gives the latest step's useful FLOPs, over all ranks. Only a scrape spends the time on it."""
        self.metrics.count_flops = count_flops

    def record(self, record: StepRecord) -> None:
        record = replace(record, fallback_ranks=self.run.fallback_ranks)
        self.metrics.record(record)
        for name, sink in self.sinks.items():
            with self._tolerating(name):
                sink.record(record)

    def record_batch(self, line: BatchLine) -> None:
        with self._tolerating(BATCHES):
            self.batches.add(line)

    def sync(self) -> None:
        """Wait until the history is on the disk."""
        with self._tolerating(BATCHES):
            self.batches.sync()
        if self.history:
            with self._tolerating(HISTORY):
                self.history.sync()

    def watch_uploads(self, uploads: Callable[[], Uploads] | None) -> None:
        self.metrics.uploads = uploads

    def saved(self, step: int, seconds: float) -> None:
        self.metrics.saved_at = time.time()
        self.metrics.saved_step, self.metrics.save_seconds = step, seconds

    def save_failed(self) -> None:
        self.metrics.failed_saves += 1

    def finish(self) -> None:
        """Prometheus stops looking for a run that has ended on purpose, and so raises no alert for it."""
        self.metrics.finished = True
        if self.run.rank == 0:
            write_targets(self.config.out, [])

    def close(self) -> None:
        for name, sink in self.sinks.items():
            with self._tolerating(name):
                sink.close()
        with self._tolerating(BATCHES):
            self.batches.close()
        self.endpoint.close()

    @contextmanager
    def profiled(self, step: int) -> Iterator[None]:
        """Write a profiler trace of this block, if `monitoring.profile` lists the step."""
        if step not in self.config.monitoring.profile:
            yield
            return
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            yield
        folder = RunFiles(self.config.out).profiles
        with self._tolerating(str(folder)):
            folder.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(folder / f"step-{step}-rank-{self.run.rank}.json"))
