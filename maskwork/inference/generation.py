"""From texts to the texts that a model writes after them."""

from collections.abc import Sequence
from dataclasses import dataclass

from maskwork.batch import Integers
from maskwork.config import DecodingConfig, ModelConfig
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.inference.decoding import STEPPERS
from maskwork.inference.predictor import Predictor
from maskwork.inference.search import search
from maskwork.tasks.base import in_batches


@dataclass(frozen=True)
class Generator:
    model: ModelConfig
    bundle: TokenizerBundle
    settings: DecodingConfig
    rows: int = 32
    seed: int = 0
    cached: bool = True

    def __post_init__(self) -> None:
        if self.model.family not in STEPPERS or self.model.head != "lm":
            raise UserError(
                f"Generating needs a language model of {', '.join(STEPPERS)}; "
                f"this is {self.model.family} with the head '{self.model.head}'."
            )
        if self.settings.temperature and self.settings.beams > 1:
            raise UserError("Choose sampling (a temperature) or beams, not both.")
        if not self.settings.temperature and (self.settings.top_k or self.settings.top_p < 1):
            raise UserError("top-k and top-p are for sampling: set a temperature too.")
        if self.room is not None and self.room < 1:
            raise UserError(
                f"The model has {self.model.positions} positions, "
                f"too few for {self.settings.max_new_tokens} new tokens."
            )

    @property
    def room(self) -> int | None:
        """The longest prompt."""
        if not self.model.positions:
            return None
        return self.model.positions - self.settings.max_new_tokens - STEPPERS[self.model.family].marks

    def write(self, predictor: Predictor, prompts: Sequence[Integers]) -> list[str]:
        tokenizer, room = self.bundle.tokenizer, self.room
        repeatable = {
            token
            for text in self.settings.repeatable
            for spelling in (text, f" {text}")
            for token in tokenizer.encode(spelling).ids[-1:]
        }
        # A continuation needs its prompt's end; a summary needs the beginning.
        prompts = [ids[-room:] if room and self.model.family == "gpt" else ids[:room] for ids in prompts]

        def together(batch: list[tuple[int, Integers]]) -> list[tuple[int, ...]]:
            stepper = STEPPERS[self.model.family](
                predictor, self.bundle.vocabulary, [ids for _, ids in batch], self.cached
            )
            return search(stepper, [(self.seed, index) for index, _ in batch], self.settings, repeatable)

        outputs = in_batches(list(enumerate(prompts)), self.rows, lambda numbered: len(numbered[1]), together)
        return [tokenizer.decode(list(tokens)) for tokens in outputs]
