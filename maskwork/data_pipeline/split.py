"""Which of a corpus's text is held out, and the spans of whole documents in which the rest is shuffled."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.ranges import Bounds, Ranges, cut_at
from maskwork.data_pipeline.shard_format import split_name
from maskwork.data_pipeline.survey import OPENING, Documents, Hashes, Survey
from maskwork.io.object_store import ObjectStore

MOST_HELD_OUT = 1 << 25
"""Tokens. That is eight batches of the largest preset."""
_MOST_HELD_OUT_DOCUMENTS = 1 << 15
_LARGEST_SHARE = 1 / 5
"""A document that makes up more of its corpus is not held out whole."""
_SHORTEST_TO_CUT = 32
_MOST_SPANS = 1 << 17
"""Every rank holds a table of them. The spans of a large corpus grow instead."""
_MOST_PHRASES = 1024
_LENGTHS_SAMPLED = 256


class Passages(NamedTuple):
    """Text to score, in the order of its corpus. Each passage is a document, or a part of a long one."""

    bounds: Bounds
    hashes: Hashes
    """Of each one's whole document; 0 for a block."""
    phrases: Hashes
    """A sample of those that they hold."""
    phrase_starts: NDArray[np.int64]

    @property
    def tokens(self) -> int:
        return int(np.diff(self.bounds).sum())

    def only(self, kept: NDArray[np.bool_]) -> "Passages":
        inside = Ranges(self.bounds[kept]).holds(self.phrase_starts)
        return Passages(self.bounds[kept], self.hashes[kept], self.phrases[inside], self.phrase_starts[inside])


@dataclass(frozen=True)
class Split:
    """A corpus's text in two parts. No copy of a held-out document is in the spans."""

    spans: Bounds
    """The text to train on. A span ends only where a document does, or at held-out text."""
    held_out: Passages
    shard_enders: Hashes
    """Of each shard's last document, if it is trained on. It may continue in the next, so no one survey gives this."""
    lengths: NDArray[np.int64]
    """Of the documents at evenly spread tokens."""

    @cached_property
    def training(self) -> Ranges:
        """The spans, in the order of the corpus."""
        return Ranges(self.spans)

    def mean_context(self, row: int) -> float:
        """For a typical token: how much of its document is in its row, if rows of this length cut the text."""
        shorter, longer = np.minimum(self.lengths, row), np.maximum(self.lengths, row)
        return float(np.mean(shorter - (shorter**2 - 1) / (3 * longer)))

    def stored(self) -> bytes:
        arrays = {"spans": self.spans, "shard_enders": self.shard_enders, "lengths": self.lengths}
        arrays |= {f"held_out.{name}": values for name, values in self.held_out._asdict().items()}
        return safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in arrays.items()})

    def save(self, store: ObjectStore, appends: int = 0) -> str:
        """Store it for a corpus that has had so many appends. Returns the file's hash, for the manifest."""
        store.put(split_name(appends), stored := self.stored())
        return hashlib.sha256(stored).hexdigest()

    @classmethod
    def from_stored(cls, data: bytes) -> "Split":
        arrays = safetensors.numpy.load(data)
        held_out = Passages(*(arrays[f"held_out.{name}"] for name in Passages._fields))
        return cls(arrays["spans"], held_out, arrays["shard_enders"], arrays["lengths"])


def split_of(corpus: Corpus, by_position: bool = False) -> Split:
    """The split that a run reads this corpus by."""
    if by_position and not corpus.manifest.chats:
        return split_by_position(corpus)
    return stored_split(corpus) or split_by_content(corpus)


def stored_split(corpus: Corpus) -> Split | None:
    """A corpus of format 1 has none."""
    digest = corpus.manifest.split_sha256
    return Split.from_stored(corpus.read_file(split_name(len(corpus.manifest.earlier)), digest)) if digest else None


def split_by_content(corpus: Corpus) -> Split:
    """Hold out the documents of the lowest hashes, with all their copies."""
    return _split(corpus, _copies(corpus, _choose(corpus, _budget(corpus, MOST_HELD_OUT))))


def _budget(corpus: Corpus, most: int) -> int:
    return max(0, min(corpus.manifest.valid_blocks * corpus.manifest.block_tokens, corpus.manifest.tokens // 2, most))


def with_appended(split: Split, earlier: Corpus, added: Corpus) -> Split:
    """A corpus's split after an append. The earlier text stays where it was, on either side.

    The added text holds out its own share, of documents that are new. Its copies of held-out ones are not trained on.
    """
    before, tokens, old = earlier.manifest.tokens, earlier.manifest.tokens + added.manifest.tokens, split.held_out
    chosen = _choose(added, _budget(added, MOST_HELD_OUT - old.tokens))
    chosen = _only(chosen, ~np.isin(chosen.hashes, _copies(earlier, chosen).hashes))
    copies = [_only(batch, np.isin(batch.hashes, old.hashes)) for batch in documents_of(added)]
    held = _joined([_copies(added, chosen), *copies])
    own = _split(added, _only(held, held.bounds[:, 0].argsort()), of_tokens=tokens)
    new = own.held_out.only(~np.isin(own.held_out.hashes, old.hashes))
    new = new._replace(bounds=before + new.bounds, phrase_starts=before + new.phrase_starts)
    probes = _probes(tokens)
    lengths = split.lengths[probes[probes < before] * len(split.lengths) // before]
    lengths = np.append(
        lengths, own.lengths[(probes[probes >= before] - before) * len(own.lengths) // (tokens - before)]
    )
    return Split(
        np.concatenate((split.spans, before + own.spans)),
        Passages(*(np.concatenate(columns) for columns in zip(old, new, strict=True))),
        np.append(split.shard_enders, own.shard_enders),
        lengths,
    )


def split_by_position(corpus: Corpus) -> Split:
    """Hold out what a run that began before checkpoint format 3 did: the middle block of each of equal groups."""
    count = corpus.manifest.valid_blocks
    group = corpus.blocks // count
    blocks = corpus.block_bounds()[(group - 1) // 2 :: group][:count]
    return _split(corpus, Documents(blocks, np.zeros(count, np.uint64)), has_copies=False)


def whole_text(corpus: Corpus, capped: bool = False) -> Passages:
    """All documents, or if `capped` a choice of them where they have more than `MOST_HELD_OUT` tokens."""
    if capped and corpus.manifest.tokens > MOST_HELD_OUT:
        return _passages(corpus, _copies(corpus, _choose(corpus, MOST_HELD_OUT)))
    return _passages(corpus, _joined(list(documents_of(corpus))))


def documents_of(corpus: Corpus) -> Iterator[Documents]:
    """All of them, a shard at a time. The first of each batch was the last to start in an earlier shard."""
    unfinished, end = OPENING, 0
    for shard in range(len(corpus.manifest.shards) + 1):
        survey = corpus.survey(shard) if shard < len(corpus.manifest.shards) else OPENING
        text, end = Survey.joined([unfinished, survey]), end + survey.tokens
        yield text.closed_documents(end - text.tokens)
        unfinished = text.last_document()


def _joined(batches: list[Documents]) -> Documents:
    return Documents(*(np.concatenate(column) for column in zip(*batches, strict=True)))


def _only(documents: Documents, chosen: NDArray[np.bool_] | NDArray[np.int64]) -> Documents:
    return Documents(documents.bounds[chosen], documents.hashes[chosen])


def _lowest_hashes(corpus: Corpus) -> tuple[Hashes, NDArray[np.int64], NDArray[np.int64]]:
    """The distinct documents that may be held out, by rising hash: each one's length, and that of all its copies."""
    hashes: Hashes = np.empty(0, np.uint64)
    lengths = costs = np.empty(0, np.int64)
    for batch in documents_of(corpus):
        is_low = batch.hashes <= (hashes[-1] if len(hashes) == _MOST_HELD_OUT_DOCUMENTS else np.uint64(2**64 - 1))
        sizes = np.diff(batch.bounds[is_low])[:, 0]
        hashes, first, group = np.unique(np.append(hashes, batch.hashes[is_low]), True, True)
        lengths, costs = np.append(lengths, sizes)[first], np.bincount(group, np.append(costs, sizes)).astype(np.int64)
        lowest = slice(_MOST_HELD_OUT_DOCUMENTS)
        hashes, lengths, costs = hashes[lowest], lengths[lowest], costs[lowest]
    return hashes, lengths, costs


def _choose(corpus: Corpus, budget: int) -> Documents:
    """About `budget` tokens, copies included. The bounds count from each document's start, and the hashes rise."""
    hashes, lengths, costs = _lowest_hashes(corpus)
    small, large = np.flatnonzero(costs <= budget), np.flatnonzero(costs > budget)
    sums = costs[small].cumsum()
    most = min(MOST_HELD_OUT, corpus.manifest.tokens // 2)
    whole = small[(sums - costs[small] / 2 <= budget) & (sums <= most)]
    sizes = np.zeros_like(lengths)
    sizes[whole] = lengths[whole]
    if (lacking := budget - int(costs[whole].sum())) > budget / 2 and len(large):
        # The text lies in few documents. One of them is held out if the corpus can spare it; if not, a part of each.
        least = large[costs[large].argmin()]
        if costs[least] <= min(_LARGEST_SHARE * corpus.manifest.tokens, most - budget + lacking):
            sizes[least] = lengths[least]
        elif not (corpus.manifest.chats or corpus.manifest.pairs):  # These are never parted.
            share = np.ceil(lengths[large] * (lacking / costs[large].sum()))
            parts = np.maximum(share, np.minimum(lengths[large] // 8, _SHORTEST_TO_CUT))
            sizes[large] = np.where(lengths[large] < _SHORTEST_TO_CUT, 0, parts)
    # A part is taken from the middle: a book begins and ends with pages that are unlike the rest.
    firsts = (lengths - sizes) // 2
    return Documents(np.stack((firsts, firsts + sizes), 1)[sizes > 0], hashes[sizes > 0])


def _copies(corpus: Corpus, chosen: Documents) -> Documents:
    """Where in the corpus the chosen text lies, each time that it occurs."""
    found = []
    for batch in documents_of(corpus):
        is_chosen = np.isin(batch.hashes, chosen.hashes)
        hashes = batch.hashes[is_chosen]
        bounds = batch.bounds[is_chosen, :1] + chosen.bounds[chosen.hashes.searchsorted(hashes)]
        found.append(Documents(bounds, hashes))
    return _joined(found)


def _passages(corpus: Corpus, text: Documents) -> Passages:
    ranges, starts, phrases = Ranges(text.bounds), [], []
    for shard, first in enumerate(corpus.first_tokens[:-1]):
        survey = corpus.survey(shard)
        inside = ranges.holds(first + survey.phrase_starts)
        starts.append(first + survey.phrase_starts[inside])
        phrases.append(survey.phrases[inside])
    step = 1 + sum(map(len, starts)) // _MOST_PHRASES
    return Passages(*text, np.concatenate(phrases)[::step], np.concatenate(starts)[::step])


def _probes(tokens: int) -> NDArray[np.int64]:
    """Evenly spread offsets."""
    return (2 * np.arange(_LENGTHS_SAMPLED) + 1) * tokens // (2 * _LENGTHS_SAMPLED)


def _split(corpus: Corpus, held: Documents, has_copies: bool = True, of_tokens: int = 0) -> Split:
    """`of_tokens` is the size of a corpus that this is only a part of."""
    tokens, block = corpus.manifest.tokens, corpus.manifest.block_tokens
    # A span's first block is also the last of another, so a large corpus has spans of several.
    whole, probes = of_tokens or tokens, _probes(tokens)
    step = max(block, min(4 * block, whole >> 12), whole // _MOST_SPANS)
    holes, cuts, enders, lengths = Ranges(held.bounds), [], [], []
    for bounds, hashes in documents_of(corpus):
        cuts.append(bounds[bounds[:, 0] // step < bounds[:, 1] // step, 1])
        enders.append(hashes[:1][~holes.holds(bounds[:1, 0])])
        lengths.append(np.diff(bounds)[:, 0].repeat(np.diff(probes.searchsorted(bounds))[:, 0]))
    pieces = cut_at((0, tokens), held.bounds, *cuts)
    spans = pieces[~holes.holds(pieces[:, 0])]
    if has_copies:
        once = np.sort(np.unique(held.hashes, return_index=True)[1])
        held = _only(held, once)
    return Split(spans, _passages(corpus, held), np.concatenate(enders), np.concatenate(lengths))
