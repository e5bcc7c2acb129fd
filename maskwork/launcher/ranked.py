"""Running a command's work on every rank, however the ranks were started."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from maskwork.distributed.launcher_env import discover_ranks
from maskwork.distributed.stopping import SUPERVISED, StopRequests
from maskwork.errors import UserError, may_pass
from maskwork.io.imports import without_collecting
from maskwork.launcher.arguments import count_option

if TYPE_CHECKING:
    from maskwork.distributed.context import DistContext

RanksOption = Annotated[
    int | None, count_option("--ranks", help="Start and supervise this many ranks on this machine.")
]
RestartsOption = Annotated[
    int, count_option("--max-restarts", least=0, help="Restart from the last checkpoint after a rank dies or hangs.")
]

Result = TypeVar("Result")


def job_size(ranks: int | None) -> int:
    """How many ranks the whole job has, where `ranks` is the command's --ranks."""
    discover_ranks()
    return int(os.environ.get("WORLD_SIZE", 1)) * (1 if SUPERVISED in os.environ else ranks or 1)


def on_ranks(
    work: Callable[["DistContext", StopRequests], Result],
    values: dict[str, Any],
    ranks: int | None = None,
    max_restarts: int = 0,
    check: Callable[[int], None] | None = None,
    show: Callable[[Result], None] | None = None,
) -> Result:
    """Run `work` on every rank of a job with the settings `values`. It returns on rank 0; the other processes exit.

    With `ranks` or `max_restarts`, this process supervises the ranks, after it has called `check` with their number.
    Work that can stop before its end gives `show`, which prints the result before any rank exits with
    `train.stopped_status`. At that exit, a launcher may kill the others.
    """
    from maskwork.config import train_settings

    settings = train_settings(values)
    stops = StopRequests().listen()
    discover_ranks()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    supervised = SUPERVISED in os.environ
    if ((ranks or 1) > 1 or max_restarts) and not supervised:
        with without_collecting():
            from maskwork.launcher.supervisor import supervise

        try:
            if check:
                check(job_size(ranks))
        except UserError as error:
            if not may_pass(error):  # The ranks meet an outage again, and are then restarted.
                raise
        raise typer.Exit(supervise(sys.argv[1:], ranks or 1, max_restarts, stops, settings.stopped_status))
    with without_collecting():
        from maskwork.distributed.context import init_distributed

    if int(os.environ.get("RANK", 0)):
        # The ops and the endpoint can fail on one rank alone; all else is said by rank 0.
        logging.getLogger("maskwork").setLevel(logging.ERROR)
        for name in ("ops", "monitoring", "io.storage", "distributed.rendezvous"):
            logging.getLogger(f"maskwork.{name}").setLevel(logging.WARNING)
    # A supervisor has started all ranks, so they are sure to meet, and can then stop as one.
    with init_distributed(settings, None if supervised else stops) as world:
        result = work(world, stops)
        if show and world.rank == 0:
            show(result)
        stopped = stops.stopped and settings.stopped_status
        if stopped:
            world.collective.run_on_rank0(sys.stdout.flush)
    if stopped and supervised:
        Path(os.environ[SUPERVISED]).write_text("stopped")
    elif stopped:
        raise typer.Exit(settings.stopped_status)
    if world.rank:
        raise typer.Exit(0)
    return result
