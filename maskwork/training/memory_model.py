"""What a layout costs each rank, estimated from the model's description alone."""

import math
from dataclasses import dataclass

from maskwork.config import Config
from maskwork.models import Model
from maskwork.models.layers.cost import Cost, Workload
from maskwork.ops.vocab_parallel_cross_entropy import LOGITS_PER_CHUNK
from maskwork.training.deepspeed.config import BUCKET, accumulates_in_fp32, needs_buckets
from maskwork.training.optim.optimizer import MOMENTS


@dataclass(frozen=True)
class StageSize:
    """One pipeline stage on one tensor rank, in elements."""

    parameters: int
    largest_layer: int
    output_table: int
    memory: int
    """Carried along one lane."""
    costs: list[Cost]

    @classmethod
    def of(cls, stage: Model, work: Workload) -> "StageSize":
        sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in stage.layers]
        return cls(
            sum(parameter.numel() for parameter in stage.parameters()),
            max(sizes),
            sizes[-1] if stage.head else 0,
            sum(map(math.prod, stage.memory_shapes.values())),
            [layer.cost(work) for layer in stage.layers],
        )


def bytes_per_value(config: Config) -> int:
    return 4 if config.train.precision == "fp32" else 2


def rank_memory(
    config: Config, stage: StageSize, index: int, data: int, micro: int, work: Workload, device: str
) -> dict[str, int]:
    """Bytes by kind, at whichever moment needs more: the backward pass or the update."""
    parallel = config.parallel
    width = bytes_per_value(config)
    count = stage.parameters
    rows, own = config.batch.global_size // data, count / data
    on_device = not (parallel.offload and device == "cuda")
    wide_gradients = accumulates_in_fp32(config)
    lasting = {
        "weights": width * (own if parallel.zero == 3 else count),
        "optimizer": on_device * own * 4 * (1 + len(MOMENTS[str(config.optimizer.name)]) + parallel.offload),
        "lanes": 2 * rows * stage.memory * width,
    }
    gradients = (
        (width + 4 * wide_gradients) * count
        if parallel.zero == 1
        else on_device * own * (4 if wide_gradients else width)
    )
    bucket = BUCKET[device] * (4 if wide_gradients else width)
    buckets = bucket * 2 * needs_buckets(config, data)
    waiting = min(parallel.pipeline - index, rows // micro)
    logits = min(micro * work.targets * config.model.vocab_size / parallel.tensor, LOGITS_PER_CHUNK[device]) * bool(
        stage.output_table
    )
    one_buffer = parallel.zero == 2 and (wide_gradients or width == 4)
    # Without accumulation, gradients appear as activations go.
    early = 1 if rows > micro or parallel.zero == 3 or one_buffer else 0
    # A layer's fresh gradient or, under ZeRO-3, its gathered weights; on a GPU the next one's are fetched ahead.
    layers_in_flight = 2 if parallel.zero == 3 and device == "cuda" else 1
    fresh = 4 * stage.output_table + width * stage.largest_layer * layers_in_flight
    sums_in_place = device == "cpu" and width == 4 and parallel.zero == 1 and rows > micro
    # ZeRO-2 keeps a micro-batch's share beside the sum so far, unless the sum is in fp32.
    copies = 2 if parallel.zero == 2 and rows > micro and not one_buffer else 1
    backward = {
        "gradients": gradients * early * copies,
        "activations": width * micro * _activations(config, stage, waiting),
        "buffers": width * logits + buckets + fresh * (not sums_in_place),
    }
    flattened = (
        0
        if parallel.offload or one_buffer or (wide_gradients and parallel.zero == 1)
        else 4 * min(own, 2 * BUCKET[device] + stage.largest_layer / data if parallel.zero == 3 else own)
    )
    # By then ZeRO-1 has dropped the gradients of other ranks' shares.
    left = gradients / data if parallel.zero == 1 and not wide_gradients else gradients
    update = {"gradients": left, "activations": 0.0, "buffers": flattened + buckets}
    peak = max(backward, update, key=lambda kinds: sum(kinds.values()))
    return {kind: round(size) for kind, size in (lasting | peak).items()}


def _activations(config: Config, stage: StageSize, waiting: int) -> float:
    """Elements for one row of a micro-batch, with `waiting` micro-batches between their two passes."""
    tensor = config.parallel.tensor
    by_token = tensor if config.parallel.sequence else 1
    kept = [cost.by_token / by_token + cost.by_channel / tensor + cost.gathered for cost in stage.costs]
    if config.parallel.recompute:
        return waiting * sum(cost.output / by_token for cost in stage.costs) + 1.5 * max(kept)
    return waiting * sum(kept) + 0.5 * max(kept)


def rank_traffic(config: Config, stage: StageSize, data: int, micro: int) -> dict[str, int]:
    """Bytes that a rank sends in a step, by group."""
    parallel = config.parallel
    width = bytes_per_value(config)
    rows = config.batch.global_size // data
    reductions = 1 if parallel.zero == 1 else rows // micro
    gathers = 2 * rows // micro if parallel.zero == 3 else 1
    exchanged = sum(cost.exchanged for cost in stage.costs) * (1.5 if parallel.recompute else 1)
    boundary = max(cost.output for cost in stage.costs) / (parallel.tensor if parallel.sequence else 1)
    traffic = {
        "tensor": 2 * (1 - 1 / parallel.tensor) * exchanged * rows * width,
        "pipeline": min(2, parallel.pipeline - 1) * boundary * rows * width,
        "data": (1 - 1 / data)
        * stage.parameters
        * (reductions * 2 * (4 if accumulates_in_fp32(config) else width) + gathers * width),
    }
    return {group: round(size) for group, size in traffic.items()}
