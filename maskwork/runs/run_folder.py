"""A run folder that a job holds: whether the command may go on with it, and what the job records there.

A command that is refused leaves the folder as it was. Nothing in it is changed before `RunFolder.begin`, but for raw
text that is prepared into `data`.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskwork.runs.directory import CheckpointDir
from maskwork.checkpoint.format import MANIFEST, Checkpoint, drop_secrets
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Settings, dump_config
from maskwork.config.urls import had_secrets
from maskwork.data_pipeline.prepare.run_cache import remove_unused_copies
from maskwork.data_pipeline.tokenizer.bundle import TOKENIZER, TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.distributed.stopping import STOP_FILE
from maskwork.errors import UserError
from maskwork.runs import history
from maskwork.io.files import write_atomically
from maskwork.io.storage import is_url
from maskwork.runs.status import RecordedStatus
from maskwork.planning.amendment import StoredRun
from maskwork.runs.disks import Disk
from maskwork.training.job import Job
from maskwork.runs.remote_resume import RemoteStart
from maskwork.planning.resolve import with_vocabulary

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"


@dataclass
class RunFolder:
    """A run folder that this job holds, with the checkpoint to resume from, if it has one."""

    path: Path
    collective: Collective
    disk: Disk
    remote: RemoteStart | None
    checkpoint: Checkpoint | None
    restarts: int
    old_stop: bool
    """Whether a STOP file was there before this job, and so is not meant for it."""
    parent: Path | None = None
    """While a branch has only the checkpoint of another run: the folder with that run's tokenizer and history."""
    unsaved: dict[str, Any] | None = None
    """The settings of a run that has made steps, and has no checkpoint."""
    digests: dict[str, str] = field(default_factory=dict)
    """What this run's checkpoints record as `CheckpointManifest.digests`."""
    state: str | None = None
    """What this job last wrote to status.json."""
    amend: bool = False
    """Whether the command has --amend."""

    @property
    def source(self) -> Path:
        """The folder with the checkpoint's tokenizer."""
        return self.parent or (self.remote.download if self.remote and self.remote.fetched else self.path)

    def stored_run(self, family: str, amend: bool = False) -> StoredRun | None:
        """The run that a command for this family would go on with. Making a branch is an amendment too."""
        stored, self.amend = self.checkpoint or self.unsaved, amend
        return StoredRun.of(self.parent or self.path, stored, family, amend or bool(self.parent)) if stored else None

    def resumed_bundle(self, settings: Settings, stored: StoredRun | None) -> TokenizerBundle | None:
        """On rank 0, the tokenizer of the run to resume. Other settings are refused here, before text is prepared."""
        folder = self.source

        def load() -> TokenizerBundle | None:
            if self.collective.rank or not (stored and self.checkpoint and (folder / TOKENIZER).is_file()):
                return None
            self._check_has_moved(settings)
            bundle = TokenizerBundle.load(folder)
            self.checkpoint.check_tokenizer(bundle, folder)
            stored.check(with_vocabulary(settings, bundle))
            return bundle

        return self.collective.run_on_all(load)

    def begin(self, job: Job) -> None:
        """Refuse a job that is not this folder's run. Otherwise record it, and clear away what a crash has left."""
        if job.start and not self.checkpoint:
            _check_same_start(job.start, self.collective)
        self.digests = self.collective.run_on_rank0(lambda: self._accept(job))
        self.collective.run_on_all(lambda: self._record(job) if self.disk.leads else None)
        self.mark("running")

    def loaded(self, branch_from: str | None) -> None:
        """Every rank has read the checkpoint."""
        assert self.checkpoint
        step, name = self.checkpoint.manifest.progress.step, str(self.path)
        if remote := self.remote:
            name = remote.url if remote.fetched else name
            self.collective.run_on_all(lambda: remote.loaded(step))
        if self.parent:
            name = str(branch_from if is_url(str(branch_from)) else self.parent)
        logger.info("%s %s after step %d.", "Branching from" if self.parent else "Resuming", name, step)

    def mark(self, state: str, **details: Any) -> None:
        """Write status.json. Launchers misreport how a job ended, so the job says so itself."""
        self.state = state
        if self.collective.rank == 0:
            RecordedStatus(state=state, restarts=self.restarts, **details).write(self.path)

    def _check_has_moved(self, settings: Settings) -> None:
        """A run that moves comes with its command. Another `out` with another length is a new experiment."""
        if self.amend or not (self.checkpoint and self.remote and self.remote.fetched):
            return
        stored, train = self.checkpoint.manifest.config, settings.train
        unit = "tokens" if train.tokens and stored["train"].get("tokens") else "steps"
        then, now = stored["train"][unit], getattr(train, unit)
        if then != now and Path(stored["out"]).resolve() != self.path.resolve():
            raise UserError(
                f"{self.remote.url} holds the run of out={stored['out']} with train.{unit}={then}, and this command "
                f"has another folder and train.{unit}={now}. Give a new run its own checkpoint.remote. To move that "
                f"run here, give its length{'' if settings.task else ', or add --amend to change it'}."
            )

    def _accept(self, job: Job) -> dict[str, str]:
        """Check the job against the run, and give the digests that its checkpoints will hold."""
        digests = job.digests()
        if self.checkpoint is None:
            return digests
        self._check_has_moved(job.config)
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
            self.checkpoint.check_tokenizer(job.bundle, self.source)
        if manifest.digests.get("held_out", digests.get("held_out")) != digests.get("held_out"):
            raise UserError(
                f"The run in {self.path} chose its best checkpoint on other examples than those of --valid. "
                "Choose another `out`, or score the run on them with `maskwork evaluate`."
            )
        if job.start and "start" not in digests:
            logger.info("%s has its own weights by now, so %s is not read again.", self.path, job.start.name)
        return manifest.digests | digests

    def _record(self, job: Job) -> None:
        checkpoints = CheckpointDir(self.path)
        try:
            checkpoints.delete_stale(".partial", ".old")
            if self.remote:
                self.remote.record(None if self.parent else self.checkpoint)
            if checkpoints.steps():
                checkpoints.note_saved()
            if self.checkpoint:
                checkpoints.set_aside_after(self.checkpoint.manifest.progress.step)
            if self.old_stop:
                (self.path / STOP_FILE).unlink(missing_ok=True)
            write_atomically(self.path / CONFIG, dump_config(job.config))
            if job.bundle and (self.source != self.path or not (self.checkpoint and (self.path / TOKENIZER).is_file())):
                job.bundle.save(self.path)
            if self.parent and self.checkpoint and not self.collective.rank and (self.parent / history.FILE).is_file():
                history.copy_history(self.parent, self.path, self.checkpoint.manifest.progress.step)
            if self.checkpoint and had_secrets(self.checkpoint.manifest.config):
                self._drop_old_secrets(checkpoints)
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        if job.locations:
            remove_unused_copies(self.path / "data", job.locations)

    def _drop_old_secrets(self, checkpoints: CheckpointDir) -> None:
        """Release 0.1.0 stored them, in files that go on to stores and branches."""
        history.drop_secrets(self.path / history.FILE)
        for step in checkpoints.steps():
            with suppress(UserError, FileNotFoundError):  # Only rank 0's node has the manifests.
                drop_secrets(checkpoints.path(step) / MANIFEST)


def _check_same_start(start: SavedModel, collective: Collective) -> None:
    """Each rank has opened the model for itself, and a run that is still going may have saved in between."""
    saved_at = start.checkpoint.manifest.saved_at if start.checkpoint else None
    if collective.any(saved_at != collective.broadcast(saved_at)):
        problem = f"The ranks have found different checkpoints in {start.name}. Name one: RUN/checkpoints/step-N."
        collective.raise_on_all(UserError(problem))
