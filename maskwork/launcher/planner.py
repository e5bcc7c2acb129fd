"""`maskwork plan`: the layouts that fit, best first, each with the command that runs it. It allocates nothing."""

import re
import shlex
from dataclasses import asdict
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from maskwork.config import dotted
from maskwork.config.urls import conceal_within
from maskwork.errors import UserError
from maskwork.planning.estimates.search import DAY, SWITCHES, Cluster, LayoutEstimate, in_binary_units, search_layouts
from maskwork.planning.layout import describe_layout
from maskwork.planning.limits import warn_of_dropped_experts
from maskwork.training.facts import resolve_new_run, with_expected_vocabulary, with_named_tokenizer
from maskwork.training.written import read_command


def make_plans(
    source: str, overrides: list[str], devices: int, memory: str, per_node: int, device: str = "cuda"
) -> list[LayoutEstimate]:
    """What the overrides set of `parallel.*` and `batch.micro_size` is kept; the rest is searched."""
    try:
        capacity = TypeAdapter(ByteSize).validate_python(memory)
    except ValidationError:
        raise UserError(f"--memory '{memory}' is not a size. Write one such as 80GiB.") from None
    command = read_command(source, overrides, trains=False)
    given, fixed = dotted(command.values), set(dotted(command.arguments))
    for key in ("model.family", "teacher.family", "step.name"):
        if ":" in (code := str(given.get(key))) and key not in fixed:
            raise UserError(f"{source} names the code {code}. To run that code, name it yourself: {key}={code}.")
    on_gpus = device == "cuda" and given.get("train.device") != "cpu"
    recipe, _ = resolve_new_run(command, {"data.train": "CORPUS"}, has_bf16=on_gpus)
    recipe = with_expected_vocabulary(recipe if given.get("model.vocab_size") else with_named_tokenizer(recipe))
    warn_of_dropped_experts(command, recipe)
    nodes = _nodes(devices, per_node, recipe.first.parallel.tensor if "parallel.tensor" in fixed else 1)
    missing = [
        f"{key}={name}"
        for key, name in (("data.train", "CORPUS"), ("out", "RUN"))
        if not any(each.startswith(key) for each in given)
    ]
    line = _command(nodes, [source, *map(conceal_within, overrides), *missing])
    return search_layouts(recipe, Cluster(nodes, capacity, device), fixed, line)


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


def _rounded(number: float) -> str:
    """Three digits are more than the estimates can claim."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds > length:
            return f"{_rounded(seconds / length)} {unit}"
    return f"{_rounded(seconds)} seconds"


def _time_lines(plan: LayoutEstimate) -> list[str]:
    steps, several = sum(phase.steps for phase in plan.phases), len(plan.phases) > 1
    return [
        f"   estimated step time:     {_rounded(plan.nominal_seconds)} seconds{' on average' * several}; "
        f"pipeline bubble {plan.bubble:.0%}",
        *(
            f"      {_rounded(phase.seconds)} seconds for each of {phase.steps:,} steps of {phase.global_size:,} rows "
            f"of {phase.seq_len:,}, in micro-batches of {phase.micro_size}"
            for phase in plan.phases
            if several
        ),
        f"   estimated run time:      {_duration(plan.run_days * DAY)} for {steps:,} steps",
    ]


def _sizes(by_kind: dict[str, int]) -> str:
    return ", ".join(f"{kind} {in_binary_units(size)}" for kind, size in by_kind.items() if size)


def describe_plans(plans: list[LayoutEstimate], top: int) -> tuple[dict[str, Any], str]:
    lines = [
        f"{plans[0].parameters:,} parameters. Layouts that fit: {len(plans)}. "
        "All figures are estimates; times are for H100s."
    ]
    for number, plan in enumerate(plans[:top], start=1):
        switches = {name: getattr(plan, name) for name in SWITCHES}
        extras = "".join(f", {name}" if on is True else f", {on} {name}" for name, on in switches.items() if on)
        lines += [
            f"\n{number}. {describe_layout(vars(plan), plan.data)}, "
            f"ZeRO-{plan.zero}{extras}, micro-batches of {plan.micro_size}",
            *_time_lines(plan),
            f"   estimated memory a rank: {in_binary_units(plan.total_memory_bytes)} ({_sizes(plan.memory_bytes)})",
            f"   estimated sent a step:   {_sizes(plan.traffic_bytes) or 'nothing'}",
            f"   {plan.command}",
        ]
    return {"estimated": True, "times_for": "H100", "layouts": [asdict(plan) for plan in plans[:top]]}, "\n".join(lines)
