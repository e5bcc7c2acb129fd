"""How each family is asked for a next token, with a key-value cache or without."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.inference.predictor import Predictor
from maskwork.inference.search import Hypothesis
from maskwork.models.cache import KeyValueCache
from maskwork.objectives import Vocabulary
from maskwork.objectives.text_to_text import TARGET_SEGMENT, source_then_target


def _asking(inputs: Tokens, decoder: Tokens | None = None) -> Example:
    """For the prediction at the last token."""
    return Example(inputs, np.array([len((decoder or inputs).ids) - 1]), np.zeros(1, np.int64), decoder=decoder)


def _padded_on_the_left(example: Example, length: int) -> Example:
    """So that all rows' newest tokens share a column of the cache."""
    inputs, count = example.inputs, len(example.inputs.ids)

    def padded(values: Integers | int, fill: int = 0) -> Integers:
        return np.concatenate((np.full(length - count, fill), np.broadcast_to(values, count)))

    return _asking(
        Tokens(
            padded(inputs.ids),
            padded(inputs.rank),
            padded(0, PADDING),
            padded(inputs.segment),
            padded(np.arange(count)),
        )
    )


class ModelStepper:
    marks = 0
    """Tokens that a row has besides the prompt and the output."""
    provisional = 0
    """Trailing tokens of a pass that do not stay in the cache."""
    cacheable = True
    stop: int | None = None

    def __init__(self, predictor: Predictor, vocabulary: Vocabulary, prompts: Sequence[Integers], cached: bool) -> None:
        self.predictor, self.vocabulary, self.prompts = predictor, vocabulary, prompts
        self.cache = KeyValueCache() if cached and self.cacheable else None
        self._going: list[int] = []
        self._fed = 0

    def need(self, token: str) -> int:
        return self.vocabulary.need(token, f"Generating with {self.predictor.model.config.family}")

    def whole(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        raise NotImplementedError

    def newest(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        """The part of `whole` that the cache lacks."""
        raise NotImplementedError

    def logits(self, prompts: Sequence[int], hypotheses: Sequence[Hypothesis]) -> Tensor:
        rows = [
            (self.prompts[prompts[row * len(prompts) // len(hypotheses)]], hypothesis.tokens)
            for row, hypothesis in enumerate(hypotheses)
        ]
        if self.cache and self._going:
            device = self.predictor.device
            ended = len(prompts) < len(self._going)
            parents = [hypothesis.parent for hypothesis in hypotheses]
            moved = ended or parents != list(range(len(parents)))
            kept = torch.tensor([self._going.index(prompt) for prompt in prompts], device=device) if ended else None
            self.cache.advance(
                self._fed - self.provisional, torch.tensor(parents, device=device) if moved else None, kept
            )
            examples = [self.newest(*row) for row in rows]
        else:
            examples = [self.whole(*row) for row in rows]
            if self.cache and not examples[0].decoder:
                length = max(len(example.inputs.ids) for example in examples)
                examples = [_padded_on_the_left(example, length) for example in examples]
        self._going = list(prompts)
        self._fed = len((examples[0].decoder or examples[0].inputs).ids)
        return self.predictor(examples, cache=self.cache)[:, 0]


class T5Stepper(ModelStepper):
    marks = 1

    @property
    def stop(self) -> int:  # type: ignore[override]
        return self.need("eos")

    def whole(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        return _asking(
            Tokens(np.append(prompt, self.stop)),
            Tokens(np.array([self.need("pad"), *output]), rank=np.arange(len(output) + 1)),
        )

    def newest(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        last = Tokens(np.array(output[-1:]), rank=len(output))
        return _asking(last, last)


class GptStepper(ModelStepper):
    @property
    def stop(self) -> int:  # type: ignore[override]
        return self.need("eos")

    def whole(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        ids = np.array([*(prompt if len(prompt) else [self.stop]), *output])
        return _asking(Tokens(ids, rank=np.arange(len(ids))))

    def newest(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        place = np.array([max(1, len(prompt)) + len(output) - 1])
        return _asking(Tokens(np.array(output[-1:]), rank=place, position=place))


class UnilmStepper(ModelStepper):
    """It fills in a mask token at the end, whose keys and values are then dropped."""

    marks, provisional = 2, 1

    @property
    def stop(self) -> int:  # type: ignore[override]
        return self.need("sep")

    def whole(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        return _asking(
            source_then_target(
                np.array([self.need("cls"), *prompt, self.stop, *output, self.need("mask")]), len(prompt) + 2
            )
        )

    def newest(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        places = np.arange(2) + len(prompt) + 1 + len(output)
        return _asking(
            Tokens(np.array([output[-1], self.need("mask")]), rank=places, segment=TARGET_SEGMENT, position=places)
        )


class XlnetStepper(ModelStepper):
    """It reads the query stream at a placeholder. The text before is bidirectional, so no cache is exact."""

    cacheable = False

    def whole(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        ids = np.array([*prompt, *output, 0])
        return _asking(Tokens(ids, rank=(np.arange(len(ids)) == len(ids) - 1).astype(np.int32)))


STEPPERS: dict[str, type[ModelStepper]] = {
    "t5": T5Stepper,
    "gpt": GptStepper,
    "unilm": UnilmStepper,
    "xlnet": XlnetStepper,
}
