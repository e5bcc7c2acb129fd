"""Which implementation runs each op.

A back end is a package beside `reference/`, imported on first use. Its `Backend(device)` offers any of the
reference's functions under the same names, and a `description` such as "cpu (avx2)"; or it raises
`UserError` to say why it cannot run there. Under `plain` it may offer, by op, simpler kernels that take over if those
that it prefers fail the self-check.
"""

import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from maskwork.config.training import BackendName
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError, did_you_mean
from maskwork.ops import reference
from maskwork.ops.cases import Case
from maskwork.ops.row_column_statistics import RowColumnStatistics, find_problem
from maskwork.ops.selfcheck import OpShapes, find_problems, self_check_cases

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger(__name__)

CHOICES = get_args(BackendName)
_MODULES = {"apex": "triton.with_apex"}
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_MISSING = "missing"
"""The description of a back end that cannot run."""
_STATISTICS = "row_column_statistics"

# Device type -> op -> the function that stands in for the reference.
_selected: dict[str, dict[str, Callable[..., Any]]] = {}
# Device type -> the fast `RowColumnStatistics`, where a run needs it and it has passed its check.
_row_column_statistics: dict[str, type[RowColumnStatistics]] = {}
# Device type -> the ops that the latest `select_backends` had to leave to the reference.
_fallbacks: dict[str, frozenset[str]] = {}


def dispatched(definition: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """The op that a reference function defines, run by the back end of its first argument's device."""

    name = definition.__name__

    @functools.wraps(definition)
    def op(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if x.dtype == torch.float64 or x.is_meta:
            return definition(x, *args, **kwargs)
        kind = "cpu" if x.is_cpu else x.device.type
        if kind not in _selected:
            _selected[kind] = _offered(_load(x.device, "auto", allow_fallback=True)[0])
        result: R = _selected[kind].get(name, definition)(x, *args, **kwargs)
        return result

    return op


def select_backends(
    device: torch.device,
    dtype: torch.dtype,
    force: str = "auto",
    shapes: OpShapes | Sequence[OpShapes] = (),
    allow_fallback: bool = True,
) -> dict[str, str]:
    """Choose each op's back end for this kind of device, and return their descriptions.

    An op that fails the self-check on any of the shapes of a model's blocks is left to the reference, with a
    warning. It is an error instead if the back end is forced, or without `allow_fallback`.
    """
    blocks = [shapes] if isinstance(shapes, OpShapes) else shapes or [OpShapes()]
    backend, description = _load(device, force, allow_fallback)
    trusted = _offered(backend)
    statistics = getattr(backend, _STATISTICS, None) if any(block.factored for block in blocks) else None

    def cases() -> Iterator[Case]:
        return (case for block in blocks for case in self_check_cases(block, device, dtype))

    def check(ops: dict[str, Callable[..., Any]]) -> dict[str, str]:
        if not ops:
            return {}
        if device.type == "cuda" and (compile_ahead := getattr(backend, "compile_ahead", None)):
            # On cases of its own: a case keeps tables that its kernels should have written.
            compile_ahead(functools.partial(case.results, ops[case.op]) for case in cases() if case.op in ops)
        return find_problems(ops, cases())

    problems = check(trusted)
    plain = {op: path for op, path in getattr(backend, "plain", {}).items() if op in problems and force == "auto"}
    on_plain_path = sorted(plain.keys() - check(plain).keys())
    for op in on_plain_path:
        trusted[op], reason = plain[op], problems.pop(op).rstrip(".")
        logger.warning("SELF-CHECK FAILED: the fast path of %s: %s. Using its plain kernels, which pass.", op, reason)
    if statistics and (problem := find_problem(statistics, device)):
        problems[_STATISTICS], statistics = problem, None
    for op, problem in problems.items():
        where = f"{op} of {description}, in {dtype} on {device}"
        _fall_back(f"SELF-CHECK FAILED: {where}: {problem.rstrip('.')}.", force, allow_fallback)
        trusted.pop(op, None)
    slow = set(problems) if description != _MISSING else set(reference.__all__)
    slow.update(f"{op}_fast_path" for op in on_plain_path)
    head_size = max(block.head_size * block.attends for block in blocks)
    if head_size > (largest := getattr(backend, "largest_head", head_size)):
        problem = f"The attention of {description} takes heads of at most {largest}, not {head_size}."
        _fall_back(problem, "auto", allow_fallback)
        slow.add("attention")
    _selected[device.type], _fallbacks[device.type] = trusted, frozenset(slow)
    _row_column_statistics[device.type] = statistics or RowColumnStatistics
    return {op: description if op in trusted else "reference" for op in reference.__all__}


def fallbacks(device: torch.device) -> frozenset[str]:
    """The ops that the latest `select_backends` left to the reference, and as OP_fast_path those on plain kernels."""
    return _fallbacks.get(device.type, frozenset())


def choose_attention(
    device: torch.device, dtype: torch.dtype, force: str, shapes: OpShapes, rows: int, collective: Collective
) -> None:
    """After `select_backends`, choose a GPU's kernels for micro-batches of `rows`. All ranks must call it."""
    attention: Any = _selected[device.type].get("attention")
    if collective.any(not (shapes.attends and hasattr(attention, "use"))):
        if force != "auto":
            raise UserError(
                f"train.attention={force} needs a model with attention, and the triton back end to run it on every "
                "rank. Set train.attention=auto."
            )
        return
    from maskwork.ops.triton.attention.autotune import AttentionTuner  # Triton is there only where its back end is.

    tuner = AttentionTuner(device, dtype, shapes, rows, collective)
    if force != "auto":
        attention.use(collective.run_on_all(lambda: tuner.forced(force)))
    elif device.type == "cuda":  # The interpreter's times would say nothing.
        attention.use(tuner.fastest(torch.cuda.get_device_name(device)))


def row_column_statistics(device: torch.device) -> type[RowColumnStatistics]:
    """The selected back end's `RowColumnStatistics` if it has passed the self-check, and otherwise plain torch's."""
    return _row_column_statistics.get(device.type, RowColumnStatistics)


def _load(device: torch.device, force: str, allow_fallback: bool) -> tuple[object, str]:
    """The back end, or None for the reference, and its description."""
    if force not in CHOICES:
        raise UserError(f"There is no back end '{force}'. {did_you_mean(force, CHOICES)}")
    name = _BY_DEVICE.get(device.type, "reference") if force == "auto" else force
    if name == "reference":
        return None, name
    try:
        backend = importlib.import_module(f"maskwork.ops.{_MODULES.get(name, name)}").Backend(device)
        return backend, backend.description
    except (ImportError, UserError) as error:
        _fall_back(f"The {name} back end cannot run on {device}: {str(error).rstrip('.')}.", force, allow_fallback)
        return None, _MISSING


def _fall_back(problem: str, force: str, allowed: bool) -> None:
    """Warn that the reference takes over, or refuse that."""
    cost = "several times the time and memory"
    if force != "auto":
        raise UserError(
            f"{problem} train.backend={force} rules out any other. Fix that, or set train.backend=auto and "
            f"train.allow_fallback=true to use the reference, at {cost}."
        )
    if not allowed:
        raise UserError(f"{problem} Fix that, or set train.allow_fallback=true to use the reference, at {cost}.")
    logger.warning("%s Using the reference, at %s.", problem, cost)


def _offered(backend: object) -> dict[str, Callable[..., Any]]:
    return {op: getattr(backend, op) for op in reference.__all__ if callable(getattr(backend, op, None))}
