"""From the options of `data prepare` to the executor that runs its tasks."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from maskwork.data_pipeline.executors.indexed import Indexed
from maskwork.data_pipeline.prepare.stages import Executor, OnProgress
from maskwork.distributed.collective import Collective
from maskwork.distributed.launcher_env import mpi_collective
from maskwork.errors import UserError, require
from maskwork.monitoring.progress import ProgressDisplay

_SLURM_JOBS = 256


def chosen_executor(name: str | None, workers: int | None, shard: str | None) -> Executor:
    """Without a name or a shard: this process, or all that mpirun has started."""
    if workers and not name:
        raise UserError("--workers is for an executor. Add --executor local, or --executor slurm.")
    if shard is None:
        return _executor(name, workers, Collective() if name else mpi_collective())
    found = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard takes I/N, where I counts from 0 to N - 1, as in 0/8. It got '{shard}'.")
    if name == "slurm":
        raise UserError("--executor slurm makes its own tasks. Give it or --shard, not both.")
    return Indexed(index=int(found[1]), count=int(found[2]), within=_executor(name, workers, Collective()))


def _executor(name: str | None, workers: int | None, collective: Collective) -> Executor:
    display = partial(_display, shown=collective.rank == 0)
    if not name:
        return Executor(collective, display)
    require("datatrove", extra="datatrove", purpose=f"--executor {name}")
    from maskwork.data_pipeline.executors.local import Local
    from maskwork.data_pipeline.executors.slurm import Slurm

    if name == "slurm":
        return Slurm(jobs=workers or _SLURM_JOBS)
    return Local(display=display, processes=workers or len(os.sched_getaffinity(0)))


@contextmanager
def _display(title: str, total: int, shown: bool) -> Iterator[OnProgress]:
    with closing(ProgressDisplay(title, total, shown=shown)) as progress:
        yield progress.advance
