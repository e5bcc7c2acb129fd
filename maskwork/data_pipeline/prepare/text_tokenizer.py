"""From pieces of text to tokens, with the starts of words, sentences and documents."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from maskwork.batch import Integers
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.loading import fingerprint, parse_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import corpus_tokenizer, vocabulary_of
from maskwork.errors import require
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text

# What a character is. One that stands ALONE is a word in itself. NONE stands for the later bytes of one,
# which belong to the token before.
_NONE, _LETTER, _SPACE, _ALONE = range(4)
# Whether a token ends a sentence. A Western full stop does so only if a space follows.
_BEFORE_SPACE, _ALWAYS = 1, 2
_ENDS_SENTENCE = re.compile(r"""[.!?…]["'”’)\]]*\s*$""")
_ENDS_CHINESE_SENTENCE = re.compile(r"[。！？][”’」』）]*\s*$")


_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_HAN_RUN = re.compile(f"[{_HAN}]{{2,}}")


class ChineseSegmenter:
    """Joins Chinese characters into words, with jieba's segmenter. Other text is left as it is."""

    def __init__(self) -> None:
        self.cut = require("rjieba", extra="chinese", purpose="--chinese-words").cut

    def continues_word(self, text: str, offsets: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        """For each token, given its range of characters, whether it begins inside a Chinese word."""
        inside = np.zeros(len(text) + 1, np.bool_)
        for run in _HAN_RUN.finditer(text):
            inside[run.start() : run.end()] = True
            inside[run.start() + np.cumsum([0, *map(len, self.cut(run[0]))][:-1])] = False
        return inside[[start for start, _ in offsets]]


def _kind(character: bytes) -> int:
    """The kind of a character, given all its UTF-8 bytes or only the first ones."""
    if character[0] in b" \t\n\r\f\v":
        return _SPACE
    text = character.decode(errors="ignore")
    if 0xE3 <= character[0] <= 0xE9 or character[0] >= 0xEF:  # CJK, full-width forms and emoji
        return _ALONE
    if not text:  # 0xE2 leads the general punctuation and the symbols.
        return _ALONE if character[0] == 0xE2 else _LETTER
    return _ALONE if unicodedata.category(text).startswith(("P", "S")) else _LETTER


class TextTokenizer:
    """Tokenises corpus text, and marks where words, sentences and documents start.

    Starts are found from tables by token id, which is far cheaper than asking the tokenizer for offsets: the kinds of
    a token's `first` and `last` characters, its `ending`, and its `newlines`, counted up to two. Each Chinese
    character is then a word, unless a `segmenter` joins them, which does take offsets.
    """

    def __init__(self, tokenizer: Tokenizer, segmenter: ChineseSegmenter | None = None) -> None:
        self.tokenizer, self.segmenter = corpus_tokenizer(tokenizer), segmenter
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
            if _ENDS_CHINESE_SENTENCE.search(text):
                self.ending[index] = _ALWAYS
            elif _ENDS_SENTENCE.search(text):
                self.ending[index] = _BEFORE_SPACE
            self.newlines[index] = min(2, text.count("\n"))

    def tokenize(self, pieces: Sequence[Piece]) -> list[Encoding]:
        """Run the tokenizer, the costly half of the work. It uses all cores and releases the GIL."""
        encode = self.tokenizer.encode_batch if self.segmenter else self.tokenizer.encode_batch_fast
        return list(encode([piece.text for piece in pieces], add_special_tokens=False))

    def assemble(self, pieces: Sequence[Piece], encodings: Sequence[Encoding], before: Sequence[int] = ()) -> Text:
        """Join what `tokenize` gave, and mark the starts, as if it followed the tokens `before`.

        Each piece must have tokens, or be followed by a piece of another document.
        """
        rows: list[list[int]] = [encoding.ids for encoding in encodings]
        tokens: Integers = np.fromiter(chain.from_iterable(rows), self.dtype)
        if self.forbidden[tokens].any():
            rows = [[part for token in row for part in self._as_text(token)] for row in rows]
            tokens = np.fromiter(chain.from_iterable(rows), self.dtype)
        starts = self._starts(np.concatenate((np.array(before, self.dtype), tokens)))[len(before) :]
        if self.segmenter:
            starts[self._inside_words(self.segmenter, pieces, encodings, len(tokens))] = 0
        offsets = np.cumsum([0, *map(len, rows)])[:-1]
        openings = offsets[[piece.opens for piece in pieces]]
        starts[openings[openings < len(tokens)]] = WORD | SENTENCE | DOCUMENT
        return Text(tokens, starts)

    def _inside_words(
        self, segmenter: ChineseSegmenter, pieces: Sequence[Piece], encodings: Sequence[Encoding], count: int
    ) -> NDArray[np.bool_]:
        """Which of the `count` tokens that `assemble` makes begin inside a Chinese word."""
        pairs = zip(pieces, encodings, strict=True)
        inside = np.concatenate([segmenter.continues_word(piece.text, each.offsets) for piece, each in pairs])
        ids = (token for encoding in encodings for token in encoding.ids)
        return inside if len(inside) == count else inside.repeat([len(self._as_text(token)) for token in ids])

    def _as_text(self, token: int) -> list[int]:
        """The token, or the ids of its characters if it is special: some models hold those among ordinary pieces."""
        if not self.forbidden[token]:
            return [token]
        spelled = (self.tokenizer.token_to_id(character) for character in self.tokenizer.id_to_token(token) or "")
        return [index for index in (self.unknown if index is None else index for index in spelled) if index >= 0]

    def _starts(self, tokens: Integers) -> NDArray[np.uint8]:
        """The WORD and SENTENCE bits of each token."""
        first, last, newlines = self.first[tokens], self.last[tokens], self.newlines[tokens]
        if not last.all():
            # A token of a character's later bytes takes the kind of the nearest token before it that has one.
            last = last[np.maximum.accumulate(np.where(last == _NONE, 0, np.arange(len(last))))]
        # A word starts at all that is no letter, and at a letter that follows no letter.
        word = first > _LETTER
        word[1:] |= (first[1:] == _LETTER) & (last[:-1] > _LETTER)
        ending = self.ending[tokens[:-1]]
        sentence = np.zeros(len(tokens), np.bool_)
        sentence[1:] = (ending == _ALWAYS) | ((ending == _BEFORE_SPACE) & (first[1:] == _SPACE))
        # A sentence also starts after a blank line, whose two line ends are in one token or in two.
        sentence[1:] |= newlines[:-1] == 2
        sentence[2:] |= (newlines[:-2] > 0) & (newlines[1:-1] > 0)
        return np.where(word, np.where(sentence, np.uint8(WORD | SENTENCE), np.uint8(WORD)), np.uint8(0))


class StoredTokenizer:
    """A tokenizer in the forms that preparation needs. Each is slow to make, so a run's raw sources share them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def description(self) -> str:
        """The text of tokenizer.json."""
        return str(self._tokenizer.to_str())

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._tokenizer)

    @cached_property
    def for_text(self) -> TextTokenizer:
        """Made from the description, as a reader of the folder would make it."""
        return TextTokenizer(parse_tokenizer(self.description, "The tokenizer"))
