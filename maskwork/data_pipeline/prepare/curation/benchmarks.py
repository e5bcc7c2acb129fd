"""`--decontaminate`: the phrases of texts and task files, and finding them in documents."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from maskwork.data_pipeline.prepare.curation.words import Words, in_batches
from maskwork.data_pipeline.readers import InputFile, Piece, ReadOptions, read_pieces
from maskwork.data_pipeline.readers.formats import open_file, records_of
from maskwork.data_pipeline.readers.record import Row, plain_name
from maskwork.data_pipeline.survey import Hashes
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

PHRASE_WORDS = 12
_QUESTIONS = ("question", "query", "prompt", "input", "instruction", "problem", "goal", "ctx")
_ANSWERS = ("answer", "answers", "choices", "options", "endings", "output", "response", "solution", "target", "label")
_SIEVE_SHIFT = np.uint64(40)


@dataclass(frozen=True)
class Benchmarks:
    """Every phrase of 12 words in some files."""

    phrases: Hashes
    """In rising order."""
    files: NDArray[np.int32]
    """For each, the first file that has it."""

    @classmethod
    def read(cls, files: Sequence[InputFile], encoding: str | None) -> "Benchmarks":
        found = [_phrases_of(file, ReadOptions(encoding)) for file in files]
        if not any(map(len, found)):
            raise UserError(f"--decontaminate: {files[0].name} has no text of {PHRASE_WORDS} words to look for.")
        phrases, firsts = np.unique(np.concatenate(found), return_index=True)
        return cls(phrases, np.arange(len(files), dtype=np.int32).repeat(list(map(len, found)))[firsts])

    def stored(self) -> bytes:
        return safetensors.numpy.save({"phrases": self.phrases, "files": self.files})

    @classmethod
    def from_stored(cls, data: bytes) -> "Benchmarks":
        return cls(**safetensors.numpy.load(data))

    @cached_property
    def _sieve(self) -> NDArray[np.bool_]:
        """By a hash's high bits, whether any phrase has them. It spares most phrases the search."""
        sieve = np.zeros(1 << (64 - int(_SIEVE_SHIFT)), np.bool_)
        sieve[self.phrases >> _SIEVE_SHIFT] = True
        return sieve

    def overlaps(self, words: Words) -> dict[int, int]:
        """By the index of each text that has one of the phrases, a file that has it too."""
        phrases, texts = words.phrases(PHRASE_WORDS)
        maybe = np.flatnonzero(self._sieve[phrases >> _SIEVE_SHIFT])
        at = self.phrases.searchsorted(phrases[maybe]) % len(self.phrases)
        is_found = self.phrases[at] == phrases[maybe]
        return dict(zip(texts[maybe[is_found]].tolist(), self.files[at[is_found]].tolist(), strict=True))


def _phrases_of(file: InputFile, options: ReadOptions) -> Hashes:
    found, records, searched = [np.empty(0, np.uint64)], set(), set()
    for numbers, words in in_batches(_pieces(file, options)):
        phrases, texts = words.phrases(PHRASE_WORDS)
        found.append(np.unique(phrases))
        records.update(numbers.tolist())
        searched.update(numbers[texts].tolist())
    if short := len(records - searched):
        logger.warning(
            f"{short:,} of the {len(records):,} records of {file.name} have no text of {PHRASE_WORDS} words, and are "
            "not looked for."
        )
    return np.concatenate(found)


def _pieces(file: InputFile, options: ReadOptions) -> Iterator[tuple[int, Piece]]:
    """The texts of each record, with its number. Plain text is one record."""
    with open_file(file, options) as (kind, content, _):
        if kind != "text":
            for number, record in enumerate(records_of(kind, content, file.name, options, _QUESTIONS)):
                header = list(record.values) if not number and isinstance(record.values, Row) else []
                # A table's first row may have been taken for a header that it does not have.
                yield from ((number, Piece(text, opens=True)) for text in _texts([header, record.values]))
            return
    yield from ((0, piece) for piece in read_pieces(file, replace(options, said=options.said | {"text"})))


def _texts(value: Any, joins: bool = True) -> Iterator[str]:
    """Every string in a record, and with `joins` each question followed by each of its answers."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item, joins)
    if joins and isinstance(value, dict):
        fields = {plain_name(str(name)): item for name, item in value.items()}
        questions, answers = ([*_texts([*map(fields.get, names)], joins=False)] for names in (_QUESTIONS, _ANSWERS))
        yield from map(" ".join, product(questions, answers))
