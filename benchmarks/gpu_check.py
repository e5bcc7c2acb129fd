"""On a GPU: every kernel against the reference, then base-size steps in bf16 beside transformers.

The first half needs only torch and Triton. `--rehearse` runs the same code on tiny sizes on the CPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.triton import Backend

PRESETS = ("xlnet-base", "t5-base", "bert-base", "gpt-small")
SECONDS = 570
WARM_UP, STEPS = 3, 8


def check_kernels(device: torch.device) -> int:
    """Returns the number of failures."""
    from benchmarks.compile_kernels import calls

    backend = Backend(device)
    failures = 0
    on_gpu = device.type == "cuda"
    for dtype, sizes in ((torch.bfloat16, [64, 128]), (torch.float16, [64]), (torch.float32, [32]))[
        0 if on_gpu else 2 :
    ]:
        cases = Cases(device, dtype)
        long = (
            [cases.attention(2, 597, 896, 4, 64, terms=terms) for terms in ("none", "offset", "segments")]
            if dtype == torch.bfloat16
            else []
        )
        for case in [*calls(cases, sizes), *long][:: 1 if on_gpu else 7]:
            problem = disagreement(getattr(backend, case.op), case)
            failures += bool(problem)
            print(f"{case.op:<22}{dtype!s:<16}{problem or 'ok'}", flush=True)
    return failures


def time_one(who: str, preset: str, *overrides: str) -> None:
    """Prints tokens a second, model FLOPs utilisation and peak GiB."""
    from benchmarks.common import step_seconds
    from benchmarks.peer import peer_step
    from maskwork import train
    from maskwork.config import read_settings
    from maskwork.distributed.devices import choose_device
    from maskwork.models import build_model
    from maskwork.monitoring.hardware import peak_flops
    from maskwork.training.layout import workload
    from maskwork.training.resolve import resolve_settings, with_expected_vocabulary

    config = with_expected_vocabulary(resolve_settings(read_settings(preset, overrides))[0])
    device = choose_device()
    if who == "ours":
        seconds = step_seconds(train(preset, *overrides).out, WARM_UP)
    else:
        step = peer_step(config, device.type, compiled=who == "compiled")
        times = []
        for _ in range(WARM_UP + STEPS):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
        seconds = statistics.median(times[WARM_UP:])
    rows, work = config.batch.global_size, workload(config)
    flops = 3 * rows * sum(layer.cost(work).flops for layer in build_model(config.model).layers)
    memory = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    print(
        f"{rows * work.length / seconds:,.0f} tokens/s, "
        f"{flops / seconds / peak_flops(device, torch.bfloat16):.0%} of peak, {memory / 2**30:.1f} GiB"
    )


def compare_steps(deadline: float, rehearse: bool) -> int:
    """Compiling the peer takes minutes, so those runs come last, as far as the time allows."""
    from benchmarks.common import long_document

    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        rows = 2 if rehearse else 16
        data = long_document(Path(scratch), 300_000 if rehearse else 4_000_000)
        common = [
            f"data.train={data}",
            "model.vocab_size=32000",
            f"batch.global_size={rows}",
            f"batch.micro_size={rows}",
            f"train.steps={WARM_UP + STEPS}",
            "train.valid_every=0",
            "train.precision=bf16",
            "monitoring.port=0",
        ]
        runs = [(who, preset) for preset in PRESETS for who in ("ours", "eager")] + [
            ("compiled", preset) for preset in ("t5-base", "xlnet-base", "bert-base", "gpt-small")
        ]
        for who, preset in [("ours", "xlnet-tiny"), ("eager", "xlnet-tiny")] if rehearse else runs:
            command = [
                sys.executable,
                "-m",
                "benchmarks.gpu_check",
                "--one",
                who,
                preset,
                *common,
                f"out={scratch}/{preset}",
                *["objective.next_sentence=false"] * (preset == "bert-base"),
            ]
            try:
                ended = subprocess.run(
                    command, capture_output=True, text=True, timeout=max(0.01, deadline - time.monotonic())
                )
                failures += who == "ours" and (ended.returncode != 0 or "SELF-CHECK FAILED" in ended.stderr)
                result = ended.stdout.strip() if ended.returncode == 0 else f"FAILED\n{ended.stderr[-2000:]}"
            except subprocess.TimeoutExpired:
                result = "not measured: out of time"
            print(f"{preset:<12}{who:<10}{result}", flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels-only", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="needs TRITON_INTERPRET=1")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    deadline = time.monotonic() + SECONDS
    if options.one:
        return time_one(*options.one)
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("There is no GPU here.")
    failures = check_kernels(torch.device("cpu" if options.rehearse else "cuda"))
    failures += 0 if options.kernels_only else compare_steps(deadline, options.rehearse)
    sys.exit(f"{failures} checks failed." if failures else 0)


if __name__ == "__main__":
    main()
