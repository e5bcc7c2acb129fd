"""A bounded sample of a corpus's text, to train a tokenizer on."""

import math
from collections.abc import Iterator, Sequence

from maskwork.data_pipeline.readers import InputFile, ReadOptions, read_pieces

SAMPLE_CHARACTERS = 32 << 20
_MOST_FILES = 2048


def sample_text(files: Sequence[InputFile], options: ReadOptions, budget: int = SAMPLE_CHARACTERS) -> Iterator[str]:
    """The beginnings of files spread over the corpus. What the small ones leave goes to the large ones."""
    chosen = sorted(files[:: math.ceil(len(files) / _MOST_FILES)], key=lambda file: file.size)
    for index, file in enumerate(chosen):
        left_for_the_rest = budget - budget // (len(chosen) - index)
        for piece in read_pieces(file, options):
            yield piece.text
            budget -= len(piece.text)
            if budget <= left_for_the_rest:
                break
