"""From prompts and tasks' examples to token ids."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from maskwork.batch import Integers


def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Integers]:
    batches = (
        tokenizer.encode_batch_fast(list(texts[start : start + 4096]), add_special_tokens=False)
        for start in range(0, len(texts), 4096)
    )
    return [np.array(encoding.ids, np.int32) for batch in batches for encoding in batch]
