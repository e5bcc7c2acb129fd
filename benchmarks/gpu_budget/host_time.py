"""The host's time for a step: the presets' layers and micro-batches on tiny tensors, with kernels that do nothing.

Python, autograd, DeepSpeed and Triton's launch path are the real ones. torch's ops run on the processor, where one on a
tiny tensor costs about what a launch does. The driver's part of a Triton launch is left out.
"""

import statistics
import time
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_budget.one_rank import RANKS, first_of_eight, train
from maskwork import ops
from maskwork.config import read_settings
from maskwork.data_pipeline.loader.build import build_data_loaders
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.context import DistContext
from maskwork.objectives.estimates import expected_targets
from maskwork.ops import backends
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.optim.optimizer import Optimizer
from maskwork.training.host_batches import BatchPacker
from tests.recipes import config_of

_STEPS, _WARM_UP = 16, 4
_ROWS = 2
_TINY = ("data.seq_len=16", "model.width=16", "model.heads=1", "model.ffn=16", f"batch.micro_size={_ROWS}")


def time_host(counted: dict[str, dict[str, Any]], corpus: Path) -> dict[str, dict[str, float]]:
    """Replaces Triton's driver in this process. `counted` is the result of `count`."""
    _launch_nothing()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The kernels leave their outputs unwritten.
    torch.backends.mkldnn.enabled = False  # Its set-up for each product would dwarf a tiny one.
    with first_of_eight(torch.device("cpu")) as world:
        times = {}
        for preset, figures in counted.items():
            data_ms, step_ms = _data_ms(preset, figures, corpus), _step_ms(preset, figures, corpus, world)
            times[preset] = {"data_ms": round(data_ms, 1), "host_ms": round(data_ms + step_ms, 1)}
        return times


def _data_ms(preset: str, figures: dict[str, Any], corpus: Path) -> float:
    """What making and packing a step's rows costs the thread that does it. It holds Python's lock meanwhile.

    The batch is this rank's rows alone. The whole batch would cut the small corpus into lanes of a few rows, which
    would read a block at almost every step.
    """
    rows = range(figures["micro_size"] * figures["micro_batches"])
    values = read_settings(preset, [f"data.train={corpus}", f"batch.global_size={len(rows)}", "out=unused"])
    bundle = TokenizerBundle.load(corpus)
    loaders = build_data_loaders(config_of(values), bundle, [str(corpus)])
    packer = BatchPacker(rows, figures["micro_size"], len(loaders.train.components), torch.device("cpu"))
    times = []
    for batch in islice(loaders.train.batches(rows), _STEPS):
        packer.pack(batch)
        times.append(time.thread_time())
    return _median_ms(times)


def _median_ms(times: list[float]) -> float:
    """Between one of these moments and the next, once all is warm."""
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times[_WARM_UP:]))


def _step_ms(preset: str, figures: dict[str, Any], corpus: Path, world: DistContext) -> float:
    from maskwork.ops.triton import Backend

    settings = [*_TINY, f"data.train={corpus}", f"batch.global_size={RANKS * _ROWS * figures['micro_batches']}"]
    if "kv_heads" in read_settings(preset)["model"]:
        settings.append("model.kv_heads=1")
    config = config_of(read_settings(preset, [*settings, "out=unused"]))
    logits = _ROWS * expected_targets(config) * config.model.vocab_size
    chunks = figures["loss_chunks"]
    with mock.patch.dict(LOGITS_PER_CHUNK, cuda=2 * logits if chunks == 1 else logits // chunks + 1):
        backends._selected["cpu"] = backends._offered(Backend(torch.device("cuda")))
    sum_over_ranks = Optimizer._sum_over_ranks
    times: list[float] = []
    with (
        mock.patch.object(ops, "select_backends", lambda *_: {"attention": "triton", "linear_cross_entropy": "triton"}),
        mock.patch.object(ops, "choose_attention"),
        # The gradients are garbage, and the update must not be skipped for that.
        mock.patch.object(Optimizer, "_sum_over_ranks", lambda *given: [4.0] * len(sum_over_ranks(*given))),
    ):
        train(preset, settings, world, _STEPS, lambda trainer: times.append(time.thread_time()))
    return _median_ms(times)


def _launch_nothing() -> None:
    """Triton binds and specialises each launch's arguments as usual, and finds a binary that returns at once."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    def nothing(*_: object) -> None:
        pass

    def compile_nothing(kernel: Any, key: object, signature: object, device: int, *_: object) -> object:
        binaries = kernel.device_caches[device][0]
        binaries[key] = SimpleNamespace(run=nothing, launch_metadata=nothing, function=None, packed_metadata=None)
        return binaries[key]

    hopper = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: hopper)
    triton.runtime.driver.set_active(driver)
    JITFunction._do_compile = compile_nothing
