"""Supervised text-to-text sets that are mixed into T5's pretraining."""

import hashlib
import logging
import re
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from maskwork.batch import Example, Integers
from maskwork.config import SourceConfig
from maskwork.data_pipeline.readers import ReadOptions, Record, read_records
from maskwork.errors import UserError
from maskwork.objectives import ObjectiveContext
from maskwork.objectives.text_to_text import encoder_decoder

_FIELD = re.compile(r"\{([^{}]+)\}")

logger = logging.getLogger(__name__)


def fields_of(template: str) -> list[str]:
    return _FIELD.findall(template) or [template]


def fill(template: str, record: Record) -> str:
    """A field's text, or a template with each {field} replaced by its text."""
    return (
        _FIELD.sub(lambda match: record.text(match[1]), template) if _FIELD.search(template) else record.text(template)
    )


def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Integers]:
    batches = (
        tokenizer.encode_batch_fast(list(texts[start : start + 4096]), add_special_tokens=False)
        for start in range(0, len(texts), 4096)
    )
    return [np.array(encoding.ids, np.int32) for batch in batches for encoding in batch]


def digest_of(*columns: Sequence[Integers]) -> str:
    digest = hashlib.sha256()
    for column in columns:
        for ids in column:
            digest.update(np.asarray(ids, np.int64).tobytes() + b"|")
    return digest.hexdigest()


class SupervisedSet:
    """Held in memory. Its last hundredth is held out."""

    def __init__(self, source: SourceConfig, tokenizer: Tokenizer, frame: ObjectiveContext) -> None:
        assert source.input and source.target
        if not frame.model.traits.encoder_decoder:
            raise UserError(f"{source.path}: only T5 mixes supervised sets into pretraining. Use `maskwork finetune`.")
        self.start, self.eos = (frame.vocabulary.need(name, "A supervised source") for name in ("pad", "eos"))
        records = list(read_records(source.path, ReadOptions(), fields_of(source.input)))
        if len(records) < 2:
            raise UserError(
                f"{source.path} has {len(records)} records; one to train on and one to hold out are the least."
            )
        self.inputs = encode(tokenizer, [source.prefix + fill(source.input, record) for record in records])
        self.targets = encode(tokenizer, [fill(source.target, record) for record in records])
        self.room = frame.length - 1
        self.fingerprint = digest_of(self.inputs, self.targets)
        if cut := sum(max(map(len, pair)) > self.room for pair in zip(self.inputs, self.targets, strict=True)):
            logger.warning("%s: %d of %d examples are truncated to data.seq_len.", source.path, cut, len(records))

    def indices(self, held_out: bool) -> range:
        boundary = len(self.inputs) - max(1, len(self.inputs) // 100)
        return range(boundary, len(self.inputs)) if held_out else range(boundary)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        inputs, labels = (np.append(side[index][: self.room], self.eos) for side in (self.inputs, self.targets))
        return encoder_decoder(inputs, labels, self.start, np.arange(len(labels)) < len(labels) - 1)
