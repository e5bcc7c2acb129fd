"""`ModelSpec`: all that shared code needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from maskwork.config import ModelConfig, ModelSettings
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.layers.base import Layer
from maskwork.rows import CausalRows, EncoderDecoderRows, MaskedRows, RowFormat

# The keys of `model` that every family accepts.
COMMON_SETTINGS = (
    *("family", "init_from", "base_model", "trained_length", "head", "labels"),
    *("layers", "width", "heads", "ffn", "vocab_size", "activation", "norm_eps", "dropout"),
)

Decoding = Literal["causal", "encoder_decoder"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model family. Its file ends in one of these, and shared code asks it instead of comparing names."""

    layers: Callable[[ParamStore, ModelConfig], list[Layer]]
    """Builds the model: the embedding first, and last the head that `config.head` names."""
    row_kinds: tuple[str, ...]
    """The kinds of row that it trains on. Each objective names the kind that it makes."""
    objective: str
    """The default of `objective.name`."""
    optimizer: str = "adamw"
    """The default of `optimizer.name`."""

    settings: tuple[str, ...] = ()
    """The keys of `model` that it has beyond `COMMON_SETTINGS`."""
    defaults: Callable[[ModelSettings, int], Mapping[str, Any]] = lambda settings, seq_len: {}
    """Values for the keys of `model` that the user left unset, given the others and `data.seq_len`."""
    activations: tuple[str, ...] = ("gelu", "relu", "gelu_tanh")
    """The values of `model.activation` that it allows. The first is the default."""
    check: Callable[[ModelSettings], None] = lambda settings: None
    """Raises `UserError` for settings that it cannot be built from."""
    convert: Callable[[ModelConfig], Mapping[str, Any] | None] = lambda stored: None
    """The settings to change so that it starts from a model of another family, or None if it cannot."""

    encoder_decoder: bool = False
    """Whether a row has a second side, `Example.decoder`, on which the targets lie."""
    causal: bool = False
    """Whether a token of a downstream row sees only those before it."""
    recurrent: bool = False
    """Whether it carries a state from token to token instead of attending, and so has no heads."""
    splittable: bool = True
    """Whether it runs under tensor and pipeline parallelism."""

    template: tuple[str, str] = ("$A", "$A $B")
    """The row for one text and for two, as in `tokenizers`: special tokens by role, and token types after a colon."""
    decoding: Decoding | None = None
    """How it is asked for the next token; None if it cannot generate."""
    row_format: Callable[..., RowFormat] | None = None
    """The class of its rows, if the fields above do not give it."""
    tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The tasks that it can be fine-tuned on, each with the dotted settings whose defaults it changes."""
    qa_heads: tuple[str, ...] = ("qa",)
    """The values of `model.head` that it has for the task `qa`."""
    adapter: Callable[[ModelConfig], str] | None = None
    """Names the state-dict adapter in `checkpoint/hf/` that imports and exports it."""

    @cached_property
    def rows(self) -> RowFormat:
        """The format of its rows, as yet without a model's sizes or a tokenizer."""
        usual = CausalRows if self.causal else MaskedRows
        kind = partial(EncoderDecoderRows, writes=bool(self.decoding)) if self.encoder_decoder else usual
        return (self.row_format or kind)(
            kinds=self.row_kinds, objective=self.objective, template=self.template, causal_family=self.causal
        )
