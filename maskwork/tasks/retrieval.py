"""Embedding texts so that a query finds its document: `finetune embed`, and `evaluate retrieval`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import Integers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import Record, fields_of, read_records
from maskwork.data_pipeline.readers.pairs import PairFields
from maskwork.data_pipeline.readers.record import plain_name
from maskwork.errors import UserError
from maskwork.inference.embedding import text_vectors
from maskwork.inference.runner import Runner
from maskwork.objectives import ObjectiveContext
from maskwork.objectives.contrastive import Contrastive
from maskwork.tasks.base import Cut, Files, Task, cut_by, find_field, leave_out

_QUERIES = ("query", "anchor", "question", "input", "source", "src", "sentence1")
_DOCUMENTS = ("document", "positive", "pos", "passage", "answer", "target", "tgt", "sentence2", "context", "text")
_NEGATIVES = ("negatives", "negative", "neg", "hard_negatives", "hard_negative", "hard")
"""Each may also have a number, as in negative_1."""
_GRADES = ("label", "gold_label", "score", "similarity", "similarity_score", "is_duplicate")
"""A file with such a field may list pairs that do not belong together."""
_DEPTH = 10
_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Pair:
    """A query, its document and any hard negatives, without their prompts."""

    texts: tuple[str, ...]
    id: int = field(repr=False)
    """Its number in the file, counting those that are left out."""


class EmbedTask(Task[Pair]):
    """Trains by `contrastive`. In scoring, each query searches all of its file's documents and hard negatives."""

    name = "embed"
    listed_as = None
    best_score = "ndcg_at_10"
    defaults = {"objective.name": "contrastive", "batch.global_size": 64}  # noqa: RUF012
    reads_aligned_files = True

    @classmethod
    def default_length(cls, saved: SavedModel) -> int:
        own, most = saved.sentence_model, super().default_length(saved)
        return min(own.max_length or most, most) if own else most

    @classmethod
    def check_model(cls, saved: SavedModel, given: Mapping[str, Any], as_it_is: bool) -> None:
        if given.get("objective.name", "contrastive") != "contrastive":
            raise UserError("An embedder's objective is `contrastive`. Leave objective.name out.")
        if as_it_is and saved.sentence_model and not given.get("objective.pooling"):
            saved.sentence_model.check_supported(saved.name, "set objective.pooling")

    @cached_property
    def objective(self) -> Contrastive:
        settings = ContrastiveSettings.of(self.config.objective)
        length = min(self.settings.max_length or self.config.data.seq_len, self.config.data.seq_len)
        return Contrastive(ObjectiveContext(length, self.rows.vocabulary, self.config.model), settings)

    def read(self, files: Files) -> list[Pair]:
        if self.settings.prefix:
            raise UserError("An embedder's prompts are objective.query_prompt and objective.document_prompt.")
        found = self.aligned_lines(files.path, files.targets) if files.targets else self._from_records(files.path)
        pairs = [Pair(texts, number) for number, texts in enumerate(found, start=1)]
        pairs = leave_out(pairs, lambda pair: not (pair.texts and pair.texts[0].strip()), files.path, "input")
        return leave_out(pairs, lambda pair: not pair.texts[1].strip(), files.path, "target")

    def read_inputs(self, path: str) -> list[Pair]:
        raise UserError("For an embedder's vectors, use `maskwork embed`.")

    def _from_records(self, path: str) -> Iterator[tuple[str, ...]]:
        settings, options = self.settings, self.options
        names = [*fields_of(settings.input, settings.target), *_QUERIES, *_DOCUMENTS]
        if records := list(read_records(path, options, names)):
            first = records[0]
            query = settings.input or find_field(first, _QUERIES, "input")
            document = settings.target or find_field(first, _DOCUMENTS, "target")
            fields = PairFields(
                query, document, _negative_fields(records) if settings.negatives is None else settings.negatives
            )
            if not (settings.input and settings.target):
                _refuse_grades(path, records, fields)
            yield from (texts for _, texts in fields.read(records, options))

    def head(self, items: Sequence[Pair]) -> dict[str, Any]:
        return {"head": "none", "labels": ()}

    def texts_of(self, item: Pair) -> tuple[str, ...]:
        return item.texts[:1]

    def _encoded(self, items: Sequence[Pair]) -> list[list[Integers]]:
        prompts = self.objective.settings.prompts
        texts = [prompts[index > 0] + text for item in items for index, text in enumerate(item.texts)]
        ids = iter(self.rows.encode(texts))
        return [[next(ids) for _ in item.texts] for item in items]

    def longest_row(self, items: Sequence[Pair]) -> int:
        return max(map(len, chain(*self._encoded(items)))) + self.objective.special_tokens

    def cuts(self, items: Sequence[Pair]) -> list[list[Cut]]:
        length = self.objective.length
        room = length - self.objective.special_tokens
        return [cut_by("task.max_length", length, max(map(len, texts)) - room) for texts in self._encoded(items)]

    def examples(self, items: Sequence[Pair]) -> tuple[int, MakeExample]:
        encoded = self._encoded(items)
        objective = self.objective.for_source(self.objective.settings.prompts, max(map(len, encoded)))
        return len(items), lambda index, rng: objective.row(encoded[index], rng)

    def example_lengths(self, items: Sequence[Pair]) -> list[int]:
        encoded = self._encoded(items)
        objective = self.objective.for_source(("", ""), max(map(len, encoded)))
        return [objective.longest_row(sum(map(len, texts))) for texts in encoded]

    def answers(self, runner: Runner, items: Sequence[Pair]) -> list[dict[str, Any]]:
        """The documents nearest to each query, best first. With nested sizes, the vectors have the largest."""
        queries = list(dict.fromkeys(item.texts[0] for item in items))
        documents = list(dict.fromkeys(text for item in items for text in item.texts[1:]))
        settings = self.objective.settings

        def vectors(texts: list[str], prompt: str) -> Tensor:
            whole = text_vectors(runner, self.objective, self.rows.encode([prompt + text for text in texts]), prompt)
            return F.normalize(whole[:, : max(settings.sizes, default=None)]).to(runner.device)

        asked, searched = vectors(queries, settings.query_prompt), vectors(documents, settings.document_prompt)
        chunks = asked.split(max(1, _SCORES_AT_ONCE // len(documents)))
        nearest = torch.cat([(chunk @ searched.T).topk(min(_DEPTH, len(documents))).indices for chunk in chunks])
        found = {
            query: [documents[index] for index in row] for query, row in zip(queries, nearest.tolist(), strict=True)
        }
        return [{"prediction": found[item.texts[0]]} for item in items]

    def scores(self, items: Sequence[Pair], predictions: Sequence[list[str]]) -> dict[str, float]:
        """Means over the distinct queries. A query that is listed with several documents has them all to find."""
        relevant, ranked = defaultdict[str, set[str]](set), dict[str, list[str]]()
        for item, found in zip(items, predictions, strict=True):
            relevant[item.texts[0]].add(item.texts[1])
            ranked[item.texts[0]] = found
        results = [
            ([text in relevant[query] for text in found], len(relevant[query])) for query, found in ranked.items()
        ]
        return {
            "recall_at_1": 100 * fmean(hits[0] / count for hits, count in results),
            "recall_at_10": 100 * fmean(sum(hits) / count for hits, count in results),
            "ndcg_at_10": 100 * fmean(_gain(hits) / _gain([True] * min(count, _DEPTH)) for hits, count in results),
        }


def _gain(hits: Sequence[bool]) -> float:
    """The discounted cumulative gain of a ranking."""
    return sum(hit / math.log2(place) for place, hit in enumerate(hits, start=2))


def _refuse_grades(path: str, records: Sequence[Record], fields: PairFields) -> None:
    """Pairs with different labels or scores are unlikely to be all matches."""
    grade = records[0].first_of([name for name in _GRADES if name not in map(plain_name, fields.names)])
    if grade and len({repr(record.all(grade)) for record in records if record.first_of([grade])}) > 1:
        raise UserError(
            f"{path}: the pairs differ in their {grade}, but each would count as a match. Keep only the matches. If "
            f"all are matches, name the fields: task.input={fields.names[0]} task.target={fields.names[1]}."
        )


def _negative_fields(records: Sequence[Record]) -> tuple[str, ...]:
    """Of all records, as a pair without hard negatives may leave their fields out."""
    names = dict.fromkeys(name for record in records if isinstance(record.values, dict) for name in record.values)
    usual = {plain_name(str(name)): name for name in names}
    return tuple(name for plain, name in usual.items() if plain.rstrip("_0123456789") in _NEGATIVES)
