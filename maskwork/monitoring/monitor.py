"""The loop's one contact with monitoring."""

import importlib.util
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from maskwork.config import Config
from maskwork.distributed.collective import Collective
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.monitoring.record import RunInfo, StepRecord
from maskwork.monitoring.sinks.jsonl import History
from maskwork.monitoring.sinks.prometheus import Metrics
from maskwork.monitoring.sinks.prometheus_endpoint import Endpoint, write_targets
from maskwork.monitoring.sinks.tensorboard import Events
from maskwork.monitoring.sinks.terminal import Terminal

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, config: Config, run: RunInfo, clock: PhaseClock, collective: Collective, data_retries: Callable[[], int]
    ) -> None:
        self.config, self.run = config, run
        self.metrics = Metrics(config, run, clock, data_retries)
        self.endpoint = Endpoint(config.monitoring, run, self.metrics)
        targets = [
            target for own in collective.gather(self.endpoint.target(config.out.resolve().name)) for target in own
        ]
        self.history = None
        self.outputs = list[History | Terminal | Events]()
        if run.rank == 0:
            write_targets(config.out, targets)
            if self.endpoint.address:
                logger.info("Metrics: http://%s/metrics", self.endpoint.address)
            self.history = History(config.out, run.step)
            self.outputs = [self.history, Terminal(run.step, config.train.steps, config.monitoring.log_every)]
            if config.monitoring.tensorboard and importlib.util.find_spec("tensorboard"):
                self.outputs.append(Events(config.out, run.step))

    def record(self, record: StepRecord) -> None:
        self.metrics.record(record)
        for output in self.outputs:
            output.record(record)

    def sync(self) -> None:
        if self.history:
            self.history.sync()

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
        for output in self.outputs:
            output.close()
        self.endpoint.close()

    @contextmanager
    def profiled(self, step: int) -> Iterator[None]:
        if step not in self.config.monitoring.profile:
            yield
            return
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            yield
        (self.config.out / "profiles").mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(self.config.out / "profiles" / f"step-{step}-rank-{self.run.rank}.json"))
