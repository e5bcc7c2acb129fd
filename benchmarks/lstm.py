"""ELMo's LSTM layer beside torch.nn.LSTM with a projection, forward and backward, in turns."""

import statistics
import time
import warnings

import torch

from benchmarks.common import keep_freed_memory, print_table
from maskwork.config import ModelSettings
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models import resolve_model
from maskwork.models.families.elmo import Lstm


def compare(width: int, cell: int, rows: int, steps: int = 20) -> dict[str, object]:
    store = ParamStore()
    theirs = torch.nn.LSTM(width, cell, proj_size=width, batch_first=True)
    ours = Lstm(store, resolve_model(ModelSettings(family="elmo", width=width, ffn=cell, vocab_size=1), 1))
    store.allocate(ours, torch.device("cpu"), torch.float32)
    for parameter in ours.parameters():
        parameter.data.normal_(0, 0.03)
    x = torch.randn(rows, steps, width, requires_grad=True)
    state = torch.zeros(rows, width + cell)
    lengths = torch.full((rows,), steps)
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(6):
        for taken, run in zip(times, (lambda: ours(x, state, lengths), lambda: theirs(x)), strict=True):
            started = time.perf_counter()
            run()[0].sum().backward()
            taken.append(time.perf_counter() - started)
    mine, peer = (statistics.median(taken[1:]) for taken in times)
    return {
        "Width": width,
        "Cell": cell,
        "Rows": rows,
        "Ours, s": f"{mine:.3f}",
        "torch, s": f"{peer:.3f}",
        "Speed-up": f"{peer / mine:.2f}x",
    }


if __name__ == "__main__":
    keep_freed_memory()
    warnings.simplefilter("ignore")
    print_table([compare(256, 1024, 32), compare(512, 4096, 32)])
