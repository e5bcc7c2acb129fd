"""The weights that a run starts from. What stays random is always named."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import InitialWeights, read_whole
from maskwork.config import ModelConfig
from maskwork.data_pipeline.readers import read_lines
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box, ParamSpec

logger = logging.getLogger(__name__)

_HEADS = ("head.", "task.", "pooler.")
# UniLM's one-way and source types start as BERT's first, and its target type as the second.
_SEGMENT_FROM = (0, 1, 0, 0, 0, 1)


class PretrainedWeights:
    def __init__(self, saved: SavedModel, config: ModelConfig, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.saved, self.specs = saved, specs
        self.initial = InitialWeights(specs, seed)
        self.random = [
            name
            for name in specs
            if name not in saved.specs or (name.startswith("task.classes") and config.labels != saved.config.labels)
        ]
        if lacking := [name for name in self.random if not name.startswith(_HEADS)]:
            raise UserError(f"{saved.name} lacks {', '.join(lacking[:5])}.")
        if self.random:
            logger.warning("Not in %s, and so starting random: %s.", saved.name, ", ".join(self.random))

    def read(self, name: str, box: Box) -> Tensor:
        if name in self.random:
            return self.initial.read(name, box)
        stored = self.saved.specs[name]
        if stored.shape == self.specs[name].shape:
            return self.saved.weights.read(name, box)
        if name not in ("embedding.segments", "embedding.positions"):
            raise UserError(f"{name} is {stored.shape} in {self.saved.name}, not {self.specs[name].shape}.")
        rows = range(self.specs[name].shape[0])
        sources = [_SEGMENT_FROM[row % 6] if name == "embedding.segments" else row for row in rows]
        return read_whole(self.saved.weights, stored)[[row % stored.shape[0] for row in sources]][box.slices()]


class WordVectorWeights:
    """A token that spells a listed word starts as its vector, scaled to the table's usual spread."""

    def __init__(self, path: str, bundle: TokenizerBundle, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.initial = InitialWeights(specs, seed)
        table, vocabulary = specs["embedding.tokens"], bundle.vocabulary
        words = {
            token: spelling.decode(errors="replace").strip()
            for token, spelling in enumerate(vocabulary.spellings)
            if token not in vocabulary.special
        }
        vectors = _read_vectors(path, table.shape[1], {*words.values(), *map(str.lower, words.values())})
        found = {token: vectors.get(word, vectors.get(word.lower())) for token, word in words.items()}
        self.rows = {token: vector for token, vector in found.items() if vector is not None}
        if not self.rows:
            raise UserError(f"No word of {path} is a token of this tokenizer.")
        self.scale = table.std / (float(torch.stack(list(self.rows.values())).square().mean().sqrt()) or 1)
        logger.info("%s seeds %d of %d tokens; the others start random.", path, len(self.rows), table.shape[0])

    def read(self, name: str, box: Box) -> Tensor:
        values = self.initial.read(name, box)
        for row in range(box.rows) if name == "embedding.tokens" else ():
            if (vector := self.rows.get(box.row + row)) is not None:
                values[row] = vector[box.slices()[1]] * self.scale
        return values


def _read_vectors(path: str, width: int, wanted: set[str]) -> dict[str, Tensor]:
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
