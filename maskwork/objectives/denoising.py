"""T5's objectives (Raffel et al., 2020), and UL2's mixture of them (Tay et al., 2023)."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, WeightedObjective, Window
from maskwork.rows.encoder_decoder import encoder_decoder
from maskwork.rows.packing import Packing, separated, text_tokens
from maskwork.rows.vocabulary import HOW_TO_ADD

Density = Annotated[float, Field(gt=0, lt=1)]


class IidSettings(Section):
    """The settings of `iid_denoising`."""

    noise_density: Density = 0.15
    """Share of the tokens that are hidden."""


class SpanSettings(IidSettings):
    """The settings of `span_corruption`."""

    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """Mean length of a hidden span."""


class PrefixSettings(Section):
    """The settings of `prefix_lm`."""

    noise_density: Annotated[float, Field(gt=0, le=0.5)] = 0.5
    """Mean share of the tokens that are predicted."""


def noise_and_spans(raw: int, density: float, mean_span: float) -> tuple[int, int]:
    """How many of `raw` tokens are hidden, and in how many spans."""
    noise = min(max(round(raw * density), 1), raw - 1)
    return noise, max(1, round(noise / mean_span))


def raw_length(length: int, density: float, mean_span: float) -> int:
    """The most tokens whose corrupted form, with its end token, fits in `length`."""

    def input_length(raw: int) -> int:
        noise, spans = noise_and_spans(raw, density, mean_span)
        return raw - noise + spans + 1

    raw = 2
    while input_length(raw + 1) <= length:
        raw += 1
    # With half of the text hidden, rounding can make the target one token longer than the input.
    noise, _ = noise_and_spans(raw, density, mean_span)
    return raw - 1 if density == 0.5 and noise > raw - noise else raw


class _Denoising(Objective):
    """The base of T5's objectives. `mode` is a token of UL2's, which opens the input."""

    shortest_window = 2

    def __init__(self, context: ObjectiveContext, mode: int | None) -> None:
        self.start = context.vocabulary.need("pad", "A T5 objective")
        self.eos = context.vocabulary.need("eos", "A T5 objective")
        self.sentinels = np.array(context.vocabulary.sentinels, np.int64)
        self.opening = np.array([] if mode is None else [mode], np.int64)
        self.closing = np.array([self.eos])
        self.max_len = context.length - len(self.opening)
        if self.max_len < 3:
            raise UserError(f"This objective needs data.seq_len of at least {3 + len(self.opening)}.")

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        tokens = separated(window, self.eos, self.window).tokens
        example, consumed = self.example_of(tokens, rng), text_tokens(tokens, self.eos)
        if consumed == self.window:
            return example
        return replace(example, hidden=example.hidden & (example.labels != self.eos), consumed=consumed)

    @abstractmethod
    def example_of(self, tokens: Integers, rng: np.random.Generator) -> Example:
        """Of at most a window's tokens, with the end token between their documents."""

    def reads(self, window: int) -> None:
        self.window, self.packing = window, Packing(window, 1, window)

    def need_sentinels(self, count: int) -> None:
        if count > len(self.sentinels):
            raise UserError(
                f"A row would have {count} spans, but the tokenizer has {len(self.sentinels)} sentinels "
                "(<extra_id_N>). Shorten data.seq_len, hide less, or use a tokenizer with more."
            )

    def corrupt(self, tokens: Integers, noise: NDArray[np.bool_]) -> Example:
        """Each hidden span becomes a sentinel in the input, and follows that sentinel in the target."""
        opens = noise.copy()
        opens[1:] &= ~noise[:-1]
        (firsts,) = opens.nonzero()
        sentinels = self.sentinels[: len(firsts)]
        inputs = tokens.astype(np.int64)
        inputs[firsts] = sentinels
        hidden = tokens[noise]
        # The target holds the hidden text, a sentinel in a slot before each span, and the end token.
        is_text = np.ones(len(hidden) + len(firsts) + 1, np.bool_)
        slots = opens[noise].nonzero()[0] + np.arange(len(firsts))
        is_text[slots] = is_text[-1] = False
        labels = np.empty(len(is_text), np.int64)
        labels[is_text] = hidden
        labels[slots] = sentinels
        labels[-1] = self.eos
        kept = np.concatenate((self.opening, inputs[opens | ~noise], self.closing))
        return encoder_decoder(kept, labels, self.start, is_text)


class SpanCorruption(_Denoising):
    """Hides a fixed number of tokens in a fixed number of spans, of random lengths."""

    def __init__(self, context: ObjectiveContext, settings: SpanSettings, mode: int | None = None) -> None:
        super().__init__(context, mode)
        self.reads(raw_length(self.max_len, settings.noise_density, settings.mean_span))
        self.settings = settings
        self.noise, self.spans = noise_and_spans(self.window, settings.noise_density, settings.mean_span)
        self.predictions = self.noise + self.spans + 1
        self.need_sentinels(self.spans)
        if self.spans > self.window - self.noise:
            raise UserError(
                f"{self.spans} spans cannot be kept apart by {self.window - self.noise} tokens. "
                "Lower objective.noise_density or raise objective.mean_span."
            )
        self.alternating = np.arange(2 * self.spans) % 2 == 1

    def example_of(self, tokens: Integers, rng: np.random.Generator) -> Example:
        hidden, spans = noise_and_spans(len(tokens), self.settings.noise_density, self.settings.mean_span)
        spans = min(spans, len(tokens) - hidden)
        lengths = np.empty(2 * spans, np.int64)
        lengths[0::2] = _positive_parts(len(tokens) - hidden, spans, rng)
        lengths[1::2] = _positive_parts(hidden, spans, rng)
        noise = self.alternating[: 2 * spans].repeat(lengths)
        # The published pattern always ends in noise, so a short text would only ever lose its tail.
        return self.corrupt(tokens, noise[::-1] if rng.random() < 0.5 else noise)


def _positive_parts(total: int, parts: int, rng: np.random.Generator) -> Integers:
    """A uniformly random way to write `total` as a sum of that many positive numbers."""
    cuts = np.concatenate(([0, total], rng.permutation(total - 1)[: parts - 1] + 1))
    cuts.sort()
    return cuts[1:] - cuts[:-1]


class IidDenoising(_Denoising):
    """Hides each token independently. Spans for which there is no sentinel left stay visible."""

    def __init__(self, context: ObjectiveContext, settings: IidSettings) -> None:
        super().__init__(context, None)
        self.reads(self.max_len - 1)
        self.density = settings.noise_density
        spans = max(1, round(self.window * self.density * (1 - self.density)))
        self.predictions = round(self.window * self.density) + spans + 1
        self.need_sentinels(spans)

    def example_of(self, tokens: Integers, rng: np.random.Generator) -> Example:
        noise = rng.random(len(tokens)) < self.density
        (later_spans,) = (noise[1:] & ~noise[:-1]).nonzero()
        affordable = len(self.sentinels) - 1 if noise[0] else len(self.sentinels)
        if len(later_spans) > affordable:
            noise[later_spans[affordable] + 1 :] = False
        return self.corrupt(tokens, noise)


class PrefixLm(_Denoising):
    """The encoder reads the text up to a random cut, and the decoder predicts the rest."""

    def __init__(self, context: ObjectiveContext, settings: PrefixSettings, mode: int | None = None) -> None:
        super().__init__(context, mode)
        self.reads(self.max_len)
        self.density = settings.noise_density
        self.predictions = (self.window - self.earliest_cut(self.window) + 1) // 2 + 1

    def earliest_cut(self, size: int) -> int:
        """The cut is uniform from here to the end, so on average half of that range is predicted."""
        return max(1, round((1 - 2 * self.density) * (size - 1)))

    def example_of(self, tokens: Integers, rng: np.random.Generator) -> Example:
        cut = int(rng.integers(self.earliest_cut(len(tokens)), len(tokens)))
        inputs = np.concatenate((self.opening, tokens[:cut], self.closing))
        labels = np.concatenate((tokens[cut:], self.closing))
        return encoder_decoder(inputs, labels, self.start, np.arange(len(labels)) < len(labels) - 1)


def ul2(context: ObjectiveContext, settings: Section) -> list[WeightedObjective]:
    """UL2's seven denoisers, with equal weights: two regular, four extreme and one sequential."""
    if not context.vocabulary.modes:
        raise UserError(f"ul2 needs the tokens [NLU], [NLG] and [S2S], which this tokenizer lacks. {HOW_TO_ADD}")
    regular, extreme, sequential = context.vocabulary.modes

    def spans(kind: str, mode: int, mean_span: int, density: float) -> WeightedObjective:
        objective = SpanCorruption(context, SpanSettings(noise_density=density, mean_span=mean_span), mode)
        return WeightedObjective(f"ul2_{kind}_{mean_span}_{round(density * 100)}", 1, objective)

    return [
        *(spans("r", regular, mean_span, 0.15) for mean_span in (3, 8)),
        *(spans("x", extreme, *shape) for shape in ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))),
        WeightedObjective("ul2_s", 1, PrefixLm(context, PrefixSettings(noise_density=0.25), sequential)),
    ]
