"""Writing with a masked diffusion model: the output starts as masks, and each pass fills in some, as in LLaDA."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork.batch import Example, Integers
from maskwork.config import GenerationConfig
from maskwork.data_pipeline.keyed_random import uniform
from maskwork.errors import UserError
from maskwork.inference.passes import fill_passes
from maskwork.inference.runner import Runner
from maskwork.inference.search import sample
from maskwork.inference.writer import TextWriter
from maskwork.rows.format import predicting


def schedule(length: int, block_size: int, steps: int) -> Iterator[tuple[Integers, int]]:
    """For each pass, the places of the block that it works on, and how many of them it fills in.

    The blocks share the passes evenly, and a block's passes share its places. The first ones get the remainder.
    """
    blocks = np.split(np.arange(length), range(block_size, length, block_size))
    for block, passes in zip(blocks, np.array_split(np.arange(steps), len(blocks)), strict=True):
        for share in np.array_split(block, min(len(passes), len(block))):
            yield block, len(share)


class DiffusionGenerator(TextWriter[GenerationConfig]):
    """Writes `max_new_tokens` tokens after each prompt. Nothing that has been filled in is changed again."""

    def _check(self) -> None:
        settings = self.settings
        if settings.beams > 1 or settings.no_repeat_ngram:
            raise UserError("Diffusion does not write from left to right, so it takes no beams and no no-repeat-ngram.")
        if self._steps < (blocks := -(-settings.max_new_tokens // self._block_size)):
            raise UserError(f"The output has {blocks} blocks, so it takes at least {blocks} diffusion steps.")

    @property
    def _steps(self) -> int:
        return min(self.settings.diffusion_steps or sys.maxsize, self.settings.max_new_tokens)

    @property
    def _block_size(self) -> int:
        return self.settings.diffusion_block or self.settings.max_new_tokens

    @property
    def _mask(self) -> int:
        return self.tokenizer.vocabulary.need("mask", "Writing by diffusion")

    def generate(self, runner: Runner, prompts: Sequence[Integers]) -> list[str]:
        self._warn_of_cuts(prompts)
        kept = [ids[-self.max_prompt_len :] for ids in prompts]

        def write(runner: Runner, rows: list[list[int]]) -> dict[int, list[int]]:
            own = {number: kept[number] for (number,) in rows}
            return dict(zip(own, self.fill(runner, own).tolist(), strict=True))

        lengths = [len(ids) + self.settings.max_new_tokens for ids in kept]
        written = runner.share(fill_passes(lengths, runner.tokens, runner.rows, packed=False), write)
        outputs = (takewhile(lambda token: token not in self.stops, written[number]) for number in range(len(kept)))
        return [self.tokenizer.decode(list(ids)) for ids in outputs]

    def fill(self, runner: Runner, prompts: dict[int, Integers]) -> Integers:
        """The tokens after each prompt, [prompts, max_new_tokens]. A prompt's key seeds its sampling."""
        settings, mask = self.settings, self._mask
        outputs = np.full((len(prompts), settings.max_new_tokens), mask)
        for step, (block, count) in enumerate(schedule(settings.max_new_tokens, self._block_size, self._steps)):
            # Each row has as many masks left as any other, though in other places.
            places = block[(outputs[:, block] == mask).nonzero()[1]].reshape(len(prompts), -1)
            examples = list(map(self._example, prompts.values(), outputs, places))
            keys = [
                (self.seed, key, step, place)
                for key, row in zip(prompts, places.tolist(), strict=True)
                for place in row
            ]
            priority, tokens = self._candidates(runner, runner(examples), keys)
            best = np.argsort(-priority, axis=1, kind="stable")[:, :count]
            np.put_along_axis(outputs, np.take_along_axis(places, best, 1), np.take_along_axis(tokens, best, 1), 1)
        return outputs

    def _example(self, prompt: Integers, output: Integers, places: Integers) -> Example:
        """The row that asks for these places of the output."""
        row = self._rows.lay_out(np.concatenate((prompt, output)))
        return predicting(replace(row.tokens, rank=0), row.starts[0] + len(prompt) + places)

    def _candidates(
        self, runner: Runner, logits: Tensor, keys: Sequence[tuple[int, ...]]
    ) -> tuple[NDArray[np.floating], Integers]:
        """For each row and place of the logits: its priority to be filled in, and its token. `keys` seed both."""
        confidence, tokens = (x.cpu().numpy().reshape(logits.shape[:2]) for x in self._choose(logits, keys))
        if np.isnan(confidence).any():
            runner.refuse_nan()
        if self.settings.diffusion_order == "random":
            return np.reshape([uniform("order", *key) for key in keys], tokens.shape), tokens
        return confidence, tokens

    def _choose(self, logits: Tensor, keys: Sequence[object]) -> tuple[Tensor, Tensor]:
        """For each place, the log-probability of the token that it would get, and that token: text, or a stop."""
        vocabulary = self.tokenizer.vocabulary
        scores = logits.flatten(0, 1).log_softmax(1)[:, : vocabulary.size]
        scores[:, sorted(vocabulary.special - set(self.stops))] = -torch.inf
        if self.settings.temperature:
            return sample(scores, [uniform("sample", key) for key in keys], self.settings)
        best, tokens = scores.max(1)
        return best, tokens
