"""Writing with a block diffusion model: one block after another, each filled in over a few passes."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork.batch import PADDING, Integers, Tokens, to_device
from maskwork.inference.diffusion import DiffusionGenerator
from maskwork.inference.runner import Runner
from maskwork.models.cache import KeyValueCache
from maskwork.rows.format import predicting


@dataclass(frozen=True)
class _Texts:
    """Prompts and the masks after them, [rows, columns]. Padding on the left lines all rows' blocks up."""

    ids: Integers
    document: Integers
    position: Integers
    unwritten: NDArray[np.bool_]
    starts: Integers
    """The column of each row's first new token."""


class BlockGenerator(DiffusionGenerator):
    """Blocks count from the start of the prompt, as in training, so the first may begin with the prompt's last tokens.

    A finished block sees no later one. Its keys and values enter the cache in the next block's first pass.
    """

    def fill(self, runner: Runner, prompts: dict[int, Integers]) -> Integers:
        size, new, texts = self._block_size, self.settings.max_new_tokens, self._laid_out(list(prompts.values()))
        width, passes = texts.ids.shape[1], max(1, self._steps * size // new)
        cache = KeyValueCache(width, runner.device) if self.cached and self._rows.cacheable else None
        rows, numbers = np.arange(len(prompts)), np.array(list(prompts))
        for start in range(texts.starts.min() // size * size, width, size):
            block = slice(start, start + size)
            for left in range(passes, 0, -1):
                if texts.unwritten[rows, block].any():
                    logits = self._logits(runner, texts, rows, block, cache)
                    self._write(runner, logits, texts, rows, block, numbers[rows], left)
            is_new = np.arange(block.start, block.stop) >= texts.starts[rows, None]
            stopped = (np.isin(texts.ids[rows, block], self.stops) & is_new).any(1)
            going_on = np.flatnonzero(~stopped & (texts.starts[rows] + new > block.stop))
            if not len(going_on):
                break
            if cache and len(going_on) < len(rows):
                cache.keep_rows(to_device(going_on, runner.device))
            rows = rows[going_on]
        return np.take_along_axis(texts.ids, texts.starts[:, None] + np.arange(new), 1)

    def _laid_out(self, prompts: list[Integers]) -> _Texts:
        size, opening = self._block_size, self._rows.packer(sys.maxsize, closed=False).opening
        lengths = np.array([len(opening) + len(prompt) for prompt in prompts])
        padding = (lengths.max() // size - lengths // size) * size
        starts = padding + lengths
        columns = np.arange(-(-(starts.max() + self.settings.max_new_tokens) // size) * size)
        position = columns - padding[:, None]
        # The last block may overhang the model's table of positions.
        real = (position >= 0) & (position < (self.model.max_positions or len(columns)))
        ids = np.full(position.shape, self._mask)
        for row, prompt in enumerate(prompts):
            ids[row, padding[row] : starts[row]] = np.append(opening, prompt)
        return _Texts(ids, np.where(real, 0, PADDING), position * real, real & (columns >= starts[:, None]), starts)

    @torch.no_grad()
    def _logits(
        self, runner: Runner, texts: _Texts, rows: Integers, block: slice, cache: KeyValueCache | None
    ) -> Tensor:
        """At each of the block's places, from a pass over all that the cache lacks."""
        first = cache.length if cache else 0
        ids, document, position = (x[rows, first : block.stop] for x in (texts.ids, texts.document, texts.position))
        places = np.arange(block.start, block.stop) - first
        examples = [
            predicting(Tokens(ids[row], at // self._block_size, document[row], position=at), places)
            for row, at in enumerate(position)
        ]
        logits = runner.model.predict(runner.context(examples, cache=cache)).float()
        if cache:
            cache.advance(block.start - first)
        return logits

    def _write(
        self, runner: Runner, logits: Tensor, texts: _Texts, rows: Integers, block: slice, numbers: Integers, left: int
    ) -> None:
        """Fill in each row's share of the block's masks, of which `left` passes are to share all."""
        unwritten, position = texts.unwritten[rows, block], texts.position[rows, block].tolist()
        keys = [(self.seed, key, left, at) for key, row in zip(numbers.tolist(), position, strict=True) for at in row]
        priority, tokens = self._candidates(runner, logits, keys)
        turn = np.where(unwritten, -priority, np.inf).argsort(1, kind="stable").argsort(1)
        due = turn < -(-unwritten.sum(1, keepdims=True) // left)
        texts.ids[rows, block] = np.where(due, tokens, texts.ids[rows, block])
        texts.unwritten[rows, block] = unwritten & ~due
