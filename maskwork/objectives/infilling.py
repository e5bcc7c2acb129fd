"""Filling in the middle (Bavarian et al., 2022): next-token prediction on documents whose middle is moved last."""

import re
from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.causal import NextTokenRows
from maskwork.objectives.cloze import Probability
from maskwork.rows import Vocabulary
from maskwork.rows.packing import DOCUMENT, Text
from maskwork.rows.vocabulary import HOW_TO_ADD
from maskwork.rows.word_starts import PROBE, splits_between_words

_FIM_TOKENS = 3
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""
# Preparation cuts a long document before a word, after one of these, or if it finds neither within 8,192 characters.
_OTHER_CUTS = re.compile("[。，！？]")
_LONGEST_WORD = 4096
_LATER_BYTES = bytes(range(0x80, 0xC0))
"""Those of UTF-8 that start no character."""


class InfillingSettings(Section):
    """The settings of `fill_in_the_middle`."""

    fim_rate: Probability = 0.5
    """Share of the documents whose middle is moved to the end."""
    spm_rate: Probability = 0.5
    """Share of those in which the suffix comes before the prefix."""


class Retokenizer:
    """Tokenises the parts of a stored text anew, but runs the tokenizer only on the words at each part's two ends.

    That gives the same ids where tokens spell their text exactly and split between words, as a byte-level BPE's do.
    For any other tokenizer or text, the parts are tokenised whole.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.decode, self.encode = vocabulary.decode, vocabulary.encode
        self._encode_word = lru_cache(1 << 14)(vocabulary.encode)
        ordinary, spellings = vocabulary.ordinary, vocabulary.spellings
        self._spellings = np.array(spellings, object)
        self._is_local = (
            splits_between_words(vocabulary)
            and self.decode(ordinary) == b"".join(self._spellings[ordinary]).decode(errors="replace")
            and self.decode(self.encode(PROBE)) == PROBE
        )
        self._is_special = ~np.isin(np.arange(len(spellings)), ordinary)
        self._sizes = np.array([len(spelling) for spelling in spellings])
        self._characters = np.array([len(spelling.translate(None, _LATER_BYTES)) for spelling in spellings])

    def __call__(self, tokens: Integers, shares: list[float]) -> list[Integers]:
        """The ids of the tokens' text, cut where these rising shares of its characters end."""
        text, firsts, offsets = self._words(tokens) or (self.decode(tokens), [], [])
        parts = []
        for start, stop in pairwise((0, *(int(share * (len(text) + 1)) for share in shares), len(text))):
            first, last = bisect_left(offsets, start), bisect_left(offsets, stop - 1) - 1
            if first < last:
                head, tail = (
                    self._encode_word(text[start : offsets[first]]),
                    self._encode_word(text[offsets[last] : stop]),
                )
                parts.append(np.concatenate((head, tokens[firsts[first] : firsts[last]], tail)))
            else:
                parts.append(self.encode(text[start:stop]))
        return parts

    def _words(self, tokens: Integers) -> tuple[str, list[int], list[int]] | None:
        """The text, and the token and the character at which each word starts; None if its tokens cannot be reused."""
        if not self._is_local or not len(tokens) or self._is_special[tokens].any():
            return None
        spellings = self._spellings[tokens].tolist()
        data = b"".join(spellings)
        text = data.decode(errors="replace")
        if "\ufffd" in text or _OTHER_CUTS.search(text):
            return None
        codes = np.frombuffer(data, np.uint8)
        is_visible = (codes > ord(" ")) & (codes <= ord("~"))
        starts_word = np.zeros(len(codes) + 1, np.bool_)
        starts_word[1:-2] = is_visible[:-2] & (codes[1:-1] == ord(" ")) & is_visible[2:]
        token_ends = self._sizes[tokens].cumsum()
        (before,) = starts_word[token_ends].nonzero()
        offsets = self._characters[tokens].cumsum()[before]
        if len(text) > _LONGEST_WORD and np.diff(offsets).max(initial=0) > _LONGEST_WORD:
            return None
        return text, (before + 1).tolist(), offsets.tolist()


class TextCutter:
    """Cuts a text's tokens in three.

    Where the tokenizer spells any piece of a text exactly, the cuts are between characters and the parts are tokenised
    anew, which teaches finishing half a token. Others would put a space at a cut, so theirs are between tokens. So
    are those of a text with special tokens, such as a chat, which tokenising anew would spell out.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        parts = ("inter", "esting, ", " and\n")
        by_character = vocabulary.decode(np.concatenate(list(map(vocabulary.encode, parts)))) == "".join(parts)
        self._retokenized = Retokenizer(vocabulary) if by_character else None
        self._is_marker = np.zeros(vocabulary.size, np.bool_)
        self._is_marker[list(vocabulary.special - {vocabulary.named.get("unk", -1)})] = True

    def __call__(self, tokens: Integers, shares: list[float]) -> list[Integers]:
        """The prefix, middle and suffix. The two `shares`, in rising order, say how far along the cuts are."""
        if not self._retokenized or self._is_marker[tokens].any():
            return np.split(tokens, [int(share * (len(tokens) + 1)) for share in shares])
        start, stop = self._whole_characters(tokens)
        prefix, middle, suffix = self._retokenized(tokens[start:stop], shares)
        return [np.concatenate((tokens[:start], prefix)), middle, np.concatenate((suffix, tokens[stop:]))]

    def _whole_characters(self, tokens: Integers) -> tuple[int, int]:
        """The range that is left without the tokens of a character that the window has cut, at either end."""
        decode, start, stop = self.vocabulary.decode, 0, len(tokens)
        while start < stop and decode(tokens[start : start + _LONGEST_CHARACTER]).startswith("\ufffd"):
            start += 1
        while start < stop and decode(tokens[max(start, stop - _LONGEST_CHARACTER) : stop]).endswith("\ufffd"):
            stop -= 1
        return start, stop


class FillInTheMiddle(Objective):
    """Reorders some of a row's documents. Each is shortened until it fits, and the rest of it is read next."""

    shortest_window = 2

    def __init__(self, context: ObjectiveContext, settings: InfillingSettings) -> None:
        self.settings, self.rows = settings, NextTokenRows(context, "fill_in_the_middle")
        self.window, self.predictions = self.rows.packer.room + 1, context.length
        self.packing = self.rows.packer.packing
        if not context.vocabulary.fim:
            raise UserError(
                "fill_in_the_middle needs the tokens <fim_prefix>, <fim_suffix> and <fim_middle>, which this tokenizer "
                f"lacks. {HOW_TO_ADD}"
            )
        if context.length < (shortest := self.rows.packer.special_tokens + _FIM_TOKENS + 1):
            raise UserError(f"fill_in_the_middle needs data.seq_len of at least {shortest}.")
        self.fim = np.array(context.vocabulary.fim)
        if not context.estimating:
            self.cut = TextCutter(context.vocabulary)

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        packer, last = self.rows.packer, len(window) - 1
        ends = np.append(np.flatnonzero(window.starts[1:] & DOCUMENT) + 1, last)
        pieces, read, room = [], 0, packer.length - packer.special_tokens
        opening = window.starts[0]  # What starts at the next piece.
        while room > 0 and read < last:
            text = window.tokens[read : min(ends[ends.searchsorted(read, "right")], read + room)].astype(np.int64)
            reordered = self._reordered(text, room, rng)
            ids, used = reordered or (text, len(text))
            pieces.append(_piece(ids, opening))
            read, room = read + used, room - len(ids) - packer.special_tokens
            # A middle ends where its suffix begins, even if the document continues.
            opening = DOCUMENT if reordered else window.starts[read]
        example = self.rows(Text.joined([*pieces, _piece(window.tokens[read : read + 1], opening)]))
        return replace(example, hidden=example.hidden & (example.labels != self.fim[:, None]).all(0), consumed=read)

    def _reordered(self, text: Integers, room: int, rng: np.random.Generator) -> tuple[Integers, int] | None:
        """At most `room` ids for the beginning of the text, and how much of it they hold. None if it stays as it is."""
        coin, order, *shares = rng.random(4).tolist()
        if coin >= self.settings.fim_rate:
            return None
        before_prefix, before_suffix, before_middle = self.fim[:, None]
        used = min(len(text), room - _FIM_TOKENS)
        while used > 0:
            prefix, middle, suffix = self.cut(text[:used], sorted(shares))
            if order < self.settings.spm_rate:
                ids = np.concatenate((before_prefix, before_suffix, suffix, before_middle, prefix, middle))
            else:
                ids = np.concatenate((before_prefix, prefix, before_suffix, suffix, before_middle, middle))
            if len(ids) <= room:
                return ids, used
            used -= len(ids) - room
        return None


def _piece(ids: Integers, opening: int) -> Text:
    starts = np.zeros(len(ids), np.uint8)
    starts[0] = opening
    return Text(ids, starts)
