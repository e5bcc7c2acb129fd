"""Masked diffusion, as in MDLM (Sahoo et al., 2024) and LLaDA (Nie et al., 2025)."""

from dataclasses import replace

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.cloze import Probability
from maskwork.rows.packing import BREAK, DOCUMENT, Text


class DiffusionSettings(Section):
    """The settings of `masked_diffusion`."""

    cut_rate: Probability = 0.01
    """Share of the training rows that are cut in two at a random place, so that the model meets every length."""


class MaskedDiffusion(Objective):
    """Masks k of a row's n tokens of text, for a k that is uniform from 1 to n, and weighs each loss by n / k.

    On average the sum is the negative log-likelihood of writing the text in a random order, which is an upper bound on
    that of the text itself. Masking each token with a uniform probability t, with the weight 1 / t, has the same mean
    and more variance. The step's loss is divided by all the tokens of text, and so is the bound per token.

    In training, the end token after a document counts as text, so that the model learns to stop.
    """

    likelihood = "bound"
    shortest_window = 1

    def __init__(self, context: ObjectiveContext, settings: DiffusionSettings) -> None:
        self.mask = context.vocabulary.need("mask", "masked_diffusion")
        self.packer, self.cut_rate = context.rows.packer(context.length), settings.cut_rate
        self.training_packer = replace(self.packer, end=context.vocabulary.named.get("eos"))
        self.packing = self.packer.packing
        # Half the tokens are masked on average, but a micro-batch costs as much as its most heavily masked row.
        self.window = self.predictions = self.packer.room

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        starts = window.starts
        if not window.held_out and rng.random() < self.cut_rate:
            starts = starts.copy()
            starts[rng.integers(len(starts))] |= DOCUMENT | BREAK
        packer = self.packer if window.held_out else self.training_packer
        tokens, text_places, end_places = packer(Text(window.tokens, starts), window.ends)
        places = text_places if window.held_out else np.concatenate((text_places, end_places))
        size = len(places)
        count = 1 + int(window.quantile * size)
        targets = np.sort(rng.permutation(places)[:count])
        ids = tokens.ids.copy()
        ids[targets] = self.mask
        labels, consumed = tokens.ids[targets], len(text_places)
        return Example(replace(tokens, ids=ids), targets, labels, weights=size / count, consumed=consumed, divisor=size)

    def scored_text(self, example: Example) -> Integers:
        ids = example.inputs.ids.copy()
        ids[example.targets] = example.labels
        return ids[~np.isin(ids, (*self.packer.opening, *(self.packer.closing or (self.packer.end,))))]
