"""Prepared folders whose tokens a test chooses."""

import hashlib

import numpy as np

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.shard_format import CorpusManifest, Shard
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text


class CorpusInMemory(Corpus):
    """It has no files, and so is surveyed and split as one of format 1 is."""

    def __init__(self, documents, block_tokens, shard_tokens=10**9, valid_share=0.01):
        tokens = np.concatenate(documents)
        starts = np.full(len(tokens), WORD, np.uint8)
        starts[np.cumsum([0, *map(len, documents[:-1])])] |= SENTENCE | DOCUMENT
        self.text = Text(tokens, starts)
        parts = [tokens[first : first + shard_tokens] for first in range(0, len(tokens), shard_tokens)]
        digests = [
            hashlib.sha256(f"{number}".encode() + part.tobytes()).hexdigest() for number, part in enumerate(parts)
        ]
        blocks = sum(-(-len(part) // block_tokens) for part in parts)
        manifest = CorpusManifest(
            documents=len(documents),
            tokens=len(tokens),
            block_tokens=block_tokens,
            valid_blocks=max(1, int(blocks * valid_share)),
            vocab_size=2**20,
            tokenizer_sha256="0" * 64,
            shards=[
                Shard(name="0.tar", tokens=len(part), bytes=1, index_sha256=digest)
                for part, digest in zip(parts, digests, strict=True)
            ],
        )
        super().__init__("in-memory", manifest=manifest)
        self._bounds, self.blocks_read = self.block_bounds(), 0

    def block(self, number):
        self.blocks_read += 1
        return self.text.cut(*self._bounds[number])


def numbered_corpus(lengths, *sizes, first=0, **options):
    """Documents of these lengths, in which each token is its own place in the corpus, counted from `first`."""
    return CorpusInMemory(np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), *sizes, **options)


def offsets_in(bounds):
    return [offset for start, stop in bounds for offset in range(start, stop)]
