"""The shape of the model."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from maskwork.config.families import FAMILIES
from maskwork.config.section import Key, Name, Section
from maskwork.errors import did_you_mean

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh"]
RopeBase = Annotated[float, Field(gt=1)]

ORIGIN_KEYS = ("init_from", "word_vectors", "base_model", "trained_length")
"""The keys of `model` that say where a run's first weights came from."""
RUN_CHOICES = (*ORIGIN_KEYS, "dropout", "memory", "negatives", "head", "labels")
"""The keys of `model` that a run may set as it likes, whatever model it starts from."""


class CharacterConfig(Section):
    """A word encoder: convolutions over characters, then highway layers."""

    size: PositiveInt = 16
    """ELMo: size of a character's vector."""
    per_word: Annotated[int, Field(ge=3)] = 50
    """ELMo: the most characters of a word that are read, counting a start and an end mark."""
    filters: tuple[tuple[PositiveInt, PositiveInt], ...] = (
        (1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024),
    )  # fmt: skip
    """ELMo: the convolutions over characters, each as its width and its number of filters."""
    highways: NonNegativeInt = 2
    """ELMo: highway layers after the convolutions."""

    @model_validator(mode="after")
    def _check_filters(self) -> "CharacterConfig":
        if not self.filters or max(width for width, _ in self.filters) > self.per_word:
            raise ValueError(f"There must be a filter, and none wider than a word's {self.per_word} slots.")
        return self


class RopeScaling(Section):
    """Llama 3's way to a longer context: slow rotations are slowed further, and fast ones are left alone."""

    factor: Annotated[float, Field(ge=1)] = 8.0
    """Llama: divides the low frequencies of the rotary positions, for longer rows, as in Llama 3. There is no scaling
    unless you set `rope_scaling` or one of its keys."""
    low_freq_factor: PositiveFloat = 1.0
    """A frequency with fewer cycles than this in `original_length` tokens is divided by the whole `factor`."""
    high_freq_factor: PositiveFloat = 4.0
    """A frequency with more cycles than this in `original_length` tokens is left as it is."""
    original_length: NonNegativeInt = 0
    """The row length that the model was trained at before any scaling. With 0 it is read from the model or the run."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("'low_freq_factor' must be below 'high_freq_factor'.")
        return self


class ModelSettings(Section):
    """The section `model` as a user writes it and a run stores it. Its family's `ModelSpec` checks it further."""

    family: str = Field(
        description=f"Which backbone to train. One of {', '.join(f'`{name}`' for name in FAMILIES)}, "
        "or a family of your own as module:name."
    )
    init_from: Annotated[str | None, Key.READS | Key.FREE | Key.TO_BEGIN] = None
    """A run, an exported folder or a Hugging Face name to start from. It decides the shape and tokenizer, and
    [some defaults](import_export.md#what-a-model-brings)."""
    base_model: Annotated[str | None, Key.FREE] = None
    """The Hugging Face model that an export's card names as its origin. By default `init_from` hands it down."""
    trained_length: Annotated[PositiveInt | None, Key.FREE] = None
    """The longest row that the model was trained for before this run. By default `init_from` hands it down."""
    word_vectors: Annotated[str | None, Key.READS | Key.FREE] = None
    """A GloVe or fastText text file that seeds the embedding."""
    layers: PositiveInt = 4
    """Blocks in the stack; for T5, in the encoder."""
    width: PositiveInt = 256
    """Size of the hidden state."""
    heads: PositiveInt = 4
    """Attention heads."""
    head_size: PositiveInt | None = None
    """Size of one head; by default width / heads. Only T5 and Llama may differ from that."""
    kv_heads: PositiveInt | None = None
    """ModernBERT and Llama: key-value heads, each shared by a group of heads; by default one for each head."""
    ffn: PositiveInt = 1024
    """Inner size of the feed-forward layers; for ELMo, the size of an LSTM cell."""
    activation: Activation | None = None
    """The activation of the feed-forward layers; by default the family's own."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of LayerNorm or RMSNorm; by default the family's own."""
    init_std: PositiveFloat = 0.02
    """All but T5 and ELMo: standard deviation of the initial weights. Narrow models learn sooner with a larger one."""
    dropout: Annotated[float, Field(ge=0, lt=1), Key.PHASE] = 0.1
    """One rate for every dropout site. ModernBERT drops only attention's output, and Llama that and the FFN's. A run
    that starts from a model takes that model's rate by default."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; by default the tokenizer's size. For ELMo, the most words to predict."""
    memory: NonNegativeInt | None = None
    """XLNet: tokens remembered from earlier windows; by default three quarters of `data.seq_len`."""
    clamp_distance: PositiveInt | None = None
    """XLNet: distances beyond this share one position vector."""
    version: Literal["1.0", "1.1"] = "1.0"
    """T5: 1.1 has a gated GELU and an output layer of its own."""
    decoder_layers: PositiveInt | None = None
    """T5: by default as many as the encoder has."""
    buckets: Annotated[int, Field(ge=4)] = 32
    """T5: rows of the relative bias table."""
    max_distance: PositiveInt = 128
    """T5: distances beyond this share one bucket."""
    padding_id: NonNegativeInt | None = None
    """BERT: set it to the id of the padding token to get a RoBERTa, whose positions start after that number."""
    multilingual: bool = False
    """RoBERTa and T5 v1.1: export as XLM-R or mT5, which compute the same."""
    positions: PositiveInt | None = None
    """BERT, UniLM and GPT: rows of the position table; by default 512, or `data.seq_len` if that is more."""
    segments: NonNegativeInt | None = None
    """The number of token types: by default 2 in BERT and 6 in UniLM. A BERT with 0 is exported as a DistilBERT."""
    next_sentence: bool | None = None
    """BERT and UniLM: have the next-sentence head; by default if an objective uses it."""
    rope_base: Annotated[RopeBase | None, Key.PHASE] = None
    """Base of the rotary positions: by default 160,000 in ModernBERT and 10,000 in Llama."""
    local_rope_base: RopeBase | None = None
    """ModernBERT: the base in layers with a window; by default 10,000."""
    rope_scaling: Annotated[RopeScaling | None, Key.PHASE] = None
    """Llama: scale the rotation as Llama 3 does."""
    window: NonNegativeInt | None = None
    """The sliding window of attention, in tokens; 0 turns it off. In ModernBERT a token sees half of it to each side,
    and the default is 128. In Llama a token sees this many, itself included, and the default is 0."""
    global_layers: tuple[NonNegativeInt, ...] | None = None
    """The layers without the sliding window, counted from 0: by default every third in ModernBERT, none in Llama."""
    pooling: Literal["mean", "first"] | None = None
    """ModernBERT: whether a classifier reads the mean of a row's tokens, which is the default, or the first."""
    qk_norm: bool = False
    """Llama: an RMSNorm on each head's queries and keys, as in Qwen3."""
    qkv_bias: bool = False
    """Llama: biases on queries, keys and values, as in Qwen2."""
    tied: bool = True
    """Llama: use the embedding as the output layer."""
    causal: bool | None = None
    """BERT, UniLM, ModernBERT, GPT and Llama: whether a token sees only those before it, in tasks and in an export.
    Pretraining sets it to match the objective, except under your own or a mixture of causal and masked ones."""
    characters: CharacterConfig = Field(default_factory=CharacterConfig)
    """ELMo: the word encoder."""
    cell_clip: PositiveFloat | None = 3.0
    """ELMo: bound on the LSTM's cell."""
    projection_clip: PositiveFloat | None = 3.0
    """ELMo: bound on the LSTM's output."""
    skip_connections: bool = True
    """ELMo: add the input of each LSTM but the first to its output."""
    negatives: NonNegativeInt = 8192
    """ELMo: words sampled for the softmax in training. 0, or as many as there are words, takes all."""
    head: Literal["lm", "classify", "qa", "qa_conditional", "none"] = "lm"
    """The output layers on top of the backbone. `finetune` sets it; `qa_conditional` is XLNet's own span head."""
    labels: Annotated[tuple[Name, ...], Key.TEXT] = ()
    """The classes of a classifier, in order. With only one, it predicts a score. `finetune` sets them."""

    @field_validator("family")
    @classmethod
    def _known_family(cls, family: str) -> str:
        if family not in FAMILIES and ":" not in family:
            raise ValueError(f"There is no family '{family}'. {did_you_mean(family, FAMILIES)}")
        return family

    @model_validator(mode="before")
    @classmethod
    def _version_as_text(cls, values: object) -> object:
        if isinstance(values, dict) and isinstance(values.get("version"), float):
            return {**values, "version": str(values["version"])}
        return values

    @model_validator(mode="after")
    def _one_embedding(self) -> Self:
        if self.init_from and self.word_vectors:
            raise ValueError("Set 'init_from' or 'word_vectors', not both: each supplies the embedding.")
        return self


class ModelConfig(ModelSettings):
    """The section `model` as model code reads it: every size is known, and what a family lacks has size 0."""

    rows: Any = Field(exclude=True)
    """The family's `RowFormat`. `rows.row_format` reads it."""
    unset: frozenset[str] = Field(exclude=True)
    """The keys that neither the user nor the family set. They are stored as null."""
    vocab_size: int = 0
    """Only a published ELMo has none: its files hold no softmax."""
    activation: Activation
    head_size: int
    kv_heads: int
    norm_eps: float = 1e-5
    memory: int = 0
    decoder_layers: int = 0
    positions: int = 0
    segments: int = 0
    next_sentence: bool = False
    rope_base: Annotated[float, Key.PHASE] = 0.0
    local_rope_base: float = 0.0
    window: int = 0
    global_layers: tuple[int, ...] = ()
    pooling: Literal["mean", "first"] = "first"
    causal: bool = False

    @property
    def regresses(self) -> bool:
        """Whether its head gives one score for a row."""
        return self.head == "classify" and len(self.labels) == 1

    @property
    def max_positions(self) -> int | None:
        """The longest row that it can read, if it has a table of positions."""
        return self.positions or None

    @property
    def token_types(self) -> int:
        """The rows of its table of token types."""
        return self.segments

    @property
    def memory_length(self) -> int:
        """The tokens that each layer remembers from earlier windows."""
        return self.memory

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it, in tasks and in an export."""
        return self.causal

    @property
    def has_pair_head(self) -> bool:
        """Whether its pretraining head also classifies a row's pair of texts."""
        return self.next_sentence

    @property
    def characters_per_word(self) -> int | None:
        """The slots of a word's spelling, if it reads words by their characters."""
        return self.characters.per_word if self.rows.predicts_words else None

    @property
    def block_count(self) -> int:
        """The blocks of all its stacks."""
        return self.layers + self.decoder_layers

    @property
    def head_dim(self) -> int:
        """The size of one attention head."""
        return self.head_size

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads

    @classmethod
    def from_settings(cls, settings: ModelSettings, rows: Any) -> Self:
        unset = frozenset(key for key, value in settings if value is None and key in cls.__annotations__)
        values = {key: value for key, value in settings if key not in unset}
        values.setdefault("head_size", settings.width // settings.heads)
        values.setdefault("kv_heads", settings.heads)
        return cls(rows=rows, unset=unset, **values)

    @model_serializer(mode="wrap")
    def _as_stored(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: None if key in self.unset else value for key, value in serialize(self).items()}
