"""A corpus of pairs as a source of rows: one pair in each, for `contrastive`."""

import logging
import shlex

import numpy as np

from maskwork.batch import Example
from maskwork.config import ObjectiveConfig, SourceConfig
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.data_pipeline.block_reader import BlockReader
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.epochs import EpochLanes
from maskwork.data_pipeline.loader.sources import EpochSource, ExampleSource, LanePosition
from maskwork.data_pipeline.split import Passages, Split
from maskwork.errors import UserError
from maskwork.objectives import WeightedObjective
from maskwork.objectives.contrastive import Contrastive
from maskwork.rows.packing import DOCUMENT, Text

logger = logging.getLogger(__name__)

_PAIRS_AHEAD = 16
"""A remote lane's next block is fetched when its present one has about so many pairs left."""


def check_kind(corpus: Corpus, objective: ObjectiveConfig, source: SourceConfig) -> None:
    """Refuse a source's corpus if a run with this objective would misread it."""
    prompts = ContrastiveSettings.of(objective).prompts_of(source) if objective.is_contrastive else None
    pairs = corpus.manifest.pairs
    if pairs and prompts is None:
        raise UserError(f"{corpus.name} holds pairs, which only objective.name=contrastive reads.")
    if prompts is not None and not pairs:
        raise UserError(
            f"The objective `contrastive` reads pairs, and {corpus.name} holds plain text. Prepare the pairs with "
            "`maskwork data prepare --input FIELD --target FIELD`."
        )
    if prompts is not None and prompts != corpus.manifest.prompts:
        (query, document), wanted = (list(map(shlex.quote, each)) for each in (corpus.manifest.prompts, prompts))
        raise UserError(
            f"{corpus.name} was prepared with other prompts than this run has. Set objective.query_prompt={query} "
            f"objective.document_prompt={document}, or prepare it again with --query-prompt {wanted[0]} "
            f"--document-prompt {wanted[1]}."
        )


def _fitted(objective: Contrastive, corpus: Corpus) -> Contrastive:
    assert corpus.manifest.pairs
    return objective.for_source(corpus.manifest.prompts, corpus.manifest.pairs.most_texts)


def training_pairs(corpus: Corpus, split: Split) -> int:
    """About how many are not held out."""
    return round(corpus.manifest.documents * len(split.training) / corpus.manifest.tokens)


class _PairLanes(EpochLanes):
    """A pair belongs whole to the lane that has its first token, wherever that lane's text ends."""

    def pair(self, lane: int, cursor: int) -> tuple[Text, int]:
        """The lane's next pair, and the cursor after it."""
        usual = self.corpus.manifest.tokens // self.corpus.manifest.documents
        while True:
            segment = self._segment(lane, cursor, False)
            text = self._rest_of_pair(lane, segment.offset_of(cursor), 2 * usual)
            if self.corpus.storage.remote:
                self._read_next_block(lane, cursor, _PAIRS_AHEAD * usual, False)
            cursor = min(cursor + len(text), segment.end)
            if text.starts[0] & DOCUMENT:
                return text, cursor

    def _rest_of_pair(self, lane: int, offset: int, guess: int) -> Text:
        text, ends = self._reader.read([(offset, min(offset + guess, self.corpus.manifest.tokens))], (lane, False))
        if (later := np.flatnonzero(text.starts[1:] & DOCUMENT)).size:
            return text.cut(0, later[0] + 1)
        return text if ends else self._rest_of_pair(lane, offset, 4 * guess)


class PairSource(EpochSource):
    """A corpus's pairs to train on."""

    lanes: _PairLanes
    fills_batch = True

    def __init__(self, name: str, corpus: Corpus, split: Split, objective: Contrastive, rows: int, seed: int) -> None:
        self.count, self.objective = training_pairs(corpus, split), _fitted(objective, corpus)
        pairs = corpus.manifest.pairs
        assert pairs
        if self.count < rows:
            raise UserError(
                f"{name} has about {self.count:,} pairs to train on, fewer than one batch of {rows:,}. Add pairs, or "
                "lower batch.global_size."
            )
        lanes = _PairLanes(corpus, split, rows, "order", seed, corpus.fingerprint)
        super().__init__(name, [WeightedObjective("contrastive", 1, self.objective)], lanes)
        self.longest_row = self.objective.longest_row(pairs.longest)
        self.mean_row = self.objective.longest_row(corpus.manifest.tokens // corpus.manifest.documents)
        if (needed := pairs.longest_text + objective.special_tokens) > objective.length:
            logger.warning(
                f"Texts of {name} are cut to data.seq_len, {objective.length:,}. The longest has {needed:,}."
            )

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        text, cursor = self.lanes.pair(self.lane_of(lane.row), lane.cursor)
        return self.objective(text, rng), cursor

    def rows_per_epoch(self) -> float:
        return self.count


class HeldOutPairs(ExampleSource):
    """Pairs to validate on, each once."""

    fills_batch = True

    def __init__(self, name: str, corpus: Corpus, held: Passages, objective: Contrastive, rows: int, seed: int) -> None:
        self._reader, self._bounds, self._objective = BlockReader(corpus), held.bounds, _fitted(objective, corpus)
        super().__init__(name, corpus.fingerprint, self._example, range(len(held.bounds)), rows, seed, held_out=True)

    def _example(self, index: int, rng: np.random.Generator) -> Example:
        return self._objective(self._reader.read([self._bounds[index].tolist()])[0], rng)

    def release(self) -> None:
        self._reader.release()

    def close(self) -> None:
        self._reader.close()
