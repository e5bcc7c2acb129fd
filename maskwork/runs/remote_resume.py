"""The start of a job that has `checkpoint.remote`: choosing between the local checkpoints and the store's."""

import logging
import operator
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from maskwork.checkpoint.format import Checkpoint, RankFile, file_hash
from maskwork.config import Settings, StorageConfig
from maskwork.config.training import CheckpointConfig
from maskwork.distributed.collective import Collective
from maskwork.errors import Unavailable, UserError
from maskwork.io.files import write_atomically
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.runs.directory import CheckpointDir, NoneIntact
from maskwork.runs.disks import Disk
from maskwork.runs.history import keep_later_lines
from maskwork.runs.layout import DESCRIPTION, DOWNLOAD, HISTORY, KEEP, RECORDS, RUN_ID
from maskwork.runs.remote import FetchedDir, RemoteCheckpoints
from maskwork.runs.remote_store import CheckpointId, RemoteState, RemoteStore, read_run_id, writing_store
from maskwork.runs.run import Run, fetch
from maskwork.runs.status import Status
from maskwork.runs.uploader import Uploader

logger = logging.getLogger(__name__)

_REPLACED = ".replaced"


class _Unsent(NamedTuple):
    """A checkpoint that an earlier job saved and did not upload."""

    saved: CheckpointId
    files: list[RankFile]
    kept: bool
    best: int | None


@contextmanager
def connect(
    run: Path, settings: CheckpointConfig, storage: StorageConfig, collective: Collective, disk: Disk
) -> Iterator[tuple["RemoteResume", Uploader]]:
    """A job's two uses of `checkpoint.remote`, on every rank. Leaving gives up the lease and ends all retries."""
    url = str(settings.remote)
    with ExitStack() as held:
        reader = collective.run_on_all(lambda: ObjectStore(url, storage))
        store = collective.run_on_all(
            lambda: None if collective.rank else held.enter_context(closing(RemoteStore(url, storage, run)))
        )
        uploader = Uploader(run, writing_store(url, storage), settings.remote_timeout, collective, store)
        resume = RemoteResume(run, reader, settings.keep, collective, disk, store, uploader)
        with closing(resume), closing(uploader):
            yield resume, uploader


class RemoteResume:
    """Finds the checkpoint that a job resumes from, and queues those that the store lacks. All ranks call it alike."""

    def __init__(
        self,
        run: Path,
        reader: ObjectStore,
        keep: int,
        collective: Collective,
        disk: Disk,
        store: RemoteStore | None,
        uploader: Uploader,
    ) -> None:
        """Only rank 0 has a `store`. The latest `keep` checkpoints there are compared with the local ones."""
        self._run, self._reader, self._keep, self._collective, self._disk = run, reader, keep, collective, disk
        self._store, self._uploader, self._local = store, uploader, CheckpointDir(run)
        self.url, self.download = reader.name_of(""), run / DOWNLOAD
        self.fetched: FetchedDir | None = None
        """Set if the checkpoint comes from the store. Its tokenizer and history are then in `download`."""
        self.status: Status | None = None
        """What the job before this one recorded in the store."""
        self._run_id = ""
        self._cut: set[int] = set()
        """The store's checkpoints with a file that is cut short or missing there, and that a local disk has."""

    def find_checkpoint(self) -> Checkpoint | None:
        """The newest intact checkpoint of the two places. Local ones that the store lacks are queued for upload."""
        collective = self._collective
        state = collective.run_on_rank0(self._survey)
        local, problem = None, None
        try:
            local = self._local.newest(collective) if self._disk.shared else None
        except NoneIntact as error:
            problem = error
        if isinstance(state, StorageError):
            return self._without_store(local, state)
        self.status, self._run_id = state.status, state.run_id
        collective.run_on_all(self._check_folder)
        self._uploader.refresh()
        steps, self._cut = state.steps, self._find_cut(state.steps)
        if not self._disk.shared:
            steps = self._gather_parts(state)
        elif local and self._is_current(CheckpointId.of(local.manifest), state.newest):
            return self._from_folder(local, steps)
        if problem and not steps:
            raise problem
        return self._from_store(steps, local) if steps else None

    def begin(self, settings: Settings, resumed: Checkpoint | None) -> None:
        """On each folder's first rank, once the command is accepted."""
        step = resumed.manifest.progress.step if resumed else None
        if resumed and self.fetched and self._store:
            self._keep_result(resumed)
        write_atomically(self._run / RUN_ID, self._run_id)
        if self.fetched or not self._disk.shared:
            # A node's part of the chosen step stays. A complete one that was not chosen makes way for the download.
            last_kept = -1 if step is None else step - self._disk.shared
            if any(later > last_kept for later in self._local.steps()):
                self._local.delete_stale(_REPLACED)
                self._local.set_aside_after(last_kept, _REPLACED)
        if self._store:
            for name in RECORDS:
                if step is not None and (self.download / name).is_file():
                    if name == HISTORY:
                        keep_later_lines(self._run / name, self.download / name, step)
                    (self.download / name).replace(self._run / name)
            self._store.begin(settings)

    def loaded(self, step: int) -> None:
        """Every rank has read the checkpoint. A folder that has all of it keeps it."""
        if self._disk.is_leader and self._disk.shared and self.fetched:
            with suppress(OSError):
                self.fetched.move(step, self._run)
        self.close()

    def close(self) -> None:
        """Remove what was downloaded."""
        if self._disk.is_leader:
            shutil.rmtree(self.download, ignore_errors=True)

    def _keep_result(self, resumed: Checkpoint) -> None:
        """A job that takes a finished run from the store may be a new experiment, and must not prune that result."""
        progress = resumed.manifest.progress
        if progress.step >= resumed.manifest.config["train"]["steps"]:
            for step in Run(self._reader).steps():
                if step in (progress.step, progress.best_step):
                    RemoteCheckpoints(self._reader).keep(step)

    def _find_cut(self, stored_steps: list[int]) -> set[int]:
        """Of the latest checkpoints. Only sizes are compared, because a hash would take a download."""

        def stored_files() -> list[tuple[int, RankFile, int]]:
            assert self._store
            found = []
            for step in sorted(set(stored_steps) & set(self._local.steps()))[-self._keep - 1 :]:
                with suppress(UserError):
                    if sizes := self._store.sizes(step):
                        found += [(step, file, sizes[file.name]) for file in self._local.open(step).manifest.files]
            return found

        def is_cut(step: int, file: RankFile, size: int) -> bool:
            path = self._local.path(step) / file.name
            with suppress(OSError):
                return path.stat().st_size != size and file_hash(path) == file.sha256
            return False

        files = self._collective.run_on_rank0(stored_files)
        cut = {each[0] for each in self._disk.share(files) if is_cut(*each)}
        return self._collective.all_reduce(cut, operator.or_)

    def _queue(self, each: _Unsent, files: list[RankFile], best: int | None) -> None:
        step = each.saved.step
        if step in self._cut:
            logger.warning("DAMAGED CHECKPOINT: Step %d is incomplete in %s. It is uploaded again.", step, self.url)
            if self._store:
                self._store.pass_over([step])
        self._uploader.add(step, files, each.kept, best)

    def _survey(self) -> RemoteState | StorageError:
        assert self._store
        try:
            return self._store.survey()
        except StorageError as error:
            return error

    def _without_store(self, local: Checkpoint | None, problem: StorageError) -> Checkpoint:
        def refuse() -> None:
            raise type(problem)(
                f"{problem} {self._run} has no intact checkpoint, so only the store can tell where the run stands. "
                "Start again when it answers, or correct checkpoint.remote and the store's endpoint and keys."
            )

        if local is None:
            self._collective.run_on_rank0(refuse)
        assert local
        logger.warning("UPLOAD FAILED: %s The run resumes from %s, and uploads when it can.", problem, self._run)
        self._run_id = self._store.run_id if self._store else ""
        return self._from_folder(local, [])

    def _check_folder(self) -> None:
        self.close()
        rank = self._collective.rank
        if self._disk.is_leader and rank and self._local.steps() and read_run_id(self._run) != self._run_id:
            raise UserError(
                f"On the node of rank {rank}, {self._run} holds another run than {self.url}. "
                "Nothing is overwritten: remove that folder, or choose another `out`."
            )

    def _resume_from(self, chosen: CheckpointId, stored_step: int | None) -> None:
        if self._store:
            self._store.resume_from(chosen, stored_step)
        self._uploader.refresh()

    def _is_current(self, local: CheckpointId, stored: CheckpointId | None) -> bool:
        """A job on other nodes may have resumed from an earlier step, and with other settings. The later job counts."""
        if stored is None or (local.at >= stored.at and local.step > stored.step) or local == stored:
            return True
        if local.at >= stored.at:
            self._collective.raise_on_all(
                UserError(
                    f"The local and remote checkpoints have diverged: step {local.step} in {self._run} was saved after "
                    f"step {stored.step} in {self.url}. To resume from the store, choose an empty `out`. To resume "
                    f"from the folder, delete the store's checkpoints from step {local.step} on."
                )
            )
        if local.step > stored.step:
            logger.warning(
                f"Step {local.step} in {self._run} never reached {self.url}, and a later job has saved step "
                f"{stored.step} there. The run resumes from the store's."
            )
        return False

    def _unsent(self, stored_steps: list[int], last: CheckpointId | None) -> list[_Unsent]:
        """On rank 0: its local checkpoints up to `last` that the store lacks or has cut short, oldest first."""
        found = []
        for step in self._local.steps():
            if (step in self._cut or step not in stored_steps) and (last is None or step <= last.step):
                with suppress(UserError):
                    manifest, kept = self._local.open(step).manifest, (self._local.path(step) / KEEP).exists()
                    found.append(_Unsent(CheckpointId.of(manifest), manifest.files, kept, manifest.progress.best_step))
        return found

    def _from_folder(self, local: Checkpoint, stored_steps: list[int]) -> Checkpoint:
        """Resume from an intact checkpoint in a folder that all ranks share, and queue what the store lacks."""
        last, best = CheckpointId.of(local.manifest), local.manifest.progress.best_step
        self._resume_from(last, max(set(stored_steps) - self._cut, default=None))
        for each in self._collective.run_on_rank0(lambda: self._unsent(stored_steps, last)):
            if each.kept or each.saved.step in (best, last.step):
                self._queue(each, self._disk.share(each.files), best)
        return local

    def _gather_parts(self, state: RemoteState) -> list[int]:
        """Nodes can read each other's files only through the store. So they first upload what they have between them.

        Returns the steps that the store then has.
        """
        collective, stored, queued = self._collective, state.newest, False
        for each in collective.run_on_rank0(lambda: self._unsent(state.steps, None)):
            step = each.saved.step
            is_ahead = stored is None or (step > stored.step and each.saved.at >= stored.at)
            if not (is_ahead or step in self._cut or (each.kept and stored and step < stored.step)):
                continue
            own = self._disk.share([file for file in each.files if (self._local.path(step) / file.name).exists()])
            held = collective.reduce({file.name for file in own}, operator.or_)
            if collective.broadcast(len(held or ()) == len(each.files)):
                self._queue(each, own, each.best)
                queued = True
            elif is_ahead:
                logger.warning("Step %d never reached %s, and these nodes have only a part of it.", step, self.url)
        if not queued:
            return state.steps
        finished = self._uploader.finish()

        def stored_steps() -> list[int]:
            if not finished:
                raise (Unavailable if self._uploader.outage else UserError)(
                    f"The nodes have a checkpoint between them that must reach {self.url} before they can resume. "
                    f"{self._uploader.problem} Start again when the store works."
                )
            return Run(self._reader).steps()

        return collective.run_on_rank0(stored_steps)

    def _from_store(self, steps: list[int], local: Checkpoint | None) -> Checkpoint:
        """An intact `local` one is better than an earlier step of the store, if the store's newest are damaged."""
        own = CheckpointId.of(local.manifest) if local else None
        floor = own.step if own and own.step < steps[-1] else -1
        fetched = FetchedDir(self._reader, [step for step in steps if step > floor], self.download, self._run)
        try:
            checkpoint = fetched.newest(self._collective)
        except NoneIntact as error:
            if local is None:
                raise
            logger.warning("DAMAGED CHECKPOINT: %s Using %s instead.", error.problems, local.folder)
            checkpoint = local
        assert checkpoint
        chosen = CheckpointId.of(checkpoint.manifest)
        damaged = [step for step in fetched.steps() if checkpoint is local or step > chosen.step]
        if self._store:
            self._store.pass_over(damaged)
        if checkpoint is local:
            return self._from_folder(checkpoint, [step for step in steps if step not in damaged])
        self._resume_from(chosen, chosen.step)
        self.fetched = fetched
        names = DESCRIPTION if self._collective.rank else (*DESCRIPTION, *RECORDS)
        self._collective.run_on_all(lambda: fetch(self._reader, names, self.download))
        return checkpoint
