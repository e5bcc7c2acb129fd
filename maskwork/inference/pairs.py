"""Minimal pairs, as in BLiMP (Warstadt et al., 2020): a model should find the good sentence likelier than the bad."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import commonpath
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example
from maskwork.data_pipeline.readers import ReadOptions, Record, find_inputs
from maskwork.data_pipeline.readers.formats import records_in
from maskwork.errors import UserError
from maskwork.inference.passes import Examples
from maskwork.inference.runner import Runner
from maskwork.rows import RowFormat

_FIELDS = (("sentence_good", "sentence_bad"), ("good_sentence", "bad_sentence"), ("good", "bad"))


@dataclass(frozen=True)
class MinimalPair:
    good: str
    bad: str
    file: str
    """The name under which its file is reported."""
    place: str


def read_pairs(path: str, limit: int | None, encoding: str | None = None) -> list[MinimalPair]:
    """The first `limit` pairs of each file that a path or pattern names."""
    files, options, pairs = find_inputs([path]), ReadOptions(encoding), list[MinimalPair]()
    expected = [name for fields in _FIELDS for name in fields]
    for file, name in zip(files, _short_names([file.name for file in files]), strict=True):
        records = list(islice(records_in(file, path, options, expected), limit))
        if not records:
            raise UserError(f"{file.name} holds no pairs.")
        pairs += (MinimalPair(*_sentences(record), name, record.place) for record in records)
    return pairs


def _sentences(record: Record) -> tuple[str, str]:
    """Blanks around a sentence would be tokens, and so are left out."""
    for good, bad in _FIELDS:
        if record.first_of([good]) and record.first_of([bad]):
            return record.text(good).strip(), record.text(bad).strip()
    raise record.bad(
        f"a pair needs the fields sentence_good and sentence_bad; there are: {', '.join(record.fields()):.300}."
    )


def _short_names(files: Sequence[str]) -> list[str]:
    """Each file's name without folders and suffixes, unless two would then be the same."""
    names = [PurePath(file).name.partition(".")[0] for file in files]
    return names if len(set(names)) == len(names) else [str(PurePath(f).relative_to(commonpath(files))) for f in files]


class PairRows:
    """All the rows that some pairs take. A row is made when its pass is due.

    A sentence that occurs twice is scored once, so that equal sentences tie exactly however rows are batched.
    """

    def __init__(self, pairs: Sequence[MinimalPair], rows: RowFormat) -> None:
        self.pairs, self.rows = pairs, rows
        encoded = rows.encode([text for pair in pairs for text in (pair.good, pair.bad)])
        lengths = list(map(len, encoded))
        if 0 in lengths:
            raise UserError(f"{pairs[lengths.index(0) // 2].place}: one of the two sentences is empty.")
        longest = lengths.index(max(lengths))
        row = rows.to_score(encoded[longest], 0).inputs
        rows.check_fits(row, pairs[longest // 2].place)
        first_copies = dict[tuple[Any, ...], int]()
        numbers = [first_copies.setdefault(tuple(text.tolist()), number) for number, text in enumerate(encoded)]
        counts = [rows.rows_to_score(text) if numbers[number] == number else 0 for number, text in enumerate(encoded)]
        self._sentences, self._good_and_bad = encoded, np.reshape(numbers, (-1, 2)).T
        self._sentence_of_row = np.repeat(np.arange(len(counts)), counts)
        self._first_row = np.cumsum(counts) - counts
        self._lengths = np.array(lengths)[self._sentence_of_row] + len(row.ids) - lengths[longest]

    def log_probabilities(self, runner: Runner) -> NDArray[np.float64]:
        """Of the good and of the bad sentences, [2, pairs]."""
        losses = runner.losses(Examples(self._lengths.tolist(), self._example))
        return np.asarray(-np.bincount(self._sentence_of_row, losses)[self._good_and_bad], np.float64)

    def scores(self, log_probabilities: NDArray[np.float64]) -> dict[str, Any]:
        """A tie counts as wrong."""
        good, bad = log_probabilities
        right = Counter(pair.file for pair, prefers_good in zip(self.pairs, good > bad, strict=True) if prefers_good)
        sizes = Counter(pair.file for pair in self.pairs)
        return {
            "accuracy": 100 * fmean(good > bad),
            "method": self.rows.scoring_method,
            "examples": len(self.pairs),
            "ties": int((good == bad).sum()),
            "accuracy_by_file": {file: 100 * right[file] / size for file, size in sizes.items()},
        }

    def _example(self, row: int) -> Example:
        sentence = self._sentence_of_row[row]
        return self.rows.to_score(self._sentences[sentence], row - self._first_row[sentence])
