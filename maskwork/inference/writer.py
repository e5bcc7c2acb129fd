"""What every way of writing text shares: its settings are checked against the model, and its prompts are cut to fit."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from maskwork.batch import Integers
from maskwork.config import DecodingConfig, ModelConfig
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.inference.runner import Runner
from maskwork.rows import RowFormat, row_format

logger = logging.getLogger(__name__)

Decoding = TypeVar("Decoding", bound=DecodingConfig)


@dataclass(frozen=True)
class TextWriter(ABC, Generic[Decoding]):
    """Decoding settings that have been checked against a model, and a way to write by them."""

    model: ModelConfig
    tokenizer: ModelTokenizer
    settings: Decoding
    seed: int = 0
    stops: tuple[int, ...] = ()
    """The tokens that end an output."""
    cached: bool = True
    """Whether to keep keys and values between passes, where the model and the way of writing allow it."""

    def __post_init__(self) -> None:
        settings = self.settings
        self._check()
        if settings.temperature and settings.beams > 1:
            raise UserError("Choose sampling (a temperature) or beams, not both.")
        if not settings.temperature and (settings.top_k or settings.top_p < 1):
            raise UserError("top-k and top-p are for sampling: set a temperature too.")
        if self.max_prompt_len < 1:
            raise UserError(
                f"The model has {self.model.max_positions} positions, too few for {settings.max_new_tokens} new tokens."
            )

    @abstractmethod
    def _check(self) -> None:
        """Refuse a model or settings that this way of writing does not suit."""

    @abstractmethod
    def generate(self, runner: Runner, prompts: Sequence[Integers]) -> list[str]:
        """The text after each prompt."""

    @cached_property
    def _rows(self) -> RowFormat:
        return row_format(self.model, self.tokenizer.vocabulary)

    @property
    def max_prompt_len(self) -> int:
        """What the output leaves of the model's positions. A model without a table of them has no limit."""
        return (self.model.max_positions or sys.maxsize) - self.settings.max_new_tokens - self._rows.special_tokens(1)

    def _warn_of_cuts(self, prompts: Sequence[Integers]) -> None:
        most, positions = self.max_prompt_len, self.model.max_positions
        if lost := [len(prompt) - most for prompt in prompts if len(prompt) > most]:
            logger.warning(
                f"{len(lost):,} of {len(prompts):,} inputs are truncated to {most:,} tokens, and lose {sum(lost):,}. "
                f"They share the model's {positions:,} positions with max_new_tokens={self.settings.max_new_tokens}."
            )
