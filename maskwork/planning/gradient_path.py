"""The two ways by which gradients reach the optimizer: which one a run takes, and the memory that each needs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from maskwork.config import Config

GradientPath = Literal["buffer", "zero"]
"""`buffer`: we sum and clip them in one flat fp32 buffer. `zero`: DeepSpeed's ZeRO optimizer does."""

BUCKET = {"cpu": 1 << 22, "cuda": 1 << 26}
"""Elements in a gradient bucket. DeepSpeed's default takes gigabytes."""


def gradient_path(config: Config) -> GradientPath:
    """ZeRO-2 and 3, fp16's loss scale and offload are DeepSpeed's. Every other run takes the buffer."""
    ours = config.train.precision != "fp16" and config.parallel.zero == 1 and not config.parallel.offload
    return "buffer" if ours else "zero"


def accumulates_in_fp32(config: Config) -> bool:
    """Whether 16-bit gradients are summed over micro-batches in fp32."""
    return config.train.precision == "bf16"


def needs_buckets(config: Config, replicas: float) -> bool:
    """A lone replica has nothing to average, but offload and the later ZeRO stages move gradients by the bucket too."""
    return replicas > 1 or config.parallel.zero > 1 or config.parallel.offload


def itemsize(config: Config) -> int:
    """The bytes of a weight or an activation."""
    return 4 if config.train.precision == "fp32" else 2


def wire_itemsize(config: Config) -> int:
    """The bytes of a gradient on its way to the other replicas."""
    return 4 if config.parallel.reduce_in_fp32 else itemsize(config)


class GradientBytes(NamedTuple):
    gradients: float
    buffers: float
    """The copies that are made to send them or to apply them."""


@dataclass(frozen=True)
class GradientMemory:
    """What one rank's gradients take, at the two moments at which its memory may peak."""

    config: Config
    parameters: int
    largest_layer: int
    replicas: float
    """The parameters over the rank's partition of them. Experts that are spread have fewer replicas than the rest."""
    device_type: str

    def during_backward(self, micro_batches: int) -> GradientBytes:
        raise NotImplementedError

    def during_update(self) -> GradientBytes:
        raise NotImplementedError


class BufferMemory(GradientMemory):
    """The buffer is always there. Its buckets are slices of it, which are copied only to be rounded."""

    def during_backward(self, micro_batches: int) -> GradientBytes:
        wire = wire_itemsize(self.config)
        return GradientBytes(4 * self.parameters, wire * self.parameters if wire < 4 and self.replicas > 1 else 0)

    def during_update(self) -> GradientBytes:
        """A replica's shares of the buckets are then joined."""
        return GradientBytes(4 * self.parameters, 4 * self.parameters / self.replicas if self.replicas > 1 else 0)


class ZeroMemory(GradientMemory):
    """ZeRO-1 holds all gradients until the update, and the later stages only the rank's partition of them."""

    def during_backward(self, micro_batches: int) -> GradientBytes:
        stage, gradients = self.config.parallel.zero, self._held()
        if micro_batches == 1 and stage < 3 and not self._one_buffer:
            gradients = 0  # They appear as the activations go.
        elif stage == 2 and not self._one_buffer:
            gradients *= 2  # A micro-batch's share lies beside the sum so far.
        return GradientBytes(gradients, self._buckets())

    def during_update(self) -> GradientBytes:
        parallel, gradients = self.config.parallel, self._held()
        flattened = 0 if parallel.offload or self._one_buffer else self.parameters / self.replicas
        if parallel.zero == 3:  # It updates a sub-group at a time.
            flattened = min(flattened, 2 * BUCKET[self.device_type] + self.largest_layer / self.replicas)
        if parallel.zero == 1 and not accumulates_in_fp32(self.config):
            gradients /= self.replicas  # By now it has dropped the gradients of other ranks' partitions.
        return GradientBytes(gradients, 4 * flattened + self._buckets())

    def _held(self) -> float:
        parallel = self.config.parallel
        if parallel.zero == 1:
            return self.parameters * (itemsize(self.config) + (4 if accumulates_in_fp32(self.config) else 0))
        on_host = parallel.offload and self.device_type == "cuda"
        return 0 if on_host else self._sum_itemsize * self.parameters / self.replicas

    def _buckets(self) -> float:
        """One fills while the other is on its way."""
        needed = needs_buckets(self.config, self.replicas)
        return 2 * BUCKET[self.device_type] * wire_itemsize(self.config) if needed else 0

    @property
    def _sum_itemsize(self) -> int:
        return 4 if accumulates_in_fp32(self.config) else itemsize(self.config)

    @property
    def _one_buffer(self) -> bool:
        """Whether the partition's gradients are summed in the very buffer that the optimizer reads."""
        return self.config.parallel.zero == 2 and self._sum_itemsize == 4


GRADIENT_MEMORY: dict[GradientPath, type[GradientMemory]] = {"buffer": BufferMemory, "zero": ZeroMemory}
