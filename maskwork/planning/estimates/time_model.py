"""The seconds that a step takes on H100s, estimated from the model's description alone.

The rates of one card are fitted to steps that were timed on an H100 80GB HBM3. Those of links and of the host's memory
are assumed. docs/scaling.md says how near the estimates come.
"""

from collections.abc import Callable
from dataclasses import dataclass

from maskwork.models import get_model_spec
from maskwork.ops import OpShapes
from maskwork.planning.estimates.memory_model import PLANNED_SHARE, Copies, RankEstimate
from maskwork.planning.estimates.sizes import NetworkSize
from maskwork.planning.gradient_path import gradient_path
from maskwork.planning.layout import graphs_problem

# FLOPs a second, in 16 bits.
_PRODUCTS, _ATTENTION, _ATTENTION_WITH_DROPOUT, _ATTENTION_WITH_POSITION_TERMS = 700e12, 400e12, 250e12, 105e12
_FP32_SLOWDOWN, _TF32_SLOWDOWN = 15.5, 2
_FP8_SPEED_UP = 1.6
"""Of a layer's three products with block scales, each timed alone at widths of 2,048 and 4,096."""
_GROUPED_SLOWDOWN = 1.1
"""Of the experts' products beside one dense product, at most, with 32 or 64 uneven experts."""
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
_EXPERT_BYTES = 14
"""Read and written for each weight of the experts in a micro-batch, however few tokens it meets."""
_ROUTING_STALL = 0.3e-3
"""Seconds in which the device waits for the host, which has waited for the sizes of a layer's all-to-all."""
_HOST_UPDATES = 5e8
"""Weights a second, under offload."""


@dataclass(frozen=True)
class StepTime:
    """A step, if this rank is its pipeline's slowest."""

    rank: RankEstimate
    shapes: OpShapes
    per_node: int
    """Devices in a node."""
    graphs: bool = False
    """Whether micro-batches are replayed as CUDA graphs."""

    @property
    def bubble(self) -> float:
        """The share of a step in which a rank waits for the pipeline to fill and to drain."""
        idle = self.rank.schedule.idle
        return idle / (1 + idle)

    @property
    def host_share(self) -> float:
        """The host's time to launch a micro-batch's kernels one by one, over the device's to run them."""
        return self._over_networks(lambda network: network.parts * _LAUNCHING) / self._over_networks(self._kernels)

    def seconds(self) -> float:
        rank, parallel, traffic = self.rank, self.rank.config.parallel, self.rank.traffic()
        computing = rank.micro_batches * self._over_networks(self._kernels)
        launching = rank.micro_batches * self._over_networks(lambda network: network.parts * _LAUNCHING)
        device = computing + rank.micro_batches * self._stalls() + traffic["tensor"] / _IN_NODE
        device += self._all_to_all(traffic["context"], parallel.context, parallel.tensor)
        device += self._all_to_all(traffic["expert"], parallel.expert, parallel.tensor * parallel.context)
        if self.graphs:
            seconds = device + rank.micro_batches * _BETWEEN_GRAPHS
        else:  # The host launches ahead of the device, so the slower of the two sets the pace.
            seconds = max(_BETWEEN_STEPS + device, launching) / (1 - self.bubble)
        devices = parallel.tensor * parallel.context * parallel.pipeline * rank.replicas
        seconds += traffic["pipeline"] / (_BETWEEN_NODES if devices > self.per_node else _IN_NODE)
        seconds += rank.partition / (_HOST_UPDATES if parallel.offload else _BYTES_A_SECOND / _UPDATE_BYTES)
        return seconds + self._waiting_for_replicas(computing)

    def _over_networks(self, seconds: Callable[[NetworkSize], float]) -> float:
        """For all of a micro-batch's passes, from what a network's forward and backward pass take together."""
        recompute = self.rank.config.parallel.recompute is True
        return sum(network.passes(recompute) / 3 * seconds(network) for network in self.rank.size.networks)

    def _kernels(self, network: NetworkSize) -> float:
        """The seconds of a micro-batch's kernels, forward and backward."""
        rank, config, cost = self.rank, self.rank.config, network.total
        attention, grouped = cost.attention_flops, cost.expert_flops
        products, kept, passes = cost.flops - attention - grouped, rank.kept(cost), _PASSES_OVER_ACTIVATIONS
        if config.train.fp8:
            of_head = network.head.flops if network.head else 0
            products, passes = of_head + (products - of_head) / _FP8_SPEED_UP, passes + _PASSES_TO_CAST
        arithmetic = 3 * ((products + _GROUPED_SLOWDOWN * grouped) / _PRODUCTS + attention / self._attention_rate)
        arithmetic /= config.parallel.tensor * config.parallel.context
        if config.train.precision == "fp32":
            arithmetic *= _TF32_SLOWDOWN if config.train.tf32 else _FP32_SLOWDOWN
        elements = passes * kept + _PASSES_OVER_LOGITS * rank.logits(network)
        if config.parallel.recompute == "light":
            elements += _PASSES_TO_RECOMPUTE * (kept - rank.kept(cost.lightened(config.parallel.expert > 1)))
        row = arithmetic + elements * rank.itemsize / _BYTES_A_SECOND
        rows = rank.micro_size + _TOKENS_FOR_HALF_SPEED * config.parallel.context / rank.work.length
        return row * rows + network.experts * _EXPERT_BYTES / _BYTES_A_SECOND

    def _stalls(self) -> float:
        """The seconds of a micro-batch in which the device waits for ZeRO-3, or for the sizes of an all-to-all."""
        parallel, networks = self.rank.config.parallel, self.rank.size.networks
        routings = sum(network.routers for network in networks) * (parallel.expert > 1)
        gathers = sum(network.parts for network in networks) * (parallel.zero == 3)
        return routings * (1 + (parallel.recompute is True)) * _ROUTING_STALL + gathers * _ZERO_3_STALL

    def _all_to_all(self, sent: int, ranks: int, stride: int) -> float:
        """Its seconds, among so many ranks that are so far apart. What leaves a node has only the device's own link."""
        in_node = min(ranks, max(1, self.per_node // stride))
        return max(sent / _IN_NODE, sent * (ranks - in_node) / max(1, ranks - 1) / _BETWEEN_NODES)

    @property
    def _attention_rate(self) -> float:
        if self.shapes.position_terms != ("none",):
            return _ATTENTION_WITH_POSITION_TERMS
        return _ATTENTION_WITH_DROPOUT if self.shapes.score_dropout and self.shapes.dropout else _ATTENTION

    def _ring_rate(self, copies: Copies) -> float:
        """Each device has a link out of its node, and the replicas that share a node use all of theirs together."""
        in_node = max(1, self.per_node // copies.stride)
        return _IN_NODE if copies.ranks <= in_node else min(_IN_NODE, in_node * _BETWEEN_NODES)

    def _waiting_for_replicas(self, computing: float) -> float:
        """The seconds of the data-parallel traffic that the step's `computing` does not hide."""
        rank, parallel = self.rank, self.rank.config.parallel
        sending = sum(rank.zero_traffic(each) / self._ring_rate(each) for each in rank.copies)
        backward = 2 / 3 * computing
        # ZeRO-1 sends during the last backward pass, ZeRO-2 during each, and ZeRO-3 during the forward passes too.
        cover = {1: backward / rank.micro_batches, 2: backward, 3: computing}[parallel.zero]
        if parallel.reduces_after_backward and gradient_path(rank.config) == "zero":
            cover = 0
        # ZeRO-1 and 2 gather the weights after the update, when there is nothing left to compute.
        gathering = sum((1 - 1 / each.ranks) * each.trainable / self._ring_rate(each) for each in rank.copies)
        gathering *= rank.itemsize * (parallel.zero < 3)
        return sending - min(cover, _MOST_HIDDEN * sending, sending - gathering)


def uses_graphs(rank: RankEstimate, shapes: OpShapes, memory: int | None, usual: RankEstimate | None = None) -> bool:
    """What `train.graphs` comes to on a rank that has so much `memory`. `usual` has shorter rows, if most are."""
    config = rank.config
    if config.train.graphs == "off" or graphs_problem(config, rank.device_type):
        return False
    if config.train.graphs == "on":
        return True
    if memory and sum(rank.memory().values()) + rank.graph_bytes() > PLANNED_SHARE * memory:
        return False
    if get_model_spec(config.model.family).recurrent:  # It launches kernels for every position.
        return True
    return StepTime(usual or rank, shapes, per_node=1).host_share >= _HOST_SHARE_FOR_GRAPHS
