"""The Prometheus metrics of one rank. A scrape reads what the loop left behind, and never talks to a rank."""

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from maskwork.config import Config
from maskwork.distributed.section_clock import SECTIONS, SectionClock
from maskwork.monitoring.hardware import memory_in_use
from maskwork.monitoring.pace import Pace
from maskwork.monitoring.record import RunInfo, StepRecord
from maskwork.runs.status import Uploads
from maskwork.version import __version__

_SPIKE = 1.25
_STALLED_SECONDS = 60


def _metric(name: str, meaning: str, value: float | Mapping[str, float] | None, label: str = "") -> Metric:
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = family(f"maskwork_{name}", meaning, labels=[label] if label else [])
    if isinstance(value, Mapping):
        for key, number in value.items():
            metric.add_metric([key], number)
    elif value is not None:
        metric.add_metric([], value)
    return metric


class Validated(NamedTuple):
    """The latest validation's figures."""

    loss: float | None
    by_set: Mapping[str, float]
    scores: Mapping[str, float]


class PrometheusMetrics(Collector):
    """One rank's metrics. Only rank 0 serves those of the run as a whole, so sums over ranks count them once."""

    def __init__(self, config: Config, run: RunInfo, clock: SectionClock, data_retries: Callable[[], int]) -> None:
        self.config, self.run, self.clock, self.data_retries = config, run, clock, data_retries
        self.started_at = self.stepped_at = time.time()
        self.last: StepRecord | None = None
        self.by_layer: StepRecord | None = None
        """The latest record that has the layers' figures."""
        self.validated = Validated(None, {}, {})
        self.recipe_phase = 0
        self.count_flops: Callable[[], float] = float
        self.objective_loss: dict[str, float] = {}
        self.source_loss: dict[str, float] = {}
        self.recent_losses = deque[float](maxlen=50)
        self.pace = Pace(run.phases)
        self.seconds_left: float | None = None
        self.skipped, self.spikes, self.productive_seconds = run.skipped, 0, 0.0
        self.data_wait_seconds = 0.0
        self.saved_at = run.saved_at or self.started_at
        self.saved_step, self.save_seconds, self.failed_saves = run.step, 0.0, 0
        self.uploads: Callable[[], Uploads] | None = None
        self.finished = False

    def begin_phase(self, number: int, config: Config) -> None:
        """Its losses are not compared with those of the phase before."""
        self.recipe_phase, self.config = number, config
        self.objective_loss, self.source_loss = {}, {}
        self.recent_losses.clear()

    def record(self, record: StepRecord) -> None:
        self.last, self.stepped_at = record, time.time()
        if record.valid_loss is not None or record.scores:
            self.validated = Validated(record.valid_loss, record.valid_loss_by_set, record.scores)
        if record.layer_weight_norm:
            self.by_layer = record
        self.objective_loss = self.objective_loss | record.objective_loss
        self.source_loss = self.source_loss | record.source_loss
        _, self.seconds_left = self.pace.add(record)
        self.data_wait_seconds += record.data_wait_seconds or 0
        self.skipped += bool(record.skipped)
        self.productive_seconds += 0 if record.skipped else record.step_seconds
        if len(self.recent_losses) >= 10 and record.loss > _SPIKE * sum(self.recent_losses) / len(self.recent_losses):
            self.spikes += 1
        if math.isfinite(record.loss):
            self.recent_losses.append(record.loss)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_rank()
        if self.run.rank == 0:
            yield from self._of_run()
            if self.last:
                yield from self._of_step(self.last)

    def _of_rank(self) -> Iterator[Metric]:
        run, clock, mesh = self.run, self.clock, self.run.mesh
        labels = {
            "version": __version__,
            "family": self.config.model.family,
            "precision": self.config.train.precision,
            "host": socket.gethostname(),
            "device": run.device,
            "zero": self.config.parallel.zero,
            "tensor_rank": mesh.tensor.index,
            "context_rank": mesh.context.index,
            "data_rank": mesh.rows.index,
            "expert_rank": mesh.experts.index,
            "pipeline_rank": mesh.pipeline.index,
        }
        info = GaugeMetricFamily("maskwork_run_info", "The run, and this rank's place in it.", labels=list(labels))
        info.add_metric([str(value) for value in labels.values()], 1)
        yield info
        current = clock.stalled_section() if clock.idle_seconds() > _STALLED_SECONDS else clock.current
        yield _metric("step", "The last finished step.", self.last.step if self.last else run.step)
        yield _metric(
            "last_step_timestamp_seconds", "When it finished; before that, when the rank started.", self.stepped_at
        )
        yield _metric(
            "heartbeat_timestamp_seconds", "When this rank last made progress.", time.time() - clock.idle_seconds()
        )
        yield _metric(
            "phase",
            "1 for what this rank is doing now.",
            {phase: float(phase == current) for phase in SECTIONS},
            "phase",
        )
        yield _metric(
            "phase_seconds_total",
            "Time by phase.",
            {str(phase): spent for phase, spent in clock.seconds().items()},
            "phase",
        )
        yield _metric(
            "own_work_seconds_total", "Time on data and compute, without waits for other ranks.", clock.own_seconds()
        )
        yield _metric("memory_bytes", "Memory in use.", memory_in_use(run.device), "kind")
        yield _metric("data_wait_seconds_total", "Time in which steps waited for their rows.", self.data_wait_seconds)
        yield _metric("data_retries_total", "Remote reads that were tried again.", self.data_retries())
        yield _metric("finished", "1 once the run has ended or stopped on purpose.", self.finished)

    def _of_run(self) -> Iterator[Metric]:
        run, validated = self.run, self.validated
        yield _metric("planned_steps", "The length of the run.", self.config.train.steps)
        yield _metric("remaining_seconds", "The time left, at the speed of the last steps.", self.seconds_left)
        yield _metric("ranks", "Ranks in the job.", run.ranks)
        yield _metric("fallback_ranks", "Ranks on which an op runs on the slow reference.", run.fallback_ranks, "op")
        yield _metric("parameters", "Parameters of the model.", run.parameters)
        yield _metric("tokens_total", "Input tokens trained on.", self.last.total_tokens if self.last else run.tokens)
        yield _metric("skipped_steps_total", "Steps whose update was not applied.", self.skipped)
        yield _metric("loss_spikes_total", f"Steps with a loss over {_SPIKE} times the recent mean.", self.spikes)
        yield _metric("restarts_total", "Earlier starts in this run folder.", run.restarts)
        yield _metric(
            "goodput_ratio",
            "Share of the time since this start spent on applied steps.",
            self.productive_seconds / max(1e-9, sum(self.clock.seconds().values())),
        )
        yield _metric(
            "last_checkpoint_timestamp_seconds",
            "When the newest checkpoint was committed; without one, the start.",
            self.saved_at,
        )
        yield _metric("last_checkpoint_step", "Its step.", self.saved_step)
        yield _metric(
            "checkpoint_interval_steps",
            "Steps between checkpoints; 0 if only the last saves.",
            self.config.checkpoint.every,
        )
        yield _metric(
            "checkpoint_interval_seconds", "checkpoint.interval, if it is set.", self.config.checkpoint.interval
        )
        yield _metric(
            "checkpoint_duration_seconds", "From the start of the last save to its commit.", self.save_seconds
        )
        yield _metric("checkpoint_failures_total", "Saves that failed.", self.failed_saves)
        if self.uploads:
            stored_step, backlog, lag_seconds, failures = self.uploads()
            yield _metric("remote_checkpoint_step", "The newest checkpoint in checkpoint.remote.", stored_step)
            yield _metric("upload_backlog", "Checkpoints that wait to go there.", backlog)
            yield _metric("upload_lag_seconds", "The age of the oldest save that the store is behind.", lag_seconds)
            yield _metric("upload_failures_total", "Attempts to upload that failed.", failures)
        yield _metric("valid_loss", "The latest held-out loss.", validated.loss)
        yield _metric("valid_set_loss", "The same by set.", validated.by_set, "set")
        yield _metric(
            "score", "The latest scores on a task or on minimal pairs, from 0 to 100.", validated.scores, "score"
        )
        if self.recipe_phase:
            yield _metric("recipe_phase", "The phase of the run, counted from 1.", self.recipe_phase)
            yield _metric("row_length_tokens", "That phase's data.seq_len.", self.config.data.seq_len)
            yield _metric("global_batch_rows", "That phase's batch.global_size.", self.config.batch.global_size)

    def _of_step(self, last: StepRecord) -> Iterator[Metric]:
        yield _metric("loss", "Mean loss of the last step.", last.loss)
        yield _metric("term_loss", "Its terms before their weights, if it has several.", last.loss_terms, "term")
        yield _metric("objective_loss", "Latest loss by objective.", self.objective_loss, "objective")
        yield _metric("source_loss", "Latest loss by source.", self.source_loss, "source")
        yield _metric("grad_norm", "Gradient norm before clipping.", last.grad_norm)
        if layers := self.by_layer:
            yield _metric("layer_grad_norm", "The same by layer, as last measured.", layers.layer_grad_norm, "layer")
            yield _metric("layer_weight_norm", "The norm of each layer's weights.", layers.layer_weight_norm, "layer")
            yield _metric("layer_max_activation", "Each layer's largest output.", layers.layer_max_activation, "layer")
        yield _metric(
            "expert_load_min", "The idlest expert's tokens, over an even share.", last.expert_load_min, "layer"
        )
        yield _metric("expert_load_max", "The same for the busiest.", last.expert_load_max, "layer")
        yield _metric("experts_starved", "Share of experts with a load under a tenth.", last.experts_starved, "layer")
        yield _metric("learning_rate", "The rate of the last step.", last.lr)
        yield _metric("loss_scale", "What fp16 multiplies the loss by; otherwise 1.", last.loss_scale or 1)
        yield _metric("step_duration_seconds", "The last step, waiting for data included.", last.step_seconds)
        utilisation = self.count_flops() / (last.step_seconds * self.run.peak_flops * self.run.ranks)
        yield _metric(
            "model_flops_utilization_ratio",
            "Useful FLOPs of the last step, as a share of the devices' peak.",
            utilisation,
        )
