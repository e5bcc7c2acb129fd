"""Greedy search, sampling and beam search, as one loop over any model that can score a next token."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from maskwork.config import DecodingConfig
from maskwork.data_pipeline.keyed_random import uniform


class Hypothesis(NamedTuple):
    score: float
    tokens: tuple[int, ...]
    parent: int = 0
    """The row, in the last step, that it continues."""


class Stepper(Protocol):
    stop: int | None

    def logits(self, prompts: Sequence[int], hypotheses: Sequence[Hypothesis]) -> Tensor:
        """Of each hypothesis's next token. The prompts that go on have equally many hypotheses, in order."""


def length_divisor(length: int, settings: DecodingConfig) -> float:
    return float((length if settings.length_style == "plain" else (5 + length) / 6) ** settings.length_penalty)


def repeats(tokens: Sequence[int], size: int, repeatable: Collection[int]) -> list[int]:
    """The next tokens that would complete a run of `size` that is already there."""
    ending = tuple(tokens[len(tokens) - size + 1 :]) if size > 1 else ()
    runs = (tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1))
    return [run[-1] for run in runs if run[:-1] == ending and not any(token in repeatable for token in run)]


@dataclass
class _Beam:
    live: list[Hypothesis]
    finished: list[Hypothesis] = field(default_factory=list)

    def extend(self, candidates: list[Hypothesis], stop: int | None, settings: DecodingConfig) -> bool:
        """Take the best candidates, which come sorted. Returns whether to go on."""
        length, width = len(candidates[0].tokens), settings.beams
        last = length == settings.max_new_tokens
        divisor = length_divisor(length, settings)
        ended = [c for c in candidates[:width] if c.score > -math.inf and (last or c.tokens[-1] == stop)]
        self.finished = sorted(
            [*self.finished, *(c._replace(score=c.score / divisor) for c in ended)], key=lambda c: -c.score
        )[:width]
        self.live = [c for c in candidates if c.tokens[-1] != stop][:width]
        self.live += [candidates[0]._replace(score=-math.inf)] * (width - len(self.live))
        full = len(self.finished) == width
        hopeless = full and (
            settings.early_stopping or width == 1 or self.live[0].score / divisor <= self.finished[-1].score
        )
        return not (last or hopeless or self.live[0].score == -math.inf)


def search(
    stepper: Stepper, keys: Sequence[object], settings: DecodingConfig, repeatable: Collection[int] = ()
) -> list[tuple[int, ...]]:
    """The best output for each prompt, without its stop token. A prompt's key seeds its sampling."""
    beams = [_Beam([Hypothesis(0.0, ())]) for _ in keys]
    going = list(range(len(keys)))
    while going:
        rows = [hypothesis for prompt in going for hypothesis in beams[prompt].live]
        scores = stepper.logits(going, rows).log_softmax(1)
        each = len(rows) // len(going)
        for row, hypothesis in enumerate(rows if settings.no_repeat_ngram else ()):
            scores[row, repeats(hypothesis.tokens, settings.no_repeat_ngram, repeatable)] = -torch.inf
        if settings.temperature:
            values, tokens = _sample(
                scores, [uniform("sample", keys[prompt], len(rows[0].tokens)) for prompt in going], settings
            )
        else:
            # Twice the width, so that enough go on even if every beam's best choice is to stop.
            values, tokens = scores.topk(min(2 * settings.beams, scores.shape[1]))
        options = [
            [
                Hypothesis(hypothesis.score + value, (*hypothesis.tokens, token), row)
                for value, token in zip(*choices, strict=True)
            ]
            for row, (hypothesis, *choices) in enumerate(zip(rows, values.tolist(), tokens.tolist(), strict=True))
        ]
        ranked = (
            sorted((c for row in options[at * each : (at + 1) * each] for c in row), key=lambda c: -c.score)
            for at in range(len(going))
        )
        going = [
            prompt
            for prompt, candidates in zip(going, ranked, strict=True)
            if beams[prompt].extend(candidates, stepper.stop, settings)
        ]
    outputs = [(beam.finished or beam.live)[0].tokens for beam in beams]
    return [tokens[:-1] if tokens[-1] == stepper.stop else tokens for tokens in outputs]


def _sample(scores: Tensor, draws: list[float], settings: DecodingConfig) -> tuple[Tensor, Tensor]:
    ranked, tokens = scores.topk(min(settings.top_k or scores.shape[1], scores.shape[1]))
    chances = (ranked / settings.temperature).softmax(1)
    reached = (chances * (chances.cumsum(1) - chances < settings.top_p)).cumsum(1)
    choice = (reached < torch.tensor(draws, device=scores.device)[:, None] * reached[:, -1:]).sum(1, keepdim=True)
    return ranked.gather(1, choice), tokens.gather(1, choice)
