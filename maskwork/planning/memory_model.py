"""The memory and the traffic that a layout costs each rank, and the micro-batch that fits.

All are estimated from the model's description alone. The gradients' share is in `gradient_path.py`.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from maskwork.config import Config
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import Model
from maskwork.models.layers.cost import Cost, Workload
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.optim.optimizer import UPDATE_RULES
from maskwork.optim.update_rule import Footprint
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.gradient_path import GRADIENT_MEMORY, GradientMemory, gradient_path, itemsize, wire_itemsize
from maskwork.planning.layout import divisors, workload

PLANNED_SHARE = 0.9
"""Of a device's memory, what a layout may be planned to use. The rest is for its context, NCCL and fragmentation."""
_USABLE_SHARE = 0.8
"""Of a GPU's free memory, what a micro-batch is sized to. The rest also covers the error of the estimate."""
_SMALL = 8
"""Rows of over 128 tokens that keep a CPU busy. More only cost memory."""


@dataclass(frozen=True)
class StageSize:
    """One pipeline stage on one tensor rank, in elements."""

    parameters: int
    trainable: int
    """Those of them that have a gradient, a master copy and the optimizer's state."""
    largest_layer: int
    output_table: int
    """The head's parameters; 0 on a stage without the head."""
    memory: int
    """The recurrent memory of one lane."""
    parts: int
    """Its halves of blocks, and its other layers."""
    costs: list[Cost]
    optimizers: dict[str, Footprint]
    """What each would need, by name."""

    @classmethod
    def of(cls, stage: Model, work: Workload, frozen: Container[str] = ()) -> "StageSize":
        sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in stage.layers]
        params = stage.params
        held = [params.specs[name] for name in params.used_by(stage) if name not in frozen]
        everything = [spec for spec in params.specs.values() if spec.name not in frozen]
        return cls(
            sum(parameter.numel() for parameter in stage.parameters()),
            sum(params.by_name[spec.name].numel() for spec in held),
            max(sizes),
            sizes[-1] if stage.head else 0,
            sum(map(math.prod, stage.memory_shapes.values())),
            len(stage.parts()),
            [layer.cost(work) for layer in stage.layers],
            {
                name: rule.footprint(held, everything, Mesh({"tensor": params.tp_size}))
                for name, rule in UPDATE_RULES.items()
            },
        )


@dataclass(frozen=True)
class RankEstimate:
    """Estimates for one rank of the pipeline stage with this `index`."""

    config: Config
    stage: StageSize
    index: int
    replicas: int
    micro_size: int
    work: Workload
    device_type: str = "cuda"

    @property
    def micro_batches(self) -> int:
        return self.config.batch.global_size // (self.replicas * self.micro_size)

    def memory(self) -> dict[str, int]:
        """Bytes by kind, at whichever moment needs more: the backward pass or the update."""
        parallel, stage = self.config.parallel, self.stage
        masters = (2 if parallel.offload else 1) * self._partition  # Under offload, fp32 gradients lie beside them.
        state = self._optimizer.state(self.replicas, parallel.zero)
        lasting = {
            "weights": self.itemsize * stage.parameters / (self.replicas if parallel.zero == 3 else 1),
            "optimizer": 0 if self._offloaded else 4 * (masters + state),
            # The lanes' memory, and their next memory while it waits for the end of the step.
            "lanes": 2 * self.itemsize * stage.memory * self.micro_size * self.micro_batches,
        }
        peak = max(self._during_backward(), self._during_update(), key=lambda kinds: sum(kinds.values()))
        return {kind: round(size) for kind, size in (lasting | peak).items()}

    def graph_bytes(self) -> int:
        """What CUDA graphs add: their activations are their own, beside those of the passes that run without them."""
        return round(self._activations())

    def traffic(self) -> dict[str, int]:
        """Bytes that the rank sends in a step, by group. A ring all-reduce sends 2 * (1 - 1 / ranks) of its tensor."""
        parallel, costs = self.config.parallel, self.stage.costs
        rows = self.micro_size * self.micro_batches
        reductions = 1 if parallel.zero == 1 else self.micro_batches
        gathers = 2 * self.micro_batches if parallel.zero == 3 else 1
        # A reduce-scatter sends half as much. ZeRO-3 and the buffer use it; gloo has none.
        scatters = self.device_type == "cuda" and (parallel.zero == 3 or gradient_path(self.config) == "buffer")
        gradients = (1 if scatters else 2) * reductions * wire_itemsize(self.config) * self.stage.trainable
        weights = gathers * self.itemsize * (self.stage.parameters if parallel.zero == 3 else self.stage.trainable)
        exchanged = sum(cost.exchanged for cost in costs) * (1.5 if parallel.recompute is True else 1)
        boundary = max(cost.output for cost in costs) / self._sequence_shards
        neighbours = min(2, parallel.pipeline - 1)
        traffic = {
            "tensor": 2 * (1 - 1 / parallel.tensor) * exchanged * rows * self.itemsize,
            "pipeline": neighbours * boundary * rows * self.itemsize,
            "data": (1 - 1 / self.replicas) * (gradients + weights),
        }
        return {group: round(size) for group, size in traffic.items()}

    def kept(self, light: bool = False) -> list[float]:
        """For each layer, the elements of a row that it keeps for the backward pass."""
        tensor, costs = self.config.parallel.tensor, [c.lightened() if light else c for c in self.stage.costs]
        return [c.by_token / self._sequence_shards + c.by_channel / tensor + c.gathered for c in costs]

    def logits(self) -> float:
        """How many of a row's logits the rank computes."""
        held = self.config.model.vocab_size / self.config.parallel.tensor if self.stage.output_table else 0
        return self.work.targets * held

    def _during_backward(self) -> dict[str, float]:
        parallel, stage = self.config.parallel, self.stage
        accumulates = self.micro_batches > 1
        gradients, buffers = self._gradients.during_backward(self.micro_batches)
        if stage.output_table:
            buffers += self.itemsize * min(self.micro_size * self.logits(), LOGITS_PER_CHUNK[self.device_type])
        if not (self.device_type == "cpu" and self.itemsize == 4 and parallel.zero == 1 and accumulates):
            # A layer's fresh gradient, unless it is summed in place. ZeRO-3 also holds the next layer's weights,
            # and for a moment their gathered shares.
            layers = 3 if parallel.zero == 3 else 1
            buffers += 4 * stage.output_table + self.itemsize * stage.largest_layer * layers
        return {"gradients": gradients, "activations": self._activations(), "buffers": buffers}

    def _during_update(self) -> dict[str, float]:
        gradients, buffers = self._gradients.during_update()
        return {"gradients": gradients, "activations": 0, "buffers": buffers + 4 * self._optimizer.workspace}

    def _activations(self) -> float:
        parallel, costs = self.config.parallel, self.stage.costs
        # Under 1F1B, a stage holds a micro-batch for itself and one for each stage after it.
        in_flight = min(parallel.pipeline - self.index, self.micro_batches)
        kept = self.kept()
        # The layer that is going backward has gradients of about half its activations' size.
        per_row = in_flight * sum(self.kept(light=parallel.recompute == "light")) + 0.5 * max(kept)
        if parallel.recompute is True:
            per_row = in_flight * sum(cost.output for cost in costs) / self._sequence_shards + 1.5 * max(kept)
        if self.device_type == "cuda":
            per_row += max(cost.workspace for cost in costs) / parallel.tensor
        common = [cost.by_micro_batch / parallel.tensor for cost in costs]
        per_micro_batch = max(common) if parallel.recompute is True else in_flight * sum(common)
        return self.itemsize * (self.micro_size * per_row + per_micro_batch)

    @property
    def itemsize(self) -> int:
        return itemsize(self.config)

    @property
    def _gradients(self) -> GradientMemory:
        stage, kind = self.stage, GRADIENT_MEMORY[gradient_path(self.config)]
        return kind(self.config, stage.trainable, stage.largest_layer, self.replicas, self.device_type)

    @property
    def _optimizer(self) -> Footprint:
        return self.stage.optimizers[self.config.optimizer.name]

    @property
    def _partition(self) -> float:
        return self.stage.trainable / self.replicas

    @property
    def _sequence_shards(self) -> int:
        return self.config.parallel.tensor if self.config.parallel.sequence else 1

    @property
    def _offloaded(self) -> bool:
        return self.config.parallel.offload and self.device_type == "cuda"


@dataclass(frozen=True)
class Replica:
    """The stages of one copy of the model."""

    config: Config
    stages: list[StageSize]
    work: Workload
    device_type: str = "cuda"

    @classmethod
    def of(cls, config: Config, model: Model, spans: Sequence[range]) -> "Replica":
        """On GPUs, with the whole `model` cut into these stages."""
        work, frozen = workload(config), frozen_tensors(model, config.train.only)
        return cls(config, [StageSize.of(model.stage(span), work, frozen) for span in spans], work)

    def ranks(self, replicas: int, micro_size: int) -> list[RankEstimate]:
        """One of each stage."""
        return [
            RankEstimate(self.config, stage, index, replicas, micro_size, self.work, self.device_type)
            for index, stage in enumerate(self.stages)
        ]

    def memory(self, replicas: int, micro_size: int) -> dict[str, int]:
        """That of the fullest rank."""
        return max((rank.memory() for rank in self.ranks(replicas, micro_size)), key=lambda kinds: sum(kinds.values()))

    def peak_bytes(self, replicas: int, micro_size: int) -> int:
        return sum(self.memory(replicas, micro_size).values())

    def micro_size(self, replicas: int, free_bytes: int) -> int:
        """The most rows of a micro-batch that fit into a GPU's free memory, unless the user has chosen."""
        sizes = _micro_sizes(self.config, replicas)
        fitting = (size for size in sizes if self.peak_bytes(replicas, size) <= _USABLE_SHARE * free_bytes)
        return self.config.batch.micro_size or max(fitting, default=1)


def small_micro_size(config: Config, replicas: int) -> int:
    """The rows of a micro-batch where memory is not modelled, as on CPUs, unless the user has chosen."""
    most = _SMALL if config.data.seq_len > 128 or config.task else 4 * _SMALL  # A task sorts its rows by length.
    return config.batch.micro_size or max(size for size in _micro_sizes(config, replicas) if size <= most)


def _micro_sizes(config: Config, replicas: int) -> list[int]:
    """Those that divide a replica's rows, and leave a pipeline enough micro-batches to keep its stages busy."""
    rows, stages = config.batch.global_size // replicas, config.parallel.pipeline
    return [size for size in divisors(rows) if stages == 1 or size <= max(1, rows // (4 * stages))]
