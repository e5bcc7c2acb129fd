"""Texts as sequences of word hashes, whatever their case, accents, punctuation and spacing.

A word is a run of letters and digits, or one Chinese character. Whole batches are hashed at once, as arrays.
"""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.survey import Hashes, powers, scrambled

_BATCH_CHARACTERS = 1 << 17
"""So that a batch's arrays stay in the processor's cache."""
_UNSEEN, _ACCENT, _SYMBOL, _GAP, _DIGIT, _LETTER, _ALONE = range(7)
_kinds = np.zeros(sys.maxunicode + 1, np.uint8)
"""By code point. It is filled as characters come."""
_STEP = np.uint64(0xD1342543DE82EF95)


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if category in ("Mn", "Cf"):
        return _ACCENT
    if category[0] in "LM":
        return _ALONE if unicodedata.name(character, "").startswith("CJK") else _LETTER
    return {"N": _DIGIT, "S": _SYMBOL}.get(category[0], _GAP)


class Words(NamedTuple):
    """The words of several texts, end to end."""

    hashes: Hashes
    is_number: NDArray[np.bool_]
    counts: NDArray[np.int64]
    """By text."""
    marks: Hashes
    """By text, a hash of the accents and symbols that its words leave out; 0 if it has none."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        folded = [unicodedata.normalize("NFKD", text).casefold() for text in texts]
        points = np.frombuffer(" ".join(["", *folded, ""]).encode("utf-32-le", "surrogatepass"), "<u4")
        edges = np.cumsum([0, *(len(text) + 1 for text in folded)])
        if not (kinds := _kinds.take(points)).all():
            new = np.unique(points[kinds == _UNSEEN])
            _kinds[new] = [_kind(chr(point)) for point in new.tolist()]
            kinds = _kinds.take(points)
        marks, marked = np.zeros(len(texts), np.uint64), np.flatnonzero(kinds < _GAP)
        np.add.at(marks, edges.searchsorted(marked) - 1, scrambled(points[marked].astype(np.uint64)))
        if len(accents := marked[kinds[marked] == _ACCENT]):
            points, kinds = np.delete(points, accents), np.delete(kinds, accents)
            edges -= accents.searchsorted(edges)
        is_inside, is_alone = kinds > _GAP, kinds == _ALONE
        starts = 1 + np.flatnonzero(is_inside[1:] & (~is_inside[:-1] | is_alone[1:] | is_alone[:-1]))
        rising, falling = powers(1 << len(points).bit_length())
        hashes = np.add.reduceat(rising[: len(points)] * (points * is_inside), starts) * falling[starts]
        is_number = np.maximum.reduceat(kinds, starts) == _DIGIT
        return cls(scrambled(hashes), is_number, np.diff(starts.searchsorted(edges)), marks)

    def phrases(self, length: int, or_whole: bool = False) -> tuple[Hashes, NDArray[np.int64]]:
        """A hash of each run of so many words, and its text's index. With `or_whole`, a shorter text is one run."""
        size, texts = len(self.hashes), np.arange(len(self.counts)).repeat(self.counts)
        left = self.counts.cumsum()[texts] - np.arange(size)
        words, hashes = np.append(self.hashes, np.zeros(length, np.uint64)), np.zeros(size, np.uint64)
        for shift in range(length):
            hashes *= _STEP
            hashes += words[shift : shift + size] * (left > shift) if or_whole else words[shift : shift + size]
        is_kept = (left >= length) | (or_whole & (left == self.counts[texts]))
        return scrambled(hashes[is_kept]), texts[is_kept]


def in_batches(numbered: Iterable[tuple[int, Piece]]) -> Iterator[tuple[NDArray[np.int64], Words]]:
    """The words of some documents at a time, with each text's document number.

    A long document continues in the next batch, which repeats one piece so that no phrase is lost at the cut.
    """
    numbers, texts, size = list[int](), list[list[str]](), 0
    for number, piece in numbered:
        if size >= _BATCH_CHARACTERS:
            yield np.array(numbers), Words.of(["".join(text) for text in texts])
            numbers, texts, size = ([], [], 0) if piece.opens else ([number], [texts[-1][-1:]], 0)
        if piece.opens:
            numbers.append(number)
            texts.append([])
        texts[-1].append(piece.text)
        size += len(piece.text)
    if texts:
        yield np.array(numbers), Words.of(["".join(text) for text in texts])
