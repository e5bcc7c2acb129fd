"""What a layer costs: the figures behind stage balancing, the memory model and the reported utilisation."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Workload:
    """A typical row: its input tokens, and its targets, which are also a decoder's tokens."""

    length: int
    targets: int
    visible_share: float = 1
    """The share of the row that lies in the average token's own document."""


class Cost(NamedTuple):
    """The cost of one row. Activations are counted in elements, as kept for the backward pass."""

    flops: float = 0
    """Useful operations of the forward pass. A multiply-add is two."""
    by_token: float = 0
    """Activations that only sequence parallelism shares out."""
    by_channel: float = 0
    """Activations that tensor parallelism shares out."""
    gathered: float = 0
    """Activations that every tensor peer holds in any case."""
    output: float = 0
    """The states that the next layer is given."""
    exchanged: float = 0
    """Elements that the tensor group sums, forward and backward."""
    workspace: float = 0
    """What a GPU's kernels hold only during this layer's backward pass. Tensor parallelism shares it out."""

    by_micro_batch: float = 0
    """Activations that all rows of a micro-batch have in common. Tensor parallelism shares them out."""
    attention_flops: float = 0
    """The part of `flops` that is attention's scores and their use, and no product with weights."""
    expert_flops: float = 0
    """The part of `flops` that is the experts' grouped products."""
    routed: float = 0
    """Elements that go to experts and back, forward and backward."""
    cheap_by_channel: float = 0
    cheap_gathered: float = 0
    """The parts of `by_channel` and `gathered` that light recomputation does not keep."""
    all_to_all: float = 0
    """Elements that go through a context group's all-to-alls, forward and backward. Both groups share them out."""
    context_kept: float = 0
    """What joins `by_channel` under context parallelism: attention's output is kept by heads and by tokens."""

    def lightened(self, spread: bool = False) -> "Cost":
        """The cost under light recomputation. Experts that are `spread` keep their inputs, which other ranks sent."""
        dropped = self.cheap_gathered - spread * self.routed / 4
        kept = {"by_channel": self.by_channel - self.cheap_by_channel, "gathered": self.gathered - dropped}
        return self._replace(**kept, cheap_by_channel=0, cheap_gathered=0)

    def then(self, following: "Cost") -> "Cost":
        """The cost of both, one after the other: the sums, but only the later one's output."""
        return Cost(*map(sum, zip(self._replace(output=0), following, strict=True)))
