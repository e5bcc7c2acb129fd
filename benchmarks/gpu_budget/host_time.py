"""The host's time for a step: its Python, the taking of its batch, and 70 microseconds for each launch outside a graph.

The Python is timed on the presets' layers and micro-batches, with tiny tensors and kernels that do nothing. Autograd,
DeepSpeed and Triton's launch path are the real ones. Where graphs replace the passes, the passes' time is left out.
"""

import statistics
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_budget.one_rank import RANKS, first_of, train
from benchmarks.objectives import seconds_per_batch
from maskwork import ops
from maskwork.config import read_settings
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.engine.grad_buffer import BufferSync
from maskwork.objectives.estimates import expected_targets
from maskwork.ops import backends
from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK
from maskwork.training.trainer import Trainer
from tests.recipes import config_of, prepared

_STEPS, _WARM_UP = 16, 4
_ROWS = 2
_LAUNCH_MS = 0.07
_TINY = ("data.seq_len=16", "model.width=16", "model.heads=1", "model.ffn=16", f"batch.micro_size={_ROWS}")


def time_host(counted: dict[str, dict[str, Any]], corpus: Path) -> dict[str, dict[str, float]]:
    """Replaces Triton's driver in this process. `counted` is the result of `count`."""
    _launch_nothing()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The kernels leave their outputs unwritten.
    torch.backends.mkldnn.enabled = False  # Its set-up for each product would dwarf a tiny one.
    with first_of(RANKS, torch.device("cpu")) as world:
        times = {}
        for preset, figures in counted.items():
            data_ms, step_ms = _data_ms(preset, figures, corpus), _step_ms(preset, figures, corpus, world)
            host_ms = data_ms + step_ms + _LAUNCH_MS * figures["launches_by_the_host"]
            times[preset] = {"data_ms": round(data_ms, 1), "host_ms": round(host_ms, 1)}
        return times


def _data_ms(preset: str, figures: dict[str, Any], corpus: Path) -> float:
    """The CPU time that the rank's own process spends on a batch of its full size."""
    rows = figures["micro_size"] * figures["micro_batches"]
    values = read_settings(preset, [f"data.train={corpus}", f"batch.global_size={rows}", f"out={corpus}-unused"])
    _, in_the_rank, *_ = seconds_per_batch(prepared(values)[1].loaders, 1, rows, _STEPS, figures["micro_size"])
    return 1000 * in_the_rank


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
    times: list[float] = []
    forward_backward, in_passes = Engine.forward_backward, [0.0]

    def timed_passes(*given: Any) -> Any:
        started = time.thread_time()
        outputs = forward_backward(*given)
        in_passes[0] += time.thread_time() - started
        return outputs

    def has_enough(trainer: Trainer) -> bool:
        times.append(time.thread_time() - (in_passes[0] if figures["graphs"] else 0))
        return trainer.state.step == _STEPS

    with (
        mock.patch.object(ops, "select_backends", lambda *_: {"attention": "triton", "linear_cross_entropy": "triton"}),
        mock.patch.object(ops, "choose_attention"),
        mock.patch.object(Engine, "forward_backward", timed_passes),
        # The gradients are garbage, and the update must not be skipped for that.
        mock.patch.object(BufferSync, "_own_norm", lambda _: torch.tensor(2.0)),
    ):
        train(preset, settings, world, has_enough)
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
