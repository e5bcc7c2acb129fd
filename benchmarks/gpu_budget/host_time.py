"""The host's time for a step: the presets' layers and micro-batches on tiny tensors, with kernels that do nothing.

Python, autograd, DeepSpeed and Triton's launch path are the real ones. torch's ops run on the processor, where one on a
tiny tensor costs about what a launch does. The driver's part of a Triton launch is left out.
"""

import statistics
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_budget.one_rank import RANKS, first_of_eight, train
from maskwork import ops
from maskwork.config import read_settings
from maskwork.distributed.context import DistContext
from maskwork.objectives.estimates import expected_targets
from maskwork.ops import backends
from maskwork.ops.vocab_parallel_cross_entropy import LOGITS_PER_CHUNK
from maskwork.training.optim.optimizer import Optimizer
from maskwork.training.resolve import resolve_settings, with_expected_vocabulary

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
        return {
            preset: {"host_ms": round(_step_ms(preset, figures, corpus, world) + figures["data_ms"], 1)}
            for preset, figures in counted.items()
        }


def _step_ms(preset: str, figures: dict[str, Any], corpus: Path, world: DistContext) -> float:
    from maskwork.ops.triton import Backend

    settings = [*_TINY, f"data.train={corpus}", f"batch.global_size={RANKS * _ROWS * figures['micro_batches']}"]
    config = with_expected_vocabulary(resolve_settings(read_settings(preset, [*settings, "out=unused"]))[0])
    logits = _ROWS * expected_targets(config) * config.model.vocab_size
    chunks = figures["loss_chunks"]
    with mock.patch.dict(LOGITS_PER_CHUNK, cuda=2 * logits if chunks == 1 else logits // chunks + 1):
        backends._selected["cpu"] = backends._offered(Backend(torch.device("cuda")))
    sum_over_ranks = Optimizer._sum_over_ranks
    times: list[float] = []
    with (
        mock.patch.object(ops, "select_backends", lambda *_, **__: {}),
        mock.patch.object(ops, "choose_attention"),
        # The gradients are garbage, and the update must not be skipped for that.
        mock.patch.object(Optimizer, "_sum_over_ranks", lambda *given: [4.0] * len(sum_over_ranks(*given))),
    ):
        train(preset, settings, world, _STEPS, lambda trainer: times.append(time.thread_time()))
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times[_WARM_UP:]))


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
