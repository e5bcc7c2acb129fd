"""`RowFormat`: the rows in which a kind of model classifies, scores, embeds, continues and answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example, Integers, Tokens
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.rows.packing import DocumentPacker
from maskwork.rows.template import Template, around_text, truncated_lengths
from maskwork.rows.vocabulary import Vocabulary

Encoded = NDArray[Any]
"""A text as a format reads it: token ids, or for `WordRows` its words."""

NO_TARGETS = np.zeros(0, np.int64)
_NO_VOCABULARY = Vocabulary(0, frozenset(), {})


class Row(NamedTuple):
    """One text or two with their special tokens."""

    tokens: Tokens
    summary: int
    """The place whose vector stands for the whole row: that of CLS, or else the last."""
    starts: list[int]
    """The place of each text's first token."""


class EmbeddingRow(NamedTuple):
    """A text to embed."""

    example: Example
    span: slice
    """The places that have a vector in the result."""
    names: Callable[[], list[str]]
    """Gives the tokens at those places."""


@dataclass(frozen=True, kw_only=True)
class RowFormat(ABC):
    """Makes every row that a model reads outside its pretraining objective. Each kind of model has a subclass.

    A family declares one, as `ModelSpec.rows`. `row_format` fits it to a model and its tokenizer.
    """

    reads_causally: ClassVar[bool] = False
    """Whether a token sees only those before it."""
    has_decoder: ClassVar[bool] = False
    """Whether a row has a second side, `Example.decoder`, on which the targets lie."""
    has_query_stream: ClassVar[bool] = False
    """Whether a target is predicted at its own place by a second stream, which does not see it."""
    predicts_words: ClassVar[bool] = False
    """Whether labels count in a list of words. The tokenizer then serves only to store a corpus."""
    scoring_method: ClassVar[str] = "pseudo-likelihood"
    """What the losses of `to_score` add up to the negative log of."""

    stop_role: ClassVar[str | None] = "eos"
    """The special token that ends an output."""
    continues_prompt: ClassVar[bool] = False
    """Whether the output goes on from the prompt's last token, which a long prompt must then keep."""
    learns_to_write_by_masks: ClassVar[bool] = False
    """Whether training masks some targets of `to_write`, and predicts only those."""
    cacheable: ClassVar[bool] = True
    """Whether a key-value cache gives the same outputs, so that decoding may use `to_extend`."""
    provisional: ClassVar[int] = 0
    """The trailing tokens of a decoding pass that do not stay in the cache."""

    # What the family declares.
    kinds: tuple[str, ...]
    """The kinds of row that it trains on. Each objective names the kind that it makes."""
    objective: str
    """The default of `objective.name`."""
    template: tuple[str, str]
    """For one text and for two. An imported tokenizer's takes its place."""
    causal_family: bool = False
    """Whether the family reads causally, unless an objective has turned the model."""
    plain_stream: bool = False
    """Whether `causal_lm` packs documents as GPT-2 did, with a start token alone, whatever the template."""
    writes: bool = True
    """Whether it can write from left to right."""

    # What `row_format` adds.
    family: str = ""
    max_positions: int | None = None
    token_types: int = 0
    characters_per_word: int = 0
    vocabulary: Vocabulary = field(default=_NO_VOCABULARY, repr=False)

    def in_direction(self, causal: bool) -> "RowFormat":
        """The format of a model that has been trained to read causally, or both ways."""
        return self

    def need(self, role: str, purpose: str = "A row of") -> int:
        return self.vocabulary.need(role, f"{purpose} {self.family}")

    # Texts and their layout

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        return self.vocabulary.encode_prompts(texts)

    def lay_out(self, *texts: Encoded) -> Row:
        """One text or two in the template."""
        ids, segment, starts = self._template(len(texts)).fill(texts)
        if self.token_types and (needed := segment.max(initial=0) + 1) > self.token_types:
            raise UserError(f"This row needs {needed} token types, but the model has {self.token_types}.")
        if not len(ids):
            start = self.vocabulary.need(self.vocabulary.start_role, "An empty text")
            ids, segment = np.array([start]), np.zeros(1, np.int64)
        summary = 0 if self.template[0].startswith("{cls}") and not self.reads_causally else len(ids) - 1
        while self.causal_family and summary and ids[summary] == self.vocabulary.named.get("pad"):
            summary -= 1  # As in transformers, where an end token that is also the padding counts as padding.
        rank = np.arange(len(ids)) if self.reads_causally else 0
        return Row(Tokens(ids, rank=rank, segment=segment), summary, starts)

    def special_tokens(self, texts: int) -> int:
        """How many tokens `lay_out` adds to that many texts."""
        return self.templates[texts - 1].count("{")

    def truncate(self, texts: Sequence[Encoded], most: int) -> list[Encoded]:
        """One text or two cut to a total length, at the end that the tokenizer asks for."""
        lengths = zip(texts, truncated_lengths([len(text) for text in texts], most), strict=True)
        return [text[len(text) - kept :] if self.vocabulary.keeps_end else text[:kept] for text, kept in lengths]

    def check_fits(self, tokens: Tokens, place: str) -> None:
        """Refuse a row that is longer than the model's table of positions."""
        if (most := self.max_positions) and len(tokens.ids) > most:
            raise UserError(f"{place}: it has {len(tokens.ids)} tokens, and the model only {most} positions. Split it.")

    @property
    def templates(self) -> tuple[str, str]:
        """Those in use."""
        return self.vocabulary.template or self.template

    @property
    def cls_last(self) -> bool:
        """Whether a row ends in its CLS token. Other programs pad such rows on the left."""
        return self.template[0].split()[-1].startswith("{cls}")

    @property
    def is_bare_decoder(self) -> bool:
        """Whether it trains causally, and its family puts no token around a text."""
        return "causal" in self.kinds and self.template[0] == "$A"

    def _template(self, texts: int) -> Template:
        if texts not in self._parsed:
            self._parsed[texts] = Template.parse(self.templates[texts - 1], self.need)
        return self._parsed[texts]

    @cached_property
    def _parsed(self) -> dict[int, Template]:
        return {}

    # Pretraining

    def packer(self, length: int, closed: bool = True) -> DocumentPacker:
        """Packs documents with the special tokens that go before one text and, if `closed`, after it.

        Where the template puts none after it, the end token closes a document.
        """
        before, after = around_text(self.templates[0])
        closing = tuple(map(self.need, after)) if closed else ()
        end = self.vocabulary.named.get("eos") if closed and not closing else None
        return DocumentPacker(length, tuple(map(self.need, before)), closing, end=end)

    # Reading

    def to_classify(self, *texts: Encoded, label: int = 0) -> Example:
        """The row whose one target stands for all of it."""
        tokens, summary, _ = self.lay_out(*texts)
        return Example(tokens, np.array([summary]), np.array([label]), hidden=False)

    def to_answer(self, question: Encoded, passage: Encoded) -> tuple[Row, int]:
        """The row in which a span of the passage is found, and where the passage starts: on the side far from CLS."""
        row = self.lay_out(passage, question) if self.cls_last else self.lay_out(question, passage)
        return row, row.starts[0 if self.cls_last else 1]

    def to_embed(self, texts: Sequence[str]) -> list[EmbeddingRow]:
        def row(text: Encoded) -> EmbeddingRow:
            tokens = self.lay_out(text).tokens
            decoder = Tokens(np.zeros(1, np.int64)) if self.has_decoder else None
            return EmbeddingRow(
                Example(tokens, NO_TARGETS, NO_TARGETS, decoder=decoder),
                slice(0, len(tokens.ids)),
                lambda: [str(self.vocabulary.name_of(token)) for token in tokens.ids.tolist()],
            )

        return list(map(row, self.encode(texts)))

    def to_predict(self, *texts: Encoded) -> list[Example]:
        """The rows whose targets, one after another, are a language model's logits at each token."""
        tokens = self.lay_out(*texts).tokens
        return [predicting(tokens, np.arange(len(tokens.ids)))]

    # Scoring

    def rows_to_score(self, sentence: Encoded) -> int:
        return len(sentence)

    @abstractmethod
    def to_score(self, sentence: Encoded, index: int) -> Example:
        """One of the rows in which each token of the sentence is predicted, as the model was trained to."""

    def trained_by(self, objectives: Sequence[str]) -> "RowFormat":
        """The format that scores as these pretraining objectives predict."""
        return self

    # Writing. Only a format that `writes` has these.

    def prompt(self, text: Integers) -> Integers:
        """What the model reads before it writes."""
        return self.lay_out(text).tokens.ids

    def to_continue(self, prompt: Integers, output: Sequence[int]) -> Example:
        """The row whose one target asks for the token after `output`."""
        raise NotImplementedError

    def to_extend(self, prompt: Integers, output: Sequence[int]) -> Example:
        """The part of `to_continue` that a cache lacks which holds the row for the output's earlier tokens."""
        raise NotImplementedError

    def to_write(self, source: Integers, target: Integers) -> Example:
        """The row that teaches it to write the target from the source, and then to stop."""
        raise NotImplementedError


def row_format(model: ModelConfig, vocabulary: Vocabulary | None = None) -> RowFormat:
    """The rows of a model that reads with this vocabulary. Without one, it only says what kind of rows they are."""
    declared: RowFormat = model.rows
    return replace(
        declared.in_direction(model.is_causal),
        family=model.family,
        max_positions=model.max_positions,
        token_types=model.token_types,
        characters_per_word=model.characters_per_word or 0,
        vocabulary=vocabulary or _NO_VOCABULARY,
    )


def predicting(tokens: Tokens, places: Sequence[int] | Integers, decoder: Tokens | None = None) -> Example:
    """An example whose outputs are wanted at these places, and not its loss."""
    return Example(tokens, np.asarray(places), np.zeros(len(places), np.int64), decoder=decoder)


def joined(prompt: Integers, *tokens: int) -> Integers:
    return np.concatenate((prompt, np.array(tokens, np.int64)))
