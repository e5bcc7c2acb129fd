"""Commands that put a model to a task."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maskwork.distributed.stopping import StopRequests
from maskwork.launcher.arguments import count_option, input_path, local_path, result_file
from maskwork.launcher.commands.train import print_summary
from maskwork.launcher.console import JsonOption, ModelArgument, Overrides, counted, print_result
from maskwork.launcher.ranked import RanksOption, RestartsOption, on_ranks
from maskwork.tasks.commands.jobs import (
    PREDICTED,
    SCORED,
    TUNED,
    evaluate_job,
    finetune_job,
    predict_job,
    used_settings,
)

if TYPE_CHECKING:
    from maskwork.distributed.context import DistContext

TaskName = StrEnum("TaskName", PREDICTED)  # type: ignore[misc]
TunedName = StrEnum("TunedName", TUNED)  # type: ignore[misc]
ScoredName = StrEnum("ScoredName", SCORED)  # type: ignore[misc]
TrainFile = Annotated[str, typer.Option("--train", metavar="FILE", parser=input_path, help="Examples to train on.")]
ValidFile = Annotated[str, typer.Option("--valid", metavar="FILE", parser=input_path, help="Examples to score on.")]
DataFile = Annotated[str, typer.Option("--data", metavar="FILE", parser=input_path, help="The examples.")]
TargetFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", parser=input_path, help="For line-aligned files, the one with the targets."),
]
RunFolder = Annotated[Path, typer.Option("--out", metavar="RUN", parser=local_path, help="The run folder.")]
Limit = Annotated[int | None, count_option(help="Take only the first N examples; for pairs, of each file.")]
Predictions = Annotated[
    Path | None, typer.Option(metavar="FILE.jsonl", parser=result_file, help="Write each scored example's prediction.")
]


def _print_scores(scores: dict[str, Any], as_json: bool) -> None:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key}={json.dumps(item)}" for key, item in value.items() if item is not None) or "none"
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    by_file = scores.get("accuracy_by_file", {})
    lines = [f"{name:<20}{shown(value)}" for name, value in scores.items() if value is not by_file]
    lines += [f"{accuracy:5.1f}  {file}" for file, accuracy in by_file.items() if len(by_file) > 1]
    print_result(scores, "\n".join(lines), as_json)


def finetune(
    task: TunedName,
    model: ModelArgument,
    train: TrainFile,
    valid: ValidFile,
    out: RunFolder,
    overrides: Overrides = None,
    train_target: TargetFile = None,
    valid_target: TargetFile = None,
    predictions: Predictions = None,
    ranks: RanksOption = None,
    max_restarts: RestartsOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a model, keeping its best checkpoint. The same command again resumes."""
    files = (train, train_target), (valid, valid_target)
    job = finetune_job(task.value, model, overrides or (), *files, out, predictions)
    on_ranks(*job, ranks, max_restarts, show=lambda summary: print_summary(summary, as_json))


def evaluate(
    task: ScoredName,
    model: ModelArgument,
    data: DataFile,
    overrides: Overrides = None,
    target: TargetFile = None,
    limit: Limit = None,
    predictions: Predictions = None,
    draws: Annotated[
        int | None,
        count_option(help="lm: score the text so many times, with other masks.", show_default="1; 8 for diffusion"),
    ] = None,
    ranks: RanksOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on a file. Scores run up to 100; `lm` gives the loss under the model's objective."""
    job = evaluate_job(task.value, model, overrides or (), data, target, limit, predictions, draws)
    _print_scores(on_ranks(*job, ranks), as_json)


def predict(
    task: TaskName,
    model: ModelArgument,
    data: DataFile,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", parser=result_file, help="Write the lines to this file.")
    ] = None,
    limit: Limit = None,
    ranks: RanksOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a JSON line with the model's answer to each example of a file, which needs no labels."""
    result = on_ranks(*predict_job(task.value, model, overrides or (), data, limit, out), ranks)
    if out or as_json:
        print_result(result, f"Wrote {counted(result['examples'], 'prediction')} to {out}." if out else "", as_json)
    else:
        for line in result["predictions"]:
            print_result(line, "", as_json=True)


def attack(
    model: ModelArgument,
    data: DataFile,
    out: Annotated[Path, typer.Option(metavar="FILE.json", parser=result_file, help="The SQuAD file to write.")],
    overrides: Overrides = None,
    limit: Limit = None,
    ranks: RanksOption = None,
    as_json: JsonOption = False,
) -> None:
    """Insert text that misleads a reader into each question's passage. The same command again resumes."""

    def work(world: "DistContext", stops: StopRequests) -> dict[str, float] | None:
        from maskwork.tasks.adversarial import attacking

        return attacking.attack(model, data, out, overrides or (), world, stops, limit)

    def show(scores: dict[str, float] | None) -> None:
        if scores:
            _print_scores(scores, as_json)
        else:
            print_result({"stopped": True}, "Stopped. The same command resumes from here.", as_json)

    on_ranks(work, used_settings("attack", overrides or ()), ranks, show=show)


def harden(
    model: ModelArgument,
    train: TrainFile,
    valid: ValidFile,
    out: RunFolder,
    overrides: Overrides = None,
    ranks: RanksOption = None,
    max_restarts: RestartsOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Attack a reader and retrain it on the attacks, in rounds. The same command again resumes."""

    def work(world: "DistContext", stops: StopRequests) -> dict[str, Any]:
        from maskwork.tasks.adversarial import hardening

        return hardening.harden(model, train, valid, out, overrides or (), world, stops)

    values = used_settings("harden", overrides or ())
    on_ranks(work, values, ranks, max_restarts, show=lambda result: _print_rounds(result, out, as_json))


def _print_rounds(result: dict[str, Any], out: Path, as_json: bool) -> None:
    lines = [
        f"Round {r['round']}: loss {r['attack_loss']:.2f} on {r['attacked']} fresh attacks; "
        f"clean F1 {r['clean_before']['f1']:.2f} -> {r['clean_after']['f1']:.2f}"
        for r in result["rounds"]
    ]
    ending = f"Stopped by {result['stopped_by']}." if result["stopped_by"] else f"The hardened model is {out}."
    print_result(result, "\n".join([*lines, ending]), as_json)
