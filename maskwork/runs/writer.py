"""A job's hold on its run: it locks the folder, records the run there, and commits, prunes and uploads checkpoints.

A command that is refused leaves the folder as it was. Nothing in it is changed before `RunWriter.begin`, but for raw
text that is prepared into `data`.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from maskwork.checkpoint.format import CheckpointManifest, Contents, PositionRecord, TrainState, rewrite_manifest
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Settings, StorageConfig, dotted, dump_config
from maskwork.config.loading import Command
from maskwork.config.phases import Phase
from maskwork.config.training import CheckpointConfig
from maskwork.config.urls import had_secrets
from maskwork.data_pipeline.prepare.run_cache import remove_unused_copies
from maskwork.data_pipeline.tokenizer.model_tokenizer import TOKENIZER, ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import AnotherRun, RunFailed, Unavailable, UserError
from maskwork.io.files import LOCK, lock_folder, visible_entries, write_atomically
from maskwork.runs import history
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.disks import Disk, find_disk
from maskwork.runs.layout import BATCHES, DATA, HISTORY, MANIFEST, SOURCE_FILES, RunFiles
from maskwork.runs.remote_resume import RemoteResume, connect
from maskwork.runs.resume import ResumePoint, branched, check_same_on_all_ranks, own_resume_point
from maskwork.runs.run import Run
from maskwork.runs.status import State, Status, Uploads, heartbeat
from maskwork.runs.upgrade import manifest_without_secrets
from maskwork.runs.uploader import Uploader

logger = logging.getLogger(__name__)


class RunWriter:
    """A run that this job holds. Every rank has one, and all call the same methods at the same steps.

    A job calls `open`, `check`, `begin` and `loaded`; then `commit` for each checkpoint; then `flush` and `mark`.
    """

    def __init__(
        self,
        point: ResumePoint,
        collective: Collective,
        disk: Disk,
        remote: RemoteResume | None,
        uploader: Uploader | None,
        restarts: int,
        has_old_stop: bool,
    ) -> None:
        self.files, self.disk, self.restarts = RunFiles(point.out), disk, restarts
        self.checkpoint = point.checkpoint
        """The one to resume from: the run's own, or for a new branch its parent's."""
        self.stored_settings = point.settings
        """The checkpoint's, or those of a run that has made steps and never saved."""
        self.parent = point.folder if point.parent else None
        """While a branch has only the checkpoint of another run: that run's folder."""
        own = point.checkpoint.manifest if point.checkpoint and not point.parent else None
        self.saved: TrainState | None = own.progress if own else None
        """The counters in the run's newest committed checkpoint."""
        self.saved_at: float | None = own.saved_at if own else None
        self._point, self._collective, self._remote, self._uploader = point, collective, remote, uploader
        self._has_old_stop = has_old_stop
        """Whether a STOP file was there before this job, and so is not meant for it."""
        self._checkpoints = CheckpointDir(point.out)
        self._deleting = ThreadPoolExecutor(1, "prune")
        self._settings: Settings
        self._digests: dict[str, str] = {}
        self._status: Status | None = None
        """What this job has last written to status.json."""
        self._fallbacks: dict[str, str] = {}

    @classmethod
    @contextmanager
    def open(
        cls,
        out: Path,
        checkpoint: CheckpointConfig,
        storage: StorageConfig,
        collective: Collective,
        branch_from: str | None = None,
        family: str | None = None,
    ) -> Iterator[Self]:
        """Lock the folder and the store against other jobs, and find the checkpoint to resume from.

        `family` is the one that the command names, which a branch's parent may need.
        """
        files = RunFiles(out)

        def take_folder() -> tuple[Status | None, bool, list[Path]]:
            held.enter_context(_locked(out))
            held.enter_context(heartbeat(out))
            return Status.read(out), files.stop.exists(), visible_entries(files.data)

        with ExitStack() as held:
            status, has_old_stop, prepared = collective.run_on_rank0(take_folder)
            disk, remote, uploader = find_disk(out, collective, must_share=not checkpoint.remote), None, None
            if checkpoint.remote:
                has_own_folder = disk.is_leader and collective.rank
                collective.run_on_all(lambda: held.enter_context(_locked(out)) if has_own_folder else None)
                remote, uploader = held.enter_context(connect(out, checkpoint, storage, collective, disk))
            point = own_resume_point(out, status, remote, disk, collective)
            if branch_from:
                point = branched(point, branch_from, family, collective)
            earlier = [each for each in (status, remote.status if remote else None) if each]
            restarts = max(((each.restarts or 0) + 1 for each in earlier), default=0)
            writer = cls(point, collective, disk, remote, uploader, restarts, has_old_stop)
            try:
                yield writer
            except BaseException as error:
                writer._fail(error, prepared)
                raise
            finally:
                writer._deleting.shutdown()

    def tokenizer(self) -> ModelTokenizer | None:
        """On rank 0, the tokenizer of the checkpoint to resume from."""
        return self._collective.run_on_all(lambda: None if self._collective.rank else self._point.tokenizer())

    def check(self, phases: Sequence[Phase[Any]], amend: bool = False, command: Command | None = None) -> None:
        """Refuse phases to come that do not suit where the run lies. Call it before any text is prepared."""
        settings = phases[0].config
        given = dotted(command.file) | dotted(command.arguments) if command else {}

        def check() -> None:
            if not amend:
                self._point.check_has_moved(settings, given)
            if not (self.disk.shared or settings.task):
                self._point.check_is_prepared([phase.config for phase in phases])

        self._collective.run_on_rank0(check)

    def begin(
        self,
        settings: Settings,
        tokenizer: ModelTokenizer | None,
        initial_model: SavedModel | None,
        digests: Mapping[str, str],
        sources: Sequence[str] = (),
    ) -> None:
        """Refuse a job that is not this folder's run. Otherwise record it, and clear away what a crash has left.

        Checkpoints will record the `digests` that are not empty. Prepared text that is not among `sources` is removed.
        """
        collective, point = self._collective, self._point
        if initial_model and not self.checkpoint:
            check_same_on_all_ranks(initial_model, collective)
        self._settings = settings
        self._digests = collective.run_on_rank0(
            lambda: point.accepted_digests(settings, tokenizer, initial_model, digests)
        )
        collective.run_on_all(lambda: self._record(tokenizer, initial_model, sources) if self.disk.is_leader else None)
        self.mark("running")

    def loaded(self) -> None:
        """Every rank has read the checkpoint."""
        point = self._point
        if remote := self._remote:
            self._collective.run_on_all(lambda: remote.loaded(point.step))
        name = point.parent or point.url or point.out
        logger.info("%s %s after step %d.", "Branching from" if point.parent else "Resuming", name, point.step)

    def mark(self, state: State, **details: Any) -> None:
        """Write status.json. Launchers misreport how a job ended, so the job says so itself."""
        self._status = Status(state=state, restarts=self.restarts, **details)
        self._write_status()

    def fell_back(self, reasons: Mapping[str, str]) -> None:
        """Record, by name, why fast paths have given way to plain ones. What rank 0 is told counts."""
        self._fallbacks |= reasons
        self._write_status()

    def keeps_forever(self, step: int) -> bool:
        every = self._settings.checkpoint.keep_every
        return bool(every and step and step % every == 0)

    def folder_for(self, step: int) -> Path:
        """Where each rank writes its file of this step's checkpoint."""
        return self._checkpoints.path(step, ".partial")

    def commit(
        self, state: TrainState, own: Contents, fingerprints: list[str], places: dict[str, PositionRecord]
    ) -> str:
        """Make a checkpoint count once each rank has written its `own` file, queue its upload, and prune old ones.

        Returns what went wrong, if anything.
        """
        contents, keep = self._collective.reduce(own, Contents.joined) or own, self.keeps_forever(state.step)

        def write_manifest() -> str:
            if contents.problem:
                return contents.problem
            manifest = CheckpointManifest(
                saved_at=time.time(),
                config=self._settings.model_dump(mode="json"),
                fingerprints=fingerprints,
                places=places,
                digests=self._digests,
                progress=state,
                files=contents.files,
                index=contents.index,
            )
            try:
                self._checkpoints.commit(manifest, keep)
            except OSError as error:
                return str(error)
            return ""

        def tidy() -> None:
            if problem:
                self._checkpoints.delete_stale(".partial")
                return
            if self._collective.rank:
                with suppress(OSError):  # The upload then reports the files as missing.
                    self._checkpoints.commit_part(state.step, keep)
            self._prune()

        if not (problem := self._collective.run_on_rank0(write_manifest)):
            self.saved, self.saved_at = state, time.time()
            if self._uploader:
                self._uploader.add(state.step, own.files, keep, state.best_step)
        # No rank may begin the next save meanwhile.
        self._collective.run_on_all(lambda: tidy() if self.disk.is_leader else None)
        return problem

    @property
    def uploads(self) -> Callable[[], Uploads] | None:
        """For any thread: tells how far the store is behind. None if the run has no store."""
        return self._uploader.state if self._uploader else None

    @property
    def is_uploading(self) -> bool:
        return bool(self._uploader and self._uploader.waiting_steps)

    def poll_uploads(self) -> None:
        """Let uploads move on. It never waits for the store."""
        if self._uploader:
            self._uploader.poll()

    def flush(self, beat: Callable[[], None]) -> None:
        """Wait for the store, and until old checkpoints are gone. `beat` is called meanwhile."""
        if self._uploader:
            self._uploader.finish(beat)
            self._collective.run_on_all(lambda: self._prune() if self.disk.is_leader else None)
        self._deleting.submit(lambda: None).result()

    def check_uploaded(self, step: int) -> None:
        """After `flush`: fail the job if its store lacks the last checkpoint, which is of this step."""
        if not (uploader := self._uploader):
            return
        if not uploader.waiting_steps and uploader.stored_step == step:
            logger.info("%s has step %d.", uploader.url, step)
            return
        missing = " and ".join(f"step {each}" for each in sorted(uploader.waiting_steps or {step}))
        newest = "no checkpoint" if uploader.stored_step is None else f"step {uploader.stored_step}"
        where = f"{self.files.folder}{'' if self.disk.shared else ' on every node'}"
        message = (
            f"The last upload failed. {uploader.problem} {uploader.url} is known to have {newest}, but NOT "
            f"{missing}. Keep the folder {where}, and start the same command again to finish the upload."
        )
        # A restart would finish the upload, but would also resume a run that somebody wants to stay stopped.
        train = self._settings.train
        stays = step < train.steps and (step == train.stop_at or self.files.stop.exists())
        if not self._collective.any(stays or not uploader.outage):
            self._collective.raise_on_all(Unavailable(message))
        raise RunFailed(message)

    def _write_status(self) -> None:
        if self._status and self._collective.rank == 0:
            self._status.model_copy(update={"fallback_reasons": self._fallbacks}).write(self.files.folder)

    def _prune(self) -> None:
        if self.saved:
            waiting = self._uploader.waiting_steps if self._uploader else set()
            self._checkpoints.keep_last(self._settings.checkpoint.keep, {self.saved.best_step, *waiting})
            self._deleting.submit(self._checkpoints.delete_stale, ".old")

    def _record(self, tokenizer: ModelTokenizer | None, initial: SavedModel | None, sources: Sequence[str]) -> None:
        """On each folder's first rank."""
        out, point, checkpoints = self.files.folder, self._point, self._checkpoints
        try:
            checkpoints.delete_stale(".partial", ".old")
            if self._remote:
                self._remote.begin(self._settings, None if point.parent else point.checkpoint)
            if checkpoints.steps():
                checkpoints.note_saved()
            if point.checkpoint:
                checkpoints.set_aside_after(point.step)
            if self._has_old_stop:
                self.files.stop.unlink(missing_ok=True)
            if self._collective.rank == 0:  # First, as the new settings do not describe the steps that are undone.
                history.cut_batches(self.files.batches, point.step, point.folder / BATCHES if point.parent else None)
            write_atomically(self.files.config, dump_config(self._settings))
            if tokenizer and not (point.checkpoint and point.folder == out and (out / TOKENIZER).is_file()):
                tokenizer.save(out)
            self._keep_source_files(initial)
            if point.parent and self._collective.rank == 0 and (point.folder / HISTORY).is_file():
                history.copy_history(point.folder / HISTORY, self.files.history, point.step)
            if point.checkpoint and had_secrets(point.settings):
                self._drop_old_secrets()
        except OSError as error:
            raise UserError(f"Cannot write to {out}: {error.strerror}.") from error
        if sources:
            remove_unused_copies(self.files.data, sources)

    def _keep_source_files(self, initial: SavedModel | None) -> None:
        """The initial model may be gone by the time of an export."""
        path, point = self.files.folder / SOURCE_FILES, self._point
        if point.checkpoint:
            if point.folder != point.out and (point.folder / SOURCE_FILES).is_file():
                write_atomically(path, (point.folder / SOURCE_FILES).read_bytes())
        elif initial and ((source := initial.source_files()).files or source.others):
            write_atomically(path, source.archive())
        else:
            path.unlink(missing_ok=True)

    def _drop_old_secrets(self) -> None:
        """Release 0.1.0 stored them, in files that are copied to stores and branches."""
        history.drop_secrets(self.files.history)
        for step in self._checkpoints.steps():
            with suppress(UserError, FileNotFoundError):  # Only rank 0's node has the manifests.
                rewrite_manifest(self._checkpoints.path(step) / MANIFEST, manifest_without_secrets)

    def _fail(self, error: BaseException, prepared: list[Path]) -> None:
        """The job ends with this error. `prepared` is the text that the folder had before it."""
        if self._status and self._status.state == "running":
            self.mark("failed", error=str(error) or type(error).__name__)
        elif not self._status and isinstance(error, UserError) and self.saved and self._collective.rank == 0:
            for copy in set(visible_entries(self.files.data)) - set(prepared):
                shutil.rmtree(copy, ignore_errors=True)  # The run was refused for this text.
        if self._point.url and isinstance(error, AnotherRun):
            cause = f"This resumes the run in {self._point.url}, so a new one needs another checkpoint.remote too."
            error.args = (f"{cause} {error}",)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Hold a folder that is a run's or empty. One that was made for this job goes again if nothing came of it."""
    is_new = not out.exists()
    leftovers = {DATA} if (out / LOCK).exists() else set()
    if not Run(out).exists() and (out.is_file() or {entry.name for entry in visible_entries(out)} - leftovers):
        raise UserError(f"{out} exists and is not a run folder. Nothing is overwritten: choose another `out`.")
    with lock_folder(out):
        try:
            yield
        finally:
            if is_new and not visible_entries(out):
                shutil.rmtree(out, ignore_errors=True)
