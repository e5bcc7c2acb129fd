"""The speed table: our steps on packed documents, at a large and a small batch, beside compiled transformers.

Any ratio passes, once it is measured. Starting and compiling take far longer than the timed steps, so all processes do
that together first. Each is then timed while the others wait.
"""

import json
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

from benchmarks.gpu_check.checks import Check, CheckFailed, Figures
from benchmarks.gpu_check.history import read_history, require_sound, tokens_per_second
from benchmarks.gpu_check.parts.losses import kernel_run
from benchmarks.gpu_check.processes import Process
from benchmarks.gpu_check.runs import Runs
from benchmarks.gpu_check.sizes import Sizes, Timed

PEER_MICRO_TOKENS = 32_768
"""The peer's micro-batch, unless that does not fit."""
_SMALL_STEPS = 4
"""A small step is short and noisy, so this many times more of them are timed."""


class SpeedTable:
    """Its checks must run in their order, one at a time."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self._waiting = runs, ExitStack()
        self._ours: dict[Timed, Process] = {}
        self._peers: dict[Timed, Process] = {}
        self._rows: dict[Timed, Figures] = {}
        self._started = 0.0

    def checks(self) -> list[Check]:
        measures: dict[str, Callable[[], Figures]] = {"start": self._start}
        measures |= {timed.preset: partial(self._time, timed) for timed in self.runs.sizes.timed}
        measures |= {"table": self._print}
        return [Check(f"speed/{name}", measure, shares_gpu=False) for name, measure in measures.items()]

    def _start(self) -> Figures:
        """Bring every process to the point at which it needs the GPU for itself. Its own check reports a failure."""
        runs, sizes, hold = self.runs, self.runs.sizes, self._waiting.enter_context
        self._started = time.monotonic()
        for timed in sizes.timed:
            self._peers[timed] = hold(runs.launcher.start(*_peer_command(runs, timed, "compiled"), in_turn=True))
        for timed in sizes.timed:
            settings = large_then_small(sizes, timed)
            command = runs.command(f"{timed.preset}-speed", timed.preset, sizes.layout_backend, *settings)
            self._ours[timed] = hold(runs.launcher.start(f"{timed.preset}-speed", "maskwork", *command, in_turn=True))
        with ThreadPoolExecutor(runs.jobs) as pool:
            # The short runs fill Triton's cache. The part `losses` then judges them.
            work = [pool.submit(kernel_run, runs, timed.preset) for timed in sizes.timed]
            wait(work + [pool.submit(each.wait_until_ready) for each in (*self._peers.values(), *self._ours.values())])
        return {"seconds": time.monotonic() - self._started}

    def _time(self, timed: Timed) -> Figures:
        runs, sizes, folder = self.runs, self.runs.sizes, self.runs.folder(f"{timed.preset}-speed")
        large = sizes.warm_up_steps + sizes.timed_steps
        steps = large + sizes.warm_up_steps + _SMALL_STEPS * sizes.timed_steps
        with self._ours[timed].turn() as process:
            process.wait_until(lambda: len(read_history(folder)) >= steps)
            runs.require_fast_paths(folder.name, sizes.layout_backend)
        require_sound(history := read_history(folder)[:steps], steps)
        self._rows[timed] = row = {
            "tokens_per_second": tokens_per_second(history[:large], sizes.timed_steps),
            "small_tokens_per_second": tokens_per_second(history, _SMALL_STEPS * sizes.timed_steps),
        }
        with self._peers[timed].turn() as process:
            theirs = _sound(process.answer())
        row["our_speed_up"] = row["tokens_per_second"] / theirs["tokens_per_second"]
        row |= {f"peer_{key}": value for key, value in theirs.items()}
        return row

    def _print(self) -> Figures:
        self._waiting.close()
        lines = ["| Thousands of tokens a second | Rows x length | Ours | Compiled | Ratio | Small batch | Ours |"]
        lines.append("| --- " * 7 + "|")
        for timed, row in self._rows.items():
            ours, peer, small = (
                f"{row[key] / 1000:,.0f}" if key in row else "failed"
                for key in ("tokens_per_second", "peer_tokens_per_second", "small_tokens_per_second")
            )
            length, ratio = self.runs.settings(timed.preset).data.seq_len, row.get("our_speed_up", math.nan)
            cells = (timed.preset, f"{timed.rows} x {length:,}", ours, peer, f"{ratio:.2f}", timed.small_rows, small)
            lines.append(f"| {' | '.join(map(str, cells))} |")
        self.runs.folder("speed.md").write_text(table := "\n".join(lines) + "\n")
        print(f"\n{table}", flush=True)
        return {"seconds": time.monotonic() - self._started}


def large_then_small(sizes: Sizes, timed: Timed) -> list[str]:
    """One run times both batches, as two phases, which spares a start."""
    phase = {"after_step": sizes.warm_up_steps + sizes.timed_steps, "batch": {"global_size": timed.small_rows}}
    return [*timed.settings, f"phases={json.dumps([phase])}"]


def _peer_command(runs: Runs, timed: Timed, mode: str) -> tuple[object, ...]:
    sizes = runs.sizes
    largest = max(1, min(timed.rows, PEER_MICRO_TOKENS // runs.settings(timed.preset).data.seq_len))
    settings = (*runs.overrides(timed.preset), *timed.settings)
    name = f"{timed.preset}-{mode}"
    arguments = (mode, largest, sizes.warm_up_steps, sizes.peer_steps, timed.preset, *settings)
    return name, "benchmarks.gpu_check.time_peer", runs.launcher.answer_file(name), *arguments


def _sound(figures: Figures) -> Figures:
    if not all(map(math.isfinite, figures["losses"])):
        raise CheckFailed(f"The losses of transformers are not finite: {figures['losses']}")
    return figures


def _eager(runs: Runs, timed: Timed) -> Figures:
    with runs.launcher.start(*_peer_command(runs, timed, "eager")) as process:
        return _sound(process.answer())


def _large(runs: Runs, products: str) -> Figures:
    sizes, name = runs.sizes, f"large-{products}"
    steps, (preset, *settings) = sizes.warm_up_steps + sizes.timed_steps, sizes.large
    settings += ["train.precision=bf16", f"train.fp8={str(products == 'fp8').lower()}"]
    with runs.start(name, preset, sizes.layout_backend, *settings) as process:
        process.wait_until(lambda: len(read_history(runs.folder(name))) >= steps)
    require_sound(history := read_history(runs.folder(name))[:steps], steps)
    return {"tokens_per_second": tokens_per_second(history, sizes.timed_steps), "last_loss": history[-1]["loss"]}


def checks(runs: Runs) -> list[Check]:
    return SpeedTable(runs).checks()


def large_checks(runs: Runs) -> list[Check]:
    """A model whose products are most of its step, in bf16 and in FP8."""
    return [
        Check(f"large/{runs.sizes.large[0]}/{products}", partial(_large, runs, products), shares_gpu=False)
        for products in (("bf16", "fp8") if runs.has_fp8 else ("bf16",))
    ]


def eager_checks(runs: Runs) -> list[Check]:
    """The same peers without `torch.compile`."""
    return [Check(f"eager/{each.preset}", partial(_eager, runs, each), shares_gpu=False) for each in runs.sizes.timed]
