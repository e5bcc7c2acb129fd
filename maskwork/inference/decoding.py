"""The ways of asking a model for its next token, with a key-value cache or without."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.inference.predictor import Predictor
from maskwork.inference.search import Hypothesis
from maskwork.models.cache import KeyValueCache
from maskwork.models.spec import Decoding
from maskwork.rows import Vocabulary
from maskwork.rows.single_stack import TARGET_SEGMENT, source_then_target


def _predict_last(inputs: Tokens, decoder: Tokens | None = None) -> Example:
    """An example whose one target is its last token."""
    return Example(inputs, np.array([len((decoder or inputs).ids) - 1]), np.zeros(1, np.int64), decoder=decoder)


def _pad_left(example: Example, length: int) -> Example:
    """Pad a row on the left, so that all rows' newest tokens share a column of the cache."""
    inputs, count = example.inputs, len(example.inputs.ids)

    def padded(values: Integers | int, fill: int = 0) -> Integers:
        return np.concatenate((np.full(length - count, fill), np.broadcast_to(values, count)))

    ids, rank, segment = padded(inputs.ids), padded(inputs.rank), padded(inputs.segment)
    return _predict_last(Tokens(ids, rank, padded(0, PADDING), segment, position=padded(np.arange(count))))


class DecodeAdapter:
    """Turns prompts and the outputs so far into a model's rows, and keeps its key-value cache in step."""

    special_tokens = 0
    """Tokens that it adds to a prompt."""
    templated = False
    """Whether its prompts come with the special tokens of the model's template."""
    provisional = 0
    """Trailing tokens of a pass that do not stay in the cache."""
    cacheable = True
    stop_token: str | None = "eos"
    keeps_prompt_end = False
    """Whether a prompt that is too long loses its beginning: a continuation needs the end, a summary the start."""

    def __init__(
        self,
        predictor: Predictor,
        vocabulary: Vocabulary,
        prompts: Sequence[Integers],
        cached: bool,
        stops: Sequence[int],
    ) -> None:
        """`stops` are the model's own end tokens, if it has others than the tokenizer's."""
        self.predictor, self.vocabulary, self.prompts = predictor, vocabulary, prompts
        self.cache = KeyValueCache() if cached and self.cacheable else None
        self._active: list[int] = []
        self._last_length = 0
        if not stops or self.stop_token != "eos":
            stops = [self.need(self.stop_token)] if self.stop_token else []
        self.stops = frozenset(stops)

    def need(self, token: str) -> int:
        return self.vocabulary.need(token, f"Generating with {self.predictor.model.config.family}")

    def full_row(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        """The row that asks for the token after `output`."""
        raise NotImplementedError

    def uncached_part(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        """The part of `full_row` that the cache lacks."""
        raise NotImplementedError

    def logits(self, prompts: Sequence[int], hypotheses: Sequence[Hypothesis]) -> Tensor:
        """See `NextTokenScorer`."""
        rows_per_prompt = len(hypotheses) // len(prompts)
        rows = [(self.prompts[prompts[row // rows_per_prompt]], each.tokens) for row, each in enumerate(hypotheses)]
        if self.cache and self._active:
            self._advance(self.cache, prompts, [hypothesis.parent for hypothesis in hypotheses])
            examples = [self.uncached_part(*row) for row in rows]
        else:
            examples = [self.full_row(*row) for row in rows]
            if self.cache and not examples[0].decoder:
                length = max(len(example.inputs.ids) for example in examples)
                examples = [_pad_left(example, length) for example in examples]
        self._active = list(prompts)
        self._last_length = len((examples[0].decoder or examples[0].inputs).ids)
        return self.predictor(examples, cache=self.cache)[:, 0]

    def _advance(self, cache: KeyValueCache, prompts: Sequence[int], parents: list[int]) -> None:
        """Keep the last pass's keys and values, and reorder them if hypotheses have moved or prompts have ended."""
        device = self.predictor.device
        rows = kept_prompts = None
        if len(prompts) < len(self._active):
            kept_prompts = torch.tensor([self._active.index(prompt) for prompt in prompts], device=device)
        if kept_prompts is not None or parents != list(range(len(parents))):
            rows = torch.tensor(parents, device=device)
        cache.advance(self._last_length - self.provisional, rows, kept_prompts)


class EncoderDecoderAdapter(DecodeAdapter):
    """The encoder reads the prompt once, and the decoder starts from the padding token, as in T5."""

    special_tokens = 1

    def full_row(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        return _predict_last(
            Tokens(np.append(prompt, self.need("eos"))),
            Tokens(np.array([self.need("pad"), *output]), rank=np.arange(len(output) + 1)),
        )

    def uncached_part(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        last = Tokens(np.array(output[-1:]), rank=len(output), position=np.array([len(output)]))
        return _predict_last(last, last)


class CausalAdapter(DecodeAdapter):
    """The output continues the prompt, as in GPT."""

    templated = True
    keeps_prompt_end = True

    def full_row(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        ids = np.array([*prompt, *output])
        return _predict_last(Tokens(ids, rank=np.arange(len(ids))))

    def uncached_part(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        place = np.array([len(prompt) + len(output) - 1])
        return _predict_last(Tokens(np.array(output[-1:]), rank=place, position=place))


class MaskTokenAdapter(DecodeAdapter):
    """The model fills in a mask token at the end, as in UniLM. That token's keys and values are then dropped."""

    special_tokens = 2
    provisional = 1
    stop_token = "sep"

    def full_row(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        source = [self.need("cls"), *prompt, self.need("sep")]
        return _predict_last(source_then_target(np.array([*source, *output, self.need("mask")]), len(source)))

    def uncached_part(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        places = np.arange(2) + len(prompt) + 1 + len(output)
        return _predict_last(
            Tokens(np.array([output[-1], self.need("mask")]), rank=places, segment=TARGET_SEGMENT, position=places)
        )


class QueryStreamAdapter(DecodeAdapter):
    """The query stream is read at a placeholder, as in XLNet. The text before is bidirectional: no cache is exact."""

    cacheable = False
    stop_token = None

    def full_row(self, prompt: Integers, output: tuple[int, ...]) -> Example:
        ids = np.array([*prompt, *output, 0])
        rank = np.zeros(len(ids), np.int32)
        rank[-1] = 1  # So that the text does not see the placeholder.
        return _predict_last(Tokens(ids, rank=rank))


DECODE_ADAPTERS: dict[Decoding, type[DecodeAdapter]] = {
    "encoder_decoder": EncoderDecoderAdapter,
    "causal": CausalAdapter,
    "mask_token": MaskTokenAdapter,
    "query_stream": QueryStreamAdapter,
}
