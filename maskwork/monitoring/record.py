"""What the loop reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from maskwork.config import Config
from maskwork.config.phases import Phase
from maskwork.model_parallel.mesh import Mesh


@dataclass(frozen=True)
class RunInfo:
    """What is known of a rank and its run at the start."""

    rank: int
    local_rank: int
    ranks: int
    mesh: Mesh
    device: str
    parameters: int
    peak_flops: float
    """Of one rank."""
    fallback_ranks: dict[str, int]
    """By op, the ranks on which the reference stands in for a kernel."""
    restarts: int
    phases: Sequence[Phase[Config]]
    step: int
    """The step that it starts after."""
    tokens: int
    skipped: int
    saved_at: float | None


class HeldOutLoss(NamedTuple):
    """The result of one validation."""

    loss: float
    """The mean over the sets."""
    text_loss: float | None
    by_set: dict[str, float]


@dataclass(frozen=True)
class StepRecord:
    """A line of metrics.jsonl. Fields that are None or empty are left out."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    total_tokens: int
    step_seconds: float
    time: float | None = None
    """When the step ended, in Unix seconds."""
    data_wait_seconds: float | None = None
    """The part of `step_seconds` in which this rank waited for its rows."""
    phase: int = 1
    skipped: bool | None = None
    loss_scale: float | None = None
    valid_loss: float | None = None
    valid_text_loss: float | None = None
    """On hidden text alone: no sentinels, end marks, kept tokens or next-sentence loss."""
    valid_loss_by_set: dict[str, float] = field(default_factory=dict)
    loss_terms: dict[str, float] = field(default_factory=dict)
    """Each term before its weight, where the step has several."""
    objective_loss: dict[str, float] = field(default_factory=dict)
    source_loss: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    layer_grad_norm: dict[str, float] = field(default_factory=dict)
    """With the next two: by layer, in the model's order, at the steps of `monitoring.layers_every`."""
    layer_weight_norm: dict[str, float] = field(default_factory=dict)
    layer_max_activation: dict[str, float] = field(default_factory=dict)
    expert_load_min: dict[str, float] = field(default_factory=dict)
    """With the next: by layer, the tokens of the idlest and of the busiest expert, over an even share."""
    expert_load_max: dict[str, float] = field(default_factory=dict)
    experts_starved: dict[str, float] = field(default_factory=dict)
    """By layer, the share of the experts that got under a tenth of an even share."""
    fallback_ranks: dict[str, int] = field(default_factory=dict)
    """As in `RunInfo`."""
    # Step 1 also says how good the model was that the run started from.
    first_valid_loss: float | None = None
    first_valid_loss_by_set: dict[str, float] = field(default_factory=dict)
    first_scores: dict[str, float] = field(default_factory=dict)
