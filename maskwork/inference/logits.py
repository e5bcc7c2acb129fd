"""What a model's head gives for a text or a pair of texts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import Example, Tokens
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.template import apply_template, check_fits, split_words, word_row
from maskwork.models import get_model_spec
from maskwork.rows.encoder_decoder import encoder_decoder


def logits_of(saved: SavedModel, predictor: Predictor, inputs: Sequence[Sequence[str]], rows: int) -> list[Tensor]:
    """For each input: [classes] from a classifier, and [tokens, 2] or [tokens, vocabulary] from the other heads."""
    head = saved.config.head
    if head not in ("lm", "classify", "qa"):
        raise UserError(f"Logits need a language, classifying or plain span head, but {saved.name} has '{head}'.")
    by_input = [_examples(saved, texts, f"texts[{index}]") for index, texts in enumerate(inputs)]

    def work(batch: list[Example]) -> list[Tensor]:
        outputs = zip(predictor(batch).cpu(), batch, strict=True)
        if head == "qa":
            return [values.T[: len(example.inputs.ids)].clone() for values, example in outputs]
        return [values[: len(example.targets)].clone() for values, example in outputs]

    examples = [example for own in by_input for example in own]
    outputs = iter(map_in_batches(work, examples, rows, lambda example: len(example.inputs.ids), predictor.activity))
    joined = [torch.cat([next(outputs) for _ in own]) for own in by_input]
    return [values[0] for values in joined] if head == "classify" else joined


def _examples(saved: SavedModel, texts: Sequence[str], place: str) -> list[Example]:
    """The rows whose targets, one after another, are an input's logits."""
    config = saved.config
    if config.rows.predicts_words:
        tokens, summary = word_row(config, *map(split_words, texts)), 0
    else:
        vocabulary, ids = saved.bundle.vocabulary, encode(saved.bundle.tokenizer, texts)
        if config.rows.has_decoder:
            source, labels = apply_template(config, vocabulary, ids[0]).tokens, np.concatenate((*ids[1:], [0]))
            check_fits(config, source, place)
            return [encoder_decoder(source.ids, labels, vocabulary.need("pad", "The decoder"))]
        tokens, summary, _ = apply_template(config, vocabulary, *ids)
    check_fits(config, tokens, place)
    places = np.arange(len(tokens.ids))
    if config.head != "lm":
        return [_predicting(tokens, [summary])]
    if get_model_spec(config.family).rows.has_query_stream:  # Each token in turn comes last in the order.
        return [
            _predicting(replace(tokens, rank=(places == last).astype(np.int32)), [last]) for last in places.tolist()
        ]
    return [_predicting(tokens, places.tolist())]


def _predicting(tokens: Tokens, places: list[int]) -> Example:
    return Example(tokens, np.array(places), np.zeros(len(places), np.int64))
