"""Scoring the minimal pairs of `data.pairs` as a run trains."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from maskwork.checkpoint.saved_model import direction
from maskwork.collation import collate
from maskwork.config import Config
from maskwork.config.phases import in_force, phases_of
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.inference.pairs import MinimalPair, PairRows
from maskwork.inference.sentence_rows import sentence_rows
from maskwork.models import ForwardContext

_MICRO_BATCHES_AT_ONCE = 32


def pair_rows(pairs: Sequence[MinimalPair], config: Config, step: int, bundle: TokenizerBundle) -> PairRows:
    """The rows by which `evaluate pairs` would score the run's checkpoint of this step."""
    phase = in_force(phases_of(config), max(1, step)).config
    return PairRows(pairs, sentence_rows(phase.model.changed(**direction(config, step)), bundle, phase))


def pairs_accuracy(rows: PairRows, engine: Engine, world: DistContext) -> float:
    """All ranks call it together. The rows go through the engine, as held-out batches do, so any layout serves."""
    mesh, config = engine.mesh, engine.config
    size = max(1, engine.micro_size * config.data.seq_len // rows.longest)  # As many tokens as in training.
    # Under ZeRO-3 all replicas must run equally many micro-batches, so the first rows are repeated to even them out.
    numbers = np.arange(mesh.dp_rank, math.ceil(len(rows) / mesh.dp_size) * mesh.dp_size, mesh.dp_size)
    losses = np.zeros(len(rows) + mesh.dp_size)
    for start in range(0, len(numbers), size * _MICRO_BATCHES_AT_ONCE):
        chunk = numbers[start : start + size * _MICRO_BATCHES_AT_ONCE]
        examples = [rows.example(number % len(rows)) for number in chunk]
        batches = (collate(examples[first : first + size], 0, world.device) for first in range(0, len(chunk), size))
        outputs = engine.forward([ForwardContext(batch, engine.tp) for batch in batches])
        if outputs and mesh.tp_rank == 0:
            losses[chunk] = torch.cat([output.terms["target"].sum(1) for output in outputs]).cpu().numpy()
    accuracy: float = rows.scores(world.sum({"losses": losses})["losses"][: len(rows)])["accuracy"]
    return accuracy
