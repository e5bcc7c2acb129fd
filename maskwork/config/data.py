"""What the model reads, and what it is asked to predict."""

from pydantic import ConfigDict, PositiveFloat, PositiveInt, field_validator

from maskwork.config.section import Section


class ObjectiveConfig(Section):
    """An objective's name, with its own settings beside it. The objective checks those."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """By default the family's own."""


class SourceConfig(Section):
    path: str
    """A prepared folder or URL, or raw text."""
    weight: PositiveFloat | None = None
    """Share of the rows, relative to the other sources."""
    objective: ObjectiveConfig | None = None
    """By default the run's `objective`."""


class DataConfig(Section):
    train: tuple[SourceConfig, ...]
    """A prepared folder or URL, raw text, or a weighted list of them."""
    seq_len: PositiveInt = 512
    """Tokens in a row."""

    @field_validator("train", mode="before")
    @classmethod
    def _paths_as_sources(cls, value: object) -> object:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]
