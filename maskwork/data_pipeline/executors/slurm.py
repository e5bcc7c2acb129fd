"""`--executor slurm`: a job array for each stage, which the command waits for.

Slurm's own variables, such as SBATCH_PARTITION and SBATCH_TIMELIMIT, say where and for how long the jobs run.
"""

import functools
import json
import logging
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from datatrove.executor.slurm import SlurmPipelineExecutor
from datatrove.utils.logging import logger as datatrove_logger

from maskwork.config.urls import conceal, redact_url
from maskwork.data_pipeline.executors.step import StageStep, TaskFailed
from maskwork.data_pipeline.prepare.stages import Executor, Stage, Task
from maskwork.data_pipeline.readers import InputFile
from maskwork.errors import Unavailable, UserError, exit_status
from maskwork.io.files import make_folder
from maskwork.io.log import print_log, showing_log

logger = logging.getLogger(__name__)

LOGS = Path("slurm_logs")
_SECRETS = "MASKWORK_SIGNED_URLS"
"""The variable in which the jobs get the inputs' secrets, as they get a store's credentials."""
_MOST_SECRET_BYTES = 120_000
"""Linux allows a variable 128 KiB."""
_LARGEST_ARRAY = 1000
_GIB_PER_JOB = 4


@dataclass(frozen=True)
class Slurm(Executor):
    jobs: int = 1
    """The most that run at once."""

    def __post_init__(self) -> None:
        if not shutil.which("sbatch"):
            raise UserError("--executor slurm needs Slurm's sbatch on the PATH. On one machine, use --executor local.")

    @property
    def workers(self) -> int:
        return self.jobs

    def execute(self, stage: Stage, tasks: Sequence[Task]) -> None:
        make_folder(LOGS)
        logs = Path(tempfile.mkdtemp(prefix=f"{stage.name}-", dir=LOGS)).absolute()
        with (logs / "stage.pickle").open("wb") as file:
            (pickler := _WithoutSecrets(file)).dump((stage, tasks))
        if len(secrets := json.dumps(pickler.secrets)) > _MOST_SECRET_BYTES:
            raise UserError("Slurm cannot take so many URLs with secrets. Use --shard I/N, or a store's own URLs.")
        executor = _Array(
            [StageStep(stage.title, functools.partial(_load, file.name))],
            len(tasks),
            time=None,
            partition=None,
            qos=None,
            mem_per_cpu_gb=_GIB_PER_JOB,
            workers=self.jobs,
            job_name=f"maskwork-{stage.name}",
            logging_dir=str(logs),
            slurm_logs_folder=str(logs),
            tasks_per_job=-(-len(tasks) // _LARGEST_ARRAY),
            sbatch_args={"wait": ""},
        )
        logger.info(f"{stage.title}: waiting for {len(tasks):,} tasks on Slurm. Their logs are in {logs}.")
        os.environ[_SECRETS] = secrets
        datatrove_logger.disable("datatrove")
        try:
            with suppress(subprocess.CalledProcessError):  # What is still pending tells.
                executor.launch_job()
        finally:
            datatrove_logger.enable("datatrove")
            del os.environ[_SECRETS]
        if failed := set(tasks).intersection(stage.pending()):
            raise _failure(logs, f"{len(failed):,} of {len(tasks):,} tasks did not finish.")


def _failure(logs: Path, summary: str) -> UserError:
    for path in sorted(logs.glob("*.error")):
        status, message = json.loads(path.read_bytes())
        return (Unavailable if status == exit_status(Unavailable()) else UserError)(f"{message} {summary}")
    if not any(logs.glob("*.out")):
        return UserError(
            f"Slurm ran no job. Set what sbatch asks for, such as SBATCH_PARTITION. All nodes must see {logs}."
        )
    return Unavailable(f"{summary} Their logs are in {logs}. Run the same command again to resume.")


class _WithoutSecrets(pickle.Pickler):
    """Takes the secrets out of all input files."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.secrets: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, InputFile) and value.request):
            return NotImplemented
        self.secrets.append(value.request)
        return _with_secret, (value.url, value.size, value.version, len(self.secrets) - 1)


def _with_secret(url: str, size: int, version: str, number: int) -> InputFile:
    request = json.loads(os.environ[_SECRETS])[number]
    conceal(request)  # Messages are cleared of the secrets that are known.
    return InputFile(url, size, version, request)


@functools.cache
def _load(path: str) -> tuple[Stage, Sequence[Task]]:
    """What this user's own command has just written, in a folder that only they can open."""
    loaded: tuple[Stage, Sequence[Task]] = pickle.loads(Path(path).read_bytes())
    return loaded


class _Array(SlurmPipelineExecutor):  # type: ignore[misc]
    """Starts this Python, quotes its paths, and leaves to the cluster what is not set."""

    def get_sbatch_args(self, max_array: int = 1) -> dict[str, Any]:
        arguments = {key: value for key, value in super().get_sbatch_args(max_array).items() if value is not None}
        return arguments | {key: f'"{arguments[key]}"' for key in ("output", "error")}

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        pickled = self.logging_dir.resolve_paths("executor.pik")
        command = shlex.join([sys.executable, "-P", "-m", "datatrove.tools.launch_pickled_pipeline", pickled])
        return str(super().get_launch_file_contents(sbatch_args, command))

    def launch_merge_stats(self) -> None:
        """The manifest has the counts."""

    def run(self) -> None:
        """In a job of the array. A mistake is left for the command to report."""
        os.environ["RAYON_NUM_THREADS"] = "1"
        try:
            with showing_log():
                super().run()
        except TaskFailed as failed:
            if not isinstance(error := failed.error, UserError):
                raise error from None
            print_log(f"error: {error}")
            report = Path(self.slurm_logs_folder, f"{os.environ['SLURM_ARRAY_TASK_ID']}.error")
            report.write_text(json.dumps([exit_status(error), redact_url(str(error))]))
            sys.exit(exit_status(error))
