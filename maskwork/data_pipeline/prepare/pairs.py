"""Preparing pairs. Each is one document of its corpus, in which a bit marks where each further text starts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskwork.config import Settings, SourceConfig
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.config.urls import redact_url
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.readers.pairs import PairFields
from maskwork.errors import UserError
from maskwork.rows.packing import FIELD, SENTENCE, WORD


def pair_fields(settings: Settings, source: SourceConfig) -> PairFields | None:
    """How a run reads a source that is not prepared yet; None if as plain text."""
    if not settings.objective.is_contrastive:
        return None
    if not (source.input and source.target):
        raise UserError(
            f"The objective `contrastive` reads pairs. Name the fields of {redact_url(source.path)}, as in "
            "{path: FILE, input: query, target: document}, or prepare it with --input and --target."
        )
    prompts = ContrastiveSettings.of(settings.objective).prompts_of(source)
    return PairFields(source.input, source.target, source.negatives, prompts)


def marked(pieces: Sequence[Piece], sizes: Sequence[int]) -> tuple[NDArray[np.bool_], list[int], NDArray[np.uint8]]:
    """From the sizes of all the pieces' texts: which tokens are kept, the size of each pair, and the kept tokens' bits.

    A tokenizer may leave nothing of a text. If that is the query or the document, the pair is dropped.
    """
    lengths = np.array(sizes)
    firsts = np.cumsum([0, *(len(piece.fields) for piece in pieces[:-1])])
    is_whole = (lengths[firsts] > 0) & (lengths[firsts + 1] > 0)
    is_kept = is_whole.repeat(np.diff(firsts, append=len(lengths)))
    lengths *= is_kept
    bits = np.zeros(lengths.sum(), np.uint8)
    bits[np.delete(lengths.cumsum() - lengths, [*firsts, *np.flatnonzero(lengths == 0)])] = WORD | SENTENCE | FIELD
    return is_kept.repeat(sizes), np.add.reduceat(lengths, firsts).tolist(), bits
