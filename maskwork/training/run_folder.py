"""The run folder: claiming it, and deciding whether a command may go on with what it holds.

A command that is refused leaves the folder as it was. Nothing in it is changed before `RunFolder.begin`, but for raw
text that is prepared into `data`.
"""

import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import MANIFEST, Checkpoint
from maskwork.checkpoint.saved_model import open_model
from maskwork.config import Settings, dump_config, read_settings
from maskwork.data_pipeline.prepare.run_cache import remove_unused_copies
from maskwork.data_pipeline.tokenizer.bundle import TOKENIZER, TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.distributed.stopping import STOP_FILE
from maskwork.errors import UserError
from maskwork.io import history
from maskwork.io.files import lock_folder, visible_entries, write_atomically
from maskwork.monitoring.status import STATUS, heartbeat
from maskwork.training.amendment import StoredRun
from maskwork.training.job import Job
from maskwork.training.resolve import with_vocabulary

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"
_CLAIM = ".claim"


@dataclass
class RunFolder:
    """A run folder that this job holds, with the checkpoint to resume from, if it has one."""

    path: Path
    collective: Collective
    checkpoint: Checkpoint | None
    restarts: int
    old_stop: bool
    """Whether a STOP file was there before this job, and so is not meant for it."""
    parent: Path | None = None
    """While a branch has only the checkpoint of another run: the folder with that run's tokenizer and history."""
    digests: dict[str, str] = field(default_factory=dict)
    """What this run's checkpoints record as `CheckpointManifest.digests`."""
    state: str | None = None
    """What this job last wrote to status.json."""

    def stored_run(self, family: str, amend: bool = False) -> StoredRun | None:
        """The run that a command for this family would go on with. Making a branch is an amendment too."""
        has_steps = (self.path / history.FILE).is_file() and (self.path / history.FILE).stat().st_size
        if not (self.checkpoint or has_steps):
            return None
        stored = self.checkpoint or read_settings(self.path / CONFIG)
        return StoredRun.of(self.parent or self.path, stored, family, amend or bool(self.parent))

    def resumed_bundle(self, settings: Settings, stored: StoredRun | None) -> TokenizerBundle | None:
        """On rank 0, the tokenizer of the run to resume. Other settings are refused here, before text is prepared."""
        folder = self.parent or self.path

        def load() -> TokenizerBundle | None:
            if self.collective.rank or not (stored and self.checkpoint and (folder / TOKENIZER).is_file()):
                return None
            bundle = TokenizerBundle.load(folder)
            self.checkpoint.check_tokenizer(bundle, folder)
            stored.check(with_vocabulary(settings, bundle))
            return bundle

        return self.collective.run_on_all(load)

    def begin(self, job: Job) -> None:
        """Refuse a job that is not this folder's run. Otherwise record it, and clear away what a crash has left."""
        self.digests = self.collective.run_on_rank0(lambda: self._accept(job))
        self.collective.run_on_rank0(lambda: self._record(job))
        self.mark("running")

    def mark(self, state: str, **details: Any) -> None:
        """Write status.json. Launchers misreport how a job ended, so the job says so itself."""
        self.state = state
        if self.collective.rank == 0:
            with suppress(OSError):
                write_atomically(self.path / STATUS, json.dumps({"state": state, "restarts": self.restarts, **details}))

    def _accept(self, job: Job) -> dict[str, str]:
        """Check the job against the run, and give the digests that its checkpoints will hold."""
        digests = job.digests()
        if self.checkpoint is None:
            return digests
        manifest = self.checkpoint.manifest
        began_from = manifest.config["model"]["init_from"]
        # A checkpoint of release 0.1.0 has only the model's name.
        by_name = digests.get("start") if began_from and began_from == job.config.model.init_from else None
        if job.start and "start" in digests and digests["start"] != manifest.digests.get("start", by_name):
            raise UserError(
                f"The run in {self.path} began from {began_from or 'random weights'}, not from {job.start.name}. "
                "Choose another `out`. To go on with that run, name its model as before; the model need not exist "
                "any more."
            )
        if job.bundle:
            self.checkpoint.check_tokenizer(job.bundle, self.parent or self.path)
        if manifest.digests.get("held_out", digests.get("held_out")) != digests.get("held_out"):
            raise UserError(
                f"The run in {self.path} chose its best checkpoint on other examples than those of --valid. "
                "Choose another `out`, or score the run on them with `maskwork evaluate`."
            )
        if job.start and "start" not in digests:
            logger.info("%s has its own weights by now, so %s is not read again.", self.path, job.start.name)
        if (step := manifest.progress.step) > job.config.train.steps:
            logger.warning("train.steps is %d, but %s has reached step %d.", job.config.train.steps, self.path, step)
        return manifest.digests | digests

    def _record(self, job: Job) -> None:
        checkpoints = CheckpointDir(self.path)
        try:
            checkpoints.delete_stale(".partial", ".old")
            if self.checkpoint:
                checkpoints.set_aside_after(self.checkpoint.manifest.progress.step)
            if self.old_stop:
                (self.path / STOP_FILE).unlink(missing_ok=True)
            write_atomically(self.path / CONFIG, dump_config(job.config))
            if job.bundle and (self.parent or not (self.checkpoint and (self.path / TOKENIZER).is_file())):
                job.bundle.save(self.path)
            if self.parent and self.checkpoint and (self.parent / history.FILE).is_file():
                history.copy_history(self.parent, self.path, self.checkpoint.manifest.progress.step)
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        if job.locations:
            remove_unused_copies(self.path / "data", job.locations)


@contextmanager
def claim_run_folder(settings: Settings, collective: Collective) -> Iterator[RunFolder]:
    """Lock the folder against other jobs, check that all ranks see it, and find the checkpoint to go on from."""
    path, branch_from = settings.out, settings.train.branch_from

    def claim() -> tuple[dict[str, Any], bool, list[Path]]:
        ours = (path / CONFIG).is_file() and any((path / name).exists() for name in (".lock", "checkpoints"))
        leftovers = {"data"} if (path / ".lock").exists() else set()
        if not ours and (path.is_file() or {entry.name for entry in visible_entries(path)} - leftovers):
            raise UserError(f"{path} exists and is not a run folder. Nothing is overwritten: choose another `out`.")
        held.enter_context(lock_folder(path))
        held.enter_context(heartbeat(path))
        return _status(path), (path / STOP_FILE).exists(), visible_entries(path / "data")

    with ExitStack() as held:
        status, old_stop, prepared = collective.run_on_rank0(claim)
        _check_shared(path, collective)
        checkpoint = CheckpointDir(path).newest(collective)
        if checkpoint is None:
            collective.run_on_rank0(lambda: _check_never_saved(path, status))
        folder = RunFolder(path, collective, checkpoint, status.get("restarts", -1) + 1, old_stop)
        if branch_from:
            collective.run_on_rank0(lambda: _check_is_branch(folder, branch_from))
        if branch_from and checkpoint is None:
            parent = open_model(branch_from, collective, settings.model.family)
            folder.checkpoint, folder.parent = parent.checkpoint, parent.folder
        try:
            yield folder
        except BaseException as error:
            if folder.state == "running":
                folder.mark("failed", error=str(error) or type(error).__name__)
            elif isinstance(error, UserError) and checkpoint and folder.state is None and collective.rank == 0:
                for copy in set(visible_entries(path / "data")) - set(prepared):
                    shutil.rmtree(copy, ignore_errors=True)  # The run was refused for this text.
            raise


def _check_is_branch(folder: RunFolder, branch_from: str) -> None:
    """A branch begins in a folder of its own, from a checkpoint that it then never reads again."""
    origin, steps = Path(branch_from), folder.path / history.FILE
    if folder.checkpoint or (steps.is_file() and steps.stat().st_size):
        stored = folder.checkpoint.manifest.config if folder.checkpoint else read_settings(folder.path / CONFIG)
        began = stored.get("train", {}).get("branch_from")
        if not began or Path(began).resolve() != origin.resolve():
            raise UserError(
                f"{folder.path} already holds a run that is no branch from {branch_from}. A branch is a new run, "
                "which leaves the first as it is: choose another `out`."
            )
    if not folder.checkpoint and not ((origin / MANIFEST).is_file() or (origin / CONFIG).is_file()):
        kept = ", ".join(path.name for path in sorted(origin.parent.glob("step-*")) if not path.suffix)
        raise UserError(
            f"train.branch_from={branch_from} is neither a checkpoint nor a run. "
            + (f"{origin.parent} has: {kept}." if kept else "To start from a model's weights, set model.init_from.")
        )


def _check_shared(path: Path, collective: Collective) -> None:
    """Rank 0 makes a file, and all ranks look for it."""

    def make() -> str:
        name = f"{_CLAIM}-{secrets.token_hex(8)}"
        try:
            (path / name).touch()
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}.") from error
        return name

    def look() -> None:
        # Listing the folder makes a network file system look again.
        if not path.is_dir() or token not in (entry.name for entry in path.iterdir()):
            raise UserError(
                f"Rank {collective.rank} does not see the same {path} as rank 0. All nodes must share `out`."
            )

    token = collective.run_on_rank0(make)
    try:
        collective.all_gather_result(look)
    finally:
        if collective.rank == 0:
            (path / token).unlink(missing_ok=True)


def _check_never_saved(path: Path, status: dict[str, Any]) -> None:
    """A run that died before its first checkpoint starts again. One whose checkpoints have gone does not."""
    checkpoints = CheckpointDir(path)
    others = [entry for entry in checkpoints.folder.glob("step-*") if entry.suffix != ".partial"]
    if others or status.get("state") in ("stopped", "finished"):
        raise UserError(
            f"The run in {path} has saved before, but {checkpoints.folder} now holds no checkpoint named step-N. "
            "Put one back. To start again, choose another `out` or remove the whole folder."
        )


def _status(path: Path) -> dict[str, Any]:
    """What the job before this one wrote to status.json, if that can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        status = json.loads((path / STATUS).read_text())
        return {"restarts": int(status["restarts"]), "state": status["state"]}
    return {}
