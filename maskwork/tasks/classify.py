"""Classifying one text or a pair. An encoder-decoder model does it as text to text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from maskwork.batch import Example
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord, Record, fields_of, read_records
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.template import apply_template, num_special_tokens, split_words, truncate, word_row
from maskwork.objectives.text_to_text import encoder_decoder
from maskwork.tasks.base import Files, Task, find_field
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
_MOST_CLASSES = 1000


class _GluePrompt(NamedTuple):
    """A GLUE task as T5 was trained on it: the prompt, and the word for each label."""

    template: str
    words: dict[str, str]


_GLUE = {
    "sst2": _GluePrompt("sst2 sentence: {}", {"0": "negative", "1": "positive"}),
    "mrpc": _GluePrompt("mrpc sentence1: {} sentence2: {}", {"0": "not_equivalent", "1": "equivalent"}),
    "qnli": _GluePrompt("qnli question: {} sentence: {}", {word: word for word in ("entailment", "not_entailment")}),
}


@dataclass(frozen=True)
class Labelled:
    """One text or a pair, with its label as the file spells it."""

    texts: tuple[str, ...]
    label: str
    glue: str | None
    """The GLUE task whose columns it has."""
    file: str = field(repr=False)
    line: int = field(repr=False)


def _plain(label: str) -> str:
    """The form in which labels are compared: "Yes" is "yes", and "1.0" is "1"."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label.strip().casefold())


class ClassifyTask(Task[Labelled]):
    """Choosing one of a fixed set of labels."""

    name = "classify"
    seq_len = 128
    best_score = "accuracy"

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
            *texts, label = (record.text(column) for column in columns)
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
        return {"head": "lm" if self._text_to_text else "classify", "labels": labels}

    def for_scoring(self, items: Sequence[Labelled]) -> Self:
        """A model with classes keeps them. One that writes its labels as text may have none, and takes the file's."""
        stored = self.saved.config
        if not stored.labels:
            return self.for_training(items)
        return replace(self, config=self.config.changed(model={"head": stored.head, "labels": stored.labels}))

    def check(self, items: Sequence[Labelled]) -> None:
        for item in items:
            self._class_of(item)

    def examples(self, items: Sequence[Labelled]) -> tuple[int, MakeExample]:
        self.check(items)
        return len(items), lambda index, rng: self._row(items[index], self._class_of(items[index]))

    def predict(self, predictor: Predictor, items: Sequence[Labelled]) -> list[str]:
        labels = self.config.model.labels

        def by_head(batch: list[Labelled]) -> list[int]:
            chosen: list[int] = predictor([self._row(item, 0) for item in batch])[:, 0].argmax(1).tolist()
            return chosen

        def by_likeliest_text(batch: list[Labelled]) -> list[int]:
            """Every label is scored, instead of generating, so that the answer is always a label."""
            losses = predictor.losses([self._row(item, index) for item in batch for index in range(len(labels))])
            return losses.sum(1).view(len(batch), -1).argmin(1).tolist()

        choose, size = by_head, self.settings.rows
        if self._text_to_text:
            choose, size = by_likeliest_text, max(1, size // len(labels))
        return [labels[index] for index in map_in_batches(choose, items, size, lambda item: sum(map(len, item.texts)))]

    def scores(self, items: Sequence[Labelled], predictions: Sequence[str]) -> dict[str, float]:
        labels = self.config.model.labels
        gold = [labels[self._class_of(item)] for item in items]
        return {
            "f1": class_f1(gold, predictions, labels),
            "accuracy": 100 * float(np.mean([a == b for a, b in zip(gold, predictions, strict=True)])),
        }

    def truncated(self, items: Sequence[Labelled]) -> int:
        return sum(sum(map(len, texts)) > self._max_len(texts) for texts in map(self._encoded, items))

    @property
    def _text_to_text(self) -> bool:
        return self.config.model.traits.encoder_decoder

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
                f"{item.file}, line {item.line}: the label '{item.label:.80}' is unknown. "
                f"{did_you_mean(item.label, self.config.model.labels)}"
            )
        return index

    def _glue(self, item: Labelled) -> _GluePrompt | None:
        """The prompt of the GLUE task whose columns and labels the item has, unless the user gave a prefix."""
        if item.glue is None or self.settings.prefix is not None:
            return None
        glue = _GLUE[item.glue]
        same_labels = set(map(_plain, self.config.model.labels)) == set(glue.words)
        return glue if same_labels and glue.template.count("{}") == len(item.texts) else None

    def _encoded(self, item: Labelled) -> list[Any]:
        """The item's texts as tokens, or as words for a model that reads those. Text to text joins a pair."""
        texts = list(item.texts)
        if self._text_to_text and (glue := self._glue(item)):
            texts = [glue.template.format(*texts)]
        elif self._text_to_text and len(texts) == 2:
            texts = ["sentence1: {} sentence2: {}".format(*texts)]
        texts[0] = (self.settings.prefix or "") + texts[0]
        return list(map(split_words, texts)) if self.config.model.traits.reads_words else self.encode(texts)

    def _max_len(self, texts: Sequence[Any]) -> int:
        return max(1, self.config.data.seq_len - num_special_tokens(self.config.model, len(texts)))

    def _row(self, item: Labelled, label: int) -> Example:
        model, texts = self.config.model, self._encoded(item)
        texts = truncate(texts, self._max_len(texts))
        if model.traits.reads_words:
            return Example(word_row(model, *texts), np.zeros(1, np.int64), np.array([label]), hidden=False)
        vocabulary = self.saved.bundle.vocabulary
        row = apply_template(model, vocabulary, *texts)
        if not self._text_to_text:
            return Example(row.tokens, np.array([row.summary]), np.array([label]), hidden=False)
        name, glue = model.labels[label], self._glue(item)
        (word,) = self.encode([glue.words[_plain(name)] if glue else name])
        start, end = vocabulary.need("pad", "Text to text"), vocabulary.need("eos", "Text to text")
        return encoder_decoder(row.tokens.ids, np.append(word, end), start, hidden=False)
