"""Classifying one text or a pair. An encoder-decoder model does it as text to text."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.runner import Runner
from maskwork.tasks.labels import check_classes, plain_label, unlabelled_values
from maskwork.tasks.scores import class_f1, pearson
from maskwork.tasks.sequence_tasks import (
    COLA_SENTENCE,
    GLUE_PROMPTS,
    Labelled,
    WholeTextTask,
    is_named_for,
    probabilities,
)

logger = logging.getLogger(__name__)

_LABELS = tuple("label Quality gold_label is_duplicate class category sentiment target labels ner_tags score".split())
_ONLY_IN_GLUE = ("#1 String", "question")
"""Columns that, with a GLUE task's labels, leave no doubt."""
_MOST_CLASSES = 1000


class ClassifyTask(WholeTextTask):
    """Choosing one of a fixed set of labels."""

    name = "classify"
    best_score = "accuracy"
    target_fields = _LABELS

    def _with_labels(self, items: list[Labelled], path: str) -> list[Labelled]:
        """The items whose label is a class. The log names the classes, and counts the other items."""
        given, stored = self.config.model.labels, self.saved.config.labels
        counts = Counter(plain_label(item.label) for item in items)
        unlabelled = unlabelled_values(set(counts), given, stored, path)
        if left_out := [item for item in items if plain_label(item.label) in unlabelled]:
            first = f"the first is {left_out[0].label!r} at {left_out[0].place}"
            if len(left_out) == len(items):
                raise UserError(f"No example of {path} has a label; {first}. Is task.target the right column?")
            logger.warning(
                "Leaving out %d of %d examples, which have no label; %s. If that is a class, list it in model.labels.",
                *(len(left_out), len(items), first),
            )
        items = [item for item in items if plain_label(item.label) not in unlabelled]
        if not counts.keys() - unlabelled <= set(map(plain_label, given or stored)):
            labels = [plain_label(item.label) for item in items]
            check_classes(labels, [item.texts[0] for item in items], [item.place for item in items])
        classes = {label: count for label, count in counts.most_common() if label not in unlabelled}
        logger.info("%s: %d examples in %d classes: %.500r", path, len(items), len(classes), classes)
        return items

    def head(self, items: Sequence[Labelled]) -> dict[str, Any]:
        """Classes that are set, or that the model already has, are kept; otherwise they are those of the file."""
        labels, stored = self.config.model.labels, self.saved.config.labels
        if not labels and len(stored) > 1 and all(self._index(item.label, stored) is not None for item in items):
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
        if stored.regresses:
            raise UserError(f"{self.saved.name} predicts a score, and not a class. Use the task `regress`.")
        if not stored.labels or (self._text_to_text and self.config.model.labels):
            return self.for_training(items)
        return self._as_trained(items)

    def for_predicting(self, items: Sequence[Labelled]) -> Self:
        if not (self.saved.config.labels or (self._text_to_text and self.config.model.labels)):
            other_way = ", or list the texts to choose from with model.labels=[...]" * self._text_to_text
            raise UserError(f"{self.saved.name} has no classes. Use `maskwork finetune classify` first{other_way}.")
        return self.for_scoring(items)

    def check(self, items: Sequence[Labelled]) -> None:
        for item in items:
            self._class_of(item)
        labels = self.config.model.labels
        if {plain_label(item.label) for item in items} - set(map(plain_label, labels)):
            places = ", ".join(f"{index} is {label}" for index, label in enumerate(labels))
            logger.info("The classes have names, so reading each number as a class: %.300s.", places)

    def examples(self, items: Sequence[Labelled]) -> tuple[int, MakeExample]:
        self.check(items)
        encoded = self._encoded(items)
        return len(items), lambda index, rng: self._row(encoded[index], self._class_of(items[index]))

    def answers(self, runner: Runner, items: Sequence[Labelled]) -> list[dict[str, Any]]:
        labels, outputs = self.config.model.labels, self._outputs(runner, items)
        return [
            {"prediction": labels[best], "probabilities": dict(zip(labels, each, strict=True))}
            for best, each in zip(outputs.argmax(1).tolist(), probabilities(outputs).tolist(), strict=True)
        ]

    def scores(self, items: Sequence[Labelled], predictions: Sequence[str]) -> dict[str, float]:
        labels = self.config.model.labels
        gold = [labels[self._class_of(item)] for item in items]
        scores = {}
        if items[0].column == COLA_SENTENCE and len(labels) == 2:  # GLUE's measure for CoLA
            scores["matthews"] = pearson(list(map(labels.index, gold)), list(map(labels.index, predictions)))
        return scores | {
            "f1": class_f1(gold, predictions, labels),
            "accuracy": 100 * float(np.mean([a == b for a, b in zip(gold, predictions, strict=True)])),
        }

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

    def _glue_task(self, item: Labelled, path: str) -> str | None:
        """Many files have columns like a GLUE task's. Its prompt is given only if they, or the path, say that task."""
        if item.glue is None:
            return None
        prompt, labels = GLUE_PROMPTS[item.glue], set(map(plain_label, self.config.model.labels))
        if labels != set(prompt.words) or prompt.template.count("{}") != len(item.texts):
            return None
        if item.column in _ONLY_IN_GLUE or is_named_for(path, item.glue):
            return item.glue
        logger.warning("Using no prompt. If %s is GLUE's %s, add task.prompt=%s for T5's.", path, item.glue, item.glue)
        return None
