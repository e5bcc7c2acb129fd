"""A DeepSpeed configuration file, in terms of our settings. `engine/config.py` goes the other way.

A key that is `auto` or left out is decided by the settings. Any other overrides a preset, and must agree with what the
user has set. Once translated, the file plays no further part, so the run's config.yaml is complete without it.
"""

import json
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from maskwork.config.deepspeed_tuning import TUNING_KEYS, tuning_value
from maskwork.config.loading import dotted
from maskwork.config.optimizer import OptimizerSettings
from maskwork.config.section import Section, validate
from maskwork.config.training import BatchConfig, ParallelConfig, TrainConfig, settled_precision
from maskwork.errors import UserError, did_you_mean
from maskwork.model_parallel.mesh import Mesh

_SECTIONS: dict[str, type[Section]] = {
    "batch": BatchConfig,
    "optimizer": OptimizerSettings,
    "parallel": ParallelConfig,
    "train": TrainConfig,
}
_ACCUMULATION = "gradient_accumulation_steps"
_RENAMED = {
    "train_batch_size": "batch.global_size",
    "train_micro_batch_size_per_gpu": "batch.micro_size",
    "gradient_clipping": "optimizer.clip",
    "zero_optimization.stage": "parallel.zero",
    **{f"optimizer.params.{key}": f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay")},
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup",
    "scheduler.params.total_num_steps": "optimizer.end_step",
    "scheduler.params.cos_min_ratio": "optimizer.final_lr_ratio",
}
# Our key, and its value for each of DeepSpeed's that can work.
_CHOICES: dict[str, tuple[str, dict[Any, Any]]] = {
    "zero_optimization.offload_optimizer.device": ("parallel.offload", {"cpu": True, "none": False}),
    "zero_optimization.cpu_offload": ("parallel.offload", {True: True, False: False}),
    "communication_data_type": ("parallel.reduce_in_fp32", {"fp32": True, "fp16": False, "bf16": False}),
    "optimizer.type": ("optimizer.name", dict.fromkeys(("AdamW", "Adam", "adamw", "adam"), "adamw")),
    "scheduler.type": (
        "optimizer.schedule",
        {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"},
    ),
}
# By pattern: the one value that says what we do anyway, and why no other can work.
_FIXED: dict[str, tuple[Any, str]] = {
    "fp16.loss_scale": (0, "the loss scale is always dynamic"),
    "fp16.auto_cast": (False, "the model casts its own inputs"),
    "*16.*master_weights_and_grads": (False, "master weights are always fp32"),
    "optimizer.params.adam_w_mode": (True, "weight decay is always decoupled"),
    "optimizer.params.bias_correction": (True, "Adam's moments are always corrected"),
    "scheduler.params.warmup_min_*": (0, "the warm-up starts from 0"),
    "scheduler.params.warmup_type": ("linear", "the warm-up is linear"),
    "scheduler.params.last_batch_iteration": (-1, "the checkpoint knows the step"),
    "zero_optimization.offload_optimizer.ratio": (1, "the whole optimizer is offloaded, or none of it"),
    "zero_optimization.zero_hpz_partition_size": (1, "weights are partitioned over all replicas"),
    "zero_optimization.round_robin_gradients": (False, "DeepSpeed would then misreport where each master weight lies"),
    "zero_optimization.zero_quantized_*": (False, "quantised messages would change the losses"),
    "data_types.grad_accum_dtype": ("fp32", "the precision decides how gradients are accumulated"),
    "prescale_gradients": (False, "the loss is already divided by the step's targets"),
    "gradient_predivide_factor": (1, "the loss is already divided by the step's targets"),
    "sparse_gradients": (False, "gradients are dense"),
    "activation_checkpointing.*": (False, "DeepSpeed's recomputation is not used; set parallel.recompute=true"),
    **dict.fromkeys(
        ("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler.enabled", "comms_logger.enabled"),
        (False, "DeepSpeed's reports are not shown; use monitoring.profile and the metrics"),
    ),
    **dict.fromkeys(
        ("tensorboard.enabled", "wandb.enabled", "csv_monitor.enabled", "comet.enabled"),
        (False, "DeepSpeed's monitors are not fed; use the settings of `monitoring`"),
    ),
    "*.enabled": (False, "this part of DeepSpeed does not work with our engine"),
}
# These concern DeepSpeed's own log, checkpoints and optimizers, none of which a run has.
_WITHOUT_EFFECT = (
    *("steps_per_print", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("zero_optimization.stage3_gather_*_weights_on_model_save", "optimizer.params.torch_adam"),
    *("zero_optimization.offload_*.nvme_path", "checkpoint.*"),
)


class DeepSpeedFile:
    """One file's translation. Every problem is collected, so that one refusal names them all."""

    def __init__(self, path: Path, own: Mapping[str, Any], merged: Mapping[str, Any], ranks: int) -> None:
        """`own` are the settings that the user wrote, and `merged` those with their preset's."""
        self.settings: dict[str, Any] = {}
        """By dotted key, what the file sets."""
        self.without_effect: list[str] = []
        self.warnings: list[str] = []
        self._own, self._merged = dotted(own), dotted(merged)
        self._origins: dict[str, str] = {}
        self._problems: list[str] = []
        keys = _in_use(dotted(_read(path)))
        self._take_precision(keys)
        accumulation = keys.pop(_ACCUMULATION, None)
        for key, value in keys.items():
            self._take(key, value)
        if accumulation is not None and not self._problems:
            self._take_accumulation(accumulation, ranks)
        if "scheduler.type" in keys and "scheduler.params.warmup_type" not in keys:
            self.warnings.append("The warm-up is linear, where DeepSpeed's scheduler would default to logarithmic.")
        if self._problems:
            raise UserError("\n  ".join([f"{path} cannot be used as it is:", *self._problems]))

    def _take(self, key: str, value: Any) -> None:
        fixed = next((rule for pattern, rule in _FIXED.items() if fnmatchcase(key, pattern)), None)
        if key in _RENAMED:
            self._set(_RENAMED[key], value, key)
        elif key in _CHOICES:
            ours, meanings = _CHOICES[key]
            if value in list(meanings):
                self._set(ours, meanings[value], key)
            else:
                usable = ", ".join(map(json.dumps, meanings))
                self._problems.append(f"{key} is {json.dumps(value)}. Use one of {usable}, or set {ours} instead.")
        elif key in TUNING_KEYS:
            self._set(f"parallel.deepspeed.{key}", value, key)
        elif fixed:
            if value != fixed[0]:
                self._problems.append(f"{key} is {json.dumps(value)}, but {fixed[1]}. Remove it.")
        elif any(fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT):
            self.without_effect.append(key)
        else:
            known = [*_RENAMED, *_CHOICES, *TUNING_KEYS, _ACCUMULATION, "fp16.enabled", "bf16.enabled"]
            hint = did_you_mean(key, known)
            self._problems.append(f"{key} is not supported. {hint if hint.endswith('?') else 'Remove it.'}")

    def _set(self, ours: str, value: Any, key: str) -> None:
        try:
            value = _checked(ours, value)
        except (UserError, ValueError) as error:
            self._problems.append(str(error) if key in TUNING_KEYS else f"{key} sets {error}")
            return
        if (other := self._wanted(ours)) not in (None, value):
            source = self._origins.get(ours, "your settings")
            self._problems.append(
                f"{key} sets {ours}={json.dumps(value)}, against {json.dumps(other)} from {source}. "
                'Make them agree, or write "auto".'
            )
        self.settings[ours], self._origins[ours] = value, key

    def _wanted(self, ours: str) -> Any:
        """What the file so far, or else the user, has set."""
        own = self._own.get(ours)
        return self.settings.get(ours, None if own in (None, "auto") else _checked(ours, own))

    def _in_force(self, ours: str) -> Any:
        section, _, name = ours.partition(".")
        default = _SECTIONS[section].model_fields[name].default
        return self.settings.get(ours) or _checked(ours, self._merged.get(ours, default))

    def _take_precision(self, keys: dict[str, Any]) -> None:
        """Two switches make one setting. One that is off rules its precision out, and says no more."""
        switches = {name: keys.pop(f"{name}.enabled", None) for name in ("fp16", "bf16")}
        for name, enabled in switches.items():
            if not isinstance(enabled, bool | None):
                self._problems.append(f'{name}.enabled must be true, false or "auto", not {json.dumps(enabled)}.')
            elif enabled:
                self._set("train.precision", name, f"{name}.enabled")
        current = settled_precision(self._in_force("train.precision"), on_bf16_gpu=True)
        if switches.get(current) is False:
            self._set("train.precision", "fp32", f"{current}.enabled")
        wire, precision = keys.get("communication_data_type"), self._in_force("train.precision")
        if wire in ("fp16", "bf16") and wire != precision:
            self._problems.append(f"communication_data_type is {wire}, but train.precision is {precision}. Write fp32.")

    def _take_accumulation(self, steps: Any, ranks: int) -> None:
        """Rows in a step = rows in a micro-batch x accumulation steps x replicas. Any two decide the third."""
        if type(steps) is not int or steps < 1:
            self._problems.append(f'{_ACCUMULATION} must be a positive whole number or "auto", not {steps!r:.80}.')
            return
        layout = ParallelConfig(tensor=self._in_force("parallel.tensor"), pipeline=self._in_force("parallel.pipeline"))
        replicas = Mesh.of(layout, ranks).rows.size
        rows, micro = self._wanted("batch.global_size"), self._wanted("batch.micro_size")
        rows = rows or (micro * steps * replicas if micro else self._in_force("batch.global_size"))
        micro = micro or rows // (steps * replicas)
        if rows == micro * steps * replicas:
            self._set("batch.global_size", rows, _ACCUMULATION)
            self._set("batch.micro_size", micro, _ACCUMULATION)
        else:
            self._problems.append(
                f"{_ACCUMULATION} is {steps}, but {steps} micro-batches of {micro} rows on {replicas} replicas are not "
                f'the {rows} rows of train_batch_size (batch.global_size). Make them agree, or write "auto".'
            )


def _checked(ours: str, value: Any) -> Any:
    """The value as the settings will hold it, so that 1k equals 1000."""
    section, _, name = ours.partition(".")
    if name.startswith("deepspeed."):
        return tuning_value(name.removeprefix("deepspeed."), value)
    return getattr(validate(_SECTIONS[section], {name: value}, section), name)


def _in_use(keys: dict[str, Any]) -> dict[str, Any]:
    """Without what is `auto`, and without the details of a part that is switched off."""
    off = tuple(key.removesuffix("enabled") for key, value in keys.items() if key.endswith(".enabled") and not value)
    off += tuple(
        key.removesuffix("device") for key, value in keys.items() if key.endswith(".device") and value == "none"
    )
    return {
        key: value
        for key, value in keys.items()
        if value not in ("auto", None) and (key.endswith((".enabled", ".device")) or not key.startswith(off))
    }


def _read(path: Path) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [("bf16" if key == "bfloat16" else key, value) for key, value in pairs]  # Its older name.
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"'{repeated[0]}' is set twice")
        return dict(pairs)

    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=once_each)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the DeepSpeed configuration {path}: {error}.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object, as a DeepSpeed configuration does.")
    return values
