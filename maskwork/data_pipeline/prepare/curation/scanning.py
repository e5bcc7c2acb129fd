"""The first pass over the text: filters and benchmarks judge each document, and the rest get their keys."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from maskwork.data_pipeline.chat_template import ChatTemplate
from maskwork.data_pipeline.prepare.curation import minhash
from maskwork.data_pipeline.prepare.curation.benchmarks import Benchmarks
from maskwork.data_pipeline.prepare.curation.filters import Filters
from maskwork.data_pipeline.prepare.curation.keys import KEY, Keys, keys_of
from maskwork.data_pipeline.prepare.curation.words import in_batches
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.readers.documents import pieces_of
from maskwork.data_pipeline.shard_format import Deduplication
from maskwork.data_pipeline.survey import OPENING, Survey
from maskwork.errors import UserError

SEGMENT_CHARACTERS, SEGMENT_DOCUMENTS = 64 << 20, 1 << 15
_TOKENISED_AT_ONCE = 1 << 20

Numbered = Iterable[tuple[int, Piece]]
"""Pieces, each with the number of its document."""


def segments_of(pieces: Iterable[Piece], sizes: list[int]) -> Iterator[Numbered]:
    """The documents that have text, in runs of bounded size. `sizes` gets the number of documents in each."""

    def placed() -> Iterator[tuple[int, int, Piece]]:
        characters = 0
        for piece in filter(itemgetter(0), pieces):
            if piece.opens:
                if not sizes or characters >= SEGMENT_CHARACTERS or sizes[-1] == SEGMENT_DOCUMENTS:
                    sizes.append(characters := 0)
                sizes[-1] += 1
            characters += len(piece.text)
            yield len(sizes), sizes[-1] - 1, piece

    return (map(itemgetter(1, 2), run) for _, run in groupby(placed(), itemgetter(0)))


class Findings(NamedTuple):
    """What a segment's scan has decided, by document."""

    dropped: dict[int, tuple[str, str]]
    """The reason, and the benchmark if that is it."""
    changed: dict[int, str]
    """The text that a filter has made of it."""


@dataclass(frozen=True)
class Scanner:
    deduplicate: Deduplication | None = None
    filters: Filters | None = None
    benchmarks: Benchmarks | None = None
    benchmark_names: list[str] = field(default_factory=list)
    tokenizer: TextTokenizer | None = None
    """With one, documents also get the hash of their tokens, which is all that some corpora know of their own."""
    chat_template: ChatTemplate | None = None
    """The one that has written the chats among the pieces."""

    def scan(self, segment: Numbered) -> tuple[Findings, Keys]:
        """A document that is dropped here has no keys, so it takes no copy with it."""
        findings, keys = Findings({}, {}), [np.empty(0, KEY)]
        if self.filters:
            segment = _filtered(segment, self.filters, findings, self._readable)
        if self.tokenizer:
            segment = _keyed_by_tokens(segment, self.tokenizer, keys)
        if self.chat_template:
            segment = ((number, self._readable(piece)) for number, piece in segment)
        if self.deduplicate:
            segment = _keyed_by_text(segment, keys)
        if self.benchmarks or self.deduplicate == "near":
            self._scan_words(segment, findings, keys)
        for _ in segment:
            pass
        joined = np.concatenate(keys)
        return findings, joined[~np.isin(joined["document"], list(findings.dropped))]

    def _readable(self, piece: Piece) -> Piece:
        template = self.chat_template
        return piece._replace(text=template.readable(piece.text)) if template and piece.replies else piece

    def _scan_words(self, segment: Numbered, findings: Findings, keys: list[Keys]) -> None:
        owners, minima = [], []
        for numbers, words in in_batches(segment):
            for text, file in self.benchmarks.overlaps(words).items() if self.benchmarks else ():
                findings.dropped[int(numbers[text])] = "contaminated", self.benchmark_names[file]
            if self.deduplicate == "near":
                texts, least = minhash.minima(words)
                owners.append(numbers[texts])
                minima.append(least)
        if minima:
            documents, firsts = np.unique(np.concatenate(owners), return_index=True)
            bands = minhash.bands(np.minimum.reduceat(np.concatenate(minima), firsts))
            keys.append(keys_of(bands, documents.repeat(minhash.BANDS), are_exact=False))


def _filtered(segment: Numbered, filters: Filters, findings: Findings, readable: Callable[[Piece], Piece]) -> Numbered:
    for number, run in groupby(segment, itemgetter(0)):
        first, *_ = pieces = [piece for _, piece in run]
        assert first.origin
        reason, text = filters.apply(whole := "".join(readable(piece).text for piece in pieces), first.origin)
        if reason:
            findings.dropped[number] = f"filtered: {reason}", ""
            continue
        if text != whole:
            if first.replies or first.fields:
                raise UserError(
                    f"A filter has changed {first.origin.file}, {first.origin.id}. It may only drop a chat or a pair."
                )
            findings.changed[number], pieces = text, list(pieces_of([text], first.origin))
        yield from ((number, piece) for piece in pieces)


def _keyed_by_text(segment: Numbered, keys: list[Keys]) -> Numbered:
    numbers, digests = [], []
    for number, run in groupby(segment, itemgetter(0)):
        digest = hashlib.blake2b(digest_size=8)
        for _, piece in run:
            digest.update(("\0".join(piece.fields) or piece.text).encode(errors="surrogatepass"))
            yield number, piece
        numbers.append(number)
        digests.append(digest.digest())
    keys.append(keys_of(np.frombuffer(b"".join(digests), "<u8"), numbers, are_exact=True))


def _keyed_by_tokens(segment: Numbered, tokenizer: TextTokenizer, keys: list[Keys]) -> Numbered:
    def add_keys() -> None:
        pieces = list(tokenizer.recut(piece for _, piece in held))
        tokenized = tokenizer.tokenize(pieces)
        survey = Survey.joined([Survey.of(tokenizer.assemble(pieces, tokenized)), OPENING])
        has_tokens = np.add.reduceat(tokenized.sizes, np.flatnonzero([piece.opens for piece in pieces])) > 0
        numbers = np.array([number for number, piece in held if piece.opens])[has_tokens]
        keys.append(keys_of(survey.closed_documents(0).hashes, numbers, are_exact=True))

    held, size = list[tuple[int, Piece]](), 0
    for number, piece in segment:
        if piece.opens and size >= _TOKENISED_AT_ONCE:
            add_keys()
            held, size = [], 0
        held.append((number, piece))
        size += len(piece.text)
        yield number, piece
    if held:
        add_keys()
