"""Which implementation runs each op.

A back end is a package beside `reference/`, imported on first use. Its `Backend(device)` offers any of the
reference's functions under the same names, and a `description` such as "cpu (avx2)"; or it raises
`UserError` to say why it cannot run there.
"""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from maskwork.config.training import BackendName
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError, did_you_mean
from maskwork.ops import reference
from maskwork.ops.matrix_lines import MatrixLines, find_problem
from maskwork.ops.selfcheck import OpShapes, find_problems, self_check_cases

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger(__name__)

CHOICES = get_args(BackendName)
_MODULES = {"apex": "triton.with_apex"}
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}

# Device type -> op -> the function that stands in for the reference.
_selected: dict[str, dict[str, Callable[..., Any]]] = {}
# Device type -> the back end that `select_backends` chose, or None for the reference.
_backends: dict[str, object] = {}


def dispatched(definition: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """The op that a reference function defines, run by the back end of its first argument's device."""

    name = definition.__name__

    @functools.wraps(definition)
    def op(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if x.dtype == torch.float64 or x.is_meta or isinstance(x, FakeTensor):
            return definition(x, *args, **kwargs)
        kind = "cpu" if x.is_cpu else x.device.type
        if kind not in _selected:
            _selected[kind] = _offered(_load(x.device, "auto")[0])
        result: R = _selected[kind].get(name, definition)(x, *args, **kwargs)
        return result

    return op


def select_backends(
    device: torch.device, dtype: torch.dtype, force: str = "auto", shapes: OpShapes | None = None
) -> dict[str, str]:
    """Choose each op's back end for this kind of device, and return their descriptions.

    An op that fails the self-check on a model of these shapes is left to the reference.
    """
    backend, description = _load(device, force)
    trusted = _offered(backend)
    problems = find_problems(trusted, self_check_cases(shapes or OpShapes(), device, dtype)) if trusted else {}
    for op, problem in problems.items():
        where = f"{op} of {description}, in {dtype} on {device}"
        logger.warning("SELF-CHECK FAILED: %s: %s. Using the slower reference for this op.", where, problem)
        del trusted[op]
    _selected[device.type], _backends[device.type] = trusted, backend
    return {op: description if op in trusted else "reference" for op in reference.__all__}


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
    from maskwork.ops.triton.autotune import AttentionTuner  # Triton is there only where its back end is.

    tuner = AttentionTuner(device, dtype, shapes, rows, collective)
    if force != "auto":
        attention.use(collective.run_on_all(lambda: tuner.forced(force)))
    elif device.type == "cuda":  # The interpreter's times would say nothing.
        attention.use(tuner.fastest(torch.cuda.get_device_name(device)))


def matrix_lines(device: torch.device) -> type[MatrixLines]:
    """The selected back end's `MatrixLines`, if it passes the self-check. Only a run that needs it pays for that."""
    fast: type[MatrixLines] = getattr(_backends.get(device.type), "matrix_lines", MatrixLines)
    if fast is not MatrixLines and (problem := find_problem(fast, device)):
        logger.warning("SELF-CHECK FAILED: %s on %s: %s. Using plain torch instead.", fast.__name__, device, problem)
        return MatrixLines
    return fast


def _load(device: torch.device, force: str) -> tuple[object, str]:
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
        problem = f"The {name} back end cannot run on {device}: {error}"
        if force != "auto":
            raise UserError(f"{problem} Mend that, or choose the back end 'auto'.") from error
        logger.warning("%s Using the reference ops, which are several times slower.", problem)
        return None, "reference"


def _offered(backend: object) -> dict[str, Callable[..., Any]]:
    return {op: getattr(backend, op) for op in reference.__all__ if callable(getattr(backend, op, None))}
