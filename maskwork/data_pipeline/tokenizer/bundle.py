"""All that is stored with a model so that it can read text."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.data_pipeline.tokenizer.loading import load_tokenizer, vocabulary_of
from maskwork.io.files import write_atomically
from maskwork.objectives import Vocabulary
from maskwork.objectives.words import MARKS

TOKENIZER, WORDS = "tokenizer.json", "words.txt"


@dataclass(frozen=True)
class TokenizerBundle:
    """A tokenizer, and the words that a family which reads whole words predicts."""

    tokenizer: Tokenizer
    words: tuple[bytes, ...] = ()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return replace(vocabulary_of(self.tokenizer), words=self.words)

    @classmethod
    def load(cls, folder: Path) -> "TokenizerBundle":
        words = _parse_words((folder / WORDS).read_bytes()) if (folder / WORDS).is_file() else ()
        return cls(load_tokenizer(folder), words)

    def save(self, folder: Path) -> None:
        write_atomically(folder / TOKENIZER, self.tokenizer.to_str())
        if self.words:
            write_atomically(folder / WORDS, b"".join(word.strip() + b"\n" for word in self.words))


def _parse_words(listing: bytes) -> tuple[bytes, ...]:
    return (*MARKS, *listing.split(b"\n")[len(MARKS) : -1])
