"""Launches, waits, products and memory: the presets as they stand, on the simulated device without arithmetic."""

import copy
import gc
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_budget.one_rank import RANKS, first_of, train
from benchmarks.gpu_budget.recorder import Event, Recorder, RowsMade
from maskwork import ops
from maskwork.config import read_settings
from maskwork.config.data import DataConfig
from maskwork.distributed.context import DistContext
from maskwork.engine import graph
from maskwork.ops import backends, fp8
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.optim import muon
from maskwork.planning.estimates.memory_model import Replica
from maskwork.planning.layout import unallocated_step, workload
from maskwork.training.trainer import Trainer
from tests.simulated_cuda import SimulatedGpu, memory, report

_FLOPS_AT_45_PERCENT = 0.45 * 989e12


@dataclass(frozen=True)
class CountedStep:
    """All that the loop does from the start of one step to that of the next."""

    counts: dict[str, Counter[str]]
    """The fields of `report.Counts`."""
    events: list[Event]
    tokens: int
    figures: dict[str, Any]


def install_device() -> None:
    """In this process, for good."""
    optimizer_step = "maskwork.engine.engine.Engine.optimizer_step"
    SimulatedGpu(triton=True, dry=True, sections={"optimizer": optimizer_step}).install()


@contextmanager
def counting(ranks: int) -> Iterator[DistContext]:
    """The first of so many ranks. Made-up values would fail every comparison, so the default paths are trusted."""
    with (
        first_of(ranks, torch.device("cuda", 0)) as world,
        mock.patch.object(backends, "find_problems", lambda *_: {}),
        mock.patch.object(backends, "find_problem", lambda *_: None),
        mock.patch.object(ops, "choose_attention"),
        mock.patch.object(graph.GraphedPasses, "_compare", lambda _, captured, ctx: setattr(captured, "trusted", True)),
        mock.patch.object(fp8, "failure", lambda *_: None),
        mock.patch.object(muon, "tf32_problem", lambda _: None),
    ):
        yield world
    if report.faults:
        raise RuntimeError(f"The simulated device found faults: {list(report.faults)}")


def count(presets: Sequence[str], corpus: Path) -> dict[str, dict[str, Any]]:
    """Each preset's figures as the first of eight ranks. Installs the simulated device in this process."""
    install_device()
    with counting(RANKS) as world:
        return {preset: _figures(count_step(preset, [], corpus, world)) for preset in presets}


def count_step(preset: str, settings: Sequence[str], corpus: Path, world: DistContext) -> CountedStep:
    """The first step after the run's first in which no graph is captured."""
    recorder, steps, before = Recorder(), [], {}
    gc.collect()  # Or the last preset's tensors would be freed during this one's steps, and hide part of its peak.
    held = memory.usage.now

    capture = graph.GraphedPasses._capture

    def noting_a_capture(*given: Any) -> Any:
        before["captured"] = True
        return capture(*given)

    def has_enough(trainer: Trainer) -> bool:
        state, config = trainer.state, trainer.config
        if trainer.engine.fallbacks:
            raise RuntimeError(f"{preset} has given up a fast path: {trainer.engine.fallbacks}")
        if state.step > 1 and not before["captured"]:
            counts = {name: counter - getattr(before["total"], name) for name, counter in vars(report.total).items()}
            tokens = len(trainer.rows) * config.data.seq_len
            rows = [] if config.data.workers else [RowsMade(tokens)]
            figures = _describe(trainer) | {"peak_mib": (memory.usage.peak - held) >> 20}
            steps.append(CountedStep(counts, [*rows, *recorder.events], tokens, figures))
        before["total"] = copy.deepcopy(report.total)
        recorder.events.clear()
        before["captured"] = False
        if state.step == 0:  # The peak is that of the steps, and of the graphs' capture.
            memory.usage.peak = memory.usage.now
        return bool(steps)

    # The tokenizer is small, so the model gets the preset's vocabulary by name.
    vocab_size = read_settings(preset)["data"].get("vocab_size", DataConfig.model_fields["vocab_size"].default)
    with recorder.recording(), mock.patch.object(graph.GraphedPasses, "_capture", noting_a_capture):
        train(preset, [f"data.train={corpus}", f"model.vocab_size={vocab_size}", *settings], world, has_enough)
    return steps[0]


def _figures(step: CountedStep) -> dict[str, Any]:
    counts, optimizer = step.counts, report.sections["optimizer"][-1].launches
    kernels = counts["launches"] + counts["replayed"]
    del kernels["graph"]
    return {
        "launches_per_micro_batch": math.ceil((kernels - optimizer).total() / step.figures["micro_batches"]),
        "optimizer_launches": optimizer.total(),
        "launches_by_the_host": counts["launches"].total() + counts["collectives"].total(),
        "syncs_per_step": counts["host_waits"].total(),
        "misaligned_products": counts["large_misaligned"].total(),
        **step.figures,
        "launches_per_step": dict(kernels.most_common()),
        "collectives_per_step": dict(counts["collectives"]),
    }


def _describe(trainer: Trainer) -> dict[str, Any]:
    config, model, micro_size = trainer.config, trainer.engine.model, trainer.plan.micro_size
    work, rows = workload(config), len(trainer.rows)
    flops = 3 * rows * sum(layer.cost(work).flops for layer in model.layers)
    estimate = Replica.of(config, unallocated_step(config), trainer.run.stages).ranks(trainer.world.size, micro_size)[0]
    return {
        "device_ms": round(1000 * flops / _FLOPS_AT_45_PERCENT, 1),
        "layers": config.model.block_count,
        "graphs": trainer.plan.graphs,
        "micro_size": micro_size,
        "micro_batches": rows // micro_size,
        "loss_chunks": math.ceil(micro_size * work.targets * config.model.vocab_size / LOGITS_PER_CHUNK["cuda"]),
        "planned_mib": sum(estimate.memory().values()) >> 20,
    }
