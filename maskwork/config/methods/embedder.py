"""The settings of `contrastive`, which its objective, its step and its export all read."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from maskwork.config.data import ObjectiveConfig, SourceConfig
from maskwork.config.section import Section, validate

Pooling = Literal["mean", "first", "last"]


class Embedder(Section):
    """How a model makes one vector of a text."""

    pooling: Pooling | None = None
    """Which of the last layer's tokens give the vector. By default as in `model.init_from`; or else `last` for a causal
    model, and `mean` for any other."""
    query_prompt: str = ""
    """Text put before each query, such as "query: ". A source's `prefix` takes its place."""
    document_prompt: str = ""
    """Text put before each document and hard negative."""
    pool_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""

    @property
    def prompts(self) -> tuple[str, str]:
        return self.query_prompt, self.document_prompt

    def prompts_of(self, source: SourceConfig) -> tuple[str, str]:
        return source.prefix or self.query_prompt, self.document_prompt


class ContrastiveSettings(Embedder):
    """The settings of `contrastive`."""

    scale: PositiveFloat = 20
    """What cosines are multiplied by: one over the temperature."""
    sizes: tuple[PositiveInt, ...] = ()
    """Nested sizes (Matryoshka): the losses of the vectors cut to each of these widths are added. By default only the
    whole vector has one."""
    max_negatives: NonNegativeInt | None = None
    """The most hard negatives of a pair. Of more, a random choice is taken each time. By default all are."""
    mask_duplicates: bool = True
    """A query's negatives leave out copies of it and of its document, and the documents of its copies."""

    @classmethod
    def of(cls, objective: ObjectiveConfig) -> "ContrastiveSettings":
        return validate(cls, objective.model_extra or {}, "objective")

    @property
    def embedder(self) -> Embedder:
        return Embedder(**self.model_dump(include=set(Embedder.model_fields)))
