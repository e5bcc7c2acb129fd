"""A run's first examples, in words."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.batch import Example
from maskwork.config import Config, preset_names
from maskwork.config.loading import code_named_in
from maskwork.data_pipeline.loader.build import SourceCatalog
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.planning.facts import Facts
from maskwork.runs.run import Run
from maskwork.training.facts import facts_of, resolve_new_run
from maskwork.training.inputs import prepare_text, with_tokenizer
from maskwork.training.written import read_command

logger = logging.getLogger(__name__)


def first_examples(
    source: str, overrides: Sequence[str], allowed: Sequence[str], count: int, phase: int | None = None
) -> list[dict[str, str]]:
    """Those of a phase, counted from 1, as if it were the first to read its sources.

    The file does not decide what code is imported: the overrides or `allowed` must name it.
    """
    if source not in preset_names() and Path(source).is_dir() and Run(source).exists():
        raise UserError(f"{source} is a run. Say which of its steps to show, with --step N.")
    command = read_command(source, overrides, trains=False)
    check_code_is_named(source, command.values, [*allowed, *code_named_in(command.arguments)])
    recipe, initial_model = resolve_new_run(command)
    phases, number = recipe.phases, phase or 1
    if number > len(phases):
        raise UserError(f"There is no phase {number}: this run has {len(phases)}, counted from 1.")
    if len(phases) > 1 and not phase:
        logger.info("Showing phase 1 of %d. For another, give --phase.", len(phases))
    with tempfile.TemporaryDirectory() as cache:
        text = tokenizer, locations, _ = prepare_text(recipe, phases, initial_model, None, Path(cache))
        facts = Facts(initial_model=facts_of(initial_model) if initial_model else None)
        config = with_tokenizer(recipe, text, facts).phases[number - 1].config
        mixture = SourceCatalog(tokenizer, locations).mixture(config)
        batches = mixture.batches(range(min(count, config.batch.global_size)))
        drawn = islice(chain.from_iterable(zip(rows.components, rows.examples, strict=True) for rows in batches), count)
        return [mixture.components[kind]._asdict() | in_words(example, tokenizer, config) for kind, example in drawn]


def check_code_is_named(source: str, values: dict[str, Any], named: Sequence[str]) -> None:
    if unnamed := [code for code in code_named_in(values) if code not in named]:
        options = " ".join(f"--import {code}" for code in dict.fromkeys(unnamed))
        raise UserError(f"{source} names Python code of its own. To run that code, name it yourself: {options}.")


def as_lines(fields: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{key + ':':<11}{value}" for key, value in fields)


def in_words(example: Example, tokenizer: ModelTokenizer, config: Config) -> dict[str, str]:
    return (_pair_in_words if config.objective.is_contrastive else _text_in_words)(example, tokenizer)


def _pair_in_words(example: Example, tokenizer: ModelTokenizer) -> dict[str, str]:
    spellings, row = tokenizer.vocabulary.spellings, example.inputs
    texts = np.split(row.ids, np.flatnonzero(np.diff(row.document)) + 1)
    names = ["query", "document", *(f"negative {number}" for number in range(1, len(texts) - 1))]
    return {name: on_one_line(b"".join(spellings[i] for i in ids)) for name, ids in zip(names, texts, strict=True)}


def _text_in_words(example: Example, tokenizer: ModelTokenizer) -> dict[str, str]:
    vocabulary, characters = tokenizer.vocabulary, example.inputs.characters
    spellings = list(vocabulary.spellings)
    if (unknown := vocabulary.named.get("unk")) is not None:
        spellings[unknown] = spellings[unknown][:-1] + str(vocabulary.name_of(unknown)).encode()
    if characters is not None:
        special = {256: b"<S>", 257: b"</S>"}
        words = [
            b"".join(special.get(code, bytes([code]) if code < 256 else b"") for code in word)
            for word in characters.tolist()
        ]
        shown = {
            "input": b" ".join(words),
            "predicts": b" ".join(tokenizer.words[label].strip() for label in example.labels),
        }
    else:
        tokens = [spellings[token] for token in example.inputs.ids]
        labels = [spellings[label] for label in example.labels if label >= 0]
        sparse = example.decoder is None and len(example.targets) < len(tokens)
        if sparse:
            for target in example.targets:
                tokens[target] = "⟦".encode() + tokens[target] + "⟧".encode()
        if example.copies:  # A bar shows where the row goes to another place in its text.
            position = np.asarray(example.inputs.position)
            for jump in np.flatnonzero((np.diff(position) != 1) & (np.diff(example.inputs.document) == 0)):
                tokens[jump] += "‖".encode()
        shown = {"input": b"".join(tokens), "predicts": (b"|" if sparse else b"").join(labels)}
    notes = {"direction": "right to left"} if example.backward else {}
    notes |= {"pair": "unrelated" if example.pair_label else "consecutive"} if example.pair_label >= 0 else {}
    return {key: on_one_line(text) for key, text in shown.items()} | notes


def on_one_line(text: bytes) -> str:
    """With Python's escapes for line breaks and backslashes, but not for quotes."""
    return "".join(repr(character)[1:-1] for character in text.decode(errors="replace"))
