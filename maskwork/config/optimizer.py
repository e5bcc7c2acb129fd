"""The update rule, and the schedule of its learning rate."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from maskwork.config.section import Key, Section
from maskwork.config.values import DecaySteps, StepsOrShare

Fraction = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["adamw", "adamw_scaled", "adafactor", "muon", "sgd", "adagrad"]


class Rewarm(Section):
    """A climb from one rate to the schedule's. A resume adds it where the rate would otherwise jump."""

    after_step: PositiveInt
    """The last step before the climb."""
    lr: NonNegativeFloat
    """The rate that it starts from."""
    steps: PositiveInt
    """The steps that it takes to reach the schedule."""


class LrScale(Section):
    """A factor on the learning rate for each kind of tensor."""

    embedding: NonNegativeFloat = 1.0
    """The tables of the input, and an output layer that is tied to one."""
    output: NonNegativeFloat = 1.0
    """An output table of its own, the output's bias, and a task's new layers."""
    matrices: NonNegativeFloat = 1.0
    """All other linear layers' weights."""
    vectors: NonNegativeFloat = 1.0
    """Biases, norms, and attention's position terms."""


class OptimizerSettings(Section):
    name: OptimizerName | None = None
    """The update rule; by default the family's. See [optimizers](optimizers.md)."""
    lr: Annotated[NonNegativeFloat, Key.PHASE] = 1e-3
    """Peak learning rate. Trained weights have [a lower default](import_export.md#what-a-model-brings)."""
    lr_scale: Annotated[LrScale, Key.PHASE] = LrScale()
    """Factors on `lr` by [kind of tensor](optimizers.md#rates-by-kind), such as {embedding: 10}."""
    betas: Annotated[tuple[Fraction, Fraction], Key.PHASE] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Annotated[PositiveFloat, Key.PHASE] = 1e-8
    """Adam's guard against division by zero."""
    initial_accumulator: NonNegativeFloat = 0.0025
    """Where Adagrad's sum of squares starts."""
    muon_momentum: Annotated[Fraction, Key.PHASE] = 0.95
    """The decay rate of Muon's Nesterov momentum."""
    muon_scale: Annotated[Literal["match_rms_adamw", "original"], Key.PHASE] = "match_rms_adamw"
    """How Muon's step grows with a matrix's shape. With `match_rms_adamw`, AdamW's rate and weight decay carry over."""
    muon_precision: Annotated[Literal["auto", "fp32", "bf16"], Key.PHASE] = "auto"
    """Of Muon's iterations. `auto` is TF32 in a 16-bit run on a GPU, else fp32. With `bf16`, layouts differ by more."""
    weight_decay: Annotated[NonNegativeFloat, Key.PHASE] = 0.01
    """Not applied to biases and norms."""
    clip: Annotated[NonNegativeFloat, Key.PHASE] = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    warmup: Annotated[StepsOrShare, Key.PHASE] = 100
    """Steps over which the rate rises linearly; below 1, a share of the run. The default is a tenth of the steps for
    a run of up to 100; and so it is, up to 1,000, for any run that starts from a model."""
    schedule: Annotated[Literal["cosine", "linear", "constant", "inverse_sqrt", "wsd"], Key.PHASE] = "cosine"
    """What the rate does after the warm-up. `wsd` (warm-up, stable, decay) stays at the peak until its `decay`."""
    decay: Annotated[DecaySteps, Key.PHASE] = 0.1
    """`wsd`: the last steps, over which the rate falls; below 1, a share of the run."""
    decay_shape: Annotated[Literal["linear", "one_minus_sqrt"], Key.PHASE] = "linear"
    """`wsd`: how the rate falls."""
    final_lr_ratio: Annotated[float, Field(ge=0, le=1), Key.PHASE] = 0.0
    """The share of the peak at which `cosine`, `linear` and `wsd` end."""
    start_step: Annotated[NonNegativeInt, Key.PHASE] = 0
    """The step after which the schedule starts. Set it in a phase to warm up again."""
    end_step: Annotated[PositiveInt | None, Key.PHASE] = None
    """The step at which the schedule ends; by default the run's last."""
    rewarm: Annotated[Rewarm | None, Key.PHASE | Key.FREE] = None
    """The warm-up that a [lengthened run](recipes.md#changing-a-run) gives itself."""
    layer_decay: Annotated[float, Field(gt=0, le=1), Key.PHASE] = 1.0
    """The rate shrinks by this factor with each layer down from the head."""
    label_smoothing: Annotated[Fraction, Key.PHASE] = 0.0
    """Probability moved from the label to the other tokens. It is not in the reported loss."""
    z_loss: Annotated[NonNegativeFloat, Key.PHASE] = 0.0
    """Weight of the squared log-partition term that keeps logits small. It is not in the reported loss."""


class OptimizerConfig(OptimizerSettings):
    """The same with the family's default filled in."""

    name: OptimizerName
