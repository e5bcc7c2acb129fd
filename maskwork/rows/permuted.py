"""XLNet's rows, in which a token is predicted by putting it last in the order of visibility."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskwork.batch import Example, Integers, Tokens
from maskwork.rows.format import Encoded, RowFormat, joined


@dataclass(frozen=True, kw_only=True)
class PermutedRows(RowFormat):
    """The text before a new token sees itself both ways, so no cache is exact."""

    has_query_stream = True
    stop_role = None
    cacheable = False

    def to_predict(self, *texts: Encoded) -> list[Example]:
        tokens = self.lay_out(*texts).tokens
        return [_predicted_last(tokens, place) for place in range(len(tokens.ids))]

    def to_score(self, sentence: Encoded, index: int) -> Example:
        tokens, _, (start,) = self.lay_out(sentence)
        return _predicted_last(tokens, start + index)

    def prompt(self, text: Integers) -> Integers:
        """Without the tokens that close a text."""
        tokens, _, (start,) = self.lay_out(text)
        return tokens.ids[: start + len(text)]

    def to_continue(self, prompt: Integers, output: Sequence[int]) -> Example:
        ids = joined(prompt, *output, 0)  # Nothing sees the placeholder.
        return _predicted_last(Tokens(ids), len(ids) - 1)


def _predicted_last(tokens: Tokens, place: int) -> Example:
    """The row that predicts one token from all the others, none of which sees it."""
    rank = (np.arange(len(tokens.ids)) == place).astype(np.int32)
    return Example(replace(tokens, rank=rank), np.array([place]), tokens.ids[[place]])
