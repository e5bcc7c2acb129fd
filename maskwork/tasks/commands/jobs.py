"""From the arguments of a command on a saved model to its work, with all that can be refused before any rank starts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from maskwork.distributed.stopping import StopRequests
from maskwork.errors import BadValue, UserError, did_you_mean
from maskwork.runs.layout import RunFiles

if TYPE_CHECKING:
    from maskwork.config.loading import Override
    from maskwork.distributed.context import DistContext
    from maskwork.training.run import Summary

Result = TypeVar("Result")

PREDICTED = ("classify", "regress", "qa", "seq2seq")
TUNED = (*PREDICTED, "embed")
SCORED = ("lm", "pairs", *PREDICTED, "retrieval")


class Job(NamedTuple, Generic[Result]):
    """Work for every rank."""

    work: Callable[["DistContext", StopRequests], Result]
    values: dict[str, Any]
    """The user's settings, which say how the ranks meet."""


def finetune_job(
    task: str,
    model: str,
    overrides: Sequence["Override"],
    train: tuple[str, str | None],
    valid: tuple[str, str | None],
    out: Path,
    predictions: Path | None,
) -> Job["Summary"]:
    """`train` and `valid` each name a file, and any second one with the targets."""

    def work(world: "DistContext", stops: StopRequests) -> "Summary":
        from maskwork.tasks.base import Files
        from maskwork.tasks.finetuning import finetune

        return finetune(task, model, Files(*train), Files(*valid), out, overrides, world, stops, predictions)

    _check_task(task, TUNED)
    if predictions and RunFiles(out).includes(predictions):
        raise UserError(f"{predictions} would be part of the run in {out}. Choose another name.")
    _claim(predictions, "finetune", *train, *valid)
    return Job(work, used_settings("finetune", overrides, task))


def evaluate_job(
    task: str,
    model: str,
    overrides: Sequence["Override"],
    data: str,
    target: str | None,
    limit: int | None,
    predictions: Path | None,
    draws: int | None,
) -> Job[dict[str, Any]]:
    def work(world: "DistContext", stops: StopRequests) -> dict[str, Any]:
        from maskwork.tasks.base import Files
        from maskwork.tasks.evaluation import evaluate_pairs, evaluate_task
        from maskwork.tasks.likelihood import evaluate_lm

        stops.release()
        if task == "lm":
            return evaluate_lm(model, data, overrides, world, limit, draws)
        if task == "pairs":
            return evaluate_pairs(model, data, overrides, world, limit, predictions)
        kind = "embed" if task == "retrieval" else task
        return evaluate_task(kind, model, Files(data, target), overrides, world, limit, predictions)

    _check_task(task, SCORED)
    if draws and task != "lm":
        raise UserError("--draws is for `evaluate lm`.")
    if target and task == "pairs":
        raise UserError("`evaluate pairs` takes no --target.")
    if (target or predictions) and task == "lm":
        raise UserError("`evaluate lm` takes neither --target nor --predictions.")
    _claim(predictions, "evaluate", data, target)
    return Job(work, used_settings(f"evaluate {task}" if task in ("lm", "pairs") else "evaluate", overrides, task))


def predict_job(
    task: str, model: str, overrides: Sequence["Override"], data: str, limit: int | None, out: Path | None
) -> Job[dict[str, Any]]:
    """Its result has the `predictions`; or if they are written to `out`, their number."""

    def work(world: "DistContext", stops: StopRequests) -> dict[str, Any]:
        from maskwork.tasks.evaluation import predict_file

        stops.release()
        lines = predict_file(task, model, data, overrides, world, limit, out)
        return {"examples": len(lines), "out": str(out)} if out else {"predictions": lines}

    _check_task(task, PREDICTED)
    _claim(out, "predict", data, option="--out")
    return Job(work, used_settings("predict", overrides))


def used_settings(command: str, overrides: Sequence["Override"], task: str = "") -> dict[str, Any]:
    """The overrides' keys and values. Those that the command has no use for are refused, or named in a warning."""
    from maskwork.config import read_settings
    from maskwork.tasks.commands.unused_settings import check_all_used

    values, has_objective = read_settings({}, overrides), task in ("embed", "retrieval")
    check_all_used(command, {key: value for key, value in values.items() if key != "objective" or not has_objective})
    return values


def result_path(location: str | Path) -> Path:
    """A file that a command writes or replaces. It may lie in a run folder, but not be the run's."""
    from maskwork.config.values import local_path
    from maskwork.runs.run import Run

    path = local_path(location)
    if (run := Run.around(path)) and RunFiles(run).includes(path):
        raise BadValue(f"{path} is part of the run in {run}. Choose another name.")
    return path


def _check_task(task: str, known: Sequence[str]) -> None:
    if task not in known:
        raise UserError(f"There is no task {task!r:.80} here. {did_you_mean(str(task), known)}")


def _claim(result: Path | None, command: str, *inputs: str | None, option: str = "--predictions") -> None:
    """Even the command's own earlier result is not replaced if it is an input, by name or through a folder or glob."""
    if not result:
        return
    from maskwork.config.urls import is_url
    from maskwork.data_pipeline.readers import find_inputs
    from maskwork.io.outputs import claim_output

    local = [name.removeprefix("file://") for name in inputs if name]
    local = [name for name in local if not is_url(name)]
    read = [*local, *(file.url for file in find_inputs(local if result.exists() else ()))]
    if any(Path(name).resolve() == result.resolve() for name in read):
        raise UserError(f"{option} would overwrite the examples in {result}. Choose another file.")
    claim_output(result, command)
