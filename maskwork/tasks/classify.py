"""Classifying one text or a pair. An encoder-decoder model does it as text to text."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from maskwork.batch import Example
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord, Record, fields_of, read_records
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.template import apply_template, num_special_tokens, split_words, word_row
from maskwork.objectives.text_to_text import encoder_decoder
from maskwork.tasks.base import Files, Task, find_field, leave_out
from maskwork.tasks.labels import check_classes, label_of, no_label_marks, plain_label
from maskwork.tasks.scores import class_f1

logger = logging.getLogger(__name__)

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
_LABELS = tuple("label Quality gold_label is_duplicate class category sentiment target labels ner_tags".split())
_GLUE_BY_COLUMN = {"sentence": "sst2", "#1 String": "mrpc", "sentence1": "mrpc", "question": "qnli", "text_a": "qnli"}
_ONLY_IN_GLUE = ("#1 String", "question")
"""Columns that, with a GLUE task's labels, leave no doubt."""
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
    """The GLUE task that has columns like its own."""
    column: str = field(repr=False)
    """The field of its first text."""
    place: str = field(repr=False)
    id: int = field(repr=False)
    """Its number in the file, counting those that are left out."""


def _is_cola(record: Record) -> bool:
    """GLUE's CoLA has no header. Its columns are a source, the label, the author's own mark and the sentence."""
    if not isinstance(record.values, dict) or list(record.values) != ["1", "2", "3", "4"]:
        return False
    return record.text("2") in ("0", "1") and not record.text("3").strip("*?")


@dataclass(frozen=True)
class ClassifyTask(Task[Labelled]):
    """Choosing one of a fixed set of labels."""

    name = "classify"
    seq_len = 128
    best_score = "accuracy"

    prompt: _GluePrompt | None = None
    """For text to text, if the files are of a GLUE task that T5 was trained on."""

    def read(self, files: Files) -> list[Labelled]:
        settings, items, columns = self.settings, list[Labelled](), list[str]()
        expected = [*fields_of(settings.input, settings.pair, settings.target), *_TEXTS, *_LABELS]
        for number, record in enumerate(read_records(files.path, self.options, expected), start=1):
            if not columns:
                columns = self._columns(record)
                logger.info("%s: the text and the label are in %s.", files.path, record.describe(columns))
            texts, label = tuple(map(record.text, columns[:-1])), label_of(record, columns[-1])
            items.append(Labelled(texts, label, _GLUE_BY_COLUMN.get(columns[0]), columns[0], record.place, number))
        items = leave_out(items, lambda item: not "".join(item.texts).strip(), files.path, "input")
        if halves := sum(not all(map(str.strip, item.texts)) for item in items):
            logger.warning("%s: in %d pairs, one text is empty.", files.path, halves)
        return self._with_labels(items, files.path)

    def _columns(self, record: Record) -> list[str]:
        """The field of each text, and then that of the label."""
        settings = self.settings
        if not (settings.input or settings.pair or settings.target) and _is_cola(record):
            return ["4", "2"]
        target = settings.target or find_field(record, _LABELS, "target")
        label_of(record, target)  # A file of tags is refused for those, before its text is looked for.
        if settings.input or settings.pair:
            return [settings.input or find_field(record, _TEXTS, "input"), *filter(None, [settings.pair]), target]
        pair = next((pair for pair in _PAIRS if all(record.first_of([name]) for name in pair)), None)
        return [*(pair or [find_field(record, _TEXTS, "input")]), target]

    def _with_labels(self, items: list[Labelled], path: str) -> list[Labelled]:
        """The items whose label is a class. The log names the classes, and counts the other items."""
        given, stored = self.config.model.labels, self.saved.config.labels
        counts = Counter(plain_label(item.label) for item in items)
        marks = no_label_marks(set(counts), given, stored, path)
        if left_out := [item for item in items if plain_label(item.label) in marks]:
            first = f"the first is {left_out[0].label!r} at {left_out[0].place}"
            if len(left_out) == len(items):
                raise UserError(f"No example of {path} has a label; {first}. Is task.target the right column?")
            logger.warning(
                "Leaving out %d of %d examples, which have no label; %s. If that is a class, list it in model.labels.",
                *(len(left_out), len(items), first),
            )
        items = [item for item in items if plain_label(item.label) not in marks]
        if not counts.keys() - marks <= set(map(plain_label, given or stored)):
            labels = [plain_label(item.label) for item in items]
            check_classes(labels, [item.texts[0] for item in items], [item.place for item in items])
        classes = {label: count for label, count in counts.most_common() if label not in marks}
        logger.info("%s: %d examples in %d classes: %.500r", path, len(items), len(classes), classes)
        return items

    def for_training(self, items: Sequence[Labelled], held_out: Sequence[Labelled] = ()) -> Self:
        return super().for_training(items)._with_prompt(items[0], self.config.data.train[0].path)

    def head(self, items: Sequence[Labelled]) -> dict[str, Any]:
        """Classes that are set, or that the model already has, are kept; otherwise they are those of the file."""
        labels, stored = self.config.model.labels, self.saved.config.labels
        if not labels and stored and all(self._index(item.label, stored) is not None for item in items):
            labels = stored
        found = {plain_label(item.label): item.label for item in reversed(items)}
        labels = labels or tuple(found[key] for key in sorted(found, key=lambda key: (len(key) * key.isdigit(), key)))
        if not 2 <= len(labels) <= _MOST_CLASSES:
            path = self.config.data.train[0].path
            raise UserError(f"{path} has {len(labels):,} distinct labels. Is task.target the right column?")
        return {"head": "lm" if self._text_to_text else "classify", "labels": labels}

    def for_scoring(self, items: Sequence[Labelled]) -> Self:
        """A model with classes keeps them. One that writes its labels as text may have none, and takes the file's."""
        stored = self.saved.config
        if not stored.labels or (self._text_to_text and self.config.model.labels):
            return self.for_training(items)
        task = replace(self, config=self.config.changed(model={"head": stored.head, "labels": stored.labels}))
        # A fine-tuned run keeps the prompt that it was trained with.
        return task._with_prompt(items[0], (self.saved.run_config or self.config).data.train[0].path)

    def check(self, items: Sequence[Labelled]) -> None:
        for item in items:
            self._class_of(item)
        labels = self.config.model.labels
        if {plain_label(item.label) for item in items} - set(map(plain_label, labels)):
            places = ", ".join(f"{index} is {label}" for index, label in enumerate(labels))
            logger.info("The classes have names, so reading each number as a class: %.300s.", places)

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
        plain = plain_label(label)
        known = [plain_label(name) for name in labels]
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
                f"{item.place}: the label '{item.label:.80}' is unknown. "
                f"{did_you_mean(item.label, self.config.model.labels)}"
            )
        return index

    def _with_prompt(self, item: Labelled, path: str) -> Self:
        """Many files have columns like a GLUE task's. Its prompt is given only if they, or the path, say that task."""
        if not self._text_to_text or item.glue is None or self.settings.prefix is not None:
            return self
        prompt, labels = _GLUE[item.glue], set(map(plain_label, self.config.model.labels))
        if labels != set(prompt.words) or prompt.template.count("{}") != len(item.texts):
            return self
        names = (Path(path).parent.name, Path(path).name.partition(".")[0])
        if item.column in _ONLY_IN_GLUE or item.glue in (re.sub("[-_]", "", name.lower()) for name in names):
            logger.info("Using T5's prompt and words for %s: %r, %s.", item.glue, *prompt)
            return replace(self, prompt=prompt)
        logger.warning(
            "Using no prompt. If %s is GLUE's %s, keep it in a folder of that name for T5's.", path, item.glue
        )
        return self

    def _encoded(self, item: Labelled) -> list[Any]:
        """The item's texts as tokens, or as words for a model that reads those. Text to text joins a pair."""
        texts = list(item.texts)
        if self.prompt and self.prompt.template.count("{}") == len(texts):
            texts = [self.prompt.template.format(*texts)]
        elif self._text_to_text and len(texts) == 2:
            texts = ["sentence1: {} sentence2: {}".format(*texts)]
        texts[0] = (self.settings.prefix or "") + texts[0]
        return list(map(split_words, texts)) if self.config.model.traits.reads_words else self.encode(texts)

    def _max_len(self, texts: Sequence[Any]) -> int:
        model, marks = self.config.model, 2 * len(texts)  # Words go between an opening and a closing mark.
        if not model.traits.reads_words:
            marks = num_special_tokens(model, self.saved.bundle.vocabulary, len(texts))
        return max(1, self.config.data.seq_len - marks)

    def _row(self, item: Labelled, label: int) -> Example:
        model, texts = self.config.model, self._encoded(item)
        texts = self.cut(texts, self._max_len(texts))
        if model.traits.reads_words:
            return Example(word_row(model, *texts), np.zeros(1, np.int64), np.array([label]), hidden=False)
        vocabulary = self.saved.bundle.vocabulary
        row = apply_template(model, vocabulary, *texts)
        if not self._text_to_text:
            return Example(row.tokens, np.array([row.summary]), np.array([label]), hidden=False)
        name = model.labels[label]
        (word,) = self.encode([self.prompt.words[plain_label(name)] if self.prompt else name])
        start, end = vocabulary.need("pad", "Text to text"), vocabulary.need("eos", "Text to text")
        return encoder_decoder(row.tokens.ids, np.append(word, end), start, hidden=False)
