"""What `classify` and `regress` share: each gives one answer for a whole text, or for a pair of texts."""

import logging
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from maskwork.batch import Example
from maskwork.data_pipeline.readers import Record, fields_of, read_records
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.template import apply_template, num_special_tokens, split_words, word_row
from maskwork.rows.encoder_decoder import encoder_decoder
from maskwork.tasks.base import Files, Task, find_field, leave_out
from maskwork.tasks.cuts import Cut, cut_by
from maskwork.tasks.labels import label_of, plain_label
from maskwork.tasks.prompts import GLUE_PROMPTS, GluePrompt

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
_GLUE_BY_COLUMN = {"sentence": "sst2", "#1 String": "mrpc", "sentence1": "mrpc", "question": "qnli", "text_a": "qnli"}
COLA_SENTENCE, _COLA_LABEL = "4", "2"


@dataclass(frozen=True)
class Labelled:
    """One text or a pair, with its label or score as the file spells it."""

    texts: tuple[str, ...]
    label: str
    glue: str | None
    """The GLUE task that has columns like its own."""
    column: str = field(repr=False)
    """The field of its first text."""
    place: str = field(repr=False)
    id: int = field(repr=False)
    """Its number in the file, counting those that are left out."""


def is_named_for(path: str, task: str) -> bool:
    """Whether a file or its folder has the name of a GLUE task, as SST-2/dev.tsv has that of sst2."""
    names = (Path(path).parent.name, Path(path).name.partition(".")[0])
    return task in (re.sub("[-_]", "", name.lower()) for name in names)


def _is_cola(record: Record) -> bool:
    """GLUE's CoLA has no header. Its columns are a source, the label, the author's own mark and the sentence."""
    if not isinstance(record.values, dict) or list(record.values) != ["1", "2", "3", "4"]:
        return False
    return record.text("2") in ("0", "1") and not record.text("3").strip("*?")


@dataclass(frozen=True)
class WholeTextTask(Task[Labelled]):
    """A head has an output for each of `model.labels`. An encoder-decoder model writes a label's text instead."""

    listed_as = "classify"
    target_fields: ClassVar[tuple[str, ...]]
    """The usual names of the field to predict."""

    @property
    def prompt(self) -> GluePrompt | None:
        """For text to text, if the files are of a GLUE task that T5 was trained on."""
        return GLUE_PROMPTS.get(self.settings.prompt or "") if self._text_to_text else None

    @abstractmethod
    def _with_labels(self, items: list[Labelled], path: str) -> list[Labelled]:
        """The items that have a label, or a refusal if the labels are not of this task's kind."""

    @abstractmethod
    def _glue_task(self, item: Labelled, path: str) -> str | None:
        """The one of T5's GLUE tasks that the training file at `path` is of."""

    def _with_prompt(self, item: Labelled, path: str) -> Self:
        """A copy in which `task.prompt` is decided. A `task.prefix` takes the place of a prompt."""
        task = self
        if self._text_to_text and self.settings.prompt is None:
            name = self._glue_task(item, path) if self.settings.prefix is None else None
            task = self.with_settings(prompt=name or "none")
        if task.prompt:
            logger.info("Using T5's prompt and words for %s: %r, %s.", task.settings.prompt, *task.prompt)
        return task

    def for_training(self, items: Sequence[Labelled], held_out: Sequence[Labelled] = ()) -> Self:
        return super().for_training(items)._with_prompt(items[0], self.config.data.train[0].path)

    def _as_trained(self, items: Sequence[Labelled]) -> Self:
        """A copy with the head, the labels and the prompt that the saved model was fine-tuned with."""
        stored = self.saved.config
        task = replace(self, config=self.config.changed(model={"head": stored.head, "labels": stored.labels}))
        return task._with_prompt(items[0], (self.saved.run_config or self.config).data.train[0].path)

    def read(self, files: Files) -> list[Labelled]:
        items = self._from_records(files.path, labelled=True)
        items = leave_out(items, lambda item: not "".join(item.texts).strip(), files.path, "input")
        if halves := sum(not all(map(str.strip, item.texts)) for item in items):
            logger.warning("%s: in %d pairs, one text is empty.", files.path, halves)
        return self._with_labels(items, files.path)

    def read_inputs(self, path: str) -> list[Labelled]:
        lines = self.plain_lines(path, self._text_fields)
        if lines is None:
            items = self._from_records(path, labelled=False)
        else:
            items = [Labelled((line.values,), "", None, "", line.place, n) for n, line in enumerate(lines, start=1)]
        if empty := sum(not all(map(str.strip, item.texts)) for item in items):
            logger.warning("%s: %d examples have an empty text. They get a prediction all the same.", path, empty)
        return items

    def texts_of(self, item: Labelled) -> tuple[str, ...]:
        return item.texts

    def longest_row(self, items: Sequence[Labelled]) -> int:
        return max(map(self._row_length, items))

    def cuts(self, items: Sequence[Labelled]) -> list[list[Cut]]:
        limit = self.config.data.seq_len
        return [cut_by("data.seq_len", limit, self._row_length(item) - limit) for item in items]

    @property
    def _text_fields(self) -> list[str]:
        return [*fields_of(self.settings.input, self.settings.pair), *_TEXTS, *chain(*_PAIRS)]

    def _from_records(self, path: str, labelled: bool) -> list[Labelled]:
        items, columns, target = list[Labelled](), list[str](), None
        expected = [*self._text_fields, *fields_of(self.settings.target), *self.target_fields]
        for number, record in enumerate(read_records(path, self.options, expected), start=1):
            if not columns:
                columns, target = self._columns(record, labelled)
                what = "the text and the label are" if target else "the text is"
                logger.info("%s: %s in %s.", path, what, record.describe([*columns, *filter(None, [target])]))
            texts, label = tuple(map(record.text, columns)), label_of(record, target) if target else ""
            items.append(Labelled(texts, label, _GLUE_BY_COLUMN.get(columns[0]), columns[0], record.place, number))
        return items

    def _columns(self, record: Record, labelled: bool) -> tuple[list[str], str | None]:
        """The field of each text, and that of the label."""
        settings, target = self.settings, None
        if not (settings.input or settings.pair or settings.target) and _is_cola(record):
            return [COLA_SENTENCE], _COLA_LABEL if labelled else None
        if labelled:
            target = settings.target or find_field(record, self.target_fields, "target")
            label_of(record, target)  # A file of tags is refused for those, before its text is looked for.
        if settings.input or settings.pair:
            return [settings.input or find_field(record, _TEXTS, "input"), *filter(None, [settings.pair])], target
        pair = next((pair for pair in _PAIRS if all(record.first_of([name]) for name in pair)), None)
        return list(pair or [find_field(record, _TEXTS, "input")]), target

    def _outputs(self, predictor: Predictor, items: Sequence[Labelled]) -> list[Tensor]:
        """For each item a value for each label: the head's output, or the log-probability of the label's text."""
        labels = self.config.model.labels

        def by_head(batch: list[Labelled]) -> list[Tensor]:
            return list(predictor([self._row(item, 0) for item in batch])[:, 0].cpu())

        def by_text(batch: list[Labelled]) -> list[Tensor]:
            """Every label is scored, instead of generating, so that the answer is always a label."""
            losses = predictor.losses([self._row(item, index) for item in batch for index in range(len(labels))])
            return list(-predictor.checked(losses).sum(1).view(len(batch), -1).cpu())

        work, size = by_head, self.settings.rows
        if self._text_to_text:
            work, size = by_text, max(1, size // len(labels))
        return map_in_batches(work, items, size, lambda item: sum(map(len, item.texts)), predictor.activity)

    @property
    def _text_to_text(self) -> bool:
        return self.config.model.rows.has_decoder

    def _encoded(self, item: Labelled) -> list[Any]:
        """The item's texts as tokens, or as words for a model that reads those. Text to text joins a pair."""
        texts = list(item.texts)
        if self.prompt and self.prompt.template.count("{}") == len(texts):
            texts = [self.prompt.template.format(*texts)]
        elif self._text_to_text and len(texts) == 2:
            texts = ["sentence1: {} sentence2: {}".format(*texts)]
        texts[0] = (self.settings.prefix or "") + texts[0]
        return list(map(split_words, texts)) if self.config.model.rows.predicts_words else self.encode(texts)

    def _marks(self, texts: Sequence[Any]) -> int:
        if self.config.model.rows.predicts_words:
            return 2 * len(texts)  # Words go between an opening and a closing mark.
        return num_special_tokens(self.config.model, self.saved.bundle.vocabulary, len(texts))

    def _row_length(self, item: Labelled) -> int:
        texts = self._encoded(item)
        return sum(map(len, texts)) + self._marks(texts)

    def _row(self, item: Labelled, label: int) -> Example:
        model, texts = self.config.model, self._encoded(item)
        texts = self.cut(texts, max(1, self.config.data.seq_len - self._marks(texts)))
        if model.rows.predicts_words:
            return Example(word_row(model, *texts), np.zeros(1, np.int64), np.array([label]), hidden=False)
        vocabulary = self.saved.bundle.vocabulary
        row = apply_template(model, vocabulary, *texts)
        if not self._text_to_text:
            return Example(row.tokens, np.array([row.summary]), np.array([label]), hidden=False)
        name = model.labels[label]
        (word,) = self.encode([self.prompt.words.get(plain_label(name), name) if self.prompt else name])
        start, end = vocabulary.need("pad", "Text to text"), vocabulary.need("eos", "Text to text")
        return encoder_decoder(row.tokens.ids, np.append(word, end), start, hidden=False)
