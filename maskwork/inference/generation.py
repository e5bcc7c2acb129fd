"""From texts to the texts that a model writes after them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from maskwork.batch import Integers
from maskwork.config import DecodingConfig, ModelConfig
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.inference.decoding import DECODE_ADAPTERS, DecodeAdapter
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.search import search
from maskwork.models.registry import families_where, get_model_spec


@dataclass(frozen=True)
class Generator:
    """Decoding settings that have been checked against a model, and the search that they describe."""

    model: ModelConfig
    bundle: TokenizerBundle
    settings: DecodingConfig
    rows: int = 32
    seed: int = 0
    cached: bool = True

    def __post_init__(self) -> None:
        if self.settings.temperature and self.settings.beams > 1:
            raise UserError("Choose sampling (a temperature) or beams, not both.")
        if not self.settings.temperature and (self.settings.top_k or self.settings.top_p < 1):
            raise UserError("top-k and top-p are for sampling: set a temperature too.")
        if self.max_prompt_len < 1:
            raise UserError(
                f"The model has {self.model.positions} positions, "
                f"too few for {self.settings.max_new_tokens} new tokens."
            )

    @property
    def _adapter(self) -> type[DecodeAdapter]:
        decoding = get_model_spec(self.model.family).decoding
        if decoding is None or self.model.head != "lm":
            raise UserError(
                f"Generating needs a language model of {', '.join(families_where(lambda spec: spec.decoding))}; "
                f"this is {self.model.family} with the head '{self.model.head}'."
            )
        return DECODE_ADAPTERS[decoding]

    @property
    def max_prompt_len(self) -> int:
        """What the output leaves of the model's positions. A model without a table of them has no limit."""
        return (self.model.positions or sys.maxsize) - self.settings.max_new_tokens - self._adapter.special_tokens

    def generate(self, predictor: Predictor, prompts: Sequence[Integers]) -> list[str]:
        tokenizer, adapter, max_len = self.bundle.tokenizer, self._adapter, self.max_prompt_len
        repeatable = set[int]()
        for text in self.settings.repeatable:
            repeatable.update(tokenizer.encode(text).ids[-1:], tokenizer.encode(f" {text}").ids[-1:])
        prompts = [ids[-max_len:] if adapter.keeps_prompt_end else ids[:max_len] for ids in prompts]

        def search_batch(indices: list[int]) -> list[tuple[int, ...]]:
            model = adapter(predictor, self.bundle.vocabulary, [prompts[index] for index in indices], self.cached)
            return search(model, [(self.seed, index) for index in indices], self.settings, repeatable)

        outputs = map_in_batches(search_batch, range(len(prompts)), self.rows, lambda index: len(prompts[index]))
        return [tokenizer.decode(list(tokens)) for tokens in outputs]
