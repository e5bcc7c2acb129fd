"""Which of a corpus's blocks are trained on, and which are held out."""

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.corpus import Corpus


class Split:
    """The blocks of a corpus that are trained on, or those that are held out. With `everything`, all are held out.

    The corpus begins with `valid_blocks` groups of `group` blocks, and the middle block of each is held out. So
    held-out block k has the number `middle + k * group`. All else follows from that, without a list of blocks.
    """

    def __init__(self, corpus: Corpus, held_out: bool, everything: bool = False) -> None:
        self.corpus, self.held_out, self.block_tokens = corpus, held_out, corpus.manifest.block_tokens
        self._valid_blocks = corpus.blocks if everything else corpus.manifest.valid_blocks
        self._group = corpus.blocks // self._valid_blocks
        self._middle = (self._group - 1) // 2
        self.blocks = self._valid_blocks if held_out else corpus.blocks - self._valid_blocks

        # Only a shard's last block can be short.
        last_blocks = corpus.first_blocks[1:] - 1
        missing = -corpus.shard_tokens % self.block_tokens
        valid_before = self._held_out_before(last_blocks)
        is_held_out = self._held_out_before(last_blocks + 1) > valid_before
        is_ours = (is_held_out == held_out) & (missing > 0)
        self.short = (valid_before if held_out else last_blocks - valid_before)[is_ours]
        """The indices, within this split, of its short blocks."""
        self.missing = missing[is_ours]
        """How many tokens each of those lacks."""
        self.tokens = self.blocks * self.block_tokens - int(self.missing.sum())

    def _held_out_before(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many held-out blocks precede each block n: `middle + k * group < n` for k < (n - middle) / group."""
        rounded_up = (numbers - self._middle + self._group - 1) // self._group
        return np.clip(rounded_up, 0, self._valid_blocks)

    def block_number(self, index: int) -> int:
        """The number in the corpus of this split's block `index`."""
        if self.held_out:
            return self._middle + index * self._group
        # Held-out block k follows `middle + k * (group - 1)` training blocks, so it precedes this one if that is at
        # most `index`. The count of such k is never negative, because middle <= group - 1.
        held_out_before = (index - self._middle) // (self._group - 1) + 1
        return index + min(self._valid_blocks, held_out_before)
