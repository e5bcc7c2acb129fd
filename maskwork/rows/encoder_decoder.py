"""The rows of a model that reads one text with its encoder and writes another with its decoder, as T5 does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example, Integers, Tokens
from maskwork.errors import UserError
from maskwork.rows.format import Encoded, RowFormat, joined, predicting


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderRows(RowFormat):
    """The encoder reads a text in the template, and the decoder starts from the padding token."""

    has_decoder = True

    def to_predict(self, *texts: Encoded) -> list[Example]:
        """The decoder's logits at each token of the second text, and after it."""
        return [self.reading(texts[0], np.concatenate((*texts[1:], [0])))]

    def to_score(self, sentence: Encoded, index: int) -> Example:
        """A sentinel takes the token's place, and the decoder writes the token after that sentinel."""
        if not self.vocabulary.sentinels:
            raise UserError(f"Scoring sentences with {self.family} needs <extra_id_0>; its tokenizer has none.")
        masked = sentence.copy()
        masked[index] = self.vocabulary.sentinels[0]
        row = self.reading(masked, np.array([masked[index], sentence[index]]))
        return replace(row, targets=row.targets[1:], labels=row.labels[1:])

    def to_continue(self, prompt: Integers, output: Sequence[int]) -> Example:
        decoder = Tokens(np.array([self.need("pad"), *output]), rank=np.arange(len(output) + 1))
        return predicting(Tokens(prompt), [len(output)], decoder)

    def to_extend(self, prompt: Integers, output: Sequence[int]) -> Example:
        last = Tokens(np.array(output[-1:]), rank=len(output), position=np.array([len(output)]))
        return predicting(last, [0], last)

    def to_write(self, source: Integers, target: Integers) -> Example:
        return self.reading(source, joined(target, self.need("eos")))

    def reading(self, source: Integers, labels: Integers) -> Example:
        """The row that teaches exactly these labels."""
        return encoder_decoder(self.prompt(source), labels, self.need("pad"))


def encoder_decoder(inputs: Integers, labels: Integers, start: int, hidden: NDArray[np.bool_] | bool = True) -> Example:
    """An example for an encoder-decoder. The decoder reads the labels, shifted behind `start`."""
    steps = np.arange(len(labels))
    shifted = np.concatenate(([start], labels[:-1]), dtype=np.int64)
    return Example(Tokens(inputs), steps, labels, hidden, decoder=Tokens(shifted, rank=steps))
