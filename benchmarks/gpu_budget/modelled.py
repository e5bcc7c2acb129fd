"""Each preset's tokens a second on one H100: a measured figure, times the gain that the model of time gives since."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_budget.counts import count_step, counting, install_device
from benchmarks.gpu_budget.time_model import Instructions, step_time


class Measurement(NamedTuple):
    """A step of commit a6bc3cc on an H100, in bf16."""

    settings: str
    measured_ms: float
    modelled_ms: float
    """What `step_time` gives for that commit."""


MEASUREMENTS = {
    "xlnet-base": Measurement("batch.global_size=128", 248.4, 236.0),
    "t5-base": Measurement("batch.global_size=256", 336.2, 327.5),
    "bert-base": Measurement("batch.global_size=256", 200.9, 209.8),
    "modernbert-base": Measurement("batch.global_size=128 model.dropout=0", 319.0, 320.6),
    "smollm2-135m": Measurement("batch.global_size=64", 399.3, 379.2),
    "gpt-small": Measurement("batch.global_size=64 model.dropout=0 model.vocab_size=50304", 140.8, 133.1),
    "llama-1b": Measurement("batch.global_size=16 data.seq_len=4096", 936.1, 934.5),
}
_ALSO_IN_FP8 = ("llama-1b",)


def count_attention_instructions() -> Instructions:
    """Compiles the kernels, so it needs a process without the simulated device."""
    from benchmarks.attention_instructions import SCHEMES, count_instructions

    return {
        (scheme, count.phase, count.kernel): (count.full + count.outside, count.masked + count.outside)
        for scheme in SCHEMES
        for count in count_instructions(scheme)
    }


def model_speeds(presets: Sequence[str], corpus: Path, instructions: Instructions) -> dict[str, dict[str, Any]]:
    """Of those presets that have been measured. Installs the simulated device in this process."""

    def figures(preset: str, suffix: str = "", *more: str) -> dict[str, Any]:
        then = MEASUREMENTS[preset]
        step = count_step(preset, [*then.settings.split(), *more], corpus, world)
        seconds, by_kind = step_time(step.events, instructions)
        gain, parts = then.modelled_ms / 1000 / seconds, {"step": seconds, **by_kind}
        return {
            f"modelled_tokens_per_second{suffix}": round(gain * step.tokens / then.measured_ms * 1000),
            f"modelled_ms{suffix}": {kind: round(1000 * each, 1) for kind, each in parts.items()},
        }

    install_device()
    with counting(1) as world:
        return {
            preset: figures(preset) | (figures(preset, "_fp8", "train.fp8=true") if preset in _ALSO_IN_FP8 else {})
            for preset in presets
            if preset in MEASUREMENTS
        }
