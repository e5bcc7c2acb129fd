"""Bits per byte: a likelihood that can be compared between tokenizers, and between objectives that give one."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from maskwork.data_pipeline.loader.mixture import LocalBatch
from maskwork.objectives import Objective, Vocabulary
from maskwork.training.losses import LossAccumulator

_ONE_BYTE = re.compile(rb"<0x[0-9A-F]{2}>")
"""How SentencePiece spells a byte that is no piece."""


class BitsPerByte:
    """Counts the UTF-8 bytes of the text that an objective with a `likelihood` scores."""

    def __init__(self, objective: Objective, vocabulary: Vocabulary) -> None:
        self.objective, self.bytes = objective, 0
        self.sizes = np.array([1 if _ONE_BYTE.fullmatch(text) else len(text) for text in vocabulary.spellings])

    def counting(self, batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
        for batch in batches:
            scored = (example for example in batch.examples if (example.labels >= 0).any())
            self.bytes += sum(int(self.sizes[self.objective.scored_text(example)].sum()) for example in scored)
            yield batch

    def of(self, losses: LossAccumulator) -> float:
        """From the losses of the batches that were counted. The ends of documents are no text, and cost nothing."""
        nats = losses.sums["target" if self.objective.likelihood == "bound" else "hidden"].sum()
        return float(nats) / math.log(2) / max(1, self.bytes)
