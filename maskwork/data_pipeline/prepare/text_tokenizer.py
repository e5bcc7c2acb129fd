"""From pieces of text to tokens, with the starts of words, sentences and documents."""

import json
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from maskwork.batch import Integers
from maskwork.data_pipeline.chat_template import ChatTemplate, Rendered
from maskwork.data_pipeline.prepare.pairs import marked
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.special_tokens import OrdinaryIds, any_of, special_spellings
from maskwork.data_pipeline.tokenizer.loading import fingerprint
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.roles import roles_of
from maskwork.data_pipeline.tokenizer.vocabulary import corpus_tokenizer, vocabulary_of
from maskwork.errors import require
from maskwork.rows.packing import DOCUMENT, PROMPT, REPLY, SENTENCE, WORD, Text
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
_LONGEST_UNCUT = 1 << 18
"""Characters that are tokenised at once, where the tokenizer does not split between words or no word ends."""
_LONGEST_PIECE = 1 << 20
"""From here on a text is cut even through a token, so that memory stays bounded."""
_CONTEXT = 128
"""Characters on each side of a cut that the tokenizer sees, to tell whether a token ends there."""
_ONLY_BLANKS = re.compile(r"(\s|\\[snrt]|[\[\]|+?]|\{[\d,]+\})*")
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_HAN_RUN = re.compile(f"[{_HAN}]{{2,}}")


class ChineseSegmenter:
    """Joins Chinese characters into words, with jieba's segmenter. Other text is left as it is."""

    def __init__(self) -> None:
        self.cut = require("rjieba", extra="chinese", purpose="--chinese-words").cut

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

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
    if spelling == b" ":  # It opens the word that follows, as it would as a part of that word's first token.
        last = _LETTER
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
    turns: NDArray[np.uint8] | None = None
    """With chats: each token's PROMPT or REPLY bit. With pairs: the starts of their further texts."""

    @classmethod
    def joined(cls, parts: Sequence["Tokenized"]) -> "Tokenized":
        def column(name: str, dtype: Any) -> Any:
            arrays = [
                np.zeros(len(part.tokens), dtype) if getattr(part, name) is None else getattr(part, name)
                for part in parts
            ]
            return np.concatenate(arrays)

        sizes = [size for part in parts for size in part.sizes]
        return cls(column("tokens", np.uint32), sizes, column("inside_word", np.bool_), column("turns", np.uint8))

    def repeated(self, times: Integers) -> "Tokenized":
        """With each token of plain text so many times, or with 0 not at all."""
        sizes = np.diff(np.append(0, np.cumsum(times))[np.cumsum([0, *self.sizes])]).tolist()
        inside_word = None if self.inside_word is None else self.inside_word.repeat(times)
        return Tokenized(self.tokens.repeat(times), sizes, inside_word)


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


def _looks_across_words(tokenizer: Tokenizer) -> bool:
    """Whether its settings let one word's tokens depend on another word, which a probe could miss."""
    added = [
        token
        for token in tokenizer.get_added_tokens_decoder().values()
        if not (token.special and tokenizer.encode_special_tokens)
    ]
    normalizer = json.loads(tokenizer.normalizer.__getstate__()) if tokenizer.normalizer else {}
    for step in normalizer.get("normalizers", [normalizer]):
        pattern = step.get("pattern", {})
        if step.get("type") == "Sequence" or (step.get("strip_left") and added):
            return True
        if not _ONLY_BLANKS.fullmatch(pattern.get("Regex", "")) or re.search(r"\S | \S", pattern.get("String", "")):
            return True
    # Merges are local. Any other model weighs all that the pre-tokenizer leaves together.
    is_split = tokenizer.pre_tokenizer and len(tokenizer.pre_tokenizer.pre_tokenize_str("a b")) > 1
    is_local = is_split or not getattr(tokenizer.model, "ignore_merges", True)
    return not is_local or any(token.rstrip for token in added)


class TextTokenizer:
    """Tokenises corpus text, and marks where words, sentences and documents start.

    Starts are found from tables by token id, which is far cheaper than asking the tokenizer for offsets: the kinds of
    a token's `first` and `last` characters, its `ending`, and its `newlines`, counted up to two. Each Chinese
    character is then a word, unless a `segmenter` joins them, which does take offsets.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        segmenter: ChineseSegmenter | None = None,
        chat_template: ChatTemplate | None = None,
        keeps_special: bool = False,
    ) -> None:
        """With `keeps_special`, a special token's spelling in plain text is that token."""
        self.tokenizer, self.segmenter, self.chat_template = corpus_tokenizer(tokenizer), segmenter, chat_template
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = not keeps_special
        vocabulary = replace(vocabulary_of(tokenizer), encode=self._encode)
        self.dtype: Any = np.uint16 if vocabulary.size <= 1 << 16 else np.uint32
        self.unknown = vocabulary.named.get("unk", -1)
        self.special = any_of(special_spellings(tokenizer))
        """Finds the spellings of special tokens."""
        self._ordinary = None if keeps_special else OrdinaryIds(self.tokenizer, vocabulary)
        self._spellings, self._is_described = vocabulary.spellings, np.zeros(vocabulary.size, np.bool_)
        self._tables = np.zeros((4, vocabulary.size), np.uint8)
        self.first, self.last, self.ending, self.newlines = self._tables
        self._splits_words = not _looks_across_words(self.tokenizer) and splits_between_words(vocabulary)
        self._by_word = WordCache(self.tokenizer) if self._splits_words and not segmenter else None

    def recut(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The same text in pieces whose ids, end to end, are those of tokenising each document whole."""
        held: Piece | None = None
        for piece in pieces:
            if held and not piece.opens and piece.text:
                context = self._context_at_cut(held.text, piece)
                if context is None:
                    held = held._replace(text=held.text + piece.text)
                    continue
                piece = piece._replace(text=context + piece.text, context=len(context)) if context else piece
            if held:
                yield held
            held = piece
        if held:
            yield held

    def _context_at_cut(self, before: str, piece: Piece) -> str | None:
        """What the tokenizer must see again before the piece, or None if the two texts must stay together.

        It needs some if it treats a text's beginning specially, as when it puts a space there.
        """
        left, right = before[-_CONTEXT:], piece.text[:_CONTEXT]
        if self._splits_words and SPACE_BETWEEN_WORDS.match(left + right, len(left)):
            return ""
        if len(before) < _LONGEST_UNCUT and (piece.is_inside_word or not self._splits_words):
            return None
        first, second, both = (self._encode(text).tolist() for text in (left, right, left + right))
        if both[: len(first)] == first:
            return "" if both[len(first) :] == second else left
        return None if len(before) < _LONGEST_PIECE else ""

    def tokenize(self, pieces: Sequence[Piece]) -> Tokenized:
        """The costly half of the work. The tokenizer uses all cores, and releases the GIL."""
        if pieces[0].fields:
            tokenized = self._tokenize_text([Piece(text, opens=True) for piece in pieces for text in piece.fields])
            is_kept, sizes, bits = marked(pieces, tokenized.sizes)
            return tokenized.repeated(is_kept.astype(np.int64))._replace(sizes=sizes, turns=bits)
        runs = groupby(pieces, key=lambda piece: bool(piece.replies))
        parts = [(self._tokenize_chats if are_chats else self._tokenize_text)(list(run)) for are_chats, run in runs]
        return parts[0] if len(parts) == 1 else Tokenized.joined(parts)

    def _tokenize_chats(self, pieces: Sequence[Piece]) -> Tokenized:
        assert self.chat_template
        ids, is_reply = zip(
            *self.chat_template.encode([Rendered(each.text, list(each.replies)) for each in pieces]), strict=True
        )
        turns = np.where(np.concatenate(is_reply), np.uint8(REPLY), np.uint8(PROMPT))
        return Tokenized(np.concatenate(ids), list(map(len, ids)), turns=turns)

    def _tokenize_text(self, pieces: Sequence[Piece]) -> Tokenized:
        texts = [piece.text for piece in pieces]
        tokenized = (self._by_word and self._by_word(texts)) or self._tokenize_whole(texts)
        if any(piece.context for piece in pieces):
            is_own = np.ones(len(tokenized.tokens), np.int64)
            for piece, first in zip(pieces, np.cumsum([0, *tokenized.sizes[:-1]]), strict=True):
                is_own[first : first + len(self._encode(piece.text[: piece.context]))] = 0
            tokenized = tokenized.repeated(is_own)
        if self._ordinary and (spelled := self._ordinary(tokenized.tokens)):
            tokenized = tokenized.repeated(np.array(spelled[1]))._replace(tokens=spelled[0])
        return tokenized

    def _tokenize_whole(self, texts: list[str]) -> Tokenized:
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
        tokens = tokenized.tokens.astype(self.dtype, copy=False)
        starts = self._starts(np.concatenate((np.array(before, self.dtype), tokens)))[len(before) :]
        if tokenized.inside_word is not None:
            starts[tokenized.inside_word] = 0
        openings = np.cumsum([0, *tokenized.sizes])[:-1][[piece.opens for piece in pieces]]
        starts[openings[openings < len(tokens)]] = WORD | SENTENCE | DOCUMENT
        return Text(tokens, starts if tokenized.turns is None else starts | tokenized.turns)

    def _encode(self, text: str) -> Integers:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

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

    def __init__(self, tokenizer: Tokenizer | ModelTokenizer) -> None:
        self.whole = tokenizer if isinstance(tokenizer, ModelTokenizer) else ModelTokenizer(tokenizer)
        self.chat_template = ChatTemplate.of(self.whole)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.whole,)

    @cached_property
    def description(self) -> str:
        """The text of tokenizer.json."""
        return str(self.whole.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.whole.backend)

    @cached_property
    def end_token(self) -> str | None:
        roles = roles_of(self.whole.backend)
        end = roles.get("eos", roles.get("sep"))
        return None if end is None else self.whole.backend.id_to_token(end)

    @cached_property
    def for_text(self) -> TextTokenizer:
        return TextTokenizer(self.whole.backend, chat_template=self.chat_template)
