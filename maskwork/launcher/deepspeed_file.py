"""A DeepSpeed configuration file, in terms of our settings. `engine/config.py` goes the other way.

A key that is `auto` or left out is decided by the settings. Any other overrides a preset, and must agree with what the
user has set. A key that we cannot follow is refused if that would change the training, and otherwise named in the log.
Once translated, the file plays no further part, so the run's config.yaml is complete without it.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import hjson

from maskwork.config.deepspeed_tuning import OFFLOAD_WEIGHTS, SHORT_NAMES, TUNING_KEYS, tuning_value
from maskwork.config.loading import dotted
from maskwork.config.optimizer import OptimizerSettings
from maskwork.config.section import Section, validate
from maskwork.config.training import BatchConfig, ParallelConfig, TrainConfig, settled_precision
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import AXES, Mesh

_SECTIONS: dict[str, type[Section]] = {
    "batch": BatchConfig,
    "optimizer": OptimizerSettings,
    "parallel": ParallelConfig,
    "train": TrainConfig,
}
_ACCUMULATION, _WIRE = "gradient_accumulation_steps", "communication_data_type"
_STAGE, _OVERLAP = "zero_optimization.stage", "zero_optimization.overlap_comm"
_OFFLOAD, _TENSOR = "zero_optimization.offload_optimizer.device", "tensor_parallel.autotp_size"
_PEAK = "scheduler.params.warmup_max_lr"

_SPELLINGS = {
    **SHORT_NAMES,
    "zero_optimization": _STAGE,  # Once it was true or false.
    "zero_optimization.cpu_offload": _OFFLOAD,
    "zero_optimization.cpu_offload_param": OFFLOAD_WEIGHTS,
    "zero_optimization.cpu_offload_params": OFFLOAD_WEIGHTS,
    "tensor_parallel.tp.tp_size": _TENSOR,
    "tensor_parallel.tensor_parallel.tp_size": _TENSOR,
}
_DTYPES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "bfp16": "bf16", "float32": "fp32", "float": "fp32"}

_RENAMED = {
    "train_batch_size": "batch.global_size",
    "train_micro_batch_size_per_gpu": "batch.micro_size",
    "gradient_clipping": "optimizer.clip",
    _STAGE: "parallel.zero",
    _TENSOR: "parallel.tensor",
    **{f"optimizer.params.{key}": f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay")},
    _PEAK: "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup",
    "scheduler.params.total_num_steps": "optimizer.end_step",
    "scheduler.params.cos_min_ratio": "optimizer.final_lr_ratio",
}
# Our key, and its value for each of DeepSpeed's that can work, in any case.
_CHOICES: dict[str, tuple[str, dict[str, Any]]] = {
    _OFFLOAD: ("parallel.offload", {"cpu": True, "none": False}),
    _WIRE: ("parallel.reduce_in_fp32", {"fp32": True, "fp16": False, "bf16": False}),
    "optimizer.type": ("optimizer.name", dict.fromkeys(("AdamW", "Adam", "FusedAdam"), "adamw")),
    "scheduler.type": (
        "optimizer.schedule",
        {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"},
    ),
}
_DECIDING = (*_RENAMED, *_CHOICES, _ACCUMULATION, "fp16.enabled", "bf16.enabled")
"""The keys that become settings. A slip in one of these is refused, as the run would silently be another."""

# The other keys, by pattern. The first table that matches counts.
_WITHOUT_EFFECT = (
    "optimizer.legacy_fusion",
    *(f"optimizer.params.{key}" for key in ("torch_adam", "fused", "foreach", "set_grad_none")),
    # These only choose where things lie, how fast they go, or what DeepSpeed itself reports and saves.
    *("tensor_parallel.*", "expert_parallel.*", "pipeline.*", "compile.*", "hybrid_engine.*", "autotuning.*", "aio.*"),
    *("checkpoint.*", "nebula.*", "timers.*", "comms_logger.*", "comms_config.*", "flops_profiler.*"),
    *("monitor_config.*", "tensorboard.*", "wandb.*", "csv_monitor.*", "comet.*", "activation_checkpointing.*"),
)
# The one value that says what we do anyway, and why no other can work.
_WOULD_CHANGE: dict[str, tuple[Any, str]] = {
    "fp16.loss_scale": (0, "the loss scale is always dynamic"),
    "*16.*master_weights_and_grads": (False, "master weights are always fp32"),
    "bf16.bf16_optimizer_states": (False, "the optimizer's state is always fp32"),
    "gradient_allreduce_op": ("mean", "gradients are those of the mean loss"),
    "zero_optimization.zero_quantized_*": (False, "quantised messages would change the losses"),
    "zero_optimization.zenflow.*": (None, "every weight is updated in every step"),
    "optimizer.params.adam_w_mode": (True, "weight decay is always decoupled"),
    "optimizer.params.bias_correction": (True, "Adam's moments are always corrected"),
    "optimizer.params.amsgrad": (False, "Adam has no AMSGrad here"),
    "optimizer.params.max_grad_norm": (0, "the key that clips is gradient_clipping, as in DeepSpeed"),
    "scheduler.params.warmup_min_*": (0, "the warm-up starts from 0"),
    "scheduler.params.warmup_type": ("linear", "the warm-up is linear"),
    "scheduler.params.last_batch_iteration": (-1, "the checkpoint knows the step"),
    **dict.fromkeys(("optimizer.*", "scheduler.*"), (None, "neither AdamW nor the schedules here have that")),
    "sparse_attention.*": (None, "attention is the model's own; some families have model.window"),
    "*quantization.*": (None, "weights are not quantised; see train.fp8"),
    "amp.enabled": (False, "mixed precision is chosen by fp16.enabled or bf16.enabled"),
    "*.enabled": (False, "this part of DeepSpeed would change the training, and our engine does not run it"),
}
_KNOWN = (
    *("zero_*", "fp16.*", "bf16.*", "data_types.*", "torch_autocast.*", "steps_per_print", "*_breakdown", "dump_state"),
    *("prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "disable_*", "dataloader_drop_last"),
)
"""The rest of DeepSpeed's schema, which changes at most the rounding. Like DeepSpeed, we pass over other keys too."""
# What to set in the place of a key without effect, if it is turned on.
_INSTEAD = {
    "activation_checkpointing.*": "For activation checkpointing, set parallel.recompute=true.",
    "*wandb.enabled": "To log to Weights & Biases, set monitoring.wandb.",
    "flops_profiler.enabled": "For a profile, set monitoring.profile.",
}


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
        written = dotted(_read(path))
        if written and not any(
            _matches(key, (*_DECIDING, *_WITHOUT_EFFECT, *_WOULD_CHANGE, *_KNOWN)) for key in written
        ):
            self._problems.append("None of its keys is DeepSpeed's.")
        self._keys = keys = self._in_one_spelling(_in_use(written))
        self._take_precision()
        self._take_layout()
        self._drop_what_the_optimizer_ignores()
        accumulation = keys.pop(_ACCUMULATION, None)
        for key, value in keys.items():
            self._take(key, value)
        if accumulation is not None and not self._problems:
            self._take_accumulation(accumulation, ranks)
        if "scheduler.type" in keys and "scheduler.params.warmup_type" not in keys:
            self.warnings.append("The warm-up is linear, where DeepSpeed's scheduler would default to logarithmic.")
        if self._problems:
            raise UserError("\n  ".join([f"{path} cannot be used as it is:", *self._problems]))

    def _in_one_spelling(self, written: Mapping[str, Any]) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for spelling, value in written.items():
            key = _SPELLINGS.get(spelling, spelling)
            if key != spelling and isinstance(value, bool) and spelling not in SHORT_NAMES:  # An old switch.
                value = int(value) if key == _STAGE else "cpu" if value else "none"
            if keys.setdefault(key, value) != value:
                self._problems.append(f"{key} is set twice, under two names. Keep one of them.")
        return keys

    def _take(self, key: str, value: Any) -> None:
        if key in _RENAMED:
            self._set(_RENAMED[key], value, key)
        elif key in _CHOICES:
            ours, meanings = _CHOICES[key]
            if name := next((name for name in meanings if name.lower() == str(value).lower()), None):
                self._set(ours, meanings[name], key)
            else:
                usable = ", ".join(map(json.dumps, meanings))
                self._problems.append(f"{key} is {json.dumps(value)}. Use one of {usable}, or set {ours} instead.")
        elif key in TUNING_KEYS:
            self._set(f"parallel.deepspeed.{key}", value, key)
        elif problem := _problem_with(key, value):
            self._problems.append(problem)
        elif _is_harmless(key) or not _matches(key, _WOULD_CHANGE):
            self.without_effect.append(key)
            if value and (pattern := _matches(key, _INSTEAD)) and _INSTEAD[pattern] not in self.warnings:
                self.warnings.append(_INSTEAD[pattern])

    def _drop(self, *keys: str) -> None:
        self.without_effect += [key for key in keys if self._keys.pop(key, None) is not None]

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

    def _take_precision(self) -> None:
        """Three switches make one setting. One that is off rules its precision out, and says no more."""
        keys = self._keys
        switches = {name: keys.pop(f"{name}.enabled", None) for name in ("fp16", "bf16", "torch_autocast")}
        for name, enabled in switches.items():
            if enabled not in (True, False, None):
                self._problems.append(f'{name}.enabled must be true, false or "auto", not {json.dumps(enabled)}.')
            elif enabled and name != "torch_autocast":
                self._set("train.precision", name, f"{name}.enabled")
            elif enabled and not self.settings:  # Without a type, torch takes fp16 on a GPU.
                self._set("train.precision", _dtype(keys.pop("torch_autocast.dtype", "fp16")), "torch_autocast")
        current = settled_precision(self._in_force("train.precision"), on_bf16_gpu=True)
        if switches.get(current) is False and not self.settings:
            self._set("train.precision", "fp32", f"{current}.enabled")
            current = "fp32"
        if current != "fp16":
            self._drop("fp16.loss_scale")
        if _WIRE in keys:
            keys[_WIRE] = _dtype(keys[_WIRE])
            if keys[_WIRE] in {"fp16", "bf16"} - {current}:  # Gradients are sent in the run's type, or in fp32.
                self._drop(_WIRE)

    def _take_layout(self) -> None:
        """Where the state lies changes no number, so we take the nearest layout that we have."""
        keys = self._keys
        if keys.get(_TENSOR) == 0:
            self._drop(_TENSOR)
        if keys.get(_STAGE) == 0:  # DeepSpeed then offloads nothing.
            keys[_STAGE] = 1
            self._drop(_OFFLOAD)
            self.warnings.append("ZeRO stage 0 runs as stage 1, which gives the same losses in less memory.")
        for key in (_STAGE, _TENSOR):
            if key in keys:
                self._take(key, keys.pop(key))
        layout = ParallelConfig(**{key: self._in_force(f"parallel.{key}") for key in ("zero", "pipeline", "sequence")})
        if layout.zero != 3:
            self._drop(OFFLOAD_WEIGHTS)
        if layout.reduces_after_backward:
            self._drop(_OVERLAP)
        for key in (_OFFLOAD, OFFLOAD_WEIGHTS):
            if keys.get(key) == "nvme":
                keys[key] = "cpu"
                self.warnings.append(f"{key} is nvme, but that goes to host memory here, which must have room for it.")

    def _drop_what_the_optimizer_ignores(self) -> None:
        keys = self._keys
        if _PEAK in keys and keys.get("optimizer.params.lr") != keys[_PEAK]:
            self._drop("optimizer.params.lr")  # The scheduler sets the rate at every step.
        if keys.get("optimizer.params.weight_decay") == 0:
            self._drop("optimizer.params.adam_w_mode")

    def _take_accumulation(self, steps: Any, ranks: int) -> None:
        """Rows in a step = rows in a micro-batch x accumulation steps x replicas. Any two decide the third."""
        if type(steps) is not int or steps < 1:
            self._problems.append(f'{_ACCUMULATION} must be a positive whole number or "auto", not {steps!r:.80}.')
            return
        layout = ParallelConfig(**{axis: self._in_force(f"parallel.{axis}") for axis in AXES if axis != "data"})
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


def _matches(key: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(key, pattern)), None)


def _is_harmless(key: str) -> bool:
    is_comment = any(name.startswith(("_", "#", "//")) or name.lower() == "comment" for name in key.split("."))
    return is_comment or bool(_matches(key, _WITHOUT_EFFECT))


def _problem_with(key: str, value: Any) -> str | None:
    """Why a key that becomes no setting cannot be passed over, if it cannot."""
    if _is_harmless(key):
        return None
    pattern = _matches(key, _WOULD_CHANGE)
    is_named = pattern is not None and "*" not in pattern
    if not is_named and (meant := get_close_matches(key, _DECIDING, n=1, cutoff=0.93)):
        return f"{key} is not a key of DeepSpeed's. Did you mean '{meant[0]}'?"
    if pattern and value != _WOULD_CHANGE[pattern][0]:
        return f"{key} is {json.dumps(value)}, but {_WOULD_CHANGE[pattern][1]}. Remove it."
    return None


def _dtype(name: Any) -> str:
    short = str(name).lower().removeprefix("torch.")
    return _DTYPES.get(short, short)


def _checked(ours: str, value: Any) -> Any:
    """The value as the settings will hold it, so that 1k equals 1000."""
    section, _, name = ours.partition(".")
    if name.startswith("deepspeed."):
        return tuning_value(name.removeprefix("deepspeed."), value)
    return getattr(validate(_SECTIONS[section], {name: value}, section), name)


def _in_use(keys: dict[str, Any]) -> dict[str, Any]:
    """Without what is `auto`, and without the details of a part that is switched off."""
    keys = {key: _as_meant(value) for key, value in keys.items()}
    off = [key for key, value in keys.items() if key.endswith(".enabled") and not value]
    off += [key for key, value in keys.items() if key.endswith(".device") and value == "none"]

    def is_detail(key: str) -> bool:
        return any(key != switch and key.startswith(switch.rpartition(".")[0] + ".") for switch in off)

    return {key: value for key, value in keys.items() if value not in ("auto", None) and not is_detail(key)}


def _as_meant(value: Any) -> Any:
    """DeepSpeed also takes a switch or a number that is in quotes."""
    if isinstance(value, str):
        with suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), bool | int | float):
                return parsed
    return value


def _read(path: Path) -> dict[str, Any]:
    """As DeepSpeed reads it: JSON that may have comments and trailing commas."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [("bf16" if key == "bfloat16" else key, value) for key, value in pairs]  # Its older name.
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"'{repeated[0]}' is set twice")
        return dict(pairs)

    try:
        content = path.read_bytes()
        values = hjson.loads(content.decode(json.detect_encoding(content)), object_pairs_hook=once_each)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the DeepSpeed configuration {path}: {error}.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object, as a DeepSpeed configuration does.")
    return values
