"""`evaluate lm`: a saved model's loss on a text, and its bits per byte."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from maskwork import ops
from maskwork.config import Config, ObjectiveConfig, named_family, read_settings
from maskwork.config.loading import Command, Override
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture
from maskwork.data_pipeline.loader.scoring import ScoredSource
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.split import split_of, whole_text
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.inference.loading import job_runner
from maskwork.models.op_shapes import op_shapes
from maskwork.objectives import Objective, ObjectiveContext, build_objectives
from maskwork.objectives.estimates import expected_row
from maskwork.planning.facts import Facts
from maskwork.planning.resolve import resolve, with_vocab_size
from maskwork.rows import Vocabulary, row_format
from maskwork.runs.models import open_model
from maskwork.steps import Step
from maskwork.steps.reporting import SummedLosses
from maskwork.training.facts import facts_of
from maskwork.training.step_runner import StepRunner

logger = logging.getLogger(__name__)

_LANES, _TOKENS_AT_ONCE = 32, 16384
_DRAWS_FOR_A_BOUND = 8
_MOST_UNKNOWN = 0.01
"""An unknown token is easy to predict, and hides its text. With a larger share of them, bits per byte mean nothing."""


class BitsPerByte:
    """A likelihood that compares between tokenizers. It counts the UTF-8 bytes of the text that is scored."""

    def __init__(self, objective: Objective, vocabulary: Vocabulary) -> None:
        self.objective, self.bytes = objective, 0
        self.tokens = self.unknown_tokens = 0
        # GPT-2 gives that role to its end token, which hides no text.
        self.unknown = unknown if (unknown := vocabulary.named.get("unk")) != vocabulary.named.get("eos") else None
        self.sizes = np.array([len(text) for text in vocabulary.spellings])

    def counting(self, batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
        for batch in batches:
            scored = (example for example in batch.examples if (example.labels >= 0).any())
            for ids in map(self.objective.scored_text, scored):
                self.bytes += int(self.sizes[ids].sum())
                self.tokens += len(ids)
                self.unknown_tokens += int((ids == self.unknown).sum())
            yield batch

    def of(self, losses: SummedLosses, size: int | None) -> float:
        """From the losses of the batches that were counted. The ends of documents are no text, and cost nothing.

        `size` is the true number of bytes, if it is known. Some tokenizers add, drop or change characters.
        """
        nats = losses.sums["target" if self.objective.likelihood == "bound" else "hidden"].sum()
        return float(nats) / math.log(2) / max(1, size or self.bytes)


def evaluate_lm(
    model: str,
    data: str,
    overrides: Sequence[Override],
    world: DistContext,
    limit: int | None = None,
    draws: int | None = None,
) -> dict[str, Any]:
    """On all of a raw text, or on the held-out text of a prepared folder. The result names what was scored.

    The text is scored `draws` times, each time with other masks.
    """
    if world.size > 1:
        raise UserError("`evaluate lm` runs on one rank. Under `train`, validation uses them all.")
    values = read_settings({}, overrides)
    saved = open_model(model, family=named_family(values))
    if saved.training.embeds:
        raise UserError(f"{model} is an embedder, and no language model. Score it with `evaluate retrieval`.")
    if saved.config.head == "detect":
        raise UserError(
            f"{model} predicts no tokens. To score its run's generator, export that with --network generator."
        )
    if own := saved.training.objective:
        values["objective"] = _objective(own, values.get("objective") or {}, model)
    # A score is compared to the third digit, so it takes no 16-bit type unasked.
    defaults = {"data.train": data, "data.seq_len": saved.row_length, "train.precision": "fp32"}
    recipe = resolve(Command.of(values), Facts(initial_model=facts_of(saved)), defaults)
    config = with_vocab_size(recipe, saved.config.vocab_size).first
    with tempfile.TemporaryDirectory() as scratch:
        if (config.model.max_positions or 0) > (saved.config.max_positions or 0):
            raise UserError(f"{model} has {saved.config.max_positions} positions, and only training adds more.")
        if config.model.has_pair_head and not saved.config.has_pair_head:
            logger.warning("%s has no next-sentence head, so that part of the objective's loss is left out.", model)
        with_memory = replace(saved, config=saved.config.changed(**config.model.model_dump(include={"memory"})))
        runner = job_runner(with_memory, world, config.train, "lm")
        predicts_words, is_raw = row_format(config.model).predicts_words, not is_prepared(data)
        tokenizer, (location,) = prepare_sources(config, Path(scratch), saved.tokenizer, predicts_words, trains=False)
        choices = build_objectives(
            ObjectiveContext(config.data.seq_len, tokenizer.vocabulary, config.model), config.objective
        )
        corpus, objective = Corpus(location, config.data.storage), choices[0].objective
        if corpus.manifest.pairs:
            raise UserError(f"{data} holds pairs, and `evaluate lm` scores plain text.")
        passages = whole_text(corpus) if is_raw else split_of(corpus, saved.training.held_out_by_position).held_out
        if not passages.tokens:
            raise UserError(f"{data} holds out no text, as it has too few distinct documents. Give --data raw text.")
        remembers = bool(runner.model.memory_shapes)
        rows = range(_lanes(config, objective, remembers))
        source = ScoredSource(data, corpus, passages, choices, len(rows))
        likelihood = objective.likelihood if len(choices) == 1 else None
        draws = draws or (_DRAWS_FOR_A_BOUND if likelihood == "bound" else 1)
        mixtures = [Mixture([source], [1], config.seed + draw) for draw in range(draws)]
        row = expected_row(config)
        if row.has_private_tokens:  # Those take kernels that no other use of a saved model does.
            shapes = replace(op_shapes(config.model, row.length), private=True)
            ops.select_backends(world.device, runner.engine.dtype, config.train.backend, shapes)
        micro_size = max(1, runner.tokens // row.length)
        passes = StepRunner(Step(runner.model), runner.engine, world, rows, micro_size, mixtures[0].components)
        batches: Iterable[LocalBatch] = chain.from_iterable(
            _to_the_end(mixture, rows, limit, remembers) for mixture in mixtures
        )
        bits = BitsPerByte(objective, tokenizer.vocabulary)
        batches = bits.counting(batches) if likelihood else batches
        losses = passes.validate(batches)
    if losses is None:
        raise UserError(f"{data} has too little text for the objective {config.objective.name} to predict any.")
    size = (corpus.manifest.text_bytes or 0) * draws if is_raw and not limit else None
    if math.isnan(losses.loss):
        runner.refuse_nan()
    if (share := bits.unknown_tokens / max(1, bits.tokens)) > _MOST_UNKNOWN:
        logger.warning(f"There are no bits per byte, since {share:.1%} of the text's tokens are unknown ones.")
        likelihood = None
    return {
        "objective": config.objective.name,
        "objective_settings": config.objective.model_extra or {},
        "seq_len": config.data.seq_len,
        "loss": losses.loss,
        "text_loss": losses.text_loss,
        "examples": losses.count("rows") // draws,
        "targets": losses.count("targets") // draws,
        **({"draws": draws} if draws > 1 else {}),
        **({"bits_per_byte": bits.of(losses, size), "likelihood": likelihood} if likelihood else {}),
    }


def _lanes(config: Config, objective: Objective, remembers: bool) -> int:
    """A model with a memory reads the text from end to end, once in each of its directions."""
    if remembers:
        return 2 if objective.reads_backward(1) else 1
    return max(1, min(_LANES, _TOKENS_AT_ONCE // config.data.seq_len))


def _to_the_end(mixture: Mixture, rows: range, limit: int | None, remembers: bool) -> Iterator[LocalBatch]:
    """The batches until the text ends, or until `limit` rows have had targets. A memory needs its rows in place."""
    for batch in mixture.batches(rows):
        if scored := [row for row, example in enumerate(batch.examples) if (example.labels >= 0).any()][:limit]:
            kept = range(scored[-1] + 1) if remembers else scored
            examples, components = [batch.examples[row] for row in kept], [batch.components[row] for row in kept]
            yield replace(batch, examples=examples, components=components)
        limit = limit and limit - len(scored)
        if limit == 0 or not any(mixture.unread(rows, batch.cursors)):
            return


def _objective(own: ObjectiveConfig, given: object, model: str) -> object:
    """The objective that the model was trained with, under the user's settings, unless the user names another."""
    if not isinstance(given, dict) or given.get("name") not in (None, own.name):
        return given
    inherited = {key: value for key, value in own.model_dump(mode="json").items() if not given.get(key)}
    _refuse_import_paths(inherited, model)
    return inherited | given | {"name": own.name}


def _refuse_import_paths(objective: dict[str, Any], model: str) -> None:
    """A stored file never decides what code is imported."""
    if ":" in (name := str(objective.get("name"))):
        raise UserError(
            f"{model} was trained with the objective {name}. To run that code, name it yourself: objective.name={name}."
        )
    for part in objective.get("parts", ()):
        _refuse_import_paths(part, model)
