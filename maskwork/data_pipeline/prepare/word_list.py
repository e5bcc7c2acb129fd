"""The words that ELMo predicts, counted on a bounded sample."""

import math
from collections import Counter
from collections.abc import Sequence

from maskwork.data_pipeline.block_reader import BlockReader
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.split import split_of
from maskwork.objectives.words import WordSplitter
from maskwork.rows.words import SPECIAL_WORDS

_SAMPLE_TOKENS = 1 << 24
_MOST_WORDS = 100_000


def count_words(corpora: Sequence[Corpus], spellings: Sequence[bytes], size: int | None) -> tuple[bytes, ...]:
    """The special words, then words by falling frequency. By default, those seen twice: the rest teach <UNK>."""
    counts, split = Counter[bytes](), WordSplitter(spellings)
    for corpus in corpora:
        training = split_of(corpus).training
        stride = max(1, math.ceil(len(training) * len(corpora) / _SAMPLE_TOKENS))
        reader, block = BlockReader(corpus), corpus.manifest.block_tokens
        for first in range(0, len(training), stride * block):
            text, _ = reader.read(training.between(first, min(first + block, len(training))).tolist())
            counts.update(split(text).spellings)
        reader.release()
    ranked = sorted((word for word, seen in counts.items() if size or seen > 1), key=lambda word: (-counts[word], word))
    return (*SPECIAL_WORDS, *ranked)[: max(len(SPECIAL_WORDS), size or _MOST_WORDS)]
