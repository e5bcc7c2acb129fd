"""What the model reads, and what it is asked to predict."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from maskwork.config.section import Key, Name, Section
from maskwork.config.urls import redact_url
from maskwork.config.values import PositiveSeconds


class ObjectiveConfig(Section):
    """An objective's name, with its own settings beside it. The objective checks those."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """By default the family's own."""

    @property
    def is_contrastive(self) -> bool:
        return self.name == "contrastive"


class StepConfig(Section):
    """A step's name, with its own settings beside it. The step checks those."""

    model_config = ConfigDict(extra="allow")

    name: str = "plain"
    """What a step computes: `plain`, or your own as `module:Class`, with its settings beside it."""


class SourceConfig(Section):
    path: Annotated[str, Key.READS | Key.FREE]
    """A prepared folder or URL, or raw text."""
    weight: PositiveFloat | None = None
    """Share of the rows, relative to the other sources."""
    objective: ObjectiveConfig | None = None
    """By default the run's `objective`."""
    input: Annotated[Name | None, Key.TEXT] = None
    """A supervised source: the field that the model reads, or a template such as "a: {one} b: {two}"."""
    target: Annotated[Name | None, Key.TEXT] = None
    """A supervised source: the field, or template, that the model writes."""
    negatives: Annotated[tuple[Name, ...], Key.TEXT] = ()
    """For `contrastive`, whose `input` is the query and `target` its document: the field, or fields, with hard
    negatives."""
    prefix: Annotated[str, Key.TEXT] = ""
    """A supervised source: text put before each input."""
    appends: NonNegativeInt | None = None
    """How many of a corpus's [appends](crawls.md#appending) are read. By default all that it has as the run begins."""

    def is_corpus(self, objective: ObjectiveConfig) -> bool:
        """Whether a run with this objective streams it from shards. T5's supervised sets are held in memory."""
        return not self.input or objective.is_contrastive

    @property
    def origin(self) -> str:
        """What it is read from, without any secret in its URL. A run knows a source by this and by its content."""
        fields = f" ({self.prefix}{self.input} -> {', '.join((str(self.target), *self.negatives))})"
        return redact_url(self.path) + fields * bool(self.input) + f" (append {self.appends})" * bool(self.appends)

    @field_validator("negatives", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return () if value is None else value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _check_supervised(self) -> "SourceConfig":
        if (self.input is None) != (self.target is None) or ((self.prefix or self.negatives) and self.input is None):
            raise ValueError("A supervised source needs both 'input' and 'target', which name fields of its one file.")
        if self.input and self.objective:
            raise ValueError("A supervised source takes no 'objective': it predicts its 'target'.")
        return self


def is_one_source(value: object) -> bool:
    """As against sources by name."""
    return (
        isinstance(value, dict) and isinstance(value.get("path"), str) and set(value) <= set(SourceConfig.model_fields)
    )


class StorageConfig(Section):
    timeout: PositiveSeconds = 30
    """Seconds to wait for a remote read."""
    retries: NonNegativeInt = 10
    """Further tries of a failed remote read, with pauses that double from 0.25 to 30 seconds."""
    cache: Annotated[Path | None, Key.WRITES] = None
    """A local folder for blocks read from URLs."""
    cache_size: ByteSize = ByteSize(10 * 2**30)
    """The most that the cache holds, such as 50GiB."""


class DataConfig(Section):
    train: Annotated[tuple[SourceConfig, ...], Key.READS | Key.PHASE]
    """A prepared folder or URL, raw text, or a weighted list of them."""
    valid: Annotated[dict[Name, SourceConfig], Key.FREE] = Field(default_factory=dict)
    """Text to validate on: sources as in `train`, or by name, as in `{news: PATH}`. By default, the text that is held
    out of `train`."""
    pairs: Annotated[str | None, Key.READS | Key.FREE] = None
    """Minimal pairs, such as BLiMP's, to score at each validation. See [evaluation](evaluation.md#minimal-pairs)."""
    seq_len: Annotated[PositiveInt, Key.PHASE] = 512
    """Tokens in a row; for ELMo, words."""
    temperature: Annotated[PositiveFloat, Key.PHASE] = 1.0
    """Sources without weights are drawn in proportion to size ** (1 / temperature)."""
    size_cap: Annotated[PositiveInt | None, Key.PHASE] = None
    """For `temperature`, a source with more examples than this counts as having this many."""
    tokenizer: Annotated[str | None, Key.READS | Key.FREE | Key.TO_BEGIN] = None
    """A tokenizer's folder, file or Hugging Face name. By default one is trained on raw text. Beside
    `model.init_from`, it [gives the model a new vocabulary](new_vocabulary.md)."""
    vocab_size: PositiveInt = 32000
    """For raw text: the size of the tokenizer to train."""
    take_up_appends: Annotated[bool, Key.JOB] = True
    """Whether `--amend` takes up the text that has been [appended](crawls.md#appending) to the run's corpora."""
    workers: Annotated[NonNegativeInt | Literal["auto"], Key.JOB] = "auto"
    """Processes that make each rank's rows. `auto` starts one, and more while they fall behind. 0 makes them in the
    rank."""
    storage: Annotated[StorageConfig, Key.FREE] = Field(default_factory=StorageConfig)
    """Reading from URLs."""

    @field_validator("train", mode="before")
    @classmethod
    def _paths_as_sources(cls, value: object) -> object:
        entries = value if isinstance(value, list | tuple) else [value]
        if not entries:
            raise ValueError("Name at least one corpus.")
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("valid", mode="before")
    @classmethod
    def _paths_as_sets(cls, value: object) -> object:
        entries = [value] if isinstance(value, str) or is_one_source(value) else value or []
        if isinstance(entries, list | tuple) and all(isinstance(each, str) or is_one_source(each) for each in entries):
            paths = [each if isinstance(each, str) else each["path"] for each in entries]
            value = dict(zip((PurePosixPath(urlsplit(path).path).name or path for path in paths), entries, strict=True))
            if len(value) < len(paths):
                raise ValueError("Two sets have the same file name. Name them, as in {news: PATH, code: PATH}.")
        if not isinstance(value, dict):
            raise ValueError("Give one source, a list of them, or sources by name, as in {news: PATH, code: PATH}.")
        if any(isinstance(entry, dict) and entry.get("weight") for entry in value.values()):
            raise ValueError("A set to validate on takes no 'weight'.")
        return {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in value.items()}
