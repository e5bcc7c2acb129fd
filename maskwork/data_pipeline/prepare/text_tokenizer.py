"""From pieces of text to tokens, with the starts of words, sentences and documents."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from maskwork.batch import Integers
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.loading import vocabulary_of
from maskwork.objectives.base import DOCUMENT, SENTENCE, WORD, Text

# What a character is. NONE stands for the later bytes of one, which belong to the token before.
_NONE, _LETTER, _SPACE, _ALONE = range(4)
_ENDS_SENTENCE = re.compile(r"""[.!?…]["'”’)\]]*\s*$""")
_ENDS_CHINESE_SENTENCE = re.compile(r"[。！？][”’」』）]*\s*$")


def _kind(character: bytes) -> int:
    """Of a character, or of its first bytes."""
    if character[0] in b" \t\n\r\f\v":
        return _SPACE
    text = character.decode(errors="ignore")
    if 0xE3 <= character[0] <= 0xE9 or character[0] >= 0xEF:  # CJK, full-width forms and emoji
        return _ALONE
    return _ALONE if (unicodedata.category(text)[0] in "PS" if text else character[0] == 0xE2) else _LETTER


class TextTokenizer:
    """Starts are found from the tokens' spellings, which is far cheaper than asking for offsets."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        vocabulary = vocabulary_of(tokenizer)
        self.dtype: Any = np.uint16 if vocabulary.size <= 1 << 16 else np.uint32
        self.unknown = vocabulary.named.get("unk", -1)
        self.forbidden = np.zeros(vocabulary.size, np.bool_)
        self.forbidden[list(vocabulary.special - {self.unknown})] = True
        self.first, self.last, self.ending, self.newlines = np.zeros((4, vocabulary.size), np.uint8)
        for index, spelling in enumerate(vocabulary.spellings):
            if characters := re.findall(rb"[^\x80-\xbf][\x80-\xbf]{0,3}", spelling):
                self.first[index] = _NONE if 0x80 <= spelling[0] < 0xC0 else _kind(characters[0])
                self.last[index] = _kind(characters[-1])
            text = spelling.decode(errors="ignore")
            self.ending[index] = 2 if _ENDS_CHINESE_SENTENCE.search(text) else bool(_ENDS_SENTENCE.search(text))
            self.newlines[index] = min(2, text.count("\n"))

    def tokenize(self, pieces: Sequence[Piece]) -> list[object]:
        """The costly half. It runs on all cores and lets other threads go on."""
        return list(self.tokenizer.encode_batch_fast([piece.text for piece in pieces], add_special_tokens=False))

    def assemble(self, pieces: Sequence[Piece], encodings: Sequence[object]) -> Text:
        """The other half. Each piece must have tokens, or be followed by a piece of another document."""
        rows: list[list[int]] = [encoding.ids for encoding in encodings]  # type: ignore[attr-defined]
        tokens: Integers = np.fromiter(chain.from_iterable(rows), self.dtype)
        if self.forbidden[tokens].any():
            rows = [[part for token in row for part in self._as_text(token)] for row in rows]
            tokens = np.fromiter(chain.from_iterable(rows), self.dtype)
        starts = self._starts(tokens)
        offsets = np.cumsum([0, *map(len, rows)])[:-1][[piece.opens for piece in pieces]]
        starts[offsets[offsets < len(tokens)]] = WORD | SENTENCE | DOCUMENT
        return Text(tokens, starts)

    def _as_text(self, token: int) -> list[int]:
        """Some models hold special tokens among their ordinary pieces. Those are spelled out."""
        if not self.forbidden[token]:
            return [token]
        spelled = (self.tokenizer.token_to_id(character) for character in self.tokenizer.id_to_token(token) or "")
        return [index for index in (self.unknown if index is None else index for index in spelled) if index >= 0]

    def _starts(self, tokens: Integers) -> NDArray[np.uint8]:
        first, last, newlines = self.first[tokens], self.last[tokens], self.newlines[tokens]
        if not last.all():
            last = last[np.maximum.accumulate(np.arange(len(last)) * (last != _NONE))]
        word = first > _LETTER
        word[1:] |= (first[1:] == _LETTER) & (last[:-1] > _LETTER)
        ending = self.ending[tokens[:-1]]
        sentence = np.zeros(len(tokens), np.bool_)
        sentence[1:] = (ending == 2) | ((ending == 1) & (first[1:] == _SPACE)) | (newlines[:-1] == 2)
        sentence[2:] |= (newlines[:-2] > 0) & (newlines[1:-1] > 0)
        return (word * np.uint8(WORD) + (word & sentence) * np.uint8(SENTENCE)).astype(np.uint8)
