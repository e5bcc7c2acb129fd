"""What a family's settings class is written with: defaults that depend on the run, and keys that families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, create_model, model_validator

from maskwork.config.families import FAMILIES, load_family
from maskwork.config.model import ModelConfig, OnStart
from maskwork.config.section import Key, Section
from maskwork.errors import UserError, did_you_mean
from maskwork.io.users_code import import_users_code


class RunFacts(NamedTuple):
    """What a key's value may depend on, besides the other keys."""

    seq_len: int
    """The row length of the run's first phase."""
    longest_row: int
    """That of any phase."""
    longest_before: int
    """That of any training before this phase, or 0."""
    earlier: Sequence[ModelConfig]
    """The model as it was before this phase. The first counts most."""
    grows: bool
    """Whether the run continues pretraining a model, whose tables then grow as far as it needs."""


@dataclass(frozen=True)
class Resolve:
    """On a field: `settle(value, model, run)` gives the key's final value, or raises `UserError`.

    `value` is None if the user gave none. So are the other keys of `model` that are still to be resolved.
    """

    settle: Callable[[Any, Any, RunFacts], Any]


def derived(default: Callable[[Any, RunFacts], Any]) -> Any:
    """A default that depends on other keys or on the run: `experts: int = derived(lambda model, run: model.heads)`."""
    field: Any = Field(None)
    field.metadata.append(Resolve(lambda value, model, run: default(model, run) if value is None else value))
    return field


_SCALING_KEYS = {
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
    "linear": (),
}


class RopeScaling(Section):
    """A way to a longer context: the rotary positions turn more slowly."""

    type: Literal["llama3", "yarn", "linear"] = "llama3"
    """`linear` slows every frequency. `llama3` and `yarn` slow only the low ones, and `yarn` also sharpens attention.
    There is no scaling unless you set one of these keys."""
    factor: Annotated[float, Field(ge=1)] = 8.0
    """Divides the frequencies that are slowed: about the new row length over the old."""
    original_length: NonNegativeInt = 0
    """The row length that the model was trained at before any scaling. With 0 it is read from the model or the run."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3`: a frequency with fewer cycles than this in `original_length` tokens is divided by all of `factor`."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3`: a frequency with more cycles than this is left as it is."""
    beta_slow: PositiveFloat = 1.0
    """`yarn`: the same as `low_freq_factor`."""
    beta_fast: PositiveFloat = 32.0
    """`yarn`: the same as `high_freq_factor`."""
    truncate: bool = True
    """`yarn`: round those two bounds outwards, to whole pairs of channels."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: multiplies queries and keys; by default 1 + 0.1 ln `factor`."""

    @property
    def own_keys(self) -> tuple[str, ...]:
        """Those that only its type has."""
        return _SCALING_KEYS[self.type]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, keys in _SCALING_KEYS.items():
            for key in keys:
                if kind != self.type and getattr(self, key) != (usual := RopeScaling.model_fields[key].default):
                    raise ValueError(f"'{key}' applies to the type {kind}, not to {self.type}. Its default is {usual}.")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("'low_freq_factor' must be below 'high_freq_factor'.")
        if self.beta_slow > self.beta_fast:
            raise ValueError("'beta_slow' must not be above 'beta_fast'.")
        return self


def _positions(positions: int | None, model: ModelConfig, run: RunFacts) -> int:
    if positions and positions < run.longest_row and not run.grows:
        raise UserError(f"data.seq_len is {run.longest_row}, but the model has only {positions} positions.")
    return max(positions or 512, run.longest_row)


def _kv_heads(kv_heads: int | None, model: ModelConfig, run: RunFacts) -> int:
    if kv_heads and model.heads % kv_heads:
        raise UserError(
            f"model: {model.heads} heads cannot share {kv_heads} key-value heads evenly. "
            "Set model.kv_heads to a divisor of model.heads."
        )
    return kv_heads or model.heads


def _layer_numbers(layers: tuple[int, ...] | None, model: ModelConfig, run: RunFacts) -> tuple[int, ...] | None:
    if (last := max(layers or (), default=0)) >= model.layers:
        raise UserError(f"model: global_layers names layer {last}, but the layers are 0 to {model.layers - 1}.")
    return layers


def _original_length(scaling: RopeScaling | None, model: ModelConfig, run: RunFacts) -> RopeScaling | None:
    """It is that of an earlier scaling, or else the longest row so far."""
    if not scaling or scaling.original_length:
        return scaling
    earlier = (each.original_length for before in run.earlier if (each := before.get("rope_scaling")))
    return scaling.changed(original_length=next(earlier, run.longest_before or run.seq_len))


# Keys that mean the same in every family that has them. The shared layers know each by its usual name.
InitStd = Annotated[
    PositiveFloat,
    Field(description="Standard deviation of the initial weights. Narrow models learn sooner with a larger one."),
    OnStart.DEFAULT,
]
Causal = Annotated[
    bool,
    Field(
        description="Whether a token sees only those before it, in tasks and in an export. Pretraining sets it to "
        "match the objective, except under your own or a mixture of causal and masked ones."
    ),
    OnStart.DEFAULT,
]
Positions = Annotated[
    PositiveInt,
    Field(None, le=2**24, description="Rows of the position table; by default 512, or `data.seq_len` if that is more."),
    Resolve(_positions),
    OnStart.GROWS,
]
HeadSize = Annotated[
    PositiveInt,
    Field(None, le=2**12, description="Size of one head; by default width / heads."),
    Resolve(lambda size, model, run: size or model.width // model.heads),
]
KvHeads = Annotated[
    PositiveInt,
    Field(None, description="Key-value heads, each shared by a group of heads; by default one for each head."),
    Resolve(_kv_heads),
]
RopeBase = Annotated[float, Field(gt=1, description="Base of the rotary positions."), Key.PHASE, OnStart.DEFAULT]
Scaling = Annotated[RopeScaling | None, Field(None), Resolve(_original_length), Key.PHASE, OnStart.DEFAULT]
LocalScaling = Annotated[
    Scaling, Field(description="As `rope_scaling`, which acts only on the layers without a window, for the others.")
]
GlobalLayers = Annotated[tuple[NonNegativeInt, ...], Resolve(_layer_numbers)]


def check_rotary(config: ModelConfig) -> None:
    if config.head_dim % 2:
        raise UserError(
            f"model: Rotary positions turn pairs of channels, so a head's size must be even, not {config.head_dim}. "
            "Change model.width or model.heads."
        )


# A family that only names its keys has these features off, where a built-in family would have them on.
_OFF = {"memory": 0, "segments": 0, "window": 0, "global_layers": (), "pooling": "first", "rope_base": 10_000.0}
# Its `layers` may read these whether or not it names them.
_ALWAYS_READABLE = {
    "init_std": "weight_std",
    "head_size": "head_dim",
    "kv_heads": "kv_head_count",
    "causal": "is_causal",
}


class _NamedKeys(ModelConfig):
    def __reduce__(self) -> tuple[Any, ...]:
        """The class has no name by which another process could import it."""
        return _blank, (self.family,), self.__getstate__()


def _blank(family: str) -> Any:
    spec = load_family(family) if family in FAMILIES else import_users_code(family, "family")
    return object.__new__(spec.config_class)


def class_with_keys(keys: Sequence[str], causal: bool) -> type[ModelConfig]:
    """The settings class for `ModelSpec(settings=(...))`. Each key is as the first built-in family with it has it."""
    from maskwork.models.layers.experts.settings import ExpertsConfig  # It is written with this module.

    classes: list[Any] = [spec.settings for spec in map(load_family, FAMILIES) if isinstance(spec.settings, type)]
    known = {key: field for each in reversed(classes) for key, field in each.model_fields.items()}
    if of_experts := set(keys) & ExpertsConfig.model_fields.keys() - ModelConfig.model_fields.keys():
        raise UserError(f"Only Llama and ModernBERT have '{min(of_experts)}'. Take it out of this family's `settings`.")
    defaults, fields = _OFF | {"causal": causal}, dict[str, Any]()
    for key in keys:
        if key not in known:
            raise UserError(
                f"No built-in family has the key '{key}' of this family's `settings`. {did_you_mean(key, known)} "
                "For a key of your own, give a subclass of maskwork.layers.ModelConfig as `settings`."
            )
        if key not in ModelConfig.model_fields:
            field = known[key]
            default = defaults.get(key, field.get_default(call_default_factory=True))
            fields[key] = Annotated[field.annotation, *field.metadata, Field(default, description=field.description)]
    made = create_model("FamilyConfig", __base__=_NamedKeys, **fields)
    for key in _ALWAYS_READABLE.keys() - fields.keys():
        setattr(made, key, getattr(ModelConfig, _ALWAYS_READABLE[key]))
    return made
