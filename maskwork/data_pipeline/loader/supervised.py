"""Supervised text-to-text sets that are mixed into T5's pretraining."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from maskwork.batch import Example, Integers
from maskwork.config import SourceConfig
from maskwork.data_pipeline.readers import ReadOptions, fields_of, read_records
from maskwork.data_pipeline.survey import Hashes
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives import ObjectiveContext
from maskwork.rows import EncoderDecoderRows

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 1 << 15


def digest_of(*columns: Sequence[Integers]) -> str:
    """A hash of tokenised examples, by which a resumed run knows its data."""
    digest = hashlib.sha256()
    for column in columns:
        for ids in column:
            digest.update(np.asarray(ids, np.int64).tobytes() + b"|")
    return digest.hexdigest()


class SupervisedSet:
    """A file's pairs of input and target, tokenised and held in memory. A hundredth of its inputs is held out."""

    def __init__(self, source: SourceConfig, tokenizer: Tokenizer, context: ObjectiveContext) -> None:
        assert source.input and source.target
        name = redact_url(source.path)
        if source.negatives:
            raise UserError(f"{name}: only objective.name=contrastive reads 'negatives'.")
        if not isinstance(context.rows, EncoderDecoderRows):
            raise UserError(
                f"{name}: only T5 mixes supervised sets into pretraining. Use `maskwork finetune`, or for an embedder "
                "objective.name=contrastive."
            )
        self.rows, self.length = context.rows, context.length
        context.vocabulary.need("pad", "A supervised source")
        self.eos = context.vocabulary.need("eos", "A supervised source")
        fields = (source.input, source.target)
        records = list(read_records(source.path, ReadOptions(), fields_of(*fields)))
        if len(records) < 2:
            raise UserError(f"{name} has {len(records)} records; one to train on and one to hold out are the least.")
        self.inputs = encode(tokenizer, [source.prefix + record.text(source.input) for record in records])
        self.targets = encode(tokenizer, [record.text(source.target) for record in records])
        self.max_len = context.length - self.rows.special_tokens(1)
        self.fingerprint = digest_of(self.inputs, self.targets)
        logger.info("%s: %d examples, from %s.", name, len(records), records[0].describe(fields))
        self._is_usable = np.array([all(record.text(field).strip() for field in fields) for record in records])
        if not self._is_usable.any():
            raise UserError(f"{name}: every example has an empty input or target.")
        if empty := np.count_nonzero(~self._is_usable):
            logger.warning(
                "%s: %d of %d examples have an empty input or target, and are left out.", name, empty, len(records)
            )
        if cut := sum(max(map(len, pair)) > self.max_len for pair in zip(self.inputs, self.targets, strict=True)):
            longest = max(map(len, (*self.inputs, *self.targets))) + 1
            logger.warning(
                f"{name}: {cut} of {len(records)} examples are truncated to data.seq_len, {context.length}. "
                f"The longest has {longest:,} tokens."
            )

    @cached_property
    def hashes(self) -> Hashes:
        """Of each example's input."""
        return np.array([int(digest_of([ids])[:16], 16) for ids in self.inputs], np.uint64)

    def indices(self, held_out: bool, by_position: bool) -> NDArray[np.int64]:
        """The inputs of the lowest hashes are held out, with all their copies; `by_position`, the last examples."""
        if by_position:
            return np.split(np.arange(len(self.inputs)), [-max(1, len(self.inputs) // 100)])[held_out]
        distinct = np.unique(self.hashes[self._is_usable])
        count = min(max(1, len(distinct) // 100), _MOST_HELD_OUT, len(distinct) - 1)
        return np.flatnonzero((np.isin(self.hashes, distinct[:count]) == held_out) & self._is_usable)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        labels = np.append(self.targets[index], self.eos)[: self.length]  # One that is cut must not teach stopping.
        return replace(self.rows.reading(self.inputs[index][: self.max_len], labels), hidden=labels != self.eos)
