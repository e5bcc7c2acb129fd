"""Our settings in DeepSpeed's terms."""

from typing import Any

from maskwork.config import Config, dotted, set_defaults
from maskwork.config.deepspeed_tuning import OFFLOAD_WEIGHTS
from maskwork.model_parallel.mesh import Mesh
from maskwork.planning.gradient_path import BUCKET, accumulates_in_fp32, gradient_path, needs_buckets


def uses_grad_buffer(config: Config) -> bool:  # OLD
    return gradient_path(config) == "buffer"  # OLD


def deepspeed_config(config: Config, micro_size: int, mesh: Mesh, device_type: str) -> dict[str, Any]:
    parallel, precision = config.parallel, config.train.precision
    on_gpu, buckets = device_type == "cuda", needs_buckets(config, mesh.gradients.size)
    zero: dict[str, Any] = {
        "stage": parallel.zero,
        "contiguous_gradients": buckets,
        # Slices of one buffer cost no memory, and small ones can leave sooner.
        "reduce_bucket_size": BUCKET[device_type] // (4 if gradient_path(config) == "buffer" else 1),
        "allgather_bucket_size": BUCKET[device_type],
        "reduce_scatter": True,
        "overlap_comm": buckets and not parallel.reduces_after_backward,
    }
    if parallel.zero == 3:
        zero |= {
            "stage3_prefetch_bucket_size": BUCKET[device_type],
            "stage3_max_reuse_distance": 0,
            # Each parameter straight into its place. A joint gather is taken apart by a slice for each replica.
            "stage3_allgather_sequential": True,
            "stage3_param_persistence_threshold": 0,
            "sub_group_size": 2 * BUCKET[device_type],
        }
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    ours = {
        "train_micro_batch_size_per_gpu": micro_size,
        "gradient_accumulation_steps": config.batch.global_size // (mesh.rows.size * micro_size),
        "gradient_clipping": config.optimizer.clip,  # Left out, it would be 1.
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": precision == "fp16", "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"} if accumulates_in_fp32(config) else {},
        "communication_data_type": "fp32" if parallel.reduce_in_fp32 else precision,
        "timers": {"throughput": {"enabled": False}},
    }
    return _tuned(ours, config, buckets, on_gpu)


def _tuned(ours: dict[str, Any], config: Config, buckets: bool, on_gpu: bool) -> dict[str, Any]:
    """With the user's tuning keys in the place of our defaults, but for those that this job has no use for."""
    unused = [] if buckets else ["overlap_comm", "contiguous_gradients"]
    unused += [] if config.parallel.offload and on_gpu else ["offload_optimizer.pin_memory"]
    tuning = {
        key: value
        for key, value in config.parallel.deepspeed.items()
        if key.removeprefix("zero_optimization.") not in unused
    }
    if OFFLOAD_WEIGHTS in tuning and not on_gpu:
        tuning["zero_optimization.offload_param.pin_memory"] = False
    return set_defaults({}, dotted(ours) | tuning)
