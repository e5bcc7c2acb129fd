"""UniLMv2's pseudo-masked language modelling (Bao et al., 2020)."""

import numpy as np
from pydantic import Field

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.cloze import Probability, Rate
from maskwork.objectives.copies.rows import Copy, laid_out, true_copy
from maskwork.rows.vocabulary import HOW_TO_ADD


class PseudoMaskedSettings(Section):
    """The settings of `pseudo_masked_lm`."""

    mask_rate: Rate = 0.15
    """Share of the text's tokens that are hidden."""
    span_rate: Probability = 0.4
    """Share of the picks that are spans of several tokens."""
    max_span: int = Field(6, ge=2, le=2**24)
    """Those have from 2 to this many."""


class PseudoMaskedLm(Objective):
    """Hides spans, and predicts each twice: at its masks from the text alone, and at its pseudo-masks from the text
    and the spans before it in a random order.

    The masked text is part 0, and the spans are the later parts. The loss is the sum of the two means.
    """

    shortest_window = 1
    has_private_tokens = True

    def __init__(self, context: ObjectiveContext, settings: PseudoMaskedSettings) -> None:
        self.mask = context.vocabulary.need("mask", "pseudo_masked_lm")
        if not context.vocabulary.pseudo:
            raise UserError(f"pseudo_masked_lm needs a <pseudo> token, which this tokenizer lacks. {HOW_TO_ADD}")
        (self.pseudo,), self.settings = context.vocabulary.pseudo, settings
        self.packer = context.rows.packer(context.length)
        self.window, self.packing = self.packer.room, self.packer.packing
        hidden = self._count(self.window)
        self.predictions = self.copies = 2 * hidden
        length = context.length + self.copies
        self.visible_share = (length * context.length + hidden**2) / length**2

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        packed, places, _ = self.packer(window, window.ends)
        picked, part = self._spans(len(places), rng)
        hidden, everywhere = places[picked], np.arange(len(packed.ids))
        text = packed.ids.copy()
        text[hidden] = self.mask
        tokens, (of_text, _, of_pseudo) = laid_out(
            packed,
            Copy(everywhere, text, np.zeros_like(everywhere), masked=False),
            true_copy(packed, hidden, part),
            Copy(hidden, np.full_like(hidden, self.pseudo), part, masked=True),
        )
        targets = np.concatenate((of_text[hidden], of_pseudo))
        order = targets.argsort()
        return Example(
            tokens,
            targets[order],
            labels=np.tile(packed.ids[hidden], 2)[order],
            consumed=len(places),
            divisor=len(hidden),
            copies=len(tokens.ids) - len(text),
        )

    def _count(self, tokens: int) -> int:
        return max(1, round(self.settings.mask_rate * tokens))

    def _spans(self, tokens: int, rng: np.random.Generator) -> tuple[Integers, Integers]:
        """Of so many tokens, the indices of those to hide and each one's part, in the order of the parts."""
        count, settings = self._count(tokens), self.settings
        lengths = np.where(rng.random(count) < settings.span_rate, rng.integers(2, settings.max_span + 1, count), 1)
        sizes = np.diff(np.unique(lengths.cumsum().clip(max=count)), prepend=0)
        sizes = rng.permutation(sizes)  # The one that was cut short may stand anywhere.
        # Each span is put among the tokens that stay as if it were one token, so none overlaps another.
        slots = np.sort(rng.choice(tokens - count + len(sizes), len(sizes), replace=False))
        picked = np.arange(count) + (slots - np.arange(len(sizes))).repeat(sizes)
        part = 1 + rng.permutation(len(sizes)).repeat(sizes)
        order = part.argsort(kind="stable")
        return picked[order], part[order]
