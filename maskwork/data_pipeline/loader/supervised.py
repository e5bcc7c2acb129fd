"""Supervised text-to-text sets that are mixed into T5's pretraining."""

import hashlib
import logging
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from maskwork.batch import Example, Integers
from maskwork.config import SourceConfig
from maskwork.data_pipeline.readers import ReadOptions, fields_of, read_records
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives import ObjectiveContext
from maskwork.objectives.text_to_text import encoder_decoder

logger = logging.getLogger(__name__)


def digest_of(*columns: Sequence[Integers]) -> str:
    """A hash of tokenised examples, by which a resumed run knows its data."""
    digest = hashlib.sha256()
    for column in columns:
        for ids in column:
            digest.update(np.asarray(ids, np.int64).tobytes() + b"|")
    return digest.hexdigest()


class SupervisedSet:
    """A file's pairs of input and target, tokenised and held in memory. Its last hundredth is held out."""

    def __init__(self, source: SourceConfig, tokenizer: Tokenizer, context: ObjectiveContext) -> None:
        assert source.input and source.target
        name = redact_url(source.path)
        if not context.model.traits.encoder_decoder:
            raise UserError(f"{name}: only T5 mixes supervised sets into pretraining. Use `maskwork finetune`.")
        self.start = context.vocabulary.need("pad", "A supervised source")
        self.eos = context.vocabulary.need("eos", "A supervised source")
        fields = (source.input, source.target)
        records = list(read_records(source.path, ReadOptions(), fields_of(*fields)))
        if len(records) < 2:
            raise UserError(f"{name} has {len(records)} records; one to train on and one to hold out are the least.")
        self.inputs = encode(tokenizer, [source.prefix + record.text(source.input) for record in records])
        self.targets = encode(tokenizer, [record.text(source.target) for record in records])
        self.max_len = context.length - 1
        self.fingerprint = digest_of(self.inputs, self.targets)
        logger.info("%s: %d examples, from %s.", name, len(records), records[0].describe(fields))
        if empty := sum(not all(record.text(field).strip() for field in fields) for record in records):
            logger.warning("%s: %d of %d examples have an empty input or target.", name, empty, len(records))
        if cut := sum(max(map(len, pair)) > self.max_len for pair in zip(self.inputs, self.targets, strict=True)):
            logger.warning("%s: %d of %d examples are truncated to data.seq_len.", name, cut, len(records))

    def indices(self, held_out: bool) -> range:
        boundary = len(self.inputs) - max(1, len(self.inputs) // 100)
        return range(boundary, len(self.inputs)) if held_out else range(boundary)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        inputs = np.append(self.inputs[index][: self.max_len], self.eos)
        labels = np.append(self.targets[index][: self.max_len], self.eos)
        return encoder_decoder(inputs, labels, self.start, np.arange(len(labels)) < len(labels) - 1)
