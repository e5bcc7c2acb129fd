"""`maskwork plan`: the layouts that fit, best first. It allocates nothing."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from maskwork.config import Config, dotted, named_family, read_settings, set_defaults
from maskwork.config.phases import phases_after
from maskwork.config.training import settled_precision
from maskwork.config.urls import conceal_within
from maskwork.errors import UserError
from maskwork.models import build_model, op_shapes
from maskwork.models.layers.cost import Workload
from maskwork.ops import OpShapes
from maskwork.planning.layout import divisors, layout_problem, stage_spans, workload
from maskwork.planning.memory_model import PLANNED_SHARE, Replica, StageSize
from maskwork.planning.micro_size import choose_micro_size
from maskwork.planning.phase_plan import fitted, largest_phase
from maskwork.planning.resolve import resolve_settings, with_expected_vocabulary
from maskwork.planning.time_model import StepTime

_SWITCHES = ("sequence", "recompute", "offload")
_DAY = 24 * 3600


@dataclass(frozen=True)
class PhaseTime:
    """The steps of a run that have one shape of batch, and the estimated time of each."""

    steps: int
    global_size: int
    seq_len: int
    micro_size: int
    seconds: float


@dataclass(frozen=True)
class Plan:
    """One layout, with its estimates and the command that runs it.

    The micro-batch, the memory, the bubble and the traffic are those of the phase that takes the most memory.
    """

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
    """Of a step on H100s: the mean over the run."""
    run_days: float
    phases: list[PhaseTime]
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
    placeholders = {"data.train=CORPUS": "train" in values["data"], "out=RUN": "out" in values}
    missing = [placeholder for placeholder, given in placeholders.items() if not given]
    family = named_family(values)
    if ":" in str(family) and "model.family" not in fixed:
        raise UserError(
            f"{source} names the family {family}. To run that code, name it yourself: model.family={family}."
        )
    config = with_expected_vocabulary(resolve_settings(set_defaults(values, {"data.train": "CORPUS", "out": "RUN"}))[0])
    on_gpus = device == "cuda" and config.train.device != "cpu"
    config = config.changed(train={"precision": settled_precision(config.train.precision, on_gpus)})
    nodes = _nodes(devices, per_node, config.parallel.tensor if "parallel.tensor" in fixed else 1)
    command = _command(nodes, [source, *map(conceal_within, overrides), *missing])
    search = _Search(config, fixed, nodes, capacity, device, command)
    variants = list(search.variants())
    if not any(variants):
        raise UserError(
            f"No layout of {devices} devices divides this model and batch.global_size="
            f"{' and '.join(dict.fromkeys(str(shape.config.batch.global_size) for shape in search.shapes))}. "
            "Change one of them."
        )
    fitting = ([plan for plan in group if plan.total_memory_bytes <= PLANNED_SHARE * capacity] for group in variants)
    plans = sorted((min(group, key=_merit) for group in fitting if group), key=_merit)
    if not plans:
        least = min(plan.total_memory_bytes for group in variants for plan in group) / PLANNED_SHARE
        raise UserError(
            f"No layout fits in {memory}; the smallest needs an estimated {_size(least)} a device. Use more devices, "
            "or shorter rows."
        )
    return plans


def _merit(plan: Plan) -> tuple[bool, float]:
    """Offload is a last resort: its speed depends on the host, which is not known."""
    return plan.offload, plan.nominal_seconds


def _nodes(devices: int, per_node: int, tensor: int) -> list[int]:
    """The devices in each of the fewest nodes: the same number, or else all of them but in the last."""
    count = -(-devices // per_node)
    if devices % (count * tensor) == 0:
        return [devices // count] * count
    return [per_node] * (count - 1) + [devices - per_node * (count - 1)]


def _command(nodes: list[int], arguments: list[str]) -> str:
    """On one node it does without `deepspeed`, whose --num_gpus discards the user's CUDA_VISIBLE_DEVICES."""
    if len(nodes) == 1:
        return f"maskwork train --ranks {nodes[0]} {shlex.join(arguments)}"
    slots = (f"HOST{number}:{','.join(map(str, range(count)))}" for number, count in enumerate(nodes, start=1))
    even = nodes[0] == nodes[-1]
    hosts = f"--num_nodes {len(nodes)} --num_gpus {nodes[0]}" if even else f"--include {'@'.join(slots)}"
    return f"deepspeed --hostfile HOSTFILE {hosts} --module maskwork train {shlex.join(map(_for_pdsh, arguments))}"


def _for_pdsh(argument: str) -> str:
    """`deepspeed` hands it through pdsh, which reads `%`, to a shell: bare, or in double quotes if it has a space."""
    argument = argument.replace("%", "%%")
    return re.sub(r"[$`\\]", r"\\\g<0>", argument) if " " in argument else shlex.quote(argument)


@dataclass
class _Shape:
    """The phases whose steps cost the same."""

    config: Config
    work: Workload
    ops: OpShapes
    steps: int = 0


@dataclass(frozen=True)
class _Search:
    """The layouts of one run on one cluster."""

    config: Config
    fixed: set[str]
    """The keys that the user has set, and that are not searched."""
    nodes: list[int]
    capacity: int
    device_type: str
    command: str

    @cached_property
    def shapes(self) -> list[_Shape]:
        phases, found = phases_after(self.config, 0), dict[Any, _Shape]()
        for phase, stop in zip(phases, [*(each.start for each in phases[1:]), self.config.train.steps], strict=True):
            config, work = phase.config, workload(phase.config)
            if (key := (work, config.batch.global_size, config.batch.micro_size, config.model.dropout)) not in found:
                found[key] = _Shape(config, work, op_shapes(config.model, work.length))
            found[key].steps += stop - phase.start
        return list(found.values())

    def variants(self) -> Iterator[list[Plan]]:
        """For each mesh and ZeRO stage, its plans."""
        switches = [self._options(f"parallel.{name}", [False, True]) for name in _SWITCHES]
        for mesh, stages in self._meshes():
            dp_size = sum(self.nodes) // (mesh["tensor"] * mesh["pipeline"])
            for zero in self._options("parallel.zero", [1, 2, 3] if dp_size > 1 else [1]):
                plans = []
                for batch, *on in itertools.product(self._batches(dp_size), *switches):
                    parallel = mesh | {"zero": zero, **dict(zip(_SWITCHES, on, strict=True))}
                    if configs := self._laid_out(parallel, batch):
                        replicas = [
                            Replica(config, sizes, shape.work, self.device_type)
                            for config, sizes, shape in zip(configs, stages, self.shapes, strict=True)
                        ]
                        plans.append(self._plan(replicas, dp_size, batch))
                yield plans

    def _meshes(self) -> Iterator[tuple[dict[str, Any], list[list[StageSize]]]]:
        """Each tensor and pipeline size that can work, with the sizes of its stages for each shape."""
        largest = largest_phase([shape.config for shape in self.shapes])
        for tensor in self._options("parallel.tensor", divisors(math.gcd(*self.nodes))):
            model = build_model(self.config.model, tensor, padded=True)
            for pipeline in self._options("parallel.pipeline", divisors(sum(self.nodes) // tensor)):
                mesh = {"tensor": tensor, "pipeline": pipeline, "split": self._options("parallel.split", [None])[0]}
                if self._laid_out(mesh | {"zero": 1, "sequence": False}, {"micro_size": None}):
                    stages = [model.stage(span) for span in stage_spans(model, largest.changed(parallel=mesh))]
                    yield mesh, [[StageSize.of(stage, shape.work) for stage in stages] for shape in self.shapes]

    def _batches(self, dp_size: int) -> list[dict[str, int]]:
        """What the command may set of `batch`. With several shapes it sets nothing, and the run chooses for each."""
        if len(self.shapes) > 1 or "batch.micro_size" in self.fixed:
            return [{}]
        return [{"micro_size": size} for size in divisors(self.config.batch.global_size // dp_size)]

    def _laid_out(self, parallel: dict[str, Any], batch: dict[str, Any]) -> list[Config]:
        """Each shape's settings on this layout; none, if it cannot run them all."""
        devices = sum(self.nodes)
        changed = (shape.config.changed(parallel=parallel, batch=batch) for shape in self.shapes)
        configs = [fitted(config, self.config, devices) for config in changed]
        return [] if any(layout_problem(config, devices) for config in configs) else configs

    def _options(self, key: str, choices: list[Any]) -> list[Any]:
        return [attrgetter(key)(self.config)] if key in self.fixed else choices

    def _plan(self, replicas: list[Replica], dp_size: int, batch: dict[str, int]) -> Plan:
        phases, memories, slowest = [], [], []
        for shape, replica in zip(self.shapes, replicas, strict=True):
            micro_size = choose_micro_size(replica.config, dp_size, self.capacity, replica.peak_bytes)
            ranks = replica.ranks(dp_size, micro_size)
            step = max((StepTime(rank, shape.ops, self.nodes[0]) for rank in ranks), key=StepTime.seconds)
            rows = shape.config.batch.global_size
            phases.append(PhaseTime(shape.steps, rows, shape.work.length, micro_size, step.seconds()))
            memories.append(replica.memory(dp_size, micro_size))
            slowest.append(step)
        memory, step = max(zip(memories, slowest, strict=True), key=lambda pair: sum(pair[0].values()))
        seconds = sum(phase.steps * phase.seconds for phase in phases)
        parallel = step.rank.config.parallel
        layout = {name: getattr(parallel, name) for name in ("tensor", "pipeline", "zero", *_SWITCHES)}
        settings = dotted({"parallel": layout, "batch": batch})
        overrides = (f"{key}={str(value).lower()}" for key, value in settings.items() if key not in self.fixed)
        return Plan(
            **layout,
            data=dp_size,
            micro_size=step.rank.micro_size,
            parameters=self._parameters,
            memory_bytes=memory,
            total_memory_bytes=sum(memory.values()),
            bubble=step.bubble,
            traffic_bytes=step.rank.traffic(),
            nominal_seconds=seconds / self.config.train.steps,
            run_days=seconds / _DAY,
            phases=phases,
            command=" ".join([self.command, *overrides]),
        )

    @cached_property
    def _parameters(self) -> int:
        return sum(spec.size for spec in build_model(self.config.model).params.specs.values())


def _rounded(number: float) -> str:
    """Three digits are more than the estimates can claim."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _time_lines(plan: Plan) -> list[str]:
    steps, several = sum(phase.steps for phase in plan.phases), len(plan.phases) > 1
    minutes = f" ({_rounded(plan.run_days * _DAY / 60)} minutes)" if plan.run_days < 0.1 else ""
    return [
        f"   estimated step time:     {_rounded(plan.nominal_seconds)} seconds{' on average' * several}; "
        f"pipeline bubble {plan.bubble:.0%}",
        *(
            f"      {_rounded(phase.seconds)} seconds for each of {phase.steps:,} steps of {phase.global_size:,} rows "
            f"of {phase.seq_len:,}, in micro-batches of {phase.micro_size}"
            for phase in plan.phases
            if several
        ),
        f"   estimated run time:      {_rounded(plan.run_days)} days{minutes} for {steps:,} steps",
    ]


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def describe_plans(plans: list[Plan], top: int) -> tuple[dict[str, Any], str]:
    lines = [
        f"{plans[0].parameters:,} parameters. Layouts that fit: {len(plans)}. "
        "All figures are estimates; times are for H100s."
    ]
    for number, plan in enumerate(plans[:top], start=1):
        extras = "".join(f", {name}" for name in _SWITCHES if getattr(plan, name))
        lines += [
            f"\n{number}. tensor {plan.tensor} x pipeline {plan.pipeline} x data {plan.data}, "
            f"ZeRO-{plan.zero}{extras}, micro-batches of {plan.micro_size}",
            *_time_lines(plan),
            f"   estimated memory a rank: {_size(plan.total_memory_bytes)} "
            f"({', '.join(f'{kind} {_size(size)}' for kind, size in plan.memory_bytes.items() if size)})",
            "   estimated sent a step:   "
            f"{', '.join(f'{group} {_size(size)}' for group, size in plan.traffic_bytes.items() if size) or 'nothing'}",
            f"   {plan.command}",
        ]
    return {"estimated": True, "times_for": "H100", "layouts": [asdict(plan) for plan in plans[:top]]}, "\n".join(lines)
