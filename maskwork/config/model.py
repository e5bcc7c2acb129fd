"""The shape of the model."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from maskwork.config.section import Section

Family = Literal["xlnet", "t5", "unilm", "bert", "gpt", "elmo"]


class ModelConfig(Section):
    family: Family
    """Which backbone to train."""
    layers: PositiveInt = 4
    """Blocks in the stack; for T5, in the encoder."""
    width: PositiveInt = 256
    """Size of the hidden state."""
    heads: PositiveInt = 4
    """Attention heads."""
    head_size: PositiveInt | None = None
    """Size of one head; by default width / heads. Only T5 may differ from that."""
    ffn: PositiveInt = 1024
    """Inner size of the feed-forward layers."""
    activation: Literal["relu", "gelu", "gelu_tanh"] | None = None
    """By default the family's own."""
    norm_eps: PositiveFloat | None = None
    """By default the family's own."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """One rate for every dropout site."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; by default the tokenizer's size."""
    memory: NonNegativeInt | None = None
    """XLNet: tokens remembered from earlier windows; by default three quarters of `data.seq_len`."""
    clamp_distance: PositiveInt | None = None
    """XLNet: distances beyond this share one position vector."""
    version: Literal["1.0", "1.1"] = "1.0"
    """T5: 1.1 has a gated GELU and an output layer of its own."""
    decoder_layers: PositiveInt | None = None
    """T5: by default as many as the encoder has."""

    @model_validator(mode="before")
    @classmethod
    def _version_as_text(cls, values: object) -> object:
        if isinstance(values, dict) and isinstance(values.get("version"), float):
            return {**values, "version": str(values["version"])}
        return values

    @model_validator(mode="after")
    def _check_family(self) -> "ModelConfig":
        for key, families in _ONLY_FOR.items():
            if self.family not in families and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' applies to {' and '.join(families)}, not to {self.family}.")
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}.")
        if self.family == "xlnet" and self.width % 2:
            raise ValueError(f"XLNet's position vectors need an even width, not {self.width}.")
        return self


_ONLY_FOR: dict[str, tuple[Family, ...]] = {
    "memory": ("xlnet",),
    "clamp_distance": ("xlnet",),
    "head_size": ("t5",),
    "version": ("t5",),
    "decoder_layers": ("t5",),
}
