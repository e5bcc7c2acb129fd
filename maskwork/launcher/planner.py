"""`maskwork plan`: the layouts that fit, best first. It allocates nothing."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from maskwork.config import Config, named_family, read_settings, set_defaults
from maskwork.errors import UserError
from maskwork.models import build_model
from maskwork.models.layers.cost import Workload
from maskwork.training.layout import divisors, layout_problem, stage_spans, workload
from maskwork.training.memory_model import StageSize, rank_memory, rank_traffic
from maskwork.training.resolve import resolve_settings, with_expected_vocabulary

USABLE_SHARE = 0.9
"""The rest is for the device's context, NCCL and fragmentation."""
# A nominal cluster. These only order the layouts.
_FLOPS, _IN_NODE, _BETWEEN_NODES = 400e12, 200e9, 25e9
_HOST_UPDATES = 5e8
_TOKENS_FOR_HALF_SPEED = 512
_LARGEST_MICRO = 64


@dataclass(frozen=True)
class Plan:
    tensor: int
    pipeline: int
    data: int
    zero: int
    sequence: bool
    recompute: bool
    offload: bool
    micro_size: int
    parameters: int
    memory_bytes: dict[str, int]
    """Of the fullest rank."""
    total_memory_bytes: int
    bubble: float
    traffic_bytes: dict[str, int]
    nominal_seconds: float
    command: str


def make_plans(
    source: str, overrides: list[str], devices: int, memory: str, per_node: int, device: str = "cuda"
) -> list[Plan]:
    """What the overrides set of `parallel.*` and `batch.micro_size` is kept; the rest is searched."""
    try:
        capacity = TypeAdapter(ByteSize).validate_python(memory)
    except ValidationError:
        raise UserError(f"--memory '{memory}' is not a size. Write one such as 80GiB.") from None
    values = read_settings(source, overrides)
    fixed = {override.partition("=")[0] for override in overrides}
    missing = ["data.train=CORPUS"] * ("train" not in values["data"]) + ["out=RUN"] * ("out" not in values)
    family = named_family(values)
    if ":" in str(family) and "model.family" not in fixed:
        raise UserError(
            f"{source} names the family {family}. To run that code, name it yourself: model.family={family}."
        )
    config = with_expected_vocabulary(resolve_settings(set_defaults(values, {"data.train": "CORPUS", "out": "RUN"}))[0])
    launcher = (
        f"deepspeed --num_gpus {devices}"
        if devices <= per_node
        else f"deepspeed --hostfile HOSTFILE --num_nodes {-(-devices // per_node)} --num_gpus {per_node}"
    )
    command = f"{launcher} --module maskwork train {shlex.join([source, *overrides, *missing])}"
    variants = [list(group) for group in _variants(config, fixed, devices, per_node, device, command)]
    if not any(variants):
        raise UserError(
            f"No layout of {devices} devices divides this model and batch.global_size={config.batch.global_size}. "
            "Change one of them."
        )
    fitting = ([plan for plan in group if plan.total_memory_bytes <= USABLE_SHARE * capacity] for group in variants)
    plans = sorted((min(group, key=_merit) for group in fitting if group), key=_merit)
    if not plans:
        least = min(plan.total_memory_bytes for group in variants for plan in group) / USABLE_SHARE
        raise UserError(
            f"No layout fits in {memory}; the smallest needs an estimated {_size(least)} a device. Use more devices, "
            "or shorter rows."
        )
    return plans


def _merit(plan: Plan) -> tuple[bool, float]:
    """Offload is a last resort: its speed depends on the host, which is not known."""
    return plan.offload, plan.nominal_seconds


def _variants(
    config: Config, fixed: set[str], devices: int, per_node: int, device: str, command: str
) -> Iterator[list[Plan]]:
    """A list for each mesh and ZeRO stage."""

    def options(key: str, choices: list[Any]) -> list[Any]:
        section, name = key.split(".")
        return [getattr(getattr(config, section), name)] if key in fixed else choices

    work = workload(config)
    parameters = sum(parameter.numel() for parameter in build_model(config.model).parameters())
    for tensor in options("parallel.tensor", divisors(min(per_node, devices))):
        model = build_model(config.model, tensor)
        for pipeline in options("parallel.pipeline", divisors(devices // tensor)):
            meshed = config.changed(
                parallel={"tensor": tensor, "pipeline": pipeline, "zero": 1, "sequence": False},
                batch={"micro_size": None},
            )
            if layout_problem(meshed, devices):
                continue
            meshed = meshed if "parallel.split" in fixed else meshed.changed(parallel={"split": None})
            stages = [StageSize.of(model.stage(span), work) for span in stage_spans(model, meshed)]
            data = devices // (tensor * pipeline)
            micros = options(
                "batch.micro_size",
                [size for size in divisors(config.batch.global_size // data) if size <= _LARGEST_MICRO],
            )
            switches = [options(f"parallel.{name}", [False, True]) for name in ("sequence", "recompute", "offload")]
            for zero in options("parallel.zero", [1, 2, 3] if data > 1 else [1]):
                layouts = (
                    meshed.changed(
                        parallel={"zero": zero, "sequence": sequence, "recompute": recompute, "offload": offload},
                        batch={"micro_size": micro},
                    )
                    for sequence, recompute, offload, micro in itertools.product(*switches, micros)
                )
                yield [
                    _estimate(layout, stages, data, work, parameters, devices > per_node, device, command, fixed)
                    for layout in layouts
                    if not layout_problem(layout, devices)
                ]


def _estimate(
    config: Config,
    stages: list[StageSize],
    data: int,
    work: Workload,
    parameters: int,
    many_nodes: bool,
    device: str,
    command: str,
    fixed: set[str],
) -> Plan:
    parallel = config.parallel
    micro = config.batch.micro_size or 1
    rows = config.batch.global_size // data
    memory = max(
        (rank_memory(config, stage, index, data, micro, work, device) for index, stage in enumerate(stages)),
        key=lambda kinds: sum(kinds.values()),
    )
    slowest = max(stages, key=lambda stage: sum(cost.flops for cost in stage.costs))
    traffic = rank_traffic(config, slowest, data, micro)
    bubble = (parallel.pipeline - 1) / (rows // micro + parallel.pipeline - 1)
    flops = (4 if parallel.recompute else 3) * rows * sum(cost.flops for cost in slowest.costs) / parallel.tensor
    computing = flops / _FLOPS * (1 + _TOKENS_FOR_HALF_SPEED / (micro * work.length))
    seconds = (computing + traffic["tensor"] / _IN_NODE) / (1 - bubble)
    seconds += (traffic["pipeline"] + traffic["data"]) / (_BETWEEN_NODES if many_nodes else _IN_NODE)
    seconds += parallel.offload * slowest.parameters / data / _HOST_UPDATES
    layout = {
        name: getattr(parallel, name) for name in ("tensor", "pipeline", "zero", "sequence", "recompute", "offload")
    }
    settings = {f"parallel.{name}": value for name, value in layout.items()} | {"batch.micro_size": micro}
    command = " ".join(
        [command, *(f"{key}={str(value).lower()}" for key, value in settings.items() if key not in fixed)]
    )
    return Plan(
        **layout,
        data=data,
        micro_size=micro,
        parameters=parameters,
        memory_bytes=memory,
        total_memory_bytes=sum(memory.values()),
        bubble=bubble,
        traffic_bytes=traffic,
        nominal_seconds=seconds,
        command=command,
    )


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def describe_plans(plans: list[Plan], top: int) -> tuple[dict[str, Any], str]:
    lines = [f"{plans[0].parameters:,} parameters; {len(plans)} layouts fit. All figures are estimates."]
    for number, plan in enumerate(plans[:top], start=1):
        extras = "".join(f", {name}" for name in ("sequence", "recompute", "offload") if getattr(plan, name))
        lines += [
            f"\n{number}. tensor {plan.tensor} x pipeline {plan.pipeline} x data {plan.data}, "
            f"ZeRO-{plan.zero}{extras}, micro-batches of {plan.micro_size}",
            f"   estimated step time:     {plan.nominal_seconds / plans[0].nominal_seconds:.2f}x the first; "
            f"pipeline bubble {plan.bubble:.0%}",
            f"   estimated memory a rank: {_size(plan.total_memory_bytes)} "
            f"({', '.join(f'{kind} {_size(size)}' for kind, size in plan.memory_bytes.items() if size)})",
            "   estimated sent a step:   "
            f"{', '.join(f'{group} {_size(size)}' for group, size in plan.traffic_bytes.items() if size) or 'nothing'}",
            f"   {plan.command}",
        ]
    return {"estimated": True, "layouts": [asdict(plan) for plan in plans[:top]]}, "\n".join(lines)
