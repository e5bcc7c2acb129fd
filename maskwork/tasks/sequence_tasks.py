"""What `classify` and `regress` share: each gives one answer for a whole text, or for a pair of texts."""

import logging
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from maskwork.batch import Example
from maskwork.data_pipeline.readers import Record, fields_of, read_records
from maskwork.inference.passes import Examples
from maskwork.inference.runner import Runner
from maskwork.rows import Encoded, row_format
from maskwork.tasks.base import Cut, Files, Task, cut_by, find_field, leave_out
from maskwork.tasks.labels import label_of, plain_label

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


class GluePrompt(NamedTuple):
    """A GLUE task as T5 was trained on it: the prompt, and the word for each label that is not written as it is."""

    template: str
    words: dict[str, str]


GLUE_PROMPTS = {
    "sst2": GluePrompt("sst2 sentence: {}", {"0": "negative", "1": "positive"}),
    "mrpc": GluePrompt("mrpc sentence1: {} sentence2: {}", {"0": "not_equivalent", "1": "equivalent"}),
    "qnli": GluePrompt("qnli question: {} sentence: {}", {word: word for word in ("entailment", "not_entailment")}),
    "stsb": GluePrompt("stsb sentence1: {} sentence2: {}", {}),
}
"""By `task.prompt`."""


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
        return max(map(self._row_length, self._encoded(items)))

    def cuts(self, items: Sequence[Labelled]) -> list[list[Cut]]:
        limit = self.config.data.seq_len
        return [cut_by("data.seq_len", limit, self._row_length(texts) - limit) for texts in self._encoded(items)]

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

    def _outputs(self, runner: Runner, items: Sequence[Labelled]) -> NDArray[np.float64]:
        """[items, labels]: the head's outputs, or the log-probability of each label's text."""
        encoded, choices = self._encoded(items), len(self.config.model.labels)
        lengths = [min(self._row_length(texts), self.config.data.seq_len) for texts in encoded]
        if not self._text_to_text:
            examples = Examples(lengths, lambda item: self._row(encoded[item], 0))
            return np.array(runner.predictions(examples, lambda _, outputs: outputs[0].tolist()))
        # Every label is scored, instead of generating, so that the answer is always a label.
        lengths = np.repeat(lengths, choices).tolist()
        losses = runner.losses(Examples(lengths, lambda row: self._row(encoded[row // choices], row % choices)))
        return -losses.reshape(-1, choices)

    @property
    def _text_to_text(self) -> bool:
        return row_format(self.config.model).has_decoder

    def _encoded(self, items: Sequence[Labelled]) -> list[list[Encoded]]:
        """Each item's texts. Text to text joins a pair."""
        prefix, prompt, joins = self.settings.prefix or "", self.prompt, self._text_to_text

        def spelled(texts: Sequence[str]) -> list[str]:
            if prompt and prompt.template.count("{}") == len(texts):
                texts = [prompt.template.format(*texts)]
            elif joins and len(texts) == 2:
                texts = ["sentence1: {} sentence2: {}".format(*texts)]
            return [prefix + texts[0], *texts[1:]]

        by_item = [spelled(item.texts) for item in items]
        encoded = iter(self.rows.encode(list(chain.from_iterable(by_item))))
        return [list(islice(encoded, len(texts))) for texts in by_item]

    def _row_length(self, texts: Sequence[Encoded]) -> int:
        return sum(map(len, texts)) + self.rows.special_tokens(len(texts))

    def _row(self, texts: Sequence[Encoded], label: int) -> Example:
        rows = self.rows
        texts = rows.truncate(texts, max(1, self.config.data.seq_len - rows.special_tokens(len(texts))))
        if rows.has_decoder:
            return replace(rows.to_write(texts[0], self._written_labels[label]), hidden=False)
        return rows.to_classify(*texts, label=label)

    @cached_property
    def _written_labels(self) -> list[Encoded]:
        words = self.prompt.words if self.prompt else {}
        return self.rows.encode([words.get(plain_label(name), name) for name in self.config.model.labels])


def probabilities(outputs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each item's labels, from `_outputs`."""
    return torch.from_numpy(outputs).softmax(1).numpy()
