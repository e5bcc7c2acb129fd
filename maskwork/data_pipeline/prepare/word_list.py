"""The words that ELMo predicts, counted on a bounded sample."""

import math
from collections import Counter
from collections.abc import Sequence

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.split import Split
from maskwork.objectives.words import MARKS, split_words

_SAMPLE_TOKENS = 1 << 24
_MOST_WORDS = 100_000


def count_words(corpora: Sequence[Corpus], spellings: Sequence[bytes], size: int | None) -> tuple[bytes, ...]:
    """The marks, then words by falling frequency. By default, those seen twice: the rest teach <UNK>."""
    counts: Counter[bytes] = Counter()
    for corpus in corpora:
        split = Split(corpus, held_out=False)
        stride = max(1, math.ceil(split.tokens * len(corpora) / _SAMPLE_TOKENS))
        for index in range(0, split.blocks, stride):
            counts.update(word for word, _, _ in split_words(corpus.block(split.block_number(index)), spellings))
    ranked = sorted((word for word, seen in counts.items() if size or seen > 1), key=lambda word: (-counts[word], word))
    return (*MARKS, *ranked)[: max(len(MARKS), size or _MOST_WORDS)]
