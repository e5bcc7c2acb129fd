"""Our settings in DeepSpeed's terms."""

from typing import Any

from maskwork.config import Config, dotted, set_defaults
from maskwork.config.deepspeed_tuning import OFFLOAD_WEIGHTS
from maskwork.model_parallel.mesh import Mesh
from maskwork.planning.gradient_path import BUCKET, accumulates_in_fp32, gradient_path, needs_buckets


def deepspeed_config(
    config: Config, micro_size: int, mesh: Mesh, device_type: str, largest_layer: int
) -> dict[str, Any]:
    parallel, precision = config.parallel, config.train.precision
    # On our own path DeepSpeed sees no gradient. Without buckets and sums in fp32, it sets no hooks on parameters.
    on_gpu, sums = device_type == "cuda", gradient_path(config) == "zero"
    buckets = sums and needs_buckets(config, mesh.gradients.size)
    zero: dict[str, Any] = {
        "stage": parallel.zero,
        # ZeRO-3 would copy each gradient to a bucket, which is then copied again for its reduce-scatter.
        "contiguous_gradients": buckets and parallel.zero < 3,
        # Slices of one buffer cost no memory, and small ones can leave sooner.
        "reduce_bucket_size": BUCKET[device_type] // (1 if sums else 4),
        "allgather_bucket_size": BUCKET[device_type],
        "reduce_scatter": True,
        "overlap_comm": buckets and not parallel.reduces_after_backward,
    }
    if parallel.zero == 3:
        zero |= {
            "stage3_prefetch_bucket_size": BUCKET[device_type],
            # It fetches ahead until it holds so many weights. By default that is a billion.
            "stage3_max_live_parameters": 2 * largest_layer,
            "stage3_max_reuse_distance": 0,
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
        "data_types": {"grad_accum_dtype": "fp32"} if sums and accumulates_in_fp32(config) else {},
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
