"""A tokenizer as a prepared folder stores it."""

from functools import cached_property

from tokenizers import Tokenizer

from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.tokenizer.loading import fingerprint, parse_tokenizer


class StoredTokenizer:
    """Each of these takes a part of a second to make, so a run's many raw sources share them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def description(self) -> str:
        """The text of tokenizer.json."""
        return str(self._tokenizer.to_str())

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._tokenizer)

    @cached_property
    def for_text(self) -> TextTokenizer:
        """Made from the description, as a reader of the folder would make it."""
        return TextTokenizer(parse_tokenizer(self.description, "The tokenizer"))
