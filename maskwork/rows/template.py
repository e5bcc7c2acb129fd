"""Templates, which put special tokens and token types around one text or two: `{cls} $A {sep} $B:1 {sep}:1`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from maskwork.batch import Integers


@dataclass(frozen=True)
class Template:
    """A template whose special tokens have been looked up."""

    pieces: tuple[Integers | None, ...]
    """Each special token as an array of one id, and None in the place of each text."""
    token_types: Integers
    """Of each piece."""

    @classmethod
    def parse(cls, template: str, token_id: Callable[[str], int]) -> Self:
        """`token_id` is given what stands in braces: a role, or an id in digits."""
        parts = [piece.partition(":") for piece in template.split()]
        pieces = (None if name.startswith("$") else np.array([token_id(name.strip("{}"))]) for name, _, _ in parts)
        return cls(tuple(pieces), np.array([int(token_type or 0) for _, _, token_type in parts]))

    def fill(self, texts: Sequence[Integers]) -> tuple[Integers, Integers, list[int]]:
        """The ids, their token types, and where each text starts."""
        parts, starts, length = list[Integers](), list[int](), 0
        for piece in self.pieces:
            parts.append(texts[len(starts)] if piece is None else piece)
            if piece is None:
                starts.append(length)
            length += len(parts[-1])
        ids = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        return ids, self.token_types.repeat([len(part) for part in parts]), starts


def around_text(template: str) -> tuple[list[str], list[str]]:
    """The special tokens before and after the text of a template for one, as its braces name them."""
    names = [piece.partition(":")[0].strip("{}") for piece in template.split()]
    return names[: names.index("$A")], names[names.index("$A") + 1 :]


def truncated_lengths(lengths: Sequence[int], most: int) -> list[int]:
    """What one text or two keep of a total length. The longer one is cut first."""
    if len(lengths) == 1:
        return [min(lengths[0], most)]
    first, second = lengths
    kept = min(first, max(most - second, (most + 1) // 2))
    return [kept, min(second, most - kept)]
