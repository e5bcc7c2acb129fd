"""The seconds that a step takes on H100s, estimated from the model's description alone.

The rates of one card are fitted to steps that were timed on an H100 80GB HBM3. Those of links and of the host's memory
are assumed. docs/scaling.md says how near the estimates come.
"""

from dataclasses import dataclass

from maskwork.config import Config
from maskwork.models import get_model_spec
from maskwork.ops import OpShapes
from maskwork.planning.gradient_path import gradient_path
from maskwork.planning.memory_model import PLANNED_SHARE, RankEstimate

# FLOPs a second, in 16 bits.
_PRODUCTS, _ATTENTION, _ATTENTION_WITH_DROPOUT, _ATTENTION_WITH_POSITION_TERMS = 700e12, 400e12, 250e12, 105e12
_FP32_SLOWDOWN, _TF32_SLOWDOWN = 15.5, 2
_FP8_SPEED_UP = 1.6
"""Of a layer's three products with block scales, each timed alone at widths of 2,048 and 4,096."""
_TOKENS_FOR_HALF_SPEED = 512
_BYTES_A_SECOND = 3e12
_PASSES_OVER_ACTIVATIONS, _PASSES_OVER_LOGITS = 5.5, 3
"""How often the kernels that are not products read or write each element, forward and backward together."""
_UPDATE_BYTES = 60
"""Read and written for each weight in an update."""
_LAUNCHING, _ZERO_3_STALL = 1.8e-3, 0.75e-3
"""Seconds for half a block in a micro-batch: the host's to launch its kernels, and the device's to wait for ZeRO-3."""
_BETWEEN_STEPS, _BETWEEN_GRAPHS = 0.02, 0.001
"""Seconds in which the device waits for the first kernels of a step, and for a graph."""
_HOST_SHARE_FOR_GRAPHS = 0.5
"""Below 1, as a busy host takes twice as long as the modelled one."""

# Assumed, not measured.
_IN_NODE, _BETWEEN_NODES = 200e9, 25e9
_MOST_HIDDEN = 0.8
"""The largest share of the replicas' traffic that runs beside the passes."""
_PASSES_TO_RECOMPUTE, _PASSES_TO_CAST = 3, 1.5
"""Over what light recomputation does not keep; and over all activations, for FP8."""
_HOST_UPDATES = 5e8
"""Weights a second, under offload."""


@dataclass(frozen=True)
class StepTime:
    """A step, if this rank's stage is the slowest."""

    rank: RankEstimate
    shapes: OpShapes
    per_node: int
    """Devices in a node."""
    graphs: bool = False
    """Whether micro-batches are replayed as CUDA graphs."""

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits for the pipeline to fill and to drain."""
        stages = self.rank.config.parallel.pipeline
        return (stages - 1) / (self.rank.micro_batches + stages - 1)

    @property
    def host_share(self) -> float:
        """The host's time to launch a micro-batch's kernels one by one, over the device's to run them."""
        return self.rank.stage.parts * _LAUNCHING / self._micro_batch()

    def seconds(self) -> float:
        rank, parallel = self.rank, self.rank.config.parallel
        traffic, halves = rank.traffic(), rank.stage.parts * rank.micro_batches
        again = 4 / 3 if parallel.recompute is True else 1  # A backward pass costs two forward passes.
        computing = again * rank.micro_batches * self._micro_batch()
        device = computing + traffic["tensor"] / _IN_NODE + (halves * _ZERO_3_STALL if parallel.zero == 3 else 0)
        if self.graphs:
            seconds = device + rank.micro_batches * _BETWEEN_GRAPHS
        else:  # The host launches ahead of the device, so the slower of the two sets the pace.
            seconds = max(_BETWEEN_STEPS + device, again * halves * _LAUNCHING) / (1 - self.bubble)
        devices = parallel.tensor * parallel.pipeline * rank.replicas
        seconds += traffic["pipeline"] / (_BETWEEN_NODES if devices > self.per_node else _IN_NODE)
        updates = _HOST_UPDATES if parallel.offload else _BYTES_A_SECOND / _UPDATE_BYTES
        seconds += rank.stage.parameters / rank.replicas / updates
        return seconds + self._waiting_for_replicas(traffic["data"], computing)

    def _micro_batch(self) -> float:
        """The seconds of its kernels, forward and backward."""
        rank, config, costs = self.rank, self.rank.config, self.rank.stage.costs
        attention = sum(cost.attention_flops for cost in costs)
        products = sum(cost.flops for cost in costs) - attention
        kept, passes = sum(rank.kept()), _PASSES_OVER_ACTIVATIONS
        if config.train.fp8:
            of_head = costs[-1].flops if rank.stage.output_table else 0
            products, passes = of_head + (products - of_head) / _FP8_SPEED_UP, passes + _PASSES_TO_CAST
        arithmetic = 3 * (products / _PRODUCTS + attention / self._attention_rate) / config.parallel.tensor
        if config.train.precision == "fp32":
            arithmetic *= _TF32_SLOWDOWN if config.train.tf32 else _FP32_SLOWDOWN
        elements = passes * kept + _PASSES_OVER_LOGITS * rank.logits()
        if config.parallel.recompute == "light":
            elements += _PASSES_TO_RECOMPUTE * (kept - sum(rank.kept(light=True)))
        row = arithmetic + elements * rank.itemsize / _BYTES_A_SECOND
        return row * (rank.micro_size + _TOKENS_FOR_HALF_SPEED / rank.work.length)

    @property
    def _attention_rate(self) -> float:
        if self.shapes.position_terms != ("none",):
            return _ATTENTION_WITH_POSITION_TERMS
        return _ATTENTION_WITH_DROPOUT if self.shapes.score_dropout and self.shapes.dropout else _ATTENTION

    def _waiting_for_replicas(self, sent: int, computing: float) -> float:
        """The seconds of the data-parallel traffic that the step's `computing` does not hide."""
        rank, parallel = self.rank, self.rank.config.parallel
        # Each device has a link out of its node, and the replicas that share a node use all of theirs together.
        in_node = max(1, self.per_node // parallel.tensor)
        bandwidth = _IN_NODE if rank.replicas <= in_node else min(_IN_NODE, in_node * _BETWEEN_NODES)
        sending, backward = sent / bandwidth, 2 / 3 * computing
        # ZeRO-1 sends during the last backward pass, ZeRO-2 during each, and ZeRO-3 during the forward passes too.
        cover = {1: backward / rank.micro_batches, 2: backward, 3: computing}[parallel.zero]
        if parallel.reduces_after_backward and gradient_path(rank.config) == "zero":
            cover = 0
        # ZeRO-1 and 2 gather the weights after the update, when there is nothing left to compute.
        gathering = (1 - 1 / rank.replicas) * rank.stage.parameters * rank.itemsize / bandwidth * (parallel.zero < 3)
        return sending - min(cover, _MOST_HIDDEN * sending, sending - gathering)


def graphs_problem(config: Config, device_type: str) -> str | None:
    """What CUDA graphs need and these settings lack, if anything."""
    needs = {
        "a GPU": device_type == "cuda",
        "a layout without tensor or pipeline parallelism": config.parallel.tensor == config.parallel.pipeline == 1,
        "a layout without context parallelism": config.parallel.context == 1,
        "ZeRO-1 without offload, in bf16 or fp32": gradient_path(config) == "buffer",
        "another train.attention than varlen": config.train.attention != "varlen",
    }
    return ", and ".join(need for need, is_met in needs.items() if not is_met) or None


def uses_graphs(rank: RankEstimate, shapes: OpShapes, memory: int | None) -> bool:
    """What `train.graphs` comes to on a rank that has so much `memory`."""
    config = rank.config
    if config.train.graphs == "off" or graphs_problem(config, rank.device_type):
        return False
    if config.train.graphs == "on":
        return True
    if memory and sum(rank.memory().values()) + rank.graph_bytes() > PLANNED_SHARE * memory:
        return False
    if get_model_spec(config.model.family).recurrent:  # It launches kernels for every position.
        return True
    return StepTime(rank, shapes, per_node=1).host_share >= _HOST_SHARE_FOR_GRAPHS
