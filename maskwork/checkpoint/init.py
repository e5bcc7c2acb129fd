"""First weights that do not come from the seed alone: `model.init_from` and `model.word_vectors`."""

import logging
import math
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from maskwork.checkpoint.importing import HEAD_PARAMETERS
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import InitialWeights, read_whole
from maskwork.config import ModelConfig
from maskwork.data_pipeline.readers import read_lines
from maskwork.data_pipeline.tokenizer.adopting import TokenSources
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box, ParamSpec

logger = logging.getLogger(__name__)

_TOKENS, _SEGMENTS, _POSITIONS = "embedding.tokens", "embedding.segments", "embedding.positions"
_ROUTER = ".feed_forward.router.weight"
# The stored token type that each new one starts as. Only UniLM adds types: its one-way and source types start as
# BERT's first, and its target type as the second.
_SEGMENT_SOURCES = (0, 1, 0, 0, 0, 1)
_BAND = 4096
"""Rows of a table that are read at once."""


class PretrainedWeights:
    """The weights of a saved model, fitted to a new run.

    A new head starts random, embeddings follow its tokens, and new experts are copies of its feed-forward networks.
    """

    def __init__(
        self, saved: SavedModel, config: ModelConfig, specs: Mapping[str, ParamSpec], seed: int, tokens: TokenSources
    ) -> None:
        self.saved, self.specs, self.tokens = saved, specs, tokens
        self.initial = InitialWeights(specs, seed)
        new_classes = config.labels != saved.config.labels
        self.upcycles = bool(config.expert_layers) and not saved.config.expert_layers
        self.random = [
            name for name in specs if self._source(name) not in saved.specs or (new_classes and "task.classes" in name)
        ]
        new = [name for name in self.random if not (self.upcycles and name.endswith(_ROUTER))]
        if lacking := [name for name in new if not name.startswith(HEAD_PARAMETERS)]:
            raise UserError(f"{saved.name} lacks {', '.join(lacking[:5])}.")
        if new:
            logger.warning("Not in %s, and so starting random: %s.", saved.name, ", ".join(new))
        if self.upcycles:
            logger.info("Each expert starts as a copy of its layer's network in %s.", saved.name)
            if not config.get("rescale_routing"):
                logger.warning("With model.rescale_routing=false, the run does not start with that model's outputs.")
        if (config.max_positions or 0) > (saved.config.max_positions or 0):
            logger.warning(
                "%s has %d positions, and this run %d. The new ones start as repeats of its own.",
                *(saved.name, saved.config.max_positions, config.max_positions),
            )

    def read(self, name: str, box: Box) -> Tensor:
        if name in self.random:
            return self.initial.read(name, box)
        stored, wanted = self.saved.specs[self._source(name)], self.specs[name]
        if stored.name != name:
            return self._copied_to_experts(stored, wanted, box)
        has_other_tokens = self.tokens.pieces or stored.shape[0] != wanted.shape[0]
        if wanted.is_by_token and has_other_tokens and stored.shape[1:] == wanted.shape[1:]:
            return self._by_token(stored, box)
        if stored.shape == wanted.shape:
            return self.saved.read(name, box)
        if name not in (_SEGMENTS, _POSITIONS):
            raise UserError(f"{name} is {stored.shape} in {self.saved.name}, not {wanted.shape}.")
        sources = _SEGMENT_SOURCES if name == _SEGMENTS else range(wanted.shape[0])
        values = read_whole(self.saved, stored)
        # Rows past the stored ones start again from its first, so that positions are tiled.
        return values[[row % len(values) for row in sources]][box.slices()]

    def _source(self, name: str) -> str:
        """The stored parameter that one of the run's starts from."""
        is_copy = self.upcycles and self.specs[name].is_by_expert
        return name.replace(".experts.", ".") + ".weight" if is_copy else name

    def _copied_to_experts(self, dense: ParamSpec, stack: ParamSpec, box: Box) -> Tensor:
        """Part of a stack in which every expert has the dense matrix. The box's columns are a run of its elements."""
        width = stack.shape[2]
        first, skipped = divmod(box.column, width)
        count = math.ceil((skipped + box.columns) / width)
        if stack.is_transposed:
            band = self.saved.read(dense.name, Box(0, width, first, count)).T
        else:
            band = self.saved.read(dense.name, Box(first, count, 0, width))
        return band.flatten()[skipped : skipped + box.columns].repeat(box.rows, 1)

    def _by_token(self, stored: ParamSpec, box: Box) -> Tensor:
        """Part of a table with a row for each token: the mean of its `TokenSources`, on whichever rank they lay."""
        count, ids = stored.shape[0], range(box.row, box.row + box.rows)
        sources = [self.tokens.pieces.get(index, (index,) if index < count else ()) for index in ids]
        sizes = torch.tensor(list(map(len, sources)))
        old_ids = torch.tensor(list(chain.from_iterable(sources)), dtype=torch.long)
        rows = torch.arange(box.rows).repeat_interleave(sizes)
        sums, of_all = torch.zeros(box.rows, box.columns), torch.zeros(box.columns, dtype=torch.float64)
        needs_all = not sizes.all()
        for first in range(0, count, _BAND):
            inside = (first <= old_ids) & (old_ids < first + _BAND)
            if needs_all or inside.any():
                band = self.saved.read(stored.name, box._replace(row=first, rows=min(_BAND, count - first)))
                sums.index_add_(0, rows[inside], band[old_ids[inside] - first].float())
                of_all += band.double().sum(0) if needs_all else 0
        sums /= sizes.clamp(min=1)[:, None]
        sums[sizes == 0] = (of_all / count).float()  # That makes such a token unlikely.
        if alike := [row for row, index in enumerate(ids) if index in self.tokens.unspelled]:
            sums[alike] += self.initial.read(stored.name, box)[alike]
        return sums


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
