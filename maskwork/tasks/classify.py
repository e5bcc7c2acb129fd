"""Classifying one text or a pair. T5 does it as text to text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maskwork.batch import Example
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord, Record, fields_of, fill, read_records
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.predictor import Predictor
from maskwork.objectives.text_to_text import encoder_decoder
from maskwork.tasks import rows
from maskwork.tasks.base import Files, Task, find_field, in_batches
from maskwork.tasks.scores import class_f1

_PAIRS = (
    ("#1 String", "#2 String"),
    ("sentence1", "sentence2"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
)
_TEXTS = ("sentence", "text", "text_a", "review", "content")
_LABELS = ("label", "Quality", "gold_label", "is_duplicate", "class", "category", "sentiment", "target")
_GLUE_BY_COLUMN = {"sentence": "sst2", "#1 String": "mrpc", "sentence1": "mrpc", "question": "qnli", "text_a": "qnli"}
# The prompts and label words that T5 was trained on.
_GLUE = {
    "sst2": ("sst2 sentence: {}", {"0": "negative", "1": "positive"}),
    "mrpc": ("mrpc sentence1: {} sentence2: {}", {"0": "not_equivalent", "1": "equivalent"}),
    "qnli": ("qnli question: {} sentence: {}", {"entailment": "entailment", "not_entailment": "not_entailment"}),
}
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Labelled:
    texts: tuple[str, ...]
    label: str
    glue: str | None
    """The GLUE task whose columns it has."""
    file: str = field(repr=False)
    line: int = field(repr=False)


def _plain(label: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label.strip().casefold())


class Classify(Task[Labelled]):
    name, families, length = "classify", ("xlnet", "t5", "unilm", "bert", "gpt", "elmo"), 128

    def read(self, files: Files) -> list[Labelled]:
        settings, items = self.settings, []
        named = [
            name
            for template in (settings.input, settings.pair, settings.target)
            if template
            for name in fields_of(template)
        ]
        columns: list[str] = []
        for record in read_records(files.path, self.options, [*named, *_TEXTS, *_LABELS]):
            columns = columns or [*self._text_columns(record), settings.target or find_field(record, _LABELS, "target")]
            *texts, label = (fill(column, record) for column in columns)
            if not label.strip():
                raise record.bad(f"its '{columns[-1]}' is empty.")
            items.append(
                Labelled(tuple(texts), label.strip(), _GLUE_BY_COLUMN.get(columns[0]), record.file, record.line)
            )
        return items

    def _text_columns(self, record: Record) -> Sequence[str]:
        if self.settings.input or self.settings.pair:
            return [self.settings.input or find_field(record, _TEXTS, "input"), *filter(None, [self.settings.pair])]
        pair = next((pair for pair in _PAIRS if all(record.first_of([name]) for name in pair)), None)
        return pair or [find_field(record, _TEXTS, "input")]

    def head(self, items: Sequence[Labelled]) -> dict[str, Any]:
        """Classes that are set, or that the model already has, are kept; otherwise they are those of the file."""
        labels, stored = self.config.model.labels, self.saved.config.labels
        if not labels and stored and all(self._index(item.label, stored) is not None for item in items):
            labels = stored
        found = {_plain(item.label): item.label for item in reversed(items)}
        labels = labels or tuple(found[key] for key in sorted(found, key=lambda key: (len(key) * key.isdigit(), key)))
        if not 2 <= len(labels) <= _MOST_CLASSES:
            raise UserError(f"{items[0].file} has {len(labels):,} distinct labels. Is task.target the right column?")
        return {"head": "lm" if self.config.model.family == "t5" else "classify", "labels": labels}

    def check(self, items: Sequence[Labelled]) -> None:
        for item in items:
            self._class_of(item)

    def examples(self, items: Sequence[Labelled]) -> tuple[int, MakeExample]:
        self.check(items)
        return len(items), lambda index, rng: self._row(items[index], self._class_of(items[index]))

    def predict(self, predictor: Predictor, items: Sequence[Labelled]) -> list[str]:
        labels = self.config.model.labels

        def best(batch: list[Labelled]) -> list[int]:
            if self.config.model.family != "t5":
                chosen: list[int] = predictor([self._row(item, 0) for item in batch])[:, 0].argmax(1).tolist()
                return chosen
            # The likeliest label's text, so that the answer is always a label.
            losses = predictor.losses([self._row(item, index) for item in batch for index in range(len(labels))])
            return losses.sum(1).view(len(batch), -1).argmin(1).tolist()

        size = max(1, self.settings.rows // (len(labels) if self.config.model.family == "t5" else 1))
        return [labels[index] for index in in_batches(items, size, lambda item: sum(map(len, item.texts)), best)]

    def scores(self, items: Sequence[Labelled], predictions: Sequence[str]) -> dict[str, float]:
        labels = self.config.model.labels
        gold = [labels[self._class_of(item)] for item in items]
        return {
            "f1": class_f1(gold, predictions, labels),
            "accuracy": 100 * float(np.mean([a == b for a, b in zip(gold, predictions, strict=True)])),
        }

    def truncated(self, items: Sequence[Labelled]) -> int:
        return sum(sum(map(len, self._pieces(item))) > self._room(item) for item in items)

    @staticmethod
    def _index(label: str, labels: Sequence[str]) -> int | None:
        """A number also stands for the class at that place, as GLUE's files have it."""
        plain = _plain(label)
        known = [_plain(name) for name in labels]
        if plain in known:
            return known.index(plain)
        return (
            int(plain)
            if plain.isdecimal() and int(plain) < len(labels) and not any(map(str.isdecimal, known))
            else None
        )

    def _class_of(self, item: Labelled) -> int:
        index = self._index(item.label, self.config.model.labels)
        if index is None:
            raise BadRecord(
                item.file,
                item.line,
                f"the label '{item.label:.80}' is unknown. {did_you_mean(item.label, self.config.model.labels)}",
            )
        return index

    def _glue(self, item: Labelled) -> tuple[str, dict[str, str]] | None:
        known = _GLUE.get(item.glue or "")
        fits = (
            known
            and set(map(_plain, self.config.model.labels)) == set(known[1])
            and known[0].count("{}") == len(item.texts)
        )
        return known if fits and self.settings.prefix is None else None

    def _pieces(self, item: Labelled) -> list[Any]:
        family = self.config.model.family
        prefix = self.settings.prefix or ""
        if family == "t5":
            plain = (
                prefix + item.texts[0]
                if len(item.texts) == 1
                else f"{prefix}sentence1: {item.texts[0]} sentence2: {item.texts[1]}"
            )
            return self.encode([glue[0].format(*item.texts) if (glue := self._glue(item)) else plain])
        texts = [prefix + item.texts[0], *item.texts[1:]]
        return [rows.words_of(text) for text in texts] if family == "elmo" else self.encode(texts)

    def _room(self, item: Labelled) -> int:
        model, count = self.config.model, len(item.texts)
        return max(
            1, self.config.data.seq_len - {"t5": 1, "elmo": 2 * count}.get(model.family, rows.marks(model, count > 1))
        )

    def _row(self, item: Labelled, label: int) -> Example:
        model = self.config.model
        first, *rest = self._pieces(item)
        texts: list[Any] = [
            text for text in rows.fit(first, rest[0] if rest else None, self._room(item)) if text is not None
        ]
        if model.family == "elmo":
            return Example(rows.lay_out_words(model, *texts), np.zeros(1, np.int64), np.array([label]), False)
        vocabulary = self.saved.bundle.vocabulary
        if model.family == "t5":
            word = glue[1][_plain(model.labels[label])] if (glue := self._glue(item)) else model.labels[label]
            inputs, labels = (np.append(ids, vocabulary.need("eos", "T5")) for ids in (texts[0], *self.encode([word])))
            return encoder_decoder(inputs, labels, vocabulary.need("pad", "T5"), False)
        tokens, summary = rows.lay_out(model, vocabulary, *texts)
        return Example(tokens, np.array([summary]), np.array([label]), False)
