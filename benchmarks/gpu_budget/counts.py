"""Launches, waits, products and memory: the presets as they stand, on the simulated device without arithmetic."""

import copy
import gc
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_budget.one_rank import RANKS, first_of_eight, train
from maskwork import ops
from maskwork.config import read_settings
from maskwork.config.data import DataConfig
from maskwork.distributed.context import DistContext
from maskwork.ops import backends
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.planning.layout import workload
from maskwork.planning.memory_model import RankEstimate, StageSize
from maskwork.training.trainer import Trainer
from tests.simulated_cuda import SimulatedGpu, memory, report

_FLOPS_AT_45_PERCENT = 0.45 * 989e12


def count(presets: Sequence[str], corpus: Path) -> dict[str, dict[str, Any]]:
    """Installs the simulated device in this process."""
    optimizer_step = "maskwork.engine.engine.Engine.optimizer_step"
    SimulatedGpu(triton=True, dry=True, sections={"optimizer": optimizer_step}).install()
    with (
        first_of_eight(torch.device("cuda", 0)) as world,
        # Made-up values would fail the self-check, and there is no time to choose kernels by: the default ones run.
        mock.patch.object(backends, "find_problems", lambda *_: {}),
        mock.patch.object(backends, "find_problem", lambda *_: None),
        mock.patch.object(ops, "choose_attention"),
    ):
        results = {preset: _count_second_step(preset, corpus, world) for preset in presets}
    if report.faults:
        raise RuntimeError(f"The simulated device found faults: {list(report.faults)}")
    return results


def _count_second_step(preset: str, corpus: Path, world: DistContext) -> dict[str, Any]:
    """All that the loop does from the start of the second step to that of the third."""
    totals, figures = [], {}
    gc.collect()  # Or the last preset's tensors would be freed during this one's steps, and hide part of its peak.
    held_before = memory.usage.now

    def before_step(trainer: Trainer) -> None:
        totals.append(copy.deepcopy(report.total))
        if trainer.state.step == 1:
            memory.usage.peak = memory.usage.now
        if trainer.state.step == 2:
            figures.update(_describe(trainer), peak_mib=(memory.usage.peak - held_before) >> 20)

    # The tokenizer is small, so the model gets the preset's vocabulary by name.
    vocab_size = read_settings(preset)["data"].get("vocab_size", DataConfig.model_fields["vocab_size"].default)
    train(preset, [f"data.train={corpus}", f"model.vocab_size={vocab_size}"], world, 2, before_step)
    step = {name: counter - getattr(totals[1], name) for name, counter in vars(totals[2]).items()}
    optimizer = report.sections["optimizer"][-1].launches
    others = step["launches"] - optimizer
    return {
        "launches_per_micro_batch": math.ceil(others.total() / figures["micro_batches"]),
        "optimizer_launches": optimizer.total(),
        "syncs_per_step": step["host_waits"].total(),
        "misaligned_products": step["large_misaligned"].total(),
        **figures,
        "launches_per_step": dict(step["launches"].most_common()),
        "collectives_per_step": dict(step["collectives"]),
    }


def _describe(trainer: Trainer) -> dict[str, Any]:
    config, model, micro_size = trainer.config, trainer.engine.model, trainer.engine.micro_size
    work, rows = workload(config), len(trainer.rows)
    flops = 3 * rows * sum(layer.cost(work).flops for layer in model.layers)
    estimate = RankEstimate(config, StageSize.of(model, work), 0, RANKS, micro_size, work)
    return {
        "device_ms": round(1000 * flops / _FLOPS_AT_45_PERCENT, 1),
        "layers": config.model.block_count,
        "micro_size": micro_size,
        "micro_batches": rows // micro_size,
        "loss_chunks": math.ceil(micro_size * work.targets * config.model.vocab_size / LOGITS_PER_CHUNK["cuda"]),
        "planned_mib": sum(estimate.memory().values()) >> 20,
    }
