"""Extending a tokenizer with tokens that it learns from new text. Every old token keeps its id.

The text is cut into the tokenizer's present tokens, and the commonest neighbours are merged, as in BPE's own training.
A BPE takes those as further merges, so that it can reach every new token. WordPiece and Unigram take their results as
pieces. Characters that the tokenizer has no token for come first.
"""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, groupby
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.data_pipeline.tokenizer.loading import keeps_ids, parse_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import BYTE_TOKEN, Notation
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

_COVERAGE = 0.9995
"""Of the text's characters, the share that get a token before any merge does, as in SentencePiece."""
_FIRST_SYMBOL = 0x10000
"""To the library's trainer, the token with the id i is the character with this code plus i."""
_LONGEST_MERGE = 16
"""In old tokens."""
_SENTENCEPIECE_WORD = re.compile(r"▁?[^\W\d_]+|▁?.", re.DOTALL)
"""For a tokenizer that does not cut text into words: no merge may cross a space, a digit or punctuation."""


def extended_tokenizer(tokenizer: Tokenizer, texts: Iterable[str], count: int) -> Tokenizer:
    """With `count` more tokens, or as many as the text has a use for."""
    draft, words = _Draft(tokenizer), _count_words(tokenizer, texts)
    if not words:
        raise UserError("There is no text to learn tokens from.")
    common, rare = draft.unknown_characters(words)
    size = len(draft.ids) + count
    draft.add_characters(common, size)
    draft.add_merges(words, size)
    draft.add_characters(rare, size)
    if (added := count - (size - len(draft.ids))) < count:
        logger.warning(f"The text gives only {added:,} of the {count:,} new tokens. For more, give more text.")
    result = parse_tokenizer(json.dumps(draft.description), "the extended tokenizer")
    if not keeps_ids(tokenizer, result):
        raise UserError("This tokenizer's ids have gaps, so it cannot be extended without changing some of them.")
    return result


def _count_words(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[str]:
    """As the tokenizer's model is given them."""
    words, is_byte_level = Counter[str](), Notation.of(tokenizer).byte_level
    for text in texts:
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        cut = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else [(text, None)]
        words.update(word for word, _ in cut)
    if is_byte_level or not any("▁" in word for word in words):
        return words
    shorter = Counter[str]()
    for word, times in words.items():
        for part in _SENTENCEPIECE_WORD.findall(word):
            shorter[part] += times
    return shorter


class _Draft:
    """The content of tokenizer.json, to which tokens are added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.description: dict[str, Any] = json.loads(tokenizer.to_str())
        self.model, self.notation = self.description["model"], Notation.of(tokenizer)
        if self.model["type"] not in ("BPE", "WordPiece", "Unigram"):
            raise UserError(f"Only BPE, WordPiece and Unigram can be extended, and this is a {self.model['type']}.")
        self.ids: dict[str, int] = tokenizer.get_vocab(with_added_tokens=False)
        self._next_id = max(tokenizer.get_vocab().values()) + 1
        self._whole = {token["id"] for token in self.description["added_tokens"]}
        """The tokens that are never part of another."""
        self._whole |= {index for token, index in self.ids.items() if BYTE_TOKEN.fullmatch(token)}
        self._whole |= {self.model.get("unk_id"), self.ids.get(self.model.get("unk_token"))}
        self._least_score = min(score for _, score in self.model["vocab"]) if self._has_scores else 0
        # On loading, an added token that the model lacks takes the next id after the model's. That must not move.
        for token in sorted(self.description["added_tokens"], key=lambda token: token["id"]):
            if token["content"] not in self.ids:
                self._list(token["content"], token["id"], self._least_score)

    @property
    def _has_scores(self) -> bool:
        return bool(self.model["type"] == "Unigram")

    def unknown_characters(self, words: Counter[str]) -> tuple[dict[str, float], dict[str, float]]:
        """The common and the rare ones, commonest first, each as its token would be written and with its score."""
        counts, notation = Counter[str](), self.notation
        for word, times in words.items():
            for index, character in enumerate(word):
                before, after = notation.continuing * (index > 0), notation.ending * (index == len(word) - 1)
                counts[before + character + after] += times
        ranked, total = counts.most_common(), counts.total()
        covered = accumulate(times for _, times in ranked)
        common: dict[str, float] = {}
        rare: dict[str, float] = {}
        for (token, times), so_far in zip(ranked, covered, strict=True):
            if token not in self.ids:
                (common if so_far - times < _COVERAGE * total else rare)[token] = math.log(times / total)
        return common, rare

    def add_characters(self, scores: dict[str, float], size: int) -> None:
        for token in list(scores)[: size - len(self.ids)]:
            self._add(token, scores[token])

    def add_merges(self, words: Counter[str], size: int) -> None:
        """Until there are `size` tokens. A merge whose result exists is passed over, with those that build on it."""
        if len(self.ids) >= size:
            return
        runs = self._as_symbols(words)
        learner = Tokenizer(models.BPE())
        learner.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
        wanted = len(set().union(*runs)) + 2 * (size - len(self.ids)) + 100
        trainer = trainers.BpeTrainer(
            vocab_size=wanted, min_frequency=2, max_token_length=_LONGEST_MERGE, show_progress=False
        )
        learner.train_from_iterator((f"{run} " * times for run, times in runs.items()), trainer)
        tokens = {chr(_FIRST_SYMBOL + index): token for token, index in self.ids.items()}
        merged = []
        for left, right in json.loads(learner.to_str())["model"]["merges"]:
            if left in tokens and right in tokens and len(self.ids) < size:
                token = tokens[left] + tokens[right].removeprefix(self.notation.continuing)
                if token not in self.ids:
                    tokens[left + right] = token
                    merged.append((left, right))
                    self._add(token, self._least_score)
        if self.model["type"] == "BPE":
            self.model["merges"] += [[tokens[left], tokens[right]] for left, right in merged]
        elif self._has_scores:
            self._score(merged, tokens, runs)

    def _as_symbols(self, words: Counter[str]) -> Counter[str]:
        """Each run of tokens that could be merged, with a character for each token."""
        bare: dict[str, object] = {
            "normalizer": None,
            "pre_tokenizer": None,
            "post_processor": None,
            "added_tokens": [],
        }
        model, runs = Tokenizer.from_str(json.dumps(self.description | bare)), Counter[str]()
        for times, tokens in zip(words.values(), encode(model, list(words)), strict=True):
            for is_whole, ids in groupby(tokens.tolist(), self._whole.__contains__):
                if not is_whole:
                    runs["".join(chr(_FIRST_SYMBOL + index) for index in ids)] += times
        return runs

    def _score(self, merged: list[tuple[str, str]], tokens: dict[str, str], runs: Counter[str]) -> None:
        """A new piece's score is its log-probability in the text. To be used, it must be above its halves' sum."""
        symbols = {symbol: index for index, symbol in enumerate(tokens)}
        cutter, counts = Tokenizer(models.BPE(symbols, merged)), Counter[int]()
        for times, ids in zip(runs.values(), encode(cutter, list(runs)), strict=True):
            for index in ids.tolist():
                counts[index] += times
        entries, total = self.model["vocab"], counts.total()
        for left, right in merged:
            halves = sum(entries[self.ids[tokens[half]]][1] for half in (left, right))
            own = math.log((counts[symbols[left + right]] + 0.5) / total)
            entries[self.ids[tokens[left + right]]][1] = max(own, halves + 0.1)

    def _add(self, token: str, score: float) -> None:
        self._list(token, self._next_id, score)
        self._next_id += 1

    def _list(self, token: str, index: int, score: float) -> None:
        self.ids[token] = index
        if self._has_scores:
            self.model["vocab"].append([token, score])
        else:
            self.model["vocab"][token] = index
