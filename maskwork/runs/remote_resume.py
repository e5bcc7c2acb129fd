"""The start of a job that has `checkpoint.remote`: choosing between the local checkpoints and the store's."""

import logging
import operator
import shutil
from contextlib import suppress
from typing import NamedTuple

from maskwork.runs.directory import KEEP, CheckpointDir, NoneWhole
from maskwork.checkpoint.format import Checkpoint, RankFile, file_hash
from maskwork.runs.remote import DESCRIPTION, RECORDS, FetchedDir, RemoteRun
from maskwork.config import Settings
from maskwork.distributed.collective import Collective
from maskwork.errors import Unavailable, UserError
from maskwork.runs import history
from maskwork.io.files import write_atomically
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.runs.status import RecordedStatus
from maskwork.runs.disks import Disk
from maskwork.runs.store_keeper import RUN_ID, Saved, StoreKeeper, Survey, read_run_id
from maskwork.runs.uploader import Uploader

logger = logging.getLogger(__name__)

_DOWNLOAD = ".download"
_REPLACED = ".replaced"


class _Unsent(NamedTuple):
    """A checkpoint that an earlier job saved and did not upload."""

    saved: Saved
    files: list[RankFile]
    kept: bool
    best: int | None


class RemoteStart:
    """All ranks call the same methods. It holds the store's claim until it is closed."""

    def __init__(self, settings: Settings, collective: Collective, disk: Disk) -> None:
        self.run, self.collective, self.disk = settings.out, collective, disk
        self.store = collective.run_on_all(lambda: ObjectStore(str(settings.checkpoint.remote), settings.data.storage))
        self.keeper = collective.run_on_all(lambda: None if collective.rank else StoreKeeper(settings))
        self.uploader = Uploader(settings, collective, self.keeper)
        self.url, self.local, self.download = self.uploader.url, CheckpointDir(self.run), self.run / _DOWNLOAD
        self.fetched: FetchedDir | None = None
        """Set if the checkpoint comes from the store. Its tokenizer and history are then in `download`."""
        self.status: RecordedStatus | None = None
        """What the job before this one recorded in the store."""
        self._run_id = ""
        self._cut: set[int] = set()
        """The store's checkpoints with a file that is cut short or missing there, and that a local disk has."""

    def find_checkpoint(self) -> Checkpoint | None:
        """The newest whole checkpoint of the two places. Local ones that the store lacks are queued for upload."""
        collective = self.collective
        survey = collective.run_on_rank0(self._survey)
        local, problem = None, None
        try:
            local = self.local.newest(collective) if self.disk.shared else None
        except NoneWhole as error:
            problem = error
        if isinstance(survey, StorageError):
            return self._without_store(local, survey)
        self.status, self._run_id = survey.status, survey.run_id
        collective.run_on_all(self._check_folder)
        self._note_stored(survey.newest)
        steps, self._cut = survey.steps, self._find_cut(survey.steps)
        if not self.disk.shared:
            steps = self._gather_parts(survey)
        elif local and self._is_current(Saved.of(local.manifest), survey.newest):
            self._queue_unsent(steps, Saved.of(local.manifest))
            return local
        if problem and not steps:
            raise problem
        return self._from_store(steps, local) if steps else None

    def record(self, resumed: Checkpoint | None) -> None:
        """On each folder's first rank, once the command is accepted."""
        step = resumed.manifest.progress.step if resumed else None
        if resumed and self.fetched and self.keeper:
            self._keep_result(resumed)
        write_atomically(self.run / RUN_ID, self._run_id)
        if self.fetched or not self.disk.shared:
            # A node's part of the chosen step stays. A whole one that was not chosen makes way for the download.
            last_kept = -1 if step is None else step - self.disk.shared
            if any(later > last_kept for later in self.local.steps()):
                self.local.delete_stale(_REPLACED)
                self.local.set_aside_after(last_kept, _REPLACED)
        if self.keeper:
            for name in RECORDS:
                if step is not None and (self.download / name).is_file():
                    if name == history.FILE:
                        history.keep_later_lines(self.run / name, self.download / name, step)
                    (self.download / name).replace(self.run / name)
            self.keeper.begun = True

    def loaded(self, step: int) -> None:
        """Every rank has read the checkpoint. A folder that has all of it keeps it."""
        if self.disk.leads:
            with suppress(OSError):
                if self.fetched and self.disk.shared:
                    self.fetched.move(step, self.run)
            shutil.rmtree(self.download, ignore_errors=True)

    def close(self) -> None:
        self.uploader.store.abandoned.set()
        if self.keeper:
            self.keeper.close()
        if self.disk.leads:
            shutil.rmtree(self.download, ignore_errors=True)

    def _keep_result(self, resumed: Checkpoint) -> None:
        """A job that takes a finished run from the store may be a new experiment, and must not prune that result."""
        progress, remote = resumed.manifest.progress, RemoteRun(self.store)
        if progress.step >= resumed.manifest.config["train"]["steps"]:
            for step in remote.steps():
                if step in (progress.step, progress.best_step):
                    remote.keep(step)

    def _find_cut(self, stored_steps: list[int]) -> set[int]:
        """Of the latest checkpoints. Only sizes are compared, because a hash would take a download."""

        def stored_files() -> list[tuple[int, RankFile, int]]:
            assert self.keeper
            found = []
            for step in sorted(set(stored_steps) & set(self.local.steps()))[-self.keeper.keep - 1 :]:
                with suppress(UserError):
                    if sizes := self.keeper.remote.sizes(self.run, step):
                        found += [(step, file, sizes[file.name]) for file in self.local.open(step).manifest.files]
            return found

        def is_cut(step: int, file: RankFile, size: int) -> bool:
            path = self.local.path(step) / file.name
            with suppress(OSError):
                return path.stat().st_size != size and file_hash(path) == file.sha256
            return False

        files = self.collective.run_on_rank0(stored_files)
        cut = {each[0] for each in files[self.disk.place :: len(self.disk.ranks)] if is_cut(*each)}
        return self.collective.all_reduce(cut, operator.or_)

    def _queue(self, each: _Unsent, files: list[RankFile], best: int | None) -> None:
        step = each.saved.step
        if step in self._cut:
            logger.warning("DAMAGED CHECKPOINT: Step %d is incomplete in %s. It is uploaded again.", step, self.url)
            if self.keeper:
                self.keeper.damaged.append(step)
        self.uploader.add(step, files, each.kept, best)

    def _survey(self) -> Survey | StorageError:
        assert self.keeper
        try:
            return self.keeper.survey()
        except StorageError as error:
            return error

    def _without_store(self, local: Checkpoint | None, problem: StorageError) -> Checkpoint:
        def refuse() -> None:
            raise type(problem)(
                f"{problem} {self.run} has no whole checkpoint, so only the store can tell where the run stands. "
                "Start again when it answers, or correct checkpoint.remote and the store's endpoint and keys."
            )

        if local is None:
            self.collective.run_on_rank0(refuse)
        assert local
        logger.warning("UPLOAD FAILED: %s The run goes on from %s, and uploads when it can.", problem, self.run)
        self._run_id = self.keeper.run_id if self.keeper else ""
        self._queue_unsent([], Saved.of(local.manifest))
        return local

    def _check_folder(self) -> None:
        if self.disk.leads:
            shutil.rmtree(self.download, ignore_errors=True)
            if self.collective.rank and self.local.steps() and read_run_id(self.run) != self._run_id:
                raise UserError(
                    f"On the node of rank {self.collective.rank}, {self.run} holds another run than {self.url}. "
                    "Nothing is overwritten: remove that folder, or choose another `out`."
                )

    def _note_stored(self, stored: Saved | None) -> None:
        self.uploader.stored_step = stored.step if stored else None
        if self.keeper:
            self.keeper.stored_step, self.keeper.known = self.uploader.stored_step, stored or Saved(-1, 0.0)

    def _is_current(self, local: Saved, stored: Saved | None) -> bool:
        """A job on other nodes may have gone on from an earlier step, and with other settings. The later job counts."""
        if stored is None or (local.at >= stored.at and local.step > stored.step) or local == stored:
            return True

        def refuse() -> None:
            raise UserError(
                f"The run has parted ways: step {local.step} in {self.run} was saved after step {stored.step} in "
                f"{self.url}. To go on from the store, choose an empty `out`. To go on from the folder, delete the "
                f"store's checkpoints from step {local.step} on."
            )

        if local.at >= stored.at:
            self.collective.run_on_rank0(refuse)
        if local.step > stored.step:
            logger.warning(
                f"Step {local.step} in {self.run} never reached {self.url}, and a later job has saved step "
                f"{stored.step} there. The run goes on from the store's."
            )
        return False

    def _unsent(self, stored_steps: list[int], last: Saved | None) -> list[_Unsent]:
        """On rank 0: its local checkpoints up to `last` that the store lacks or has cut short, oldest first."""
        found = []
        for step in self.local.steps():
            if (step in self._cut or step not in stored_steps) and (last is None or step <= last.step):
                with suppress(UserError):
                    manifest, kept = self.local.open(step).manifest, (self.local.path(step) / KEEP).exists()
                    found.append(_Unsent(Saved.of(manifest), manifest.files, kept, manifest.progress.best_step))
        return found

    def _queue_unsent(self, stored_steps: list[int], last: Saved) -> None:
        """From a folder that all ranks share, where `last` is whole."""
        if self.keeper:
            self.keeper.reach(last)
        self.uploader.stored_step = max(set(stored_steps) - self._cut, default=None)
        unsent = self.collective.run_on_rank0(lambda: self._unsent(stored_steps, last))
        best = self.local.open(last.step).manifest.progress.best_step
        for each in unsent:
            if each.kept or each.saved.step in (best, last.step):
                self._queue(each, each.files[self.collective.rank :: self.collective.size], best)

    def _gather_parts(self, survey: Survey) -> list[int]:
        """Nodes can read each other's files only through the store. So they first upload what they have between them.

        Returns the steps that the store then has.
        """
        collective, stored, queued = self.collective, survey.newest, False
        for each in collective.run_on_rank0(lambda: self._unsent(survey.steps, None)):
            step = each.saved.step
            is_ahead = stored is None or (step > stored.step and each.saved.at >= stored.at)
            if not (is_ahead or step in self._cut or (each.kept and stored and step < stored.step)):
                continue
            present = {path.name for path in self.local.path(step).glob("rank-*")}
            own = [file for file in each.files if file.name in present][self.disk.place :: len(self.disk.ranks)]
            held = collective.reduce({file.name for file in own}, operator.or_)
            if collective.broadcast(len(held or ()) == len(each.files)):
                self._queue(each, own, each.best)
                queued = True
            elif is_ahead:
                logger.warning("Step %d never reached %s, and these nodes have only a part of it.", step, self.url)
        if not queued:
            return survey.steps
        finished = self.uploader.finish()

        def stored_steps() -> list[int]:
            if not finished:
                raise (Unavailable if self.uploader.outage else UserError)(
                    f"The nodes have a checkpoint between them that must reach {self.url} before they can resume. "
                    f"{self.uploader.problem} Start again when the store works."
                )
            return RemoteRun(self.store).steps()

        return collective.run_on_rank0(stored_steps)

    def _from_store(self, steps: list[int], local: Checkpoint | None) -> Checkpoint:
        """A whole `local` one is better than an earlier step of the store, if the store's newest are damaged."""
        own = Saved.of(local.manifest) if local else None
        floor = own.step if own and own.step < steps[-1] else -1
        fetched = FetchedDir(self.store, [step for step in steps if step > floor], self.download, self.run)
        try:
            checkpoint = fetched.newest(self.collective)
        except NoneWhole as error:
            if local is None:
                raise
            logger.warning("DAMAGED CHECKPOINT: %s Using %s instead.", error.problems, local.folder)
            checkpoint = local
        assert checkpoint
        chosen = Saved.of(checkpoint.manifest)
        damaged = [step for step in fetched.steps() if checkpoint is local or step > chosen.step]
        self._note_stored(chosen)
        if self.keeper:
            self.keeper.damaged = damaged
        if checkpoint is local:
            self._queue_unsent([step for step in steps if step not in damaged], chosen)
        else:
            self.fetched = fetched
            names = DESCRIPTION if self.collective.rank else (*DESCRIPTION, *RECORDS)
            self.collective.run_on_all(lambda: RemoteRun(self.store).fetch(names, self.download))
        return checkpoint
