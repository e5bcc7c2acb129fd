"""A run's first examples, in words."""

import logging
import tempfile
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from maskwork.batch import Example
from maskwork.config.phases import phases_of
from maskwork.data_pipeline.loader.build import build_data_loaders
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.tokenizer.additions import with_special_tokens
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.models import get_model_spec
from maskwork.planning.resolve import resolve_settings, with_vocabulary

logger = logging.getLogger(__name__)


def first_examples(values: dict[str, Any], count: int, phase: int | None = None) -> list[dict[str, str]]:
    """Those of a phase, counted from 1, as if it were the first to read its sources."""
    with tempfile.TemporaryDirectory() as scratch:
        config, start = resolve_settings(values | {"out": scratch})
        phases, number = phases_of(config), phase or 1
        if number > len(phases):
            raise UserError(f"There is no phase {number}: this run has {len(phases)}, counted from 1.")
        if len(phases) > 1 and not phase:
            logger.info("Showing phase 1 of %d. For another, give --phase.", len(phases))
        rows, known = get_model_spec(config.model.family).rows, start.bundle if start else None
        complete = partial(with_special_tokens, settings=config, rows=rows)
        bundle, locations = prepare_sources(config, Path(scratch), known, rows.predicts_words, complete)
        mixture = build_data_loaders(with_vocabulary(config, bundle), bundle, locations, number).train
        batches = mixture.batches(range(min(count, phases[number - 1].config.batch.global_size)))
        drawn = islice(chain.from_iterable(zip(rows.components, rows.examples, strict=True) for rows in batches), count)
        return [mixture.components[kind]._asdict() | _in_words(example, bundle) for kind, example in drawn]


def _in_words(example: Example, bundle: TokenizerBundle) -> dict[str, str]:
    spellings, characters = bundle.vocabulary.spellings, example.inputs.characters
    if characters is not None:
        marks = {256: b"<S>", 257: b"</S>"}
        words = [
            b"".join(marks.get(code, bytes([code]) if code < 256 else b"") for code in word)
            for word in characters.tolist()
        ]
        shown = {
            "input": b" ".join(words),
            "predicts": b" ".join(bundle.words[label].strip() for label in example.labels),
        }
    else:
        tokens = [spellings[token] for token in example.inputs.ids]
        labels = [spellings[label] for label in example.labels if label >= 0]
        sparse = example.decoder is None and len(example.targets) < len(tokens)
        if sparse:
            for target in example.targets:
                tokens[target] = "⟦".encode() + tokens[target] + "⟧".encode()
        shown = {"input": b"".join(tokens), "predicts": (b"|" if sparse else b"").join(labels)}
    notes = {"direction": "right to left"} if example.backward else {}
    notes |= {"pair": "unrelated" if example.pair_label else "consecutive"} if example.pair_label >= 0 else {}
    return {key: _on_one_line(text) for key, text in shown.items()} | notes


def _on_one_line(text: bytes) -> str:
    """With Python's escapes for line breaks and backslashes, but not for quotes."""
    return "".join(repr(character)[1:-1] for character in text.decode(errors="replace"))
