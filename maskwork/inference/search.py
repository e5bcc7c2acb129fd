"""Greedy search, sampling and beam search."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import to_device
from maskwork.config import DecodingConfig
from maskwork.data_pipeline.keyed_random import uniform
from maskwork.inference.decoding import Decoder

_NAN = -1
"""In the place of a token that was chosen from NaN."""
_WORTH_DROPPING = 0.8
"""The share of rows that are still writing, at which the others are dropped. That copies the cache."""


class Hypothesis(NamedTuple):
    """An output so far, with its log-probability."""

    score: float
    tokens: tuple[int, ...]
    parent: int = 0
    """The row, in the last step, that it continues."""


def length_divisor(length: int, settings: DecodingConfig) -> float:
    """What a finished hypothesis's score is divided by."""
    base = length if settings.length_style == "plain" else (5 + length) / 6
    return float(base**settings.length_penalty)


def repeats(tokens: Sequence[int], size: int, repeatable: Collection[int]) -> list[int]:
    """The next tokens that would complete an n-gram of `size` that is already there."""
    ending = tuple(tokens[len(tokens) - size + 1 :])
    ngrams = (tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1))
    return [ngram[-1] for ngram in ngrams if ngram[:-1] == ending and not any(token in repeatable for token in ngram)]


def _best_first(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


@dataclass
class _Beam:
    """The hypotheses for one prompt."""

    live: list[Hypothesis]
    finished: list[Hypothesis] = field(default_factory=list)
    done: bool = False
    best: tuple[int, ...] = ()

    def extend(self, candidates: list[Hypothesis], stops: Collection[int], settings: DecodingConfig) -> None:
        """Keep the best of the candidates, which are the live hypotheses with one token more."""
        candidates = _best_first(candidates)
        length, width = len(candidates[0].tokens), settings.beams
        at_limit = length == settings.max_new_tokens
        divisor = length_divisor(length, settings)
        for candidate in candidates[:width]:
            if candidate.score > -math.inf and (at_limit or candidate.tokens[-1] in stops):
                self.finished.append(candidate._replace(score=candidate.score / divisor))
        self.finished = _best_first(self.finished)[:width]
        self.live = [candidate for candidate in candidates if candidate.tokens[-1] not in stops][:width]
        # Impossible hypotheses fill the beam, so that every prompt has as many rows.
        self.live += [candidates[0]._replace(score=-math.inf)] * (width - len(self.live))
        self.best = (self.finished or self.live)[0].tokens
        best_live = self.live[0].score / divisor
        self.done = at_limit or best_live == -math.inf
        if len(self.finished) == width:
            self.done |= settings.early_stopping or width == 1 or best_live <= self.finished[-1].score


def search(
    decoder: Decoder,
    keys: Sequence[object],
    settings: DecodingConfig,
    stops: Collection[int],
    repeatable: Collection[int] = (),
) -> list[tuple[int, ...]]:
    """The best output for each prompt, with its stop token. A prompt's key seeds its sampling."""
    if settings.beams == 1 and not settings.no_repeat_ngram:
        return _token_by_token(decoder, keys, settings, stops)
    return _beam_search(decoder, keys, settings, stops, repeatable)


def _token_by_token(
    decoder: Decoder, keys: Sequence[object], settings: DecodingConfig, stops: Collection[int]
) -> list[tuple[int, ...]]:
    """Each token is chosen on the device, and goes back into the model without the host having seen it."""
    outputs, ended = [list[int]() for _ in keys], set[int]()
    prompts, unseen, logits = list(range(len(keys))), list[Tensor](), decoder.first()
    for step in range(settings.max_new_tokens):
        if settings.temperature:
            draws = [uniform("sample", keys[prompt], step) for prompt in prompts]
            scores, tokens = sample(logits.log_softmax(1), draws, settings)
        else:
            scores, tokens = logits.max(1, keepdim=True)
        unseen.append(tokens.masked_fill(scores.isnan(), _NAN))
        is_last, parents = step + 1 == settings.max_new_tokens, None
        if is_last or len(unseen) == decoder.unseen_steps:
            for prompt, written in zip(prompts, torch.cat(unseen, 1).tolist(), strict=True):
                for token in written:
                    if prompt in ended:
                        break
                    if token == _NAN:
                        decoder.runner.refuse_nan()
                    outputs[prompt].append(token)
                    if token in stops:
                        ended.add(prompt)
            unseen.clear()
            live = [row for row, prompt in enumerate(prompts) if prompt not in ended]
            if is_last or not live:
                break
            if not decoder.steady and len(live) <= _WORTH_DROPPING * len(prompts):
                parents, prompts, tokens = live, [prompts[row] for row in live], tokens[live]
        logits = decoder.after(tokens, parents)
    return list(map(tuple, outputs))


def _beam_search(
    decoder: Decoder,
    keys: Sequence[object],
    settings: DecodingConfig,
    stops: Collection[int],
    repeatable: Collection[int],
) -> list[tuple[int, ...]]:
    """The host ranks the hypotheses and forbids repeats, and so waits for each step's best tokens."""
    beams = [_Beam([Hypothesis(0.0, ())]) for _ in keys]
    prompts, logits = list(range(len(keys))), decoder.first()
    while True:
        rows = [hypothesis for prompt in prompts for hypothesis in beams[prompt].live]
        scores = logits.log_softmax(1)
        if size := settings.no_repeat_ngram:
            width = scores.shape[1]
            banned = [
                row * width + token for row, each in enumerate(rows) for token in repeats(each.tokens, size, repeatable)
            ]
            scores.view(-1).index_fill_(0, to_device(np.array(banned, np.int64), scores.device), -torch.inf)
        if settings.temperature:
            draws = [uniform("sample", keys[prompt], len(beams[prompt].live[0].tokens)) for prompt in prompts]
            top_scores, top_tokens = sample(scores, draws, settings)
        else:
            # So many that enough go on even if every beam's best choices are to stop.
            top_scores, top_tokens = scores.topk(min(max(2, 1 + len(stops)) * settings.beams, scores.shape[1]))
        top_scores, top_tokens = top_scores.cpu(), top_tokens.cpu()
        if top_scores.isnan().any():
            decoder.runner.refuse_nan()
        candidates: dict[int, list[Hypothesis]] = {prompt: [] for prompt in prompts}
        rows_per_prompt = len(rows) // len(prompts)
        for row, (parent, gains, tokens) in enumerate(zip(rows, top_scores.tolist(), top_tokens.tolist(), strict=True)):
            for gain, token in zip(gains, tokens, strict=True):
                candidate = Hypothesis(parent.score + gain, (*parent.tokens, token), row)
                candidates[prompts[row // rows_per_prompt]].append(candidate)
        for prompt in prompts:
            if not beams[prompt].done:
                beams[prompt].extend(candidates[prompt], stops, settings)
            else:
                beams[prompt].live = candidates[prompt][: settings.beams]  # Its rows only keep their place.
        if all(beam.done for beam in beams):
            return [beam.best for beam in beams]
        prompts = [prompt for prompt in prompts if decoder.steady or not beams[prompt].done]
        rows = [hypothesis for prompt in prompts for hypothesis in beams[prompt].live]
        newest = to_device(np.array([hypothesis.tokens[-1:] for hypothesis in rows]), logits.device)
        logits = decoder.after(newest, [hypothesis.parent for hypothesis in rows])


def sample(scores: Tensor, draws: list[float], settings: DecodingConfig) -> tuple[Tensor, Tensor]:
    """For each row, the score and the token at which the cumulative probability passes the row's uniform draw."""
    ranked, tokens = scores.topk(min(settings.top_k or scores.shape[1], scores.shape[1]))
    probabilities = (ranked / settings.temperature).softmax(1)
    in_nucleus = probabilities.cumsum(1) - probabilities < settings.top_p
    cumulative = probabilities.where(in_nucleus, 0).cumsum(1)
    thresholds = to_device(np.array(draws, np.float32), scores.device)[:, None] * cumulative[:, -1:]
    choice = (cumulative < thresholds).sum(1, keepdim=True)
    return ranked.gather(1, choice), tokens.gather(1, choice)
