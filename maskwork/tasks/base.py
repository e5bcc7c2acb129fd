"""What a task is, and what its limits on length take from an example."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from maskwork.checkpoint.saved_model import USUAL_ROW, SavedModel
from maskwork.config import Config, TaskConfig
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import ReadOptions, Record, find_inputs, read_lines
from maskwork.data_pipeline.readers.formats import open_file
from maskwork.data_pipeline.readers.record import plain_name
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.inference.loading import job_runner, rows_of
from maskwork.inference.runner import Runner
from maskwork.rows import RowFormat

Item = TypeVar("Item")

logger = logging.getLogger(__name__)

_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Files:
    """Where a task's examples are."""

    path: str
    targets: str | None = None
    """For line-aligned files, the one with the targets."""


class Cut(NamedTuple):
    """A part of an example that is longer than a setting allows."""

    key: str
    limit: int
    """That setting's value."""
    lost: int
    """In tokens."""
    needed: int
    """The value that would keep it whole."""


@dataclass(frozen=True)
class Task(ABC, Generic[Item]):
    """A downstream task on one saved model: how its files are read, made into rows, predicted and scored.

    An item is one example as a file has it.
    """

    name: ClassVar[str]
    listed_as: ClassVar[str | None]
    """The key of `ModelSpec.tasks` that says whether a family can do it, and with which defaults; None if any can."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own, by dotted key."""
    reads_aligned_files: ClassVar[bool] = False
    """Whether its targets may be the lines of a second file."""
    best_score: ClassVar[str]
    """The key of `scores` that chooses the best checkpoint."""

    config: Config
    saved: SavedModel
    free_length: bool = False
    """Whether `data.seq_len` is only an upper limit, and no value that the user gave or the run has stored."""

    @classmethod
    def default_length(cls, saved: SavedModel) -> int:
        """Of `task.max_length`. Only a table of positions is a hard limit, and worth cutting a short text for."""
        return saved.config.max_positions or max(saved.longest_row, USUAL_ROW)

    @classmethod
    def check_model(cls, saved: SavedModel, given: Mapping[str, Any], as_it_is: bool) -> None:
        """Refuse a model that it would misuse under the user's settings, in training or `as_it_is`."""

    @property
    def settings(self) -> TaskConfig:
        return self.config.task or TaskConfig()

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(self.settings.encoding)

    @cached_property
    def rows(self) -> RowFormat:
        return rows_of(self.saved, self.config.model)

    def runner(self, world: DistContext, activity: str | None = None) -> Runner:
        """The saved model on each rank, with the head that the task needs."""
        config = self.config
        return job_runner(
            self.saved, world, config.train, config.model.head, rows=self.settings.rows, activity=activity
        )

    def load(self, files: Files) -> list[Item]:
        if files.targets and not self.reads_aligned_files:
            raise UserError("Only seq2seq and embedders read their targets from a second file.")
        items = self.read(files)
        if not items:
            raise UserError(f"{files.path} holds no examples.")
        return items

    def for_training(self, items: Sequence[Item], held_out: Sequence[Item] = ()) -> Self:
        """A copy with the head and the labels that these examples need."""
        return replace(self, config=self.config.changed(model=self.head(items)))

    def sized_for(self, items: Sequence[Item]) -> Self:
        """A copy whose rows are no longer than these examples need. Micro-batches and kernels are chosen for them."""
        if not self.free_length:
            return self
        needed = -(-self.longest_row(items) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        return replace(self, config=self.config.changed(data={"seq_len": min(needed, self.config.data.seq_len)}))

    def longest_row(self, items: Sequence[Item]) -> int:
        """The tokens of the longest row that they would make, if none were cut."""
        return self.config.data.seq_len

    def example_lengths(self, items: Sequence[Item]) -> list[int]:
        """The most tokens of each row for training, if `data.seq_len` does not say."""
        return []

    def with_settings(self, **values: Any) -> Self:
        """A copy with other values for these keys of `task`. A run stores them, and later commands inherit them."""
        return replace(self, config=self.config.changed(task=self.settings.changed(**values)))

    def for_scoring(self, items: Sequence[Item]) -> Self:
        """A copy for scoring the saved model on these examples."""
        return self.for_training(items)

    def for_predicting(self, items: Sequence[Item]) -> Self:
        """A copy for the saved model's answers to examples that have no targets."""
        return self.for_scoring(items)

    @abstractmethod
    def read(self, files: Files) -> list[Item]: ...

    @abstractmethod
    def read_inputs(self, path: str) -> list[Item]:
        """The examples of a file that needs no targets. Any that it has are not read."""

    @abstractmethod
    def head(self, items: Sequence[Item]) -> dict[str, Any]:
        """The keys `head` and `labels` of `model`, for training on these."""

    @abstractmethod
    def examples(self, items: Sequence[Item]) -> tuple[int, MakeExample]:
        """How many rows they make for training, and the function that makes each."""

    @abstractmethod
    def answers(self, runner: Runner, items: Sequence[Item]) -> list[dict[str, Any]]:
        """Each item's `prediction`, with whatever the task can say of how sure the model is."""

    def predict(self, runner: Runner, items: Sequence[Item]) -> list[Any]:
        """A label, a text or a score for each item."""
        return [answer["prediction"] for answer in self.answers(runner, items)]

    @abstractmethod
    def scores(self, items: Sequence[Item], predictions: Sequence[Any]) -> dict[str, float]:
        """The task's measures by name, each up to 100."""

    def plain_lines(self, path: str, fields: Sequence[str]) -> list[Record] | None:
        """The lines of a file with one text on each; or None if it has records, or a header with one of `fields`."""
        first = find_inputs([path])[0]
        with open_file(first, self.options) as (kind, _, _):
            if kind != "text" or self.settings.pair:
                return None
        lines = list(read_lines(path, self.settings.encoding))
        top = next((line.values for line in lines if line.values.strip()), "")
        cells = {plain_name(cell.strip(' "')) for cell in re.split("[,;|]", top)}
        if "\t" in top.strip() or cells & set(map(plain_name, fields)) or any(map(str.isdecimal, fields)):
            return None
        logger.info("%s is plain text: each of its %d lines is one example.", path, len(lines))
        return lines

    def aligned_lines(self, *paths: str) -> list[tuple[str, str]]:
        """Each line of one file with that of another, unless both are blank."""
        sources, targets = sides = [list(read_lines(path, self.settings.encoding)) for path in paths]
        shorter, longer = sorted(sides, key=len)
        if extra := [line for line in longer[len(shorter) :] if line.values.strip()]:
            raise extra[0].bad(
                f"it has no partner: {paths[0]} has {len(sources):,} lines, and {paths[1]} has {len(targets):,}."
            )
        lines = [(a.values, b.values) for a, b in zip(sources, targets, strict=False) if (a.values + b.values).strip()]
        if halves := sum(not all(map(str.strip, pair)) for pair in lines):
            logger.warning("%s and %s: in %d pairs, one line is blank. Check that they are aligned.", *paths, halves)
        return lines

    def check(self, items: Sequence[Item]) -> None:
        """Refuse examples that the model cannot be scored on."""

    @abstractmethod
    def cuts(self, items: Sequence[Item]) -> list[list[Cut]]:
        """What the limits take from each item."""

    def report_truncation(self, items: Sequence[Item], path: str) -> int:
        """Log the cuts, and count the items that have any."""
        return report_cuts(self.cuts(items), path, self.config.model.max_positions)

    @abstractmethod
    def texts_of(self, item: Item) -> tuple[str, ...]:
        """What the model reads of it."""

    def report_overlap(self, items: Sequence[Item], held_out: Sequence[Item]) -> None:
        """The files are the user's own split, so copies across it are counted and not removed."""
        trained_on = set(map(self.texts_of, items))
        if copies := sum(self.texts_of(item) in trained_on for item in held_out):
            logger.warning(
                f"{copies:,} of the {len(held_out):,} examples of --valid have an input that --train has too, "
                "so the scores overstate what the model can do on new text."
            )


def cut_by(key: str, limit: int, excess: int, per_token: int = 1) -> list[Cut]:
    """None if there is no excess. To keep one more token, the limit must rise by `per_token`."""
    return [Cut(key, limit, excess, limit + per_token * excess)] if excess > 0 else []


def report_cuts(by_example: Sequence[Sequence[Cut]], path: str, positions: int | None) -> int:
    """Warn of each limit that cuts, and count the examples that any does."""
    by_limit = defaultdict[tuple[str, int], list[Cut]](list)
    for cut in (cut for cuts in by_example for cut in cuts):
        by_limit[cut.key, cut.limit].append(cut)
    for (key, limit), cuts in by_limit.items():
        lost, needed = [cut.lost for cut in cuts], max(cut.needed for cut in cuts)
        beyond = f", but the model has only {positions:,} positions" if positions and positions < needed else ""
        logger.warning(
            f"{path}: {len(lost):,} of {len(by_example):,} examples are truncated. They lose {sum(lost):,} tokens to "
            f"{key}={limit}. The longest needs {key}={needed}{beyond}."
        )
    return sum(map(bool, by_example))


def fingerprint_of(items: Sequence[object]) -> str:
    """A hash of the items' reprs, which leave out where they were read. Runs store it, so those must not change."""
    return hashlib.sha256(repr(items).encode()).hexdigest()


def find_field(record: Record, names: Sequence[str], key: str) -> str:
    if name := record.first_of(names):
        return name
    fields = ", ".join(map(str, record.values)) if isinstance(record.values, dict) else "none"
    raise record.bad(
        f"there is no column named {' or '.join(names[:3])}. Name or number the right one with task.{key}=; "
        f"there are: {fields:.300}."
    )


def leave_out(items: list[Item], is_empty: Callable[[Item], bool], path: str, what: str) -> list[Item]:
    """The items that have their input or target. The log counts the others. If none has, the wrong field was read."""
    kept = [item for item in items if not is_empty(item)]
    if items and not kept:
        raise UserError(f"{path}: every example's {what} is empty. Name the right field with task.{what}=.")
    if left_out := len(items) - len(kept):
        logger.warning("%s: leaving out %d of %d examples, whose %s is empty.", path, left_out, len(items), what)
    return kept
