"""`maskwork train`."""

import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maskwork.distributed.stopping import SUPERVISED, StopRequests
from maskwork.launcher.arguments import local_path
from maskwork.launcher.console import ConfigArgument, JsonOption, Overrides, discard, print_result
from maskwork.launcher.ranked import RanksOption, RestartsOption, job_size, on_ranks

if TYPE_CHECKING:
    from maskwork.distributed.context import DistContext
    from maskwork.training.run import Summary

logger = logging.getLogger(__name__)


def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    ranks: RanksOption = None,
    max_restarts: RestartsOption = 0,
    amend: Annotated[bool, typer.Option("--amend", help="On resume, make changed settings a new phase.")] = False,
    deepspeed_config: Annotated[
        Path | None,
        typer.Option(
            "--deepspeed_config",
            "--deepspeed-config",
            metavar="FILE",
            parser=local_path,
            help="A DeepSpeed configuration, whose keys become settings.",
        ),
    ] = None,
    deepspeed: Annotated[bool, typer.Option("--deepspeed", hidden=True)] = False,  # DeepSpeed's users add it by habit.
    as_json: JsonOption = False,
) -> None:
    """Pretrain a model. The same command again resumes it."""
    from maskwork.config.loading import dotted, extended
    from maskwork.training.written import check_written, read_command

    given = overrides or []
    command = read_command(config, given)
    if deepspeed_config:
        own = extended(command.file, command.arguments)
        command = read_command(config, [*given, _translated(deepspeed_config, own, command.values, job_size(ranks))])
    places = check_written(command.values)

    def check(count: int) -> None:
        """No ranks are started for a new run that they would refuse. Only they can tell for one that has begun."""
        from maskwork.planning.layout import check_layouts
        from maskwork.runs.models import may_be_checkpoint
        from maskwork.runs.run import Run
        from maskwork.training.facts import resolve_new_run

        may_have_begun = places.branch_from or places.checkpoint.remote or Run(places.out).exists()
        # To open a checkpoint is to hash it, which the ranks do once, and together.
        models = filter(None, (places.init_from, dotted(command.values).get("teacher.model")))
        if not (may_have_begun or any(may_be_checkpoint(str(name)) for name in models)):
            check_layouts(resolve_new_run(command)[0], count)

    def work(world: "DistContext", stops: StopRequests) -> "Summary":
        from maskwork.training.run import pretrain

        return pretrain(command, world, stops, amend)

    on_ranks(work, command.values, ranks, max_restarts, check, show=lambda summary: print_summary(summary, as_json))


def _translated(path: Path, own: dict[str, Any], merged: dict[str, Any], ranks: int) -> dict[str, Any]:
    """The settings that a DeepSpeed configuration stands for. The job's first process says what they are."""
    from maskwork.launcher.deepspeed_file import DeepSpeedFile

    file = DeepSpeedFile(path, own, merged, ranks)
    if os.environ.get("RANK", "0") == "0" and SUPERVISED not in os.environ:
        ours = {key: value for key, value in file.settings.items() if not key.startswith("parallel.deepspeed.")}
        written = " ".join(f"{key}={json.dumps(value)}".replace('"', "") for key, value in ours.items())
        logger.info("%s gives %d tuning keys, and: %s", path, len(file.settings) - len(ours), written or "nothing else")
        if file.without_effect:
            logger.info("These keys of it have no effect: %s.", ", ".join(file.without_effect))
        for warning in file.warnings:
            logger.warning(warning)
    return file.settings


def print_summary(summary: "Summary", as_json: bool) -> None:
    ending = f"Stopped by {summary.stopped_by} and saved" if summary.stopped_by else "Finished"
    figures = {"loss": summary.loss, "held-out loss": summary.valid_loss}
    lines = [
        f"{ending} at step {summary.step} in {summary.out}."
        + "".join(f" {name.capitalize()} {value:.3f}." for name, value in figures.items() if value is not None)
    ]
    if summary.first_valid_loss is not None:
        lines.append(f"Before training, the held-out loss was {summary.first_valid_loss:.3f}.")
    for title, scores in (
        ("Before training", summary.first_scores),
        (f"Best, at step {summary.best_step}", summary.best_scores),
        ("Latest", None if summary.best_scores else summary.last_scores),
    ):
        if scores:
            lines.append(f"{title}: {', '.join(f'{name} {value:.2f}' for name, value in scores.items())}")
    try:
        print_result(asdict(summary) | {"out": str(summary.out)}, "\n".join(lines), as_json)
        sys.stdout.flush()
    except OSError as error:  # The run is saved. Another exit status would have it taken for a crash.
        discard(sys.stdout)
        logger.warning("Cannot write to standard output: %s. %s", error.strerror, lines[0])
