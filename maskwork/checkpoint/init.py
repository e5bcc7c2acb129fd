"""First weights that do not come from the seed alone: `model.init_from` and `model.word_vectors`."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from maskwork.checkpoint.importing import HEAD_PARAMETERS
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import InitialWeights, read_whole
from maskwork.config import ModelConfig
from maskwork.data_pipeline.readers import read_lines
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box, ParamSpec

logger = logging.getLogger(__name__)

_TOKENS, _SEGMENTS, _POSITIONS = "embedding.tokens", "embedding.segments", "embedding.positions"
# The stored token type that each new one starts as. Only UniLM adds types: its one-way and source types start as
# BERT's first, and its target type as the second.
_SEGMENT_SOURCES = (0, 1, 0, 0, 0, 1)
_BAND = 4096
"""Rows of a table that are read at once."""


class PretrainedWeights:
    """The weights of a saved model, fitted to a new run: a new head starts random, and small embeddings grow."""

    def __init__(self, saved: SavedModel, config: ModelConfig, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.saved, self.specs = saved, specs
        self.initial = InitialWeights(specs, seed)
        self.vocab_sizes = saved.config.vocab_size, config.vocab_size
        new_classes = config.labels != saved.config.labels
        self.random = [name for name in specs if name not in saved.specs or (new_classes and "task.classes" in name)]
        if lacking := [name for name in self.random if not name.startswith(HEAD_PARAMETERS)]:
            raise UserError(f"{saved.name} lacks {', '.join(lacking[:5])}.")
        if self.random:
            logger.warning("Not in %s, and so starting random: %s.", saved.name, ", ".join(self.random))
        if (config.max_positions or 0) > (saved.config.max_positions or 0):
            logger.warning(
                "%s has %d positions, and this run %d. The new ones start as repeats of its own.",
                *(saved.name, saved.config.max_positions, config.max_positions),
            )

    def read(self, name: str, box: Box) -> Tensor:
        if name in self.random:
            return self.initial.read(name, box)
        stored, wanted = self.saved.specs[name], self.specs[name]
        if stored.shape == wanted.shape:
            return self.saved.read(name, box)
        grown = wanted.shape[1:] == stored.shape[1:] and wanted.shape[0] > stored.shape[0]
        if grown and name not in (_SEGMENTS, _POSITIONS) and (stored.shape[0], wanted.shape[0]) == self.vocab_sizes:
            return self._with_new_tokens(stored, box)
        if name not in (_SEGMENTS, _POSITIONS):
            raise UserError(f"{name} is {stored.shape} in {self.saved.name}, not {wanted.shape}.")
        sources = _SEGMENT_SOURCES if name == _SEGMENTS else range(wanted.shape[0])
        values = read_whole(self.saved, stored)
        # Rows past the stored ones start again from its first, so that positions are tiled.
        return values[[row % len(values) for row in sources]][box.slices()]

    def _with_new_tokens(self, stored: ParamSpec, box: Box) -> Tensor:
        """A table with a row for each token. A new row is the mean of the old ones, which makes its token unlikely."""
        count = stored.shape[0]
        old = box.overlap(Box.whole(stored.shape))
        parts = [self.saved.read(stored.name, old)] if old.rows else []
        if old.rows < box.rows:
            bands = (box._replace(row=row, rows=min(_BAND, count - row)) for row in range(0, count, _BAND))
            total = torch.stack([self.saved.read(stored.name, band).double().sum(0) for band in bands]).sum(0)
            parts.append((total / count).expand(box.rows - old.rows, -1))
        return torch.cat([part.float() for part in parts])


class WordVectorWeights:
    """Random weights, but a token that spells a listed word starts as its vector, scaled to the embedding's spread."""

    def __init__(self, path: str, tokenizer: ModelTokenizer, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.initial = InitialWeights(specs, seed)
        vocab_size, width = specs[_TOKENS].shape
        words = {
            token: spelling.decode(errors="replace").strip()
            for token, spelling in enumerate(tokenizer.vocabulary.spellings)
            if token not in tokenizer.vocabulary.special
        }
        by_word = _read_vectors(path, width, {*words.values(), *map(str.lower, words.values())})
        found = {token: by_word.get(word, by_word.get(word.lower())) for token, word in words.items()}
        self.vectors = {token: vector for token, vector in found.items() if vector is not None}
        if not self.vectors:
            raise UserError(f"No word of {path} is a token of this tokenizer.")
        spread = float(torch.stack(list(self.vectors.values())).square().mean().sqrt())
        self.scale = specs[_TOKENS].std / (spread or 1)
        logger.info("%s seeds %d of %d tokens; the others start random.", path, len(self.vectors), vocab_size)

    def read(self, name: str, box: Box) -> Tensor:
        values = self.initial.read(name, box)
        if name == _TOKENS:
            _, columns = box.slices()
            for token in self.vectors.keys() & range(box.row, box.row + box.rows):
                values[token - box.row] = self.vectors[token][columns] * self.scale
        return values


def _read_vectors(path: str, width: int, wanted: set[str]) -> dict[str, Tensor]:
    """The vectors of the wanted words, from a GloVe or fastText text file."""
    vectors: dict[str, Tensor] = {}
    for record in read_lines(path):
        fields = record.values.rstrip().replace("\t", " ").split(" ")
        if fields == [""] or (record.line == 1 and len(fields) == 2 and all(map(str.isdigit, fields))):
            continue  # fastText's first line gives the counts.
        # A few of GloVe's words hold spaces, so only the first line shows the size for certain.
        if len(fields) <= width or (record.line <= 2 and len(fields) != width + 1):
            raise record.bad(f"its vector has {len(fields) - 1} numbers, but model.width is {width}.")
        if (word := " ".join(fields[:-width])) in wanted and word not in vectors:
            try:
                vectors[word] = torch.tensor([float(field) for field in fields[-width:]])
            except ValueError as error:
                raise record.bad(f"{error}.") from None
            if not vectors[word].isfinite().all():
                raise record.bad("its vector is not finite.")
    return vectors
