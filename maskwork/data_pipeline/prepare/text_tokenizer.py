"""From pieces of text to tokens, with the starts of words, sentences and documents."""

import re
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from maskwork.batch import Integers
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.loading import fingerprint
from maskwork.data_pipeline.tokenizer.vocabulary import corpus_tokenizer, vocabulary_of
from maskwork.errors import require
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text
from maskwork.rows.word_starts import SPACE_BETWEEN_WORDS, splits_between_words

# What a character is. One that stands ALONE is a word in itself. NONE stands for the later bytes of one,
# which belong to the token before.
_NONE, _LETTER, _SPACE, _ALONE = range(4)
# Whether a token ends a sentence. A Western full stop does so only if a space follows.
_BEFORE_SPACE, _ALWAYS = 1, 2
_ENDS_SENTENCE = re.compile(r"""[.!?…]["'”’)\]]*\s*$""")
_ENDS_CHINESE_SENTENCE = re.compile(r"[。！？][”’」』）]*\s*$")


_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]{0,3}")
_MOST_CACHED_WORDS, _MOST_CACHED_CHARACTERS = 1 << 18, 1 << 22
_CHARACTERS_PER_NEW_WORD = 16
"""A new word, tokenised by itself, costs about twice as much as so many characters of running text."""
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


@cache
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


def _describe(spelling: bytes) -> tuple[int, int, int, int]:
    """A token's entries in the four tables of `TextTokenizer`."""
    first = last = _NONE
    if characters := _CHARACTER.findall(spelling):
        first, last = _NONE if 0x80 <= spelling[0] < 0xC0 else _kind(characters[0]), _kind(characters[-1])
    text = spelling.decode(errors="ignore")
    ending = _ALWAYS if _ENDS_CHINESE_SENTENCE.search(text) else _BEFORE_SPACE if _ENDS_SENTENCE.search(text) else 0
    return first, last, ending, min(2, text.count("\n"))


class Tokenized(NamedTuple):
    """The tokens of some pieces, end to end."""

    tokens: Integers
    sizes: list[int]
    """Of each piece."""
    inside_word: NDArray[np.bool_] | None = None
    """With a segmenter: whether each token begins inside a Chinese word."""


class WordCache:
    """Tokenises each distinct word once, for a tokenizer that splits between words.

    Looking a word up takes a fifth of the time that the tokenizer needs for it in running text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}
        """By a word without the space before it, or by a text's first word behind a NUL."""
        self._characters = 0

    def __call__(self, texts: Sequence[str]) -> Tokenized | None:
        """None if so many words are new that the tokenizer is faster on the texts as they are."""
        if len(self._ids) > _MOST_CACHED_WORDS or self._characters > _MOST_CACHED_CHARACTERS:
            self._ids, self._characters = {}, 0
        rows = [SPACE_BETWEEN_WORDS.split("\0" + text) for text in texts]
        new = list(set(chain.from_iterable(rows)).difference(self._ids))
        if len(new) * _CHARACTERS_PER_NEW_WORD > sum(map(len, texts)):
            return None
        spelled = [word[1:] if word[0] == "\0" else " " + word for word in new]
        encodings = self._tokenizer.encode_batch_fast(spelled, add_special_tokens=False)
        self._ids.update(zip(new, (array("I", each.ids).tobytes() for each in encodings), strict=True))
        self._characters += sum(map(len, new))
        ids = [b"".join(map(self._ids.__getitem__, row)) for row in rows]
        return Tokenized(np.frombuffer(b"".join(ids), np.uint32), [len(row) // 4 for row in ids])


class TextTokenizer:
    """Tokenises corpus text, and marks where words, sentences and documents start.

    Starts are found from tables by token id, which is far cheaper than asking the tokenizer for offsets: the kinds of
    a token's `first` and `last` characters, its `ending`, and its `newlines`, counted up to two. Each Chinese
    character is then a word, unless a `segmenter` joins them, which does take offsets.
    """

    def __init__(self, tokenizer: Tokenizer, segmenter: ChineseSegmenter | None = None) -> None:
        self.tokenizer, self.segmenter = corpus_tokenizer(tokenizer), segmenter
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        vocabulary = replace(vocabulary_of(tokenizer), encode=self._encode)
        self.dtype: Any = np.uint16 if vocabulary.size <= 1 << 16 else np.uint32
        self.unknown = vocabulary.named.get("unk", -1)
        self.forbidden = np.zeros(vocabulary.size, np.bool_)
        self.forbidden[list(vocabulary.special - {self.unknown})] = True
        self._spellings, self._is_described = vocabulary.spellings, np.zeros(vocabulary.size, np.bool_)
        self._tables = np.zeros((4, vocabulary.size), np.uint8)
        self.first, self.last, self.ending, self.newlines = self._tables
        # An added token with `rstrip` takes the space after it.
        strips = any(token.rstrip and not token.special for token in tokenizer.get_added_tokens_decoder().values())
        is_by_word = not segmenter and not strips and splits_between_words(vocabulary)
        self._by_word = WordCache(self.tokenizer) if is_by_word else None

    def tokenize(self, pieces: Sequence[Piece]) -> Tokenized:
        """The costly half of the work. The tokenizer uses all cores, and releases the GIL."""
        texts = [piece.text for piece in pieces]
        if self._by_word and (tokenized := self._by_word(texts)):
            return tokenized
        encode = self.tokenizer.encode_batch if self.segmenter else self.tokenizer.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        rows: list[list[int]] = [encoding.ids for encoding in encodings]
        tokenized = Tokenized(np.fromiter(chain.from_iterable(rows), self.dtype), list(map(len, rows)))
        if not self.segmenter:
            return tokenized
        inside = map(self.segmenter.continues_word, texts, (encoding.offsets for encoding in encodings))
        return tokenized._replace(inside_word=np.concatenate(list(inside)))

    def assemble(self, pieces: Sequence[Piece], tokenized: Tokenized, before: Sequence[int] = ()) -> Text:
        """Mark the starts in what `tokenize` gave, as if it followed the tokens `before`.

        Each piece must have tokens, or be followed by a piece of another document.
        """
        tokens, inside_word = tokenized.tokens.astype(self.dtype, copy=False), tokenized.inside_word
        offsets = np.cumsum([0, *tokenized.sizes])[:-1]
        if self.forbidden[tokens].any():
            parts = list(map(self._as_text, tokens.tolist()))
            tokens, sizes = np.fromiter(chain.from_iterable(parts), self.dtype), list(map(len, parts))
            offsets = np.cumsum([0, *sizes])[offsets]
            inside_word = None if inside_word is None else inside_word.repeat(sizes)
        starts = self._starts(np.concatenate((np.array(before, self.dtype), tokens)))[len(before) :]
        if inside_word is not None:
            starts[inside_word] = 0
        openings = offsets[[piece.opens for piece in pieces]]
        starts[openings[openings < len(tokens)]] = WORD | SENTENCE | DOCUMENT
        return Text(tokens, starts)

    def _encode(self, text: str) -> Integers:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    def _as_text(self, token: int) -> list[int]:
        """The token, or the ids of its characters if it is special: some models hold those among ordinary pieces."""
        if not self.forbidden[token]:
            return [token]
        spelled = (self.tokenizer.token_to_id(character) for character in self.tokenizer.id_to_token(token) or "")
        return [index for index in (self.unknown if index is None else index for index in spelled) if index >= 0]

    def _starts(self, tokens: Integers) -> NDArray[np.uint8]:
        """The WORD and SENTENCE bits of each token."""
        # A small corpus has few of a large vocabulary's tokens, so the tables are filled as tokens come.
        if new := list(set(tokens[~self._is_described[tokens]].tolist())):
            self._tables[:, new] = np.array([_describe(self._spellings[token]) for token in new]).T
            self._is_described[new] = True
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
        return TextTokenizer(self._tokenizer)
