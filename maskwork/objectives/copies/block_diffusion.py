"""Block diffusion (Arriola et al., 2025): blocks from left to right, and masked diffusion within each."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.cloze import Probability
from maskwork.objectives.copies.rows import Copy, laid_out, true_copy
from maskwork.rows.packing import BREAK, DOCUMENT, Packing, Text

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class BlockDiffusionSettings(Section):
    """The settings of `block_diffusion`."""

    block: PositiveInt = 4
    """Tokens in a block. With 1 the model writes from left to right."""
    min_rate: Probability = 0
    """The least share of a block that training masks. It always masks a token, and held-out text takes all shares."""
    max_rate: Probability = 1
    """The largest such share."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.min_rate > self.max_rate:
            raise ValueError("'min_rate' cannot be above 'max_rate'.")
        return self


class BlockDiffusion(Objective):
    """Predicts the masks of each block from the rest of that block and the true blocks before it.

    Blocks count from position 0 of each document. A block masks k of its n tokens, for a k that is uniform from 1 to n,
    and weighs each loss by n / k. As in `MaskedDiffusion`, the mean is an upper bound on the negative log-likelihood.

    End tokens fill up a document's last block, as the model always writes whole blocks. They are masked like the text,
    and carry a loss only in training.
    """

    likelihood = "bound"
    shortest_window = 1
    has_private_tokens = True

    def __init__(self, context: ObjectiveContext, settings: BlockDiffusionSettings) -> None:
        self.mask, self.eos = (context.vocabulary.need(role, "block_diffusion") for role in ("mask", "eos"))
        self.settings, self.block, length = settings, settings.block, context.length
        if self.block > length:
            raise UserError(f"objective.block is {self.block}, which is more than data.seq_len, {length}.")
        self.packer = context.rows.packer(length, closed=False)
        self.window = room = self.packer.room
        self.packing = Packing(room, self.packer.special_tokens + self.block, room)
        self.copies = (length - 1) // self.block * self.block
        # On average a block masks half a token more than its share.
        share = (settings.min_rate + settings.max_rate + 1 / self.block) / 2
        self.predictions = max(1, round(room * min(1, share)))
        self.visible_share = length * (self.copies + self.block) / (length + self.copies) ** 2

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        filled, is_text = self._with_end_tokens(window)
        packed, places, _ = self.packer(filled, ends=False)
        is_text, everywhere = is_text[: len(places)], np.arange(len(packed.ids))
        position = np.asarray(packed.position)
        picked, weights = self._pick(np.cumsum(position % self.block == 0)[places], window, rng)
        noisy = packed.ids.copy()
        noisy[places[picked]] = self.mask
        block = position // self.block
        clean = true_copy(packed, everywhere, block)
        tokens, (_, of_noisy) = laid_out(packed, clean, Copy(everywhere, noisy, block, masked=True))
        counts = is_text | (not window.held_out)
        return Example(
            tokens,
            targets=of_noisy[places[picked]],
            labels=packed.ids[places[picked]],
            hidden=is_text[picked],
            weights=weights * counts[picked],
            consumed=int(is_text.sum()),
            divisor=int(counts.sum()),
            copies=len(clean.ids),
        )

    def _with_end_tokens(self, window: Window) -> tuple[Text, NDArray[np.bool_]]:
        """The text with 1 to `block` of them after each document that ends, and which of its tokens are not those."""
        firsts = np.flatnonzero(window.starts[1:] & DOCUMENT) + 1
        stops, ends = np.append(firsts, len(window)), np.append(window.starts[firsts] & BREAK == 0, window.ends)
        sizes = np.diff(stops, prepend=0) + len(self.packer.opening)
        at = stops.repeat(ends * (self.block - sizes % self.block))
        text = Text(np.insert(window.widened().tokens, at, self.eos), np.insert(window.starts, at, 0))
        return text, np.insert(np.ones(len(window), np.bool_), at, False)

    def _pick(self, blocks: Integers, window: Window, rng: np.random.Generator) -> tuple[Integers, NDArray[np.float64]]:
        """Given each token's block, in rising order: the indices of those to mask, and their weights."""
        _, firsts, block, sizes = np.unique(blocks, return_index=True, return_inverse=True, return_counts=True)
        # The shares are spread evenly over a row's blocks, and for each block over the rows of the global batch.
        share = (window.quantile + _GOLDEN_RATIO * np.arange(len(sizes))) % 1
        if not window.held_out:
            share = self.settings.min_rate + share * (self.settings.max_rate - self.settings.min_rate)
        counts = np.minimum(1 + (share * sizes).astype(np.int64), sizes)
        turn = np.lexsort((rng.random(len(block)), block)).argsort() - firsts[block]
        picked = np.flatnonzero(turn < counts[block])
        return picked, (sizes / counts)[block[picked]]

    def scored_text(self, example: Example) -> Integers:
        ids = example.inputs.ids.copy()
        ids[example.targets] = example.labels
        return ids[example.inputs.private & ~np.isin(ids, (*self.packer.opening, self.eos))]
