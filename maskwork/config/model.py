"""The section `model`: the keys that every family has, and the base of each family's settings class."""

from collections.abc import Sequence
from enum import Enum, auto
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from maskwork.config.families import FAMILIES, load_family
from maskwork.config.section import Key, Name, Section
from maskwork.errors import did_you_mean

Activation = Literal["gelu", "relu", "gelu_tanh", "silu", "tanh"]
DEFAULT_STD = 0.02

ORIGIN_KEYS = ("init_from", "word_vectors", "base_model", "trained_length")
"""The keys of `model` that say where a run's first weights came from."""


class OnStart(Enum):
    """What a key may be in a run that starts from a model, declared on its field. Without it, the model decides."""

    DEFAULT = auto()
    """The model's value is the default."""
    GROWS = auto()
    """The model's value is the default, and the least."""
    FREE = auto()
    """It is the run's own choice, and says nothing of the model."""


class ModelSettings(Section):
    """The section `model` as a user writes it: the common keys, and beside them the family's, which are not checked.

    So reading a run's settings imports no family. `models.resolve_model` makes a `ModelConfig` of them.
    """

    model_config = ConfigDict(extra="allow")

    family: str = Field(
        description=f"Which backbone to train. One of {', '.join(f'`{name}`' for name in FAMILIES)}, "
        "or a family of your own as module:name. Each has further keys, which are listed below."
    )
    init_from: Annotated[str | None, Key.READS | Key.FREE | Key.TO_BEGIN, OnStart.FREE] = None
    """A run, an exported folder or a Hugging Face name to start from. It decides the shape and tokenizer, and
    [some defaults](import_export.md#what-a-model-brings)."""
    base_model: Annotated[str | None, Key.FREE, OnStart.FREE] = None
    """The Hugging Face model that an export's card names as its origin. By default `init_from` hands it down."""
    trained_length: Annotated[PositiveInt | None, Key.FREE, OnStart.FREE] = None
    """The longest row that the model was trained for before this run. By default `init_from` hands it down."""
    word_vectors: Annotated[str | None, Key.READS | Key.FREE, OnStart.FREE] = None
    """A GloVe or fastText text file that seeds the embedding of tokens."""
    layers: PositiveInt = 4
    """Blocks in the stack; with a decoder, in the encoder."""
    width: PositiveInt = 256
    """Size of the hidden state."""
    heads: PositiveInt = 4
    """Attention heads."""
    ffn: PositiveInt = 1024
    """Inner size of the feed-forward layers; for ELMo, the size of an LSTM cell."""
    activation: Activation | None = None
    """The activation of the feed-forward layers; by default the family's own."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of LayerNorm or RMSNorm; by default the family's own."""
    dropout: Annotated[float, Field(ge=0, lt=1), Key.PHASE, OnStart.FREE] = 0.1
    """One rate for every dropout site. ModernBERT drops only attention's output, and Llama that and the FFN's. A run
    that starts from a model takes that model's rate by default."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; by default the tokenizer's size. For ELMo, the most words to predict."""
    head: Annotated[Literal["lm", "classify", "qa", "qa_conditional", "detect", "none"], OnStart.FREE] = "lm"
    """The output layers on top of the backbone. `finetune` sets it; `qa_conditional` is XLNet's own span head, and
    `detect` the discriminator's of `replaced_tokens`."""
    labels: Annotated[tuple[Name, ...], Key.TEXT, OnStart.FREE] = ()
    """The classes of a classifier, in order. With only one, it predicts a score. `finetune` sets them."""

    def has(self, key: str) -> bool:
        return key in type(self).model_fields or key in (self.model_extra or ())

    def get(self, key: str) -> Any:
        """The value of a key that only some families have, or None."""
        return getattr(self, key) if self.has(key) else None

    @field_validator("family")
    @classmethod
    def _known_family(cls, family: str) -> str:
        if family not in FAMILIES and ":" not in family:
            raise ValueError(f"There is no family '{family}'. {did_you_mean(family, FAMILIES)}")
        return family

    @model_validator(mode="after")
    def _one_embedding(self) -> Self:
        if self.init_from and self.word_vectors:
            raise ValueError("Set 'init_from' or 'word_vectors', not both: each supplies the embedding.")
        return self


class ModelConfig(ModelSettings):
    """The base of each family's settings class: the section `model` as model code reads it, with every size known.

    Shared code reads the common keys and the properties here, which hold for a family with or without the key.
    """

    model_config = ConfigDict(extra="forbid")

    activation: Literal["gelu", "relu", "gelu_tanh", "silu"] = "gelu"
    norm_eps: PositiveFloat = 1e-5
    vocab_size: Annotated[NonNegativeInt, OnStart.GROWS] = 0
    """It has no rows until the run's tokenizer is known. Nor has a published ELMo, whose files hold no softmax."""

    @property
    def rows(self) -> Any:
        """The family's `RowFormat`. `rows.row_format` reads it."""
        return load_family(self.family).rows

    @property
    def regresses(self) -> bool:
        """Whether its head gives one score for a row."""
        return self.head == "classify" and len(self.labels) == 1

    @property
    def block_count(self) -> int:
        """The blocks of all its stacks."""
        return self.layers + int(self.get("decoder_layers") or 0)

    @property
    def head_dim(self) -> int:
        """The size of one attention head."""
        return self.get("head_size") or self.width // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.get("kv_heads") or self.heads

    @property
    def weight_std(self) -> float:
        """The standard deviation of the initial weights, where a layer is given no other."""
        return self.get("init_std") or DEFAULT_STD

    @property
    def max_positions(self) -> int | None:
        """The longest row that it can read, if it has a table of positions."""
        positions: int | None = self.get("positions")
        return positions

    @property
    def token_types(self) -> int:
        """The rows of its table of token types."""
        return self.get("segments") or 0

    @property
    def memory_length(self) -> int:
        """The tokens that each layer remembers from earlier windows."""
        return self.get("memory") or 0

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it, in tasks and in an export."""
        return bool(self.get("causal") if self.has("causal") else load_family(self.family).causal)

    @property
    def expert_count(self) -> int:
        """The experts of each of its `expert_layers`, or 0."""
        return self.get("experts") if self.expert_layers else 0

    @property
    def expert_layers(self) -> tuple[int, ...]:
        """The blocks whose feed-forward network is a mixture of experts."""
        return ()

    @property
    def has_pair_head(self) -> bool:
        """Whether its pretraining head also classifies a row's pair of texts."""
        return False

    @property
    def characters_per_word(self) -> int | None:
        """The slots of a word's spelling, if it reads words by their characters."""
        return None

    def check(self) -> None:
        """Raise `UserError` if no model can be built from these settings."""

    def directed(self, causal: bool) -> Self:
        """The model after training that was, or was not, from left to right. Not every family can be turned."""
        return self.changed(causal=causal) if self.has("causal") else self

    def with_layers(self, chosen: Sequence[int]) -> Self:
        """A model of these of its blocks, in each of its stacks. Every block keeps its kind."""
        lists = {key: self.get(key) for key in ("global_layers", "dense_layers") if self.get(key) is not None}
        kinds = {key: tuple(new for new, old in enumerate(chosen) if old in lists[key]) for key in lists}
        return self.changed(**{key: len(chosen) for key in ("layers", "decoder_layers") if self.get(key)}, **kinds)

    def for_objectives(self, needs_pair_head: bool, fine_tunes: bool) -> Self:
        """The model with the heads that a run needs."""
        return self

    @classmethod
    def converting(cls, stored: "ModelConfig") -> dict[str, Any] | None:
        """The keys to change so that it starts from this model of another family, or None if it cannot."""
        return None

    @classmethod
    def keys_marked(cls, mark: OnStart) -> set[str]:
        return {key for key, field in cls.model_fields.items() if mark in field.metadata}

    @classmethod
    def run_choices(cls) -> set[str]:
        """The keys that a run may set as it likes, whatever model it starts from."""
        return cls.keys_marked(OnStart.FREE)

    def shape(self) -> dict[str, Any]:
        """The keys that a run takes from this model when it starts from it."""
        return self.model_dump(exclude=self.run_choices())

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, values: object) -> object:
        """Except where None is one of a key's values."""
        if not isinstance(values, dict):
            return values
        defaulted = {key for key, field in cls.model_fields.items() if NoneType not in get_args(field.annotation)}
        return {key: value for key, value in values.items() if value is not None or key not in defaulted}

    @field_serializer("vocab_size")
    def _as_written(self, size: int) -> int | None:
        return size or None
