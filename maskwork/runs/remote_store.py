"""Rank 0's care of `checkpoint.remote`: that no other job or run is written over, and what is committed there."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maskwork.checkpoint.format import CheckpointManifest
from maskwork.config import Settings, StorageConfig
from maskwork.errors import UserError
from maskwork.io.files import needing_room, write_atomically
from maskwork.io.lease import Lease
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.layout import HOLDER_ID, LEASE, RUN_ID, STATUS
from maskwork.runs.remote import RemoteCheckpoints
from maskwork.runs.run import Run
from maskwork.runs.status import Status, status_for_store

logger = logging.getLogger(__name__)

_QUICK_RETRIES = 2


class CheckpointId(NamedTuple):
    """A checkpoint's place in a run's course. Two jobs may both have saved a step, so the time counts too."""

    step: int
    at: float

    @classmethod
    def of(cls, manifest: CheckpointManifest) -> "CheckpointId":
        return cls(manifest.progress.step, manifest.saved_at)


class RemoteState(NamedTuple):
    """What the store holds as a job starts."""

    run_id: str
    steps: list[int]
    newest: CheckpointId | None
    status: Status | None


class StoredLease(NamedTuple):
    """The `LeaseFile` of a store."""

    store: ObjectStore
    remedy: str = "choose another checkpoint.remote"

    @property
    def folder(self) -> str:
        return self.store.name_of("")

    def read(self) -> bytes | None:
        return self.store.get(LEASE)

    def write(self, content: bytes) -> None:
        self.store.put(LEASE, content)

    def clear(self) -> None:
        self.store.delete(LEASE)


def writing_store(url: str, storage: StorageConfig) -> ObjectStore:
    """The store for work in the background, which gives up soon, because the uploader tries again."""
    return ObjectStore(url, storage.changed(retries=min(_QUICK_RETRIES, storage.retries)), quiet=True)


def read_run_id(run: Path) -> str | None:
    with suppress(OSError, ValueError):
        return (run / RUN_ID).read_text().strip()
    return None


class RemoteStore:
    """Holds the lease on the store for as long as the job lives, and keeps the run's status there."""

    def __init__(self, url: str, storage: StorageConfig, run: Path) -> None:
        self._store, self._storage, self._run = writing_store(url, storage), storage, run
        self._checkpoints, self._url = RemoteCheckpoints(self._store), self._store.name_of("")
        if not self._store.remote and run.resolve().is_relative_to(Path(self._store.root).resolve()):
            raise UserError(f"checkpoint.remote must be another folder than {run}, and not one that holds it.")
        if not (run / HOLDER_ID).is_file():
            with needing_room(run):
                write_atomically(run / HOLDER_ID, secrets.token_hex(8))
        self.run_id = read_run_id(run) or secrets.token_hex(8)
        self.stored_step: int | None = None
        """Of the newest intact checkpoint in the store, as far as this job knows."""
        self._furthest = CheckpointId(-1, 0.0)
        """How far this job's own line of checkpoints can have come in the store."""
        self._damaged: list[int] = []
        """The store's checkpoints that the job has passed over, until they are set aside."""
        self._settings: Settings | None = None
        """None while the command may still be refused. The store's status is then an earlier job's."""
        self._sending_status = threading.Lock()
        holder_id = f"{run.resolve()}#{(run / HOLDER_ID).read_text()}"
        self._lease = Lease(StoredLease(self._store), holder_id, self._send_status)

    def survey(self) -> RemoteState:
        """Take the lease, and look at the store. An empty local folder waits for it as the data loader would."""
        has_saved = bool(Run(self._run).steps())
        store = ObjectStore(self._store.location, self._store.settings if has_saved else self._storage)
        self._check_is_run(store)
        self._lease.take(StoredLease(store))
        steps, stored_id = Run(store).steps(), _stored_id(store)
        if steps and has_saved and stored_id != read_run_id(self._run):
            raise self._another_run()
        if stored_id and not has_saved:
            self.run_id = stored_id
        if not steps:
            store.put(RUN_ID, self.run_id.encode())
        manifest, status = RemoteCheckpoints(store).newest_manifest(), Status.parse(store.get(STATUS))
        if newest := CheckpointId.of(manifest) if manifest else None:
            self.resume_from(newest, newest.step)
        return RemoteState(self.run_id, steps, newest, status)

    def sizes(self, step: int) -> dict[str, int]:
        """As `RemoteCheckpoints.sizes`."""
        return self._checkpoints.sizes(self._run, step)

    def resume_from(self, checkpoint: CheckpointId, stored_step: int | None) -> None:
        """The job continues this checkpoint, so any later one in the store is another job's."""
        self._furthest, self.stored_step = checkpoint, stored_step

    def pass_over(self, damaged: Iterable[int]) -> None:
        """Have these checkpoints set aside before the next upload."""
        self._damaged += damaged

    def begin(self, settings: Settings) -> None:
        """The command is accepted. From now on the store gets this job's status, and loses old checkpoints."""
        self._settings = settings

    def check(self, waiting: Iterable[int]) -> set[int]:
        """Before an upload: the store may have been out of reach for so long that another job has used it.

        Returns those of the `waiting` steps that the store has after all.
        """
        if (stored_id := _stored_id(self._store)) != self.run_id:
            self._check_is_run(self._store)
            if stored_id and Run(self._store).steps():
                raise self._another_run()
        self._lease.take()
        while self._damaged:
            self._checkpoints.set_aside(self._damaged[-1])
            self._damaged.pop()
        if newest := self._checkpoints.newest_manifest():
            if newest.progress.step > self._furthest.step or newest.saved_at > self._furthest.at:
                raise UserError(
                    f"Another job has saved step {newest.progress.step} in {self._url}, and nothing there is "
                    "written over. Start again to resume from that, or choose another checkpoint.remote."
                )
            self.stored_step = newest.progress.step
        if stored_id != self.run_id:
            self._store.put(RUN_ID, self.run_id.encode())
        return {step for step in waiting if self._checkpoints.has_same(self._run, step)}

    def commit(self, step: int, moved: Callable[[], None]) -> None:
        """Once every rank has sent its files."""
        # Noted first, because a write that seems to fail may still arrive.
        saved = CheckpointId.of(CheckpointDir(self._run).open(step).manifest)
        self._furthest = CheckpointId(max(self._furthest.step, saved.step), max(self._furthest.at, saved.at))
        self._checkpoints.commit(self._run, step, step >= (self.stored_step or 0), self._lease.confirm, moved)
        self.stored_step = max(step, self.stored_step or 0)
        self._send_status()  # So that the store is known to have had a checkpoint, even if the job is killed now.
        try:
            if self._settings:
                self._checkpoints.keep_last(self._settings.checkpoint.keep, self._run)
        except StorageError as error:
            logger.warning("Old checkpoints stay in the store until the next upload. %s", error)

    def close(self) -> None:
        self._lease.close()
        self._store.abandoned.set()

    def _send_status(self) -> None:
        if self._settings:
            with self._sending_status, suppress(UserError, OSError):
                self._store.put(STATUS, status_for_store(self._run, self._settings, self.stored_step))

    def _check_is_run(self, store: ObjectStore) -> None:
        foreign = [name for name in store.entries() if not name.startswith(".") and name != LEASE]
        if foreign and not Run(store).exists():
            raise UserError(
                f"{self._url} holds {min(foreign)}, and is not a run. Nothing is overwritten: choose another "
                "checkpoint.remote."
            )

    def _another_run(self) -> UserError:
        return UserError(
            f"{self._url} and {self._run} hold different runs. To resume the first, choose an empty `out`; "
            "to resume the second, choose another checkpoint.remote."
        )


def _stored_id(store: ObjectStore) -> str | None:
    return (store.get(RUN_ID) or b"").decode(errors="replace").strip() or None
