"""What a task is."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from maskwork.batch import Integers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Config, TaskConfig
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import ReadOptions, Record
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor

Item = TypeVar("Item")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    path: str
    targets: str | None = None
    """For line-aligned files, the one with the targets."""


class Task(ABC, Generic[Item]):
    """An item is one example as a file has it."""

    name: ClassVar[str]
    families: ClassVar[tuple[str, ...]]
    length: ClassVar[int]
    """The default of `data.seq_len`."""

    def __init__(self, config: Config, saved: SavedModel) -> None:
        if config.model.family not in self.families:
            raise UserError(
                f"The {self.name} task is for {', '.join(self.families)}; "
                f"{saved.name} is a {config.model.family} model."
            )
        self.config, self.saved = config, saved
        self.settings = config.task or TaskConfig()
        self.options = ReadOptions(self.settings.encoding)

    def load(self, files: Files, limit: int | None = None) -> list[Item]:
        if files.targets and self.name != "seq2seq":
            raise UserError("Only seq2seq reads its targets from a second file.")
        items = self.read(files)[:limit]
        if not items:
            raise UserError(f"{files.path} holds no examples.")
        return items

    @abstractmethod
    def read(self, files: Files) -> list[Item]: ...

    @abstractmethod
    def head(self, items: Sequence[Item]) -> dict[str, Any]:
        """The model's settings for training on these."""

    @abstractmethod
    def examples(self, items: Sequence[Item]) -> tuple[int, MakeExample]:
        """How many rows they make for training, and the function that makes each."""

    @abstractmethod
    def predict(self, predictor: Predictor, items: Sequence[Item]) -> list[str]: ...

    @abstractmethod
    def scores(self, items: Sequence[Item], predictions: Sequence[str]) -> dict[str, float]:
        """From 0 to 100. The last one chooses the best checkpoint."""

    def check(self, items: Sequence[Item]) -> None:
        """Refuse examples that the model cannot be scored on."""

    def truncated(self, items: Sequence[Item]) -> int:
        return 0

    def report_truncation(self, items: Sequence[Item], path: str) -> int:
        if count := self.truncated(items):
            logger.warning("%s: %d of %d examples are truncated.", path, count, len(items))
        return count

    def encode(self, texts: Sequence[str]) -> list[Integers]:
        return encode(self.saved.bundle.tokenizer, texts)


def fingerprint_of(items: Sequence[object]) -> str:
    """Items leave out of their repr where they were read."""
    return hashlib.sha256(repr(items).encode()).hexdigest()


def find_field(record: Record, names: Sequence[str], key: str) -> str:
    if name := record.first_of(names):
        return name
    fields = ", ".join(map(str, record.values)) if isinstance(record.values, dict) else "none"
    raise record.bad(
        f"there is no column named {' or '.join(names[:3])}. Name the right one with task.{key}=NAME; there are: "
        f"{fields:.300}."
    )


def in_batches(
    items: Sequence[Item], size: int, length: Callable[[Item], int], work: Callable[[list[Item]], Sequence[Result]]
) -> list[Result]:
    """Items of like length go together, and results come back in the items' order."""
    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    results = [
        result
        for start in range(0, len(order), size)
        for result in work([items[index] for index in order[start : start + size]])
    ]
    return [result for _, result in sorted(zip(order, results, strict=True), key=lambda pair: pair[0])]


def shared_out(
    collective: Collective, items: Sequence[Item], work: Callable[[Sequence[Item]], list[Result]]
) -> list[Result]:
    shares = collective.all_gather_result(lambda: work(items[collective.rank :: collective.size]))
    return [shares[index % collective.size][index // collective.size] for index in range(len(items))]
