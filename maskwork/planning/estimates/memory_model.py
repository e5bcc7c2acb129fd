"""The memory and the traffic that a layout costs each rank, and the micro-batch that fits.

All are estimated from the model's description alone. The gradients' share is in `planning/gradient_path.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from maskwork.config import Config
from maskwork.model_parallel.schedules import Schedule
from maskwork.models.layers.cost import Cost, Workload
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.planning.estimates.sizes import NetworkSize, RankSize, rank_sizes
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.gradient_path import GRADIENT_MEMORY, GradientMemory, gradient_path, itemsize, wire_itemsize
from maskwork.planning.layout import divisors, workload
from maskwork.steps import Step

PLANNED_SHARE = 0.9
"""Of a device's memory, what a layout may be planned to use. The rest is for its context, NCCL and fragmentation."""
_USABLE_SHARE = 0.8
"""Of a GPU's free memory, what a micro-batch is sized to. The rest also covers the error of the estimate."""
_SMALL = 8
"""Rows of over 128 tokens that keep a CPU busy. More only cost memory."""
_NARROW = 256
"""In a wider model, the padding among 32 pairs costs a CPU more than a second micro-batch does."""


class Copies(NamedTuple):
    """Some of a rank's parameters, and the ranks that hold the same ones. ZeRO shares their state out over those."""

    trainable: int
    ranks: int
    stride: int
    """How far apart those ranks are."""


@dataclass(frozen=True)
class RankEstimate:
    """Estimates for the pipeline's rank with this `index`."""

    config: Config
    size: RankSize
    index: int
    replicas: int
    micro_size: int
    work: Workload
    device_type: str = "cuda"

    @property
    def micro_batches(self) -> int:
        return self.config.batch.global_size // (self.replicas * self.micro_size)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.parallel.pipeline, self.config.parallel.interleave, self.micro_batches)

    @cached_property
    def copies(self) -> list[Copies]:
        """Experts that are spread come second."""
        parallel, size = self.config.parallel, self.size
        ranks, spread = self.replicas * parallel.context, size.trainable_experts * (parallel.expert > 1)
        return [
            Copies(size.trainable - spread, ranks, parallel.tensor),
            Copies(spread, max(1, ranks // parallel.expert), parallel.tensor * parallel.expert),
        ]

    @cached_property
    def partition(self) -> float:
        """The elements of its master weights."""
        return sum(each.trainable / each.ranks for each in self.copies)

    def memory(self) -> dict[str, int]:
        """Bytes by kind, at whichever moment needs more: the backward pass or the update."""
        parallel, size = self.config.parallel, self.size
        masters = (2 if parallel.offload else 1) * self.partition  # Under offload, fp32 gradients lie beside them.
        state = size.optimizer.state(self._zero_ranks, parallel.zero)
        lasting = {
            "weights": self.itemsize * size.parameters / (self._zero_ranks if parallel.zero == 3 else 1),
            "optimizer": 0 if self._offloaded else 4 * (masters + state),
            # The lanes' memory, and their next memory while it waits for the end of the step.
            "lanes": 2 * self.itemsize * size.memory * self._rows / parallel.context,
        }
        peak = max(self._during_backward(), self._during_update(), key=lambda kinds: sum(kinds.values()))
        return {kind: round(size) for kind, size in (lasting | peak).items()}

    def graph_bytes(self) -> int:
        """What CUDA graphs add: their activations are their own, beside those of the passes that run without them."""
        return round(self._activations())

    def traffic(self) -> dict[str, int]:
        """Bytes that the rank sends in a step, by group. A ring all-reduce sends 2 * (1 - 1 / ranks) of its tensor."""
        parallel, totals = self.config.parallel, dict.fromkeys(("tensor", "context", "expert", "pipeline"), 0.0)
        for network in self.size.networks:
            # Costs count a forward and a backward pass, which send the same.
            once = network.trained + network.reads_ahead / 2
            times, cost = once + network.trained * (parallel.recompute is True) / 2, network.total
            totals["tensor"] += times * 2 * cost.exchanged
            totals["context"] += times * cost.all_to_all / parallel.tensor
            totals["expert"] += times * cost.routed
            # Each stage sends on and sends back, but for the pipeline's two ends.
            messages = 2 * parallel.interleave - (parallel.pipeline == 2)
            totals["pipeline"] += once * messages * max(each.output for each in network.kinds) / self._sequence_shards
        leaving = {group: 1 - 1 / getattr(parallel, group) for group in totals} | {"pipeline": parallel.pipeline > 1}
        row_bytes = self._rows * self.itemsize / parallel.context
        traffic = {group: round(leaving[group] * total * row_bytes) for group, total in totals.items()}
        return traffic | {"data": round(sum(map(self.zero_traffic, self.copies)))}

    def zero_traffic(self, copies: Copies) -> float:
        """The bytes that it sends to sum these parameters' gradients, and to gather their weights."""
        stage = self.config.parallel.zero
        reductions = 1 if stage == 1 else self.micro_batches
        # A reduce-scatter sends half as much. ZeRO-3 and the buffer use it; gloo has none.
        scatters = self.device_type == "cuda" and (stage == 3 or gradient_path(self.config) == "buffer")
        gradients = (1 if scatters else 2) * reductions * wire_itemsize(self.config) * copies.trainable
        weights = copies.trainable
        if stage == 3 and copies is self.copies[0]:  # It gathers the frozen ones too, for both passes.
            weights = 2 * self.micro_batches * self.size.parameters
        return (1 - 1 / copies.ranks) * (gradients + self.itemsize * weights)

    def kept(self, cost: Cost) -> float:
        """The elements of a row that layers of this cost keep for the backward pass."""
        tensor, context = self.config.parallel.tensor, self.config.parallel.context
        by_channel = cost.by_channel + cost.context_kept * (context > 1)
        return (cost.by_token / self._sequence_shards + by_channel / tensor + cost.gathered) / context

    def logits(self, network: NetworkSize) -> float:
        """How many of a row's logits the rank computes."""
        parallel = self.config.parallel
        held = self.config.model.vocab_size / parallel.tensor if network.head else 0
        return held * self.work.targets / parallel.context

    def _during_backward(self) -> dict[str, float]:
        parallel, size = self.config.parallel, self.size
        accumulates = self.micro_batches > 1
        gradients, buffers = self._gradients.during_backward(self.micro_batches)
        if size.output_table:
            logits = self.micro_size * self.logits(size.networks[0])
            buffers += self.itemsize * min(logits, LOGITS_PER_CHUNK[self.device_type])
        if not (self.device_type == "cpu" and self.itemsize == 4 and parallel.zero == 1 and accumulates):
            # A layer's fresh gradient, unless it is summed in place. ZeRO-3 also holds the next layer's weights,
            # and for a moment their gathered shares.
            layers = 3 if parallel.zero == 3 else 1
            buffers += 4 * size.output_table + self.itemsize * size.largest_layer * layers
        waiting = self.itemsize * size.waiting * self._rows / parallel.context
        return {"gradients": gradients, "activations": self._activations() + waiting, "buffers": buffers}

    def _during_update(self) -> dict[str, float]:
        gradients, buffers = self._gradients.during_update()
        return {"gradients": gradients, "activations": 0, "buffers": buffers + 4 * self.size.optimizer.workspace}

    def _activations(self) -> float:
        """The networks take their passes one after another."""
        return self.itemsize * max(map(self._activations_of, self.size.networks))

    def _activations_of(self, network: NetworkSize) -> float:
        parallel, total, largest = self.config.parallel, network.total, max(map(self.kept, network.kinds))
        if not network.trained:
            return self.micro_size * largest
        in_flight = self.schedule.in_flight(self.index) / parallel.interleave
        held = total.lightened(parallel.expert > 1) if parallel.recompute == "light" else total
        # The layer that is going backward has gradients of about half its activations' size.
        per_row = in_flight * self.kept(held) + 0.5 * largest
        common = in_flight * total.by_micro_batch
        if parallel.recompute is True:
            per_row = in_flight * total.output / self._sequence_shards / parallel.context + 1.5 * largest
            common = max(cost.by_micro_batch for cost in network.kinds)
        workspace = max(cost.workspace for cost in network.kinds) if self.device_type == "cuda" else 0
        return self.micro_size * per_row + (self.micro_size * workspace + common) / parallel.tensor / parallel.context

    @property
    def itemsize(self) -> int:
        return itemsize(self.config)

    @property
    def _rows(self) -> int:
        return self.micro_size * self.micro_batches

    @property
    def _gradients(self) -> GradientMemory:
        size, kind = self.size, GRADIENT_MEMORY[gradient_path(self.config)]
        return kind(self.config, size.trainable, size.largest_layer, self._zero_ranks, self.device_type)

    @property
    def _zero_ranks(self) -> float:
        return self.size.trainable / self.partition if self.partition else self.copies[0].ranks

    @property
    def _sequence_shards(self) -> int:
        return self.config.parallel.tensor if self.config.parallel.sequence else 1

    @property
    def _offloaded(self) -> bool:
        return self.config.parallel.offload and self.device_type == "cuda"


@dataclass(frozen=True)
class Replica:
    """The ranks of one pipeline."""

    config: Config
    sizes: list[RankSize]
    work: Workload
    device_type: str = "cuda"

    @classmethod
    def of(cls, config: Config, step: Step, spans: Sequence[range]) -> "Replica":
        """On GPUs, with the step's main network cut into these stages."""
        frozen = frozen_tensors(step.model, config.train.only)
        return cls(config, rank_sizes(step, config, spans, frozen), workload(config))

    def ranks(self, replicas: int, micro_size: int) -> list[RankEstimate]:
        return [
            RankEstimate(self.config, size, index, replicas, micro_size, self.work, self.device_type)
            for index, size in enumerate(self.sizes)
        ]

    def memory(self, replicas: int, micro_size: int) -> dict[str, int]:
        return fullest_memory(self.ranks(replicas, micro_size))

    def peak_bytes(self, replicas: int, micro_size: int) -> int:
        return sum(self.memory(replicas, micro_size).values())

    def micro_size(self, replicas: int, free_bytes: int) -> int:
        """The most rows of a micro-batch that fit into a GPU's free memory, unless the user has chosen."""
        sizes = [] if self.config.batch.micro_size else _micro_sizes(self.config, replicas)
        fitting = (size for size in sizes if self.peak_bytes(replicas, size) <= _USABLE_SHARE * free_bytes)
        return self.config.batch.micro_size or max(fitting, default=1)


def fullest_memory(ranks: Sequence[RankEstimate]) -> dict[str, int]:
    return max((rank.memory() for rank in ranks), key=lambda kinds: sum(kinds.values()))


def small_micro_size(config: Config, replicas: int) -> int:
    """The rows of a micro-batch where memory is not modelled, as on CPUs, unless the user has chosen."""
    most = _SMALL if config.data.seq_len > 128 or config.task else 4 * _SMALL  # A task sorts its rows by length.
    if config.objective.is_contrastive and config.model.width > _NARROW:
        most = min(most, 2 * _SMALL)
    return config.batch.micro_size or max(size for size in _micro_sizes(config, replicas) if size <= most)


def _micro_sizes(config: Config, replicas: int) -> list[int]:
    """Those that divide a replica's rows, and leave a pipeline enough micro-batches to keep its ranks busy."""
    rows, stages = config.batch.global_size // replicas, config.parallel.pipeline
    return [size for size in divisors(rows) if stages == 1 or size <= max(1, rows // (4 * stages))]
