"""ELMo's rows: whole words, each spelled in bytes (Peters et al., 2018)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from maskwork.batch import Example, Integers, Tokens
from maskwork.rows.format import NO_TARGETS, EmbeddingRow, Encoded, Row, RowFormat

CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{CJK}]|[^\W_{CJK}]+|[^\w\s]+|_+")

# No word contains a space, so text cannot spell these.
OPEN, CLOSE, UNKNOWN = b"<S> ", b"</S> ", b"<UNK> "
SPECIAL_WORDS = (OPEN, CLOSE, UNKNOWN)
_SPECIAL_CHARACTERS = {OPEN: 256, CLOSE: 257}
_BEGIN_WORD, _END_WORD, _FILLER = 258, 259, 260


@dataclass(frozen=True, kw_only=True)
class WordRows(RowFormat):
    """Each sentence lies between an opening and a closing word. Sentences are scored by the forward direction."""

    predicts_words = True
    scoring_method = "likelihood"

    writes: bool = False

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Cut into words as training text is."""
        return [_encoded(_WORD.findall(text)) for text in texts]

    def lay_out(self, *texts: Encoded) -> Row:
        lengths = [len(text) + 2 for text in texts]
        characters = spell([word for text in texts for word in (OPEN, *text, CLOSE)], self.characters_per_word)
        segment = np.arange(len(texts)).repeat(lengths)
        starts = [1 + sum(lengths[:index]) for index in range(len(texts))]
        return Row(Tokens(np.zeros(len(segment), np.int64), segment=segment, characters=characters), 0, starts)

    def special_tokens(self, texts: int) -> int:
        return 2 * texts

    def to_embed(self, texts: Sequence[str]) -> list[EmbeddingRow]:
        """The user has put spaces between the words, and gets a vector for each of them alone."""

        def row(words: list[str]) -> EmbeddingRow:
            example = Example(self.lay_out(_encoded(words)).tokens, NO_TARGETS, NO_TARGETS, history=1)
            return EmbeddingRow(example, slice(1, 1 + len(words)), lambda: words)

        return [row(text.split()) for text in texts]

    def rows_to_score(self, sentence: Encoded) -> int:
        return 1

    def to_score(self, sentence: Encoded, index: int) -> Example:
        """All words that are not on the model's list count as the same word."""
        labels = np.array([self._ids.get(word, SPECIAL_WORDS.index(UNKNOWN)) for word in sentence])
        return Example(self.lay_out(sentence).tokens, np.arange(len(sentence)), labels)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {word: index for index, word in enumerate(self.vocabulary.words)}


def spell(words: Sequence[bytes], slots: int) -> Integers:
    """Character ids, [words, slots]."""
    room = slots - 2
    sizes = np.fromiter(map(len, words), np.int64, len(words)).clip(max=room)
    characters = np.full((len(words), slots), _FILLER, np.int16)
    spelled = np.array(words, f"S{slots}").view(np.uint8).reshape(-1, slots)[:, :room]
    np.copyto(characters[:, 1:-1], spelled, where=np.arange(room) < sizes[:, None])
    for row in [row for row, word in enumerate(words) if word in _SPECIAL_CHARACTERS]:
        characters[row, 1], characters[row, 2:], sizes[row] = _SPECIAL_CHARACTERS[words[row]], _FILLER, 1
    characters[:, 0], characters[np.arange(len(words)), 1 + sizes] = _BEGIN_WORD, _END_WORD
    return characters


def _encoded(words: Sequence[str]) -> Encoded:
    return np.array([word.encode() for word in words], object)
