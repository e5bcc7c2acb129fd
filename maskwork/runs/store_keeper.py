"""Rank 0's care of `checkpoint.remote`: that no other job or run is written over, and what is committed there."""

import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maskwork.runs.directory import CheckpointDir
from maskwork.checkpoint.format import Checkpoint, CheckpointManifest
from maskwork.runs.remote import RemoteRun
from maskwork.config import Settings
from maskwork.errors import UserError
from maskwork.runs.claim import CLAIM, Claim
from maskwork.io.files import needing_room, write_atomically
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.runs.status import STATUS, RecordedStatus, snapshot

logger = logging.getLogger(__name__)

RUN_ID = ".run-id"
"""A file in the store and in each local folder. Where it is the same, they are of one run."""
_SEAT = ".seat"
"""A file that tells this folder from another of the same path. The folder's lock then shows that a claim is dead."""
_QUICK_RETRIES = 2


class Saved(NamedTuple):
    """A checkpoint's place in a run's course. Two jobs may both have saved a step, so the time counts too."""

    step: int
    at: float

    @classmethod
    def of(cls, manifest: CheckpointManifest) -> "Saved":
        return cls(manifest.progress.step, manifest.saved_at)


class Survey(NamedTuple):
    """What the store holds as a job starts."""

    run_id: str
    steps: list[int]
    newest: Saved | None
    status: RecordedStatus | None


def writing_store(settings: Settings) -> ObjectStore:
    """The store for work in the background, which gives up soon, because the uploader tries again."""
    retries = min(_QUICK_RETRIES, settings.data.storage.retries)
    return ObjectStore(str(settings.checkpoint.remote), settings.data.storage.changed(retries=retries), quiet=True)


def read_run_id(run: Path) -> str | None:
    with suppress(OSError, ValueError):
        return (run / RUN_ID).read_text().strip()
    return None


class StoreKeeper:
    """Holds the claim on the store for as long as the job lives, and keeps the run's status there."""

    def __init__(self, settings: Settings) -> None:
        self.run, self.keep, self._settings = settings.out, settings.checkpoint.keep, settings
        self.remote = RemoteRun(writing_store(settings))
        if not self.remote.store.remote and self.run.resolve().is_relative_to(Path(self.remote.store.root).resolve()):
            raise UserError(f"checkpoint.remote must be another folder than {self.run}, and not one that holds it.")
        if not (self.run / _SEAT).is_file():
            with needing_room(self.run):
                write_atomically(self.run / _SEAT, secrets.token_hex(8))
        seat = f"{self.run.resolve()}#{(self.run / _SEAT).read_text()}"
        self._sending_status = threading.Lock()
        self.claim = Claim(self.remote.store, seat, self._send_status)
        self.run_id = read_run_id(self.run) or secrets.token_hex(8)
        self.known = Saved(-1, 0.0)
        """The furthest that this job's own line of checkpoints can have come in the store."""
        self.damaged: list[int] = []
        """The store's checkpoints that the job has passed over."""
        self.arrived: set[int] = set()
        """The waiting steps that the last `check` has found in the store after all."""
        self.stored_step: int | None = None
        self.begun = False
        """Until then the command may be refused, and the store's status is an earlier job's."""

    def survey(self) -> Survey:
        """Claim the store, and look at it. An empty local folder waits for it as long as the data loader would."""
        has_saved = bool(CheckpointDir(self.run).steps())
        storage = self.remote.store.settings if has_saved else self._settings.data.storage
        remote = RemoteRun(ObjectStore(self.remote.url, storage))
        self._check_is_run(remote.store)
        self.claim.take(remote.store)
        steps, stored_id = remote.steps(), self._stored_id(remote.store)
        if steps and has_saved and stored_id != read_run_id(self.run):
            raise self._another_run()
        if stored_id and not has_saved:
            self.run_id = stored_id
        if not steps:
            remote.store.put(RUN_ID, self.run_id.encode())
        newest, status = remote.newest_manifest(), RecordedStatus.parse(remote.store.get(STATUS))
        return Survey(self.run_id, steps, Saved.of(newest) if newest else None, status)

    def check(self, waiting: Iterable[int]) -> None:
        """Before an upload: the store may have been out of reach for so long that another job has used it."""
        store = self.remote.store
        if (stored_id := self._stored_id(store)) != self.run_id:
            self._check_is_run(store)
            if stored_id and self.remote.steps():
                raise self._another_run()
        self.claim.take(store)
        while self.damaged:
            self.remote.set_aside(self.damaged[-1])
            self.damaged.pop()
        if newest := self.remote.newest_manifest():
            if newest.progress.step > self.known.step or newest.saved_at > self.known.at:
                raise UserError(
                    f"Another job has saved step {newest.progress.step} in {self.remote.url}, and nothing there is "
                    "written over. Start again to go on from that, or choose another checkpoint.remote."
                )
            self.stored_step = newest.progress.step
        if stored_id != self.run_id:
            store.put(RUN_ID, self.run_id.encode())
        self.arrived = {step for step in waiting if self.remote.has_same(self.run, step)}

    def commit(self, step: int, moved: Callable[[], None]) -> None:
        """Once every rank has sent its files."""
        # Noted first, because a write that seems to fail may still arrive.
        self.reach(Saved.of(Checkpoint(CheckpointDir(self.run).path(step)).manifest))
        self.remote.commit(self.run, step, step >= (self.stored_step or 0), self.claim.confirm, moved)
        self.stored_step = max(step, self.stored_step or 0)
        self._send_status()  # So that the store is known to have had a checkpoint, even if the job is killed now.
        try:
            self.remote.keep_last(self.keep, self.run)
        except StorageError as error:
            logger.warning("Old checkpoints stay in the store until the next upload. %s", error)

    def reach(self, saved: Saved) -> None:
        self.known = Saved(max(self.known.step, saved.step), max(self.known.at, saved.at))

    def close(self) -> None:
        self.claim.close()
        self.remote.store.abandoned.set()

    def _send_status(self) -> None:
        if self.begun:
            with self._sending_status, suppress(UserError, OSError):
                status = snapshot(self.run) | {"last_checkpoint_step": self.stored_step}
                self.remote.store.put(STATUS, json.dumps(status).encode())

    def _check_is_run(self, store: ObjectStore) -> None:
        entries = store.entries()
        foreign = [name for name in entries if not name.startswith(".") and name != CLAIM]
        if foreign and RUN_ID not in entries and not ("config.yaml" in entries and RemoteRun(store).steps()):
            raise UserError(
                f"{self.remote.url} holds {min(foreign)}, and is not a run. Nothing is overwritten: choose another "
                "checkpoint.remote."
            )

    def _stored_id(self, store: ObjectStore) -> str | None:
        return (store.get(RUN_ID) or b"").decode(errors="replace").strip() or None

    def _another_run(self) -> UserError:
        return UserError(
            f"{self.remote.url} and {self.run} hold different runs. To go on with the first, choose an empty `out`; "
            "to go on with the second, choose another checkpoint.remote."
        )
