"""`ModelSpec`: all that shared code needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.layers.base import Layer
from maskwork.models.settings import class_with_keys
from maskwork.rows import CausalRows, EncoderDecoderRows, MaskedRows, RowFormat

Decoding = Literal["causal", "encoder_decoder"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model family. Its file ends in one of these, and shared code asks it instead of comparing names."""

    layers: Callable[[ParamStore, Any], list[Layer]]
    """Builds the model: the embedding first, and last the head that `config.head` names."""
    row_kinds: tuple[str, ...]
    """The kinds of row that it trains on. Each objective names the kind that it makes."""
    objective: str
    """The default of `objective.name`."""
    optimizer: str = "adamw"
    """The default of `optimizer.name`."""

    settings: type[ModelConfig] | tuple[str, ...] = ()
    """Its settings class; or for short, the names of the built-in families' keys that it has too."""
    defaults: Callable[[Any, int], Mapping[str, Any]] = lambda settings, seq_len: {}
    """With names as `settings`: values for the keys that the user left unset, given the others and `data.seq_len`."""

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
    adapter: Callable[[Any], str] | None = None
    """Names the state-dict adapter in `checkpoint/hf/` that imports and exports it."""

    @cached_property
    def config_class(self) -> type[ModelConfig]:
        return self.settings if isinstance(self.settings, type) else class_with_keys(self.settings, self.causal)

    @cached_property
    def rows(self) -> RowFormat:
        """The format of its rows, as yet without a model's sizes or a tokenizer."""
        usual = CausalRows if self.causal else MaskedRows
        kind = partial(EncoderDecoderRows, writes=bool(self.decoding)) if self.encoder_decoder else usual
        return (self.row_format or kind)(
            kinds=self.row_kinds, objective=self.objective, template=self.template, causal_family=self.causal
        )
