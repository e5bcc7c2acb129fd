"""The keys of DeepSpeed's configuration that `parallel.deepspeed` hands on. None of them changes what a step computes.

Any other key either has a setting of ours, or turns on a part of DeepSpeed that our engine does not drive.
"""

from collections.abc import Mapping
from typing import Any

from maskwork.errors import did_you_mean

_SWITCHES = (
    "zero_optimization.overlap_comm",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.reduce_scatter",
    "zero_optimization.allgather_partitions",
    "zero_optimization.use_multi_rank_bucket_allreduce",
    "zero_optimization.offload_optimizer.pin_memory",
    "zero_optimization.offload_param.pin_memory",
    "fp16.consecutive_hysteresis",
)
# Whole numbers, each with its least value.
_LEAST = {
    "zero_optimization.reduce_bucket_size": 1,
    "zero_optimization.allgather_bucket_size": 1,
    "zero_optimization.sub_group_size": 0,
    "zero_optimization.stage3_prefetch_bucket_size": 0,
    "zero_optimization.stage3_param_persistence_threshold": 0,
    "zero_optimization.stage3_max_live_parameters": 0,
    "zero_optimization.stage3_max_reuse_distance": 0,
    "fp16.initial_scale_power": 0,
    "fp16.loss_scale_window": 1,
    "fp16.hysteresis": 1,
    "fp16.min_loss_scale": 1,
}
OFFLOAD_WEIGHTS = "zero_optimization.offload_param.device"
TUNING_KEYS = (*_SWITCHES, *_LEAST, OFFLOAD_WEIGHTS)
SHORT_NAMES = {key.replace("stage3_", ""): key for key in TUNING_KEYS if "stage3_" in key}
"""DeepSpeed takes these keys with and without their prefix."""


def dotted_tuning(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The keys with dots, and their values as DeepSpeed wants them. Raises `ValueError` for a wrong one."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = SHORT_NAMES.get(f"{prefix}{name}", f"{prefix}{name}")
        flat |= dotted_tuning(value, f"{key}.") if isinstance(value, Mapping) else {key: tuning_value(key, value)}
    return flat


def tuning_value(key: str, value: Any) -> Any:
    if key in _LEAST:
        if type(value) not in (int, float) or not value >= _LEAST[key] or value % 1 != 0:
            raise ValueError(f"{key} must be a whole number of at least {_LEAST[key]}, not {value!r:.80}.")
        return int(value)  # JSON reads 5e8 as a float.
    if key not in TUNING_KEYS:
        raise ValueError(f"{key} is not one of the tuning keys. {did_you_mean(key, TUNING_KEYS)}")
    if key in _SWITCHES and not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r:.80}.")
    if key == OFFLOAD_WEIGHTS and value not in ("cpu", "none"):
        raise ValueError(f"{key} must be cpu or none, not {value!r:.80}: weights are saved and loaded from memory.")
    return value
