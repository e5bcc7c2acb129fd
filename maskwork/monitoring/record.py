"""What the loop reports."""

from dataclasses import dataclass, field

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
    flops_per_step: float
    """Useful ones, over all ranks."""
    peak_flops: float
    """Of one rank."""
    restarts: int
    step: int
    """The step that it starts after."""
    tokens: int
    skipped: int
    saved_at: float | None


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
    skipped: bool | None = None
    loss_scale: float | None = None
    valid_loss: float | None = None
    valid_text_loss: float | None = None
    """On hidden text alone: no sentinels, end marks, kept tokens or next-sentence loss."""
    objective_loss: dict[str, float] = field(default_factory=dict)
    source_loss: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
