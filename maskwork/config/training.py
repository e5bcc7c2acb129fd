"""How the model is trained, on which layout, and how the run is saved and shown."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from maskwork.config.deepspeed_tuning import OFFLOAD_WEIGHTS, dotted_tuning
from maskwork.config.section import Key, Name, Section
from maskwork.config.values import PositiveSeconds, Seconds, store_url

Recompute = Literal[False, "light", True]
BackendName = Literal["auto", "reference", "cpu", "triton", "apex"]
AttentionName = Literal["auto", "triton", "triton_wide", "triton_deep", "flash", "cudnn", "varlen"]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
TensorKind = Literal["embedding", "output", "matrices", "vectors"]
Switch = Annotated[
    Literal["auto", "on", "off"],
    BeforeValidator(lambda value: ("on" if value else "off") if isinstance(value, bool) else value),
]
"""YAML reads `on` and `off` as true and false."""


def settled_precision(precision: PrecisionName, on_bf16_gpu: bool) -> PrecisionName:
    """The precision that `auto` stands for; any other is kept."""
    if precision != "auto":
        return precision
    return "bf16" if on_bf16_gpu else "fp32"


class BatchConfig(Section):
    global_size: Annotated[PositiveInt, Key.PHASE] = 32
    """Rows in a step, over all ranks. Each row reads its own lane of the corpus."""
    micro_size: Annotated[PositiveInt | None, Key.PHASE | Key.JOB] = None
    """Rows in one forward pass; gradient accumulation makes up the step. By default all that fit a GPU. CPUs take 8,
    or in pretraining up to 32 of up to 128 tokens. Under `contrastive` it is a mean: long pairs go in fewer, and
    a GPU takes the size that is estimated to be fastest."""


class TrainConfig(Section):
    steps: Annotated[PositiveInt, Key.FREE] = 1000
    """Length of the run."""
    tokens: Annotated[PositiveInt | None, Key.FREE] = None
    """In place of `steps`: the run ends once it has had this many. A step counts as `global_size` x `seq_len`."""
    branch_from: Annotated[str | None, Key.READS | Key.JOB] = None
    """A checkpoint, or a run, that this new run continues from: with its optimizer, its data and its counters."""
    stop_at: Annotated[PositiveInt | None, Key.JOB] = None
    """Save and stop at this step, leaving the schedule as it is."""
    valid_every: Annotated[NonNegativeInt, Key.FREE] = 100
    """Steps between validations; the last step validates too. 0 turns validation off."""
    valid_batches: Annotated[PositiveInt | None, Key.FREE] = None
    """Most global batches of a set in a validation, the same each time. By default all of `data.valid`, or else 4."""
    valid_pairs: Annotated[PositiveInt, Key.FREE] = 100
    """Pairs of each file of `data.pairs` in a validation: its first ones."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Key.JOB] = "auto"
    """What to compute on; `auto` takes GPUs where there are any."""
    precision: Annotated[PrecisionName, Key.PHASE | Key.FREE] = "auto"
    """`auto` is bf16 on a GPU that has it, and otherwise fp32. A run keeps what it got. fp16 scales the loss."""
    tf32: Annotated[bool, Key.PHASE | Key.FREE] = False
    """On a GPU, let fp32 matrix products round their inputs to 10 bits of mantissa, to run on tensor cores."""
    fp8: Annotated[bool, Key.PHASE] = False
    """Round the factors of the blocks' matrix products to [FP8](fp8.md). A GPU must be a Hopper; a CPU only rounds."""
    only: Annotated[tuple[TensorKind, ...] | None, Key.PHASE] = None
    """Train only these [kinds of tensor](optimizers.md#freezing), such as [embedding], and freeze the rest."""
    backend: Annotated[BackendName, Key.JOB] = "auto"
    """Force the back end of the fused ops. `apex` is `triton` with apex's norms."""
    allow_fallback: Annotated[bool, Key.JOB] = False
    """Train on the reference where a kernel is missing or fails its self-check, at several times the cost."""
    attention: Annotated[AttentionName, Key.JOB] = "auto"
    """Force attention's kernels on a GPU. By default they are timed at the start, and the fastest is taken."""
    graphs: Annotated[Switch, Key.JOB] = "auto"
    """Replay a micro-batch's passes as a CUDA graph. `auto` does so where the host would be the slower side."""
    time_limit: Annotated[PositiveSeconds | None, Key.JOB] = None
    """Save and stop after this long, such as 04:00:00 or 4h, counted from the job's start."""
    stopped_status: Annotated[int, Field(ge=0, le=255), Key.JOB] = 0
    """The exit status of a run that saved and stopped before its end, by which a scheduler knows to start it again."""
    hang_timeout: Annotated[Seconds, Key.JOB] = 1800
    """End the job when a rank makes no progress for this many seconds; 0 never does."""
    max_skipped: Annotated[PositiveInt, Key.FREE] = 20
    """Stop after this many skipped steps in a row."""
    spike_factor: Annotated[Annotated[float, Field(gt=1)] | None, Key.PHASE | Key.FREE] = None
    """Skip a step whose gradient norm is this many times the recent mean."""
    skip_batches: Annotated[tuple[tuple[PositiveInt, PositiveInt], ...], Key.FREE] = ()
    """Ranges of batches to leave out, such as [[101, 120]]. Step 101 then trains on batch 121."""

    @field_validator("only", mode="wrap")
    @classmethod
    def _as_a_set(cls, value: object, check: ValidatorFunctionWrapHandler) -> tuple[TensorKind, ...] | None:
        """One kind needs no list, and the order of several makes no other run."""
        kinds = check([value] if isinstance(value, str) else value)
        if kinds == ():
            raise ValueError("An empty list would train nothing. To train everything, give null.")
        return kinds and tuple(kind for kind in get_args(TensorKind) if kind in kinds)

    @model_validator(mode="after")
    def _check_ranges(self) -> "TrainConfig":
        if self.tokens and "steps" in self.model_fields_set:
            raise ValueError("Give the run's length in 'steps' or in 'tokens', not in both.")
        if any(first > last for first, last in self.skip_batches):
            raise ValueError("Each range of 'skip_batches' is [first, last], with first <= last.")
        return self


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    """Ranks that share each layer."""
    pipeline: PositiveInt = 1
    """Ranks that share out the layers. Data parallelism takes the ranks that remain."""
    interleave: PositiveInt = 1
    """Pipeline stages on each rank. The pipeline's idle time falls by this factor, and its messages grow by it."""
    context: PositiveInt = 1
    """Ranks that share each row's tokens."""
    expert: PositiveInt = 1
    """Data-parallel ranks that share out each layer's experts."""
    split: tuple[str, ...] | None = None
    """Where each later stage starts: a layer's name, or `BLOCK.feed_forward`. By default costs are balanced."""
    zero: Literal[1, 2, 3] = 1
    """Shard the optimizer (1), the gradients too (2) or the weights too (3) over data-parallel ranks."""
    offload: bool = False
    """Keep the optimizer in host memory, and step it on the CPU."""
    sequence: bool = False
    """Shard norms and residuals by token over the tensor group."""
    recompute: Recompute = False
    """Activation checkpointing: keep only each block's input, and run the block again in the backward pass. `light`
    computes again only the outputs of norms and activations, and no product."""
    reduce_in_fp32: bool = True
    """Sum 16-bit gradients over replicas in fp32. `false` halves that traffic, and rounds more as ranks are added."""
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """Tuning keys for DeepSpeed, such as `zero_optimization.reduce_bucket_size`. `--deepspeed_config` fills this."""

    @field_validator("deepspeed")
    @classmethod
    def _only_tuning(cls, values: dict[str, Any]) -> dict[str, Any]:
        return dotted_tuning(values)

    @model_validator(mode="after")
    def _check_tuning(self) -> "ParallelConfig":
        if self.deepspeed.get(OFFLOAD_WEIGHTS) == "cpu" and self.zero != 3:
            raise ValueError(f"DeepSpeed's {OFFLOAD_WEIGHTS} needs ZeRO-3. Remove it, or set parallel.zero=3.")
        if self.deepspeed.get("zero_optimization.overlap_comm") and self.reduces_after_backward:
            raise ValueError(
                "DeepSpeed's zero_optimization.overlap_comm cannot work under ZeRO-1 with a pipeline or sequence "
                "parallelism, where other sums must come first. Remove it."
            )
        return self

    @property
    def stages(self) -> int:
        """Those of the whole pipeline."""
        return self.pipeline * self.interleave

    @property
    def reduces_after_backward(self) -> bool:
        """Whether ZeRO's own reduction must wait for the sums of tied gradients, or of sequence parallelism."""
        return self.zero == 1 and (self.pipeline > 1 or self.sequence)


class CheckpointConfig(Section):
    every: NonNegativeInt = 100
    """Steps between checkpoints; the last step saves too. 0 saves only then."""
    interval: PositiveSeconds | None = None
    """Also save when this long has passed since the last save began, such as 30m."""
    keep: PositiveInt = 3
    """How many of the newest to keep."""
    keep_every: PositiveInt | None = None
    """Also save at each multiple of this step, and never remove those checkpoints."""
    background: bool = True
    """Copy to host memory and continue training while a thread writes."""
    remote: Annotated[Annotated[str, AfterValidator(store_url)] | None, Key.STORE | Key.JOB] = None
    """A URL, such as s3://bucket/run, that checkpoints go to as well. See [object stores](object_stores.md)."""
    remote_timeout: PositiveSeconds = 300
    """How long the end of a job waits for a store that accepts no data."""


class MonitoringConfig(Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that the Prometheus endpoints listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 9400
    """Port of a node's first rank; 0 takes any free one."""
    tensorboard: bool = True
    """Write TensorBoard events, if the `tensorboard` package is installed."""
    wandb: Name | None = None
    """A Weights & Biases project to log to. It needs the `wandb` extra."""
    mlflow: Annotated[Name | None, Key.READS] = None
    """An MLflow tracking URI, or a folder, to log to. It needs the `mlflow` extra."""
    layers_every: NonNegativeInt = 0
    """Steps between records of each layer's gradient norm, weight norm and largest activation; 0 makes none."""
    profile: Annotated[tuple[PositiveInt, ...], Key.JOB] = ()
    """Steps of which each rank writes a torch profiler trace."""
    log_every: PositiveSeconds = 10
    """Seconds between progress lines when standard error is not a terminal."""
