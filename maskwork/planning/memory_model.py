"""The memory and the traffic that a layout costs each rank, estimated from the model's description alone."""

import math
from dataclasses import dataclass

from maskwork.config import Config
from maskwork.engine.config import BUCKET, accumulates_in_fp32, needs_buckets, uses_grad_buffer
from maskwork.models import Model
from maskwork.models.layers.cost import Cost, Workload
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.optim.optimizer import UPDATE_RULES
from maskwork.optim.update_rule import Footprint

PLANNED_SHARE = 0.9
"""Of a device's memory, what a layout may be planned to use. The rest is for its context, NCCL and fragmentation."""


@dataclass(frozen=True)
class StageSize:
    """One pipeline stage on one tensor rank, in elements."""

    parameters: int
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
    def of(cls, stage: Model, work: Workload) -> "StageSize":
        sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in stage.layers]
        params = stage.params
        held, everything = [params.specs[name] for name in params.used_by(stage)], list(params.specs.values())
        return cls(
            sum(parameter.numel() for parameter in stage.parameters()),
            max(sizes),
            sizes[-1] if stage.head else 0,
            sum(map(math.prod, stage.memory_shapes.values())),
            len(stage.parts()),
            [layer.cost(work) for layer in stage.layers],
            {name: rule.footprint(held, everything, params.tp_size) for name, rule in UPDATE_RULES.items()},
        )


@dataclass(frozen=True)
class RankEstimate:
    """Estimates for one rank of pipeline stage `pp_rank`."""

    config: Config
    stage: StageSize
    pp_rank: int
    dp_size: int
    micro_size: int
    work: Workload
    device_type: str = "cuda"

    @property
    def micro_batches(self) -> int:
        return self.config.batch.global_size // (self.dp_size * self.micro_size)

    def memory(self) -> dict[str, int]:
        """Bytes by kind, at whichever moment needs more: the backward pass or the update."""
        parallel, stage = self.config.parallel, self.stage
        masters = (2 if parallel.offload else 1) * self._partition  # Under offload, fp32 gradients lie beside them.
        state = self._optimizer.state(self.dp_size, parallel.zero)
        lasting = {
            "weights": self.itemsize * (self._partition if parallel.zero == 3 else stage.parameters),
            "optimizer": 0 if self._offloaded else 4 * (masters + state),
            # The lanes' memory, and their next memory while it waits for the end of the step.
            "lanes": 2 * self.itemsize * stage.memory * self.micro_size * self.micro_batches,
        }
        peak = max(self._during_backward(), self._during_update(), key=lambda kinds: sum(kinds.values()))
        return {kind: round(size) for kind, size in (lasting | peak).items()}

    def traffic(self) -> dict[str, int]:
        """Bytes that the rank sends in a step, by group. A ring all-reduce sends 2 * (1 - 1 / ranks) of its tensor."""
        parallel, costs = self.config.parallel, self.stage.costs
        rows = self.micro_size * self.micro_batches
        reductions = 1 if parallel.zero == 1 else self.micro_batches
        gathers = 2 * self.micro_batches if parallel.zero == 3 else 1
        by_parameter = 2 * reductions * self._wire_itemsize + gathers * self.itemsize
        exchanged = sum(cost.exchanged for cost in costs) * (1.5 if parallel.recompute else 1)
        boundary = max(cost.output for cost in costs) / self._sequence_shards
        neighbours = min(2, parallel.pipeline - 1)
        traffic = {
            "tensor": 2 * (1 - 1 / parallel.tensor) * exchanged * rows * self.itemsize,
            "pipeline": neighbours * boundary * rows * self.itemsize,
            "data": (1 - 1 / self.dp_size) * self.stage.parameters * by_parameter,
        }
        return {group: round(size) for group, size in traffic.items()}

    def kept(self) -> list[float]:
        """For each layer, the elements of a row that it keeps for the backward pass."""
        tensor = self.config.parallel.tensor
        return [c.by_token / self._sequence_shards + c.by_channel / tensor + c.gathered for c in self.stage.costs]

    def logits(self) -> float:
        """How many of a row's logits the rank computes."""
        held = self.config.model.vocab_size / self.config.parallel.tensor if self.stage.output_table else 0
        return self.work.targets * held

    def _during_backward(self) -> dict[str, float]:
        parallel, stage = self.config.parallel, self.stage
        accumulates = self.micro_batches > 1
        gradients = self._gradients()
        if not (accumulates or parallel.zero == 3 or self._one_gradient_buffer or uses_grad_buffer(self.config)):
            gradients = 0  # They appear as the activations go.
        elif parallel.zero == 2 and not self._one_gradient_buffer:
            gradients *= 2  # A micro-batch's share lies beside the sum so far.
        buffers = self._buckets()
        if stage.output_table:
            buffers += self.itemsize * min(self.micro_size * self.logits(), LOGITS_PER_CHUNK[self.device_type])
        if not (self.device_type == "cpu" and self.itemsize == 4 and parallel.zero == 1 and accumulates):
            # A layer's fresh gradient, unless it is summed in place. ZeRO-3 on a GPU also fetches the next layer.
            layers = 2 if parallel.zero == 3 and self.device_type == "cuda" else 1
            buffers += 4 * stage.output_table + self.itemsize * stage.largest_layer * layers
        return {"gradients": gradients, "activations": self._activations(), "buffers": buffers}

    def _during_update(self) -> dict[str, float]:
        parallel, gradients = self.config.parallel, self._gradients()
        flat_already = self._one_gradient_buffer or (parallel.zero == 1 and accumulates_in_fp32(self.config))
        flattened = 0 if parallel.offload or flat_already else self._partition
        if parallel.zero == 3:  # It updates a sub-group at a time.
            flattened = min(flattened, 2 * BUCKET[self.device_type] + self.stage.largest_layer / self.dp_size)
        if parallel.zero == 1 and not accumulates_in_fp32(self.config):
            gradients /= self.dp_size  # By now it has dropped the gradients of other ranks' partitions.
        buffers = 4 * (flattened + self._optimizer.workspace) + self._buckets()
        return {"gradients": gradients, "activations": 0, "buffers": buffers}

    def _gradients(self) -> float:
        if self.config.parallel.zero > 1:
            return 0 if self._offloaded else self._grad_itemsize * self._partition
        if uses_grad_buffer(self.config):
            return 4 * self.stage.parameters
        return self.stage.parameters * (self.itemsize + (4 if accumulates_in_fp32(self.config) else 0))

    def _buckets(self) -> float:
        """One bucket fills while the other is on its way. Those of a `GradBuffer` are copied only to be rounded."""
        if uses_grad_buffer(self.config):
            return 0 if self.config.parallel.reduce_in_fp32 else self.itemsize * self.stage.parameters
        return 2 * BUCKET[self.device_type] * self._wire_itemsize if needs_buckets(self.config, self.dp_size) else 0

    def _activations(self) -> float:
        parallel, costs = self.config.parallel, self.stage.costs
        # Under 1F1B, a stage holds a micro-batch for itself and one for each stage after it.
        in_flight = min(parallel.pipeline - self.pp_rank, self.micro_batches)
        kept = self.kept()
        # The layer that is going backward has gradients of about half its activations' size.
        per_row = in_flight * sum(kept) + 0.5 * max(kept)
        if parallel.recompute:
            per_row = in_flight * sum(cost.output for cost in costs) / self._sequence_shards + 1.5 * max(kept)
        if self.device_type == "cuda":
            per_row += max(cost.workspace for cost in costs) / parallel.tensor
        common = [cost.by_micro_batch / parallel.tensor for cost in costs]
        per_micro_batch = max(common) if parallel.recompute else in_flight * sum(common)
        return self.itemsize * (self.micro_size * per_row + per_micro_batch)

    @property
    def itemsize(self) -> int:
        return 4 if self.config.train.precision == "fp32" else 2

    @property
    def _grad_itemsize(self) -> int:
        return 4 if accumulates_in_fp32(self.config) else self.itemsize

    @property
    def _wire_itemsize(self) -> int:
        return 4 if self.config.parallel.reduce_in_fp32 else self.itemsize

    @property
    def _optimizer(self) -> Footprint:
        return self.stage.optimizers[self.config.optimizer.name]

    @property
    def _partition(self) -> float:
        return self.stage.parameters / self.dp_size

    @property
    def _sequence_shards(self) -> int:
        return self.config.parallel.tensor if self.config.parallel.sequence else 1

    @property
    def _offloaded(self) -> bool:
        return self.config.parallel.offload and self.device_type == "cuda"

    @property
    def _one_gradient_buffer(self) -> bool:
        return self.config.parallel.zero == 2 and self._grad_itemsize == 4


@dataclass(frozen=True)
class Replica:
    """The stages of one copy of the model."""

    config: Config
    stages: list[StageSize]
    work: Workload
    device_type: str = "cuda"

    def ranks(self, dp_size: int, micro_size: int) -> list[RankEstimate]:
        """One of each stage."""
        return [
            RankEstimate(self.config, stage, index, dp_size, micro_size, self.work, self.device_type)
            for index, stage in enumerate(self.stages)
        ]

    def memory(self, dp_size: int, micro_size: int) -> dict[str, int]:
        """That of the fullest rank."""
        return max((rank.memory() for rank in self.ranks(dp_size, micro_size)), key=lambda kinds: sum(kinds.values()))

    def peak_bytes(self, dp_size: int, micro_size: int) -> int:
        return sum(self.memory(dp_size, micro_size).values())
