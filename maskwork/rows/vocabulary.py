"""A tokenizer as rows see it: its size, its special tokens by role, and its text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

import numpy as np

from maskwork.batch import Integers
from maskwork.errors import UserError

HOW_TO_ADD = (
    "A new run of `maskwork train` adds the tokens that its objectives declare, also to a model in model.init_from."
)
_SPELLINGS = {
    "pad": "<pad> or [PAD]",
    "eos": "</s>, <|endoftext|> or [SEP]",
    "bos": "start-of-text",
    "cls": "<cls> or [CLS]",
    "sep": "<sep> or [SEP]",
    "mask": "<mask> or [MASK]",
}


def _no_tokenizer(argument: object) -> NoReturn:
    raise TypeError("This Vocabulary was made without a tokenizer.")


@dataclass(frozen=True)
class Vocabulary:
    """What objectives and row formats need to know of a tokenizer."""

    size: int
    special: frozenset[int]
    named: Mapping[str, int]
    """Those of pad, bos, eos, cls, sep and mask that it has, and XLNet's eod."""
    sentinels: tuple[int, ...] = ()
    """`<extra_id_0>`, `<extra_id_1>` and so on."""
    modes: tuple[int, ...] = ()
    """UL2's `[NLU]`, `[NLG]` and `[S2S]`."""
    spellings: tuple[bytes, ...] = field(default=(), repr=False)
    """Each token's UTF-8 bytes."""
    words: tuple[bytes, ...] = field(default=(), repr=False)
    """The words that ELMo predicts."""
    template: tuple[str, str] | None = None
    """An imported model's own rows for one text and for two, which take the place of its family's."""
    fim: tuple[int, ...] = ()
    """`<fim_prefix>`, `<fim_suffix>` and `<fim_middle>`."""
    encode: Callable[[str], Integers] = field(default=_no_tokenizer, repr=False, compare=False)
    """A text's ids, as in a corpus: nothing is added, and a special token's spelling is ordinary text."""
    decode: Callable[[Integers], str] = field(default=_no_tokenizer, repr=False, compare=False)
    """The text of some ids, special tokens included."""
    encode_prompts: Callable[[Sequence[str]], list[Integers]] = field(default=_no_tokenizer, repr=False, compare=False)
    """The ids of each of a user's inputs. Nothing is added, and a special token's spelling is that token."""
    name_of: Callable[[int], str | None] = field(default=_no_tokenizer, repr=False, compare=False)
    """A token as the tokenizer lists it."""
    keeps_end: bool = False
    """Whether an input that is too long loses its beginning, as an imported tokenizer may ask."""
    pseudo: tuple[int, ...] = ()
    """UniLMv2's `<pseudo>`."""

    def need(self, token: str, purpose: str) -> int:
        """The id of pad, eos, cls, sep or mask. A template may also give the id itself, in digits."""
        if token.isdigit():
            return int(token)
        if token not in self.named:
            raise UserError(
                f"{purpose} needs a {_SPELLINGS[token]} token, which this tokenizer lacks. "
                f"If it has one by another name, give that as {token}_token in tokenizer_config.json. {HOW_TO_ADD}"
            )
        return self.named[token]

    @property
    def start_role(self) -> str:
        """The token that opens a text where the template has none: bos, or else eos, as in GPT-2."""
        return "bos" if "bos" in self.named else "eos"

    @cached_property
    def ordinary(self) -> Integers:
        """Every id that is not special."""
        return np.setdiff1d(np.arange(self.size), list(self.special))
