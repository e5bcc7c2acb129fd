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
from numpy.typing import ArrayLike

from maskwork.batch import Example
from maskwork.data_pipeline.readers import ReadOptions, Record, find_inputs
from maskwork.data_pipeline.readers.formats import records_in
from maskwork.errors import UserError
from maskwork.inference.sentence_rows import SentenceRows
from maskwork.inference.template import check_fits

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
    """All the rows that some pairs take, from the shortest to the longest. A row is made when it is asked for.

    A sentence that occurs twice is scored once, so that equal sentences tie exactly however rows are batched.
    """

    def __init__(self, pairs: Sequence[MinimalPair], rows: SentenceRows) -> None:
        self.pairs, self.rows = pairs, rows
        encoded = rows.encode([text for pair in pairs for text in (pair.good, pair.bad)])
        self.sentences = sorted(dict.fromkeys(encoded), key=len)
        if not self.sentences[0]:
            raise UserError(f"{pairs[encoded.index(()) // 2].place}: one of the two sentences is empty.")
        longest = rows.row(self.sentences[-1], 0).inputs
        check_fits(rows.model, longest, pairs[encoded.index(self.sentences[-1]) // 2].place)
        self.longest = len(longest.ids)
        numbers = {sentence: number for number, sentence in enumerate(self.sentences)}
        self._good_and_bad = np.array([numbers[sentence] for sentence in encoded]).reshape(-1, 2).T
        counts = list(map(rows.count, self.sentences))
        self._sentence_of_row = np.repeat(np.arange(len(counts)), counts)
        self._first_row = np.cumsum(counts) - counts

    def __len__(self) -> int:
        return len(self._sentence_of_row)

    def example(self, row: int) -> Example:
        sentence = self._sentence_of_row[row]
        return self.rows.row(self.sentences[sentence], row - self._first_row[sentence])

    def log_probabilities(self, losses: ArrayLike) -> Any:
        """Of the good and of the bad sentences, [2, pairs], from each row's summed loss."""
        return -np.bincount(self._sentence_of_row, losses)[self._good_and_bad]

    def scores(self, losses: ArrayLike) -> dict[str, Any]:
        """A tie counts as wrong."""
        good, bad = self.log_probabilities(losses)
        right = Counter(pair.file for pair, prefers_good in zip(self.pairs, good > bad, strict=True) if prefers_good)
        sizes = Counter(pair.file for pair in self.pairs)
        return {
            "accuracy": 100 * fmean(good > bad),
            "method": self.rows.method,
            "examples": len(self.pairs),
            "ties": int((good == bad).sum()),
            "accuracy_by_file": {file: 100 * right[file] / size for file, size in sizes.items()},
        }
