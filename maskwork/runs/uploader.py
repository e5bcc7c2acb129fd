"""Copying committed checkpoints to `checkpoint.remote`, while training continues."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from maskwork.checkpoint.format import RankFile, file_hash
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError, may_pass
from maskwork.io.object_store import ObjectStore
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.layout import checkpoint_name
from maskwork.runs.remote_store import RemoteStore
from maskwork.runs.status import Uploads

logger = logging.getLogger(__name__)

LONGEST_PAUSE = 30.0
"""Seconds between two attempts. The pauses double up to this."""


@dataclass
class _Waiting:
    """A checkpoint that the store lacks."""

    step: int
    files: list[RankFile]
    """Those that this rank sends."""
    kept: bool
    since: float
    """When it was saved, or the first of those that it has replaced."""
    sent: bool = False
    """Whether it has, so that another rank's failure does not make it send them again."""


class _Problem(NamedTuple):
    message: str
    lasting: bool
    """Whether it lies in the local checkpoint, so that another attempt is of no use."""
    outage: bool = False
    """Whether the store has failed in a way that may pass."""


class _LocalDamage(UserError):
    """A file to upload is not as it was written."""


class _Task:
    """Work on a thread that does not keep the process alive: a request to a frozen store may never return."""

    def __init__(self, work: Callable[[], None] | None) -> None:
        self.problem: _Problem | None = None
        self.done = work is None
        if work:
            threading.Thread(target=self._run, args=(work,), name="upload", daemon=True).start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # Whatever a store's client raises, it must not end the run.
            message = str(error) if isinstance(error, UserError) else f"{error!r}."
            self.problem = _Problem(message, isinstance(error, _LocalDamage), may_pass(error))
        self.done = True


class Uploader:
    """Uploads one checkpoint at a time. All ranks call the same methods at the same steps, and keep the same backlog.

    An attempt has three stages: rank 0 makes sure that the store is this job's, each rank sends its files, and rank 0
    commits. Threads do the work, and `poll` moves on when all are done. The backlog is bounded, because a checkpoint
    that still waits when the next is saved gives way to that, unless it is the best or is kept for ever.
    """

    def __init__(
        self, run: Path, target: ObjectStore, timeout: float, collective: Collective, store: RemoteStore | None
    ) -> None:
        """Each rank sends its files to `target`. Only rank 0 has a `store`, which checks and commits."""
        self.collective, self._store, self._target = collective, store, target
        self.url, self.timeout = target.name_of(""), timeout
        self.directory = CheckpointDir(run)
        self.stored_step: int | None = None
        """Every rank's copy of `RemoteStore.stored_step`, as of the last stage."""
        self.problem = ""
        """What went wrong last, unless an upload has succeeded since."""
        self.outage = False
        """Whether that may pass."""
        self._backlog: list[_Waiting] = []
        self._left_out: _Waiting | None = None
        """A damaged one that is newer than the store's newest. The store is behind it until a later one arrives."""
        self._best: int | None = None
        self._arrived: set[int] = set()
        """On rank 0, the waiting steps that the first stage has found in the store after all."""
        self._sending: _Waiting | None = None
        """None in the first stage, so that the newest is chosen when the store answers again."""
        self._stage: Literal["files", "commit"] = "files"
        self._task: _Task | None = None
        self._newest_went_last = False
        self._failures = self._failures_in_a_row = self._commits = 0
        self._moved_at = time.monotonic()
        self._hurry = threading.Event()

    @property
    def waiting_steps(self) -> set[int]:
        """The local checkpoints that must not be removed yet."""
        return {each.step for each in self._backlog}

    def state(self) -> Uploads:
        """For the thread that serves the metrics."""
        backlog, now = self._backlog, time.time()
        lag = now - min((each.since for each in (*backlog, self._left_out) if each), default=now)
        return Uploads(self.stored_step, len(backlog), lag, self._failures)

    def refresh(self) -> None:
        """Tell all ranks what rank 0 knows of the store."""
        self.stored_step = self.collective.broadcast(self._store.stored_step if self._store else None)

    def add(self, step: int, files: list[RankFile], kept: bool, best: int | None) -> None:
        """Queue the newest local checkpoint. `files` are this rank's to send, and `best` is the run's best step."""
        self._backlog, self._best = [*self._backlog, _Waiting(step, files, kept, time.time())], best
        self._drop_replaced()

    def poll(self) -> None:
        """Move to the next stage, if every rank is through with this one. It never waits for the store."""
        while self._backlog:
            self._task = self._task or _Task(self._work())
            if self.collective.any(not self._task.done):
                return
            problem, self._task = self._task.problem, None
            if self.collective.any(problem is not None):
                self._fail(self.collective.all_reduce(problem, _graver) or _Problem("", False))
                return
            self._advance()

    def finish(self, beat: Callable[[], None] = lambda: None) -> bool:
        """Wait for the backlog, and say whether it is done. It gives up after `checkpoint.remote_timeout`."""
        self._hurry.set()
        self._moved_at = committed_at = time.monotonic()
        commits, failures = self._commits, self._failures
        if self._backlog:
            logger.info("Waiting for step %d to reach %s.", self._backlog[-1].step, self.url)
        while self._backlog:
            self.poll()
            now = time.monotonic()
            if self._commits != commits:
                commits, committed_at = self._commits, now
            failed, failures = self._failures != failures, self._failures
            # An attempt may take any time while bytes move. Once one has failed, only a commit counts as progress.
            if not self.collective.any(now - (committed_at if failed else self._moved_at) < self.timeout):
                if not self.problem:
                    self.problem, self.outage = f"Nothing has arrived there for {self.timeout:g} s.", True
                break
            beat()
            time.sleep(min(1, LONGEST_PAUSE) if failed else 0.02)
        self._hurry.clear()
        return not self._backlog

    def close(self) -> None:
        """End the retries of an upload that is under way."""
        self._target.abandoned.set()

    def _work(self) -> Callable[[], None] | None:
        """This rank's part of the stage."""
        if self._sending is None:
            return partial(self._check, self._store) if self._store else None
        if self._stage == "files":
            return None if self._sending.sent else partial(self._send, self._sending)
        return partial(self._store.commit, self._sending.step, self._moved) if self._store else None

    def _check(self, store: RemoteStore) -> None:
        if self._failures_in_a_row:
            self._hurry.wait(min(LONGEST_PAUSE, 2.0 ** min(self._failures_in_a_row - 1, 10)))
        self._arrived = store.check(self.waiting_steps)

    def _send(self, waiting: _Waiting) -> None:
        for file in waiting.files:
            path = self.directory.path(waiting.step) / file.name
            try:
                intact = file_hash(path) == file.sha256
            except OSError as error:
                raise _LocalDamage(f"Cannot read {path}: {error.strerror}.") from error
            if not intact:
                raise _LocalDamage(f"{path} is damaged: its hash is not the one recorded.")
            self._target.upload(path, checkpoint_name(waiting.step, file.name), self._moved)
        waiting.sent = True

    def _moved(self) -> None:
        self._moved_at = time.monotonic()

    def _advance(self) -> None:
        self._moved()
        if self._sending is None:
            self._arrive(self.collective.broadcast(self._arrived))
            self._sending, self._stage = self._choose() if self._backlog else None, "files"
        elif self._stage == "files":
            self._stage = "commit"
        else:
            done, self._sending = self._sending, None
            self._arrive({done.step})
            for each in self._backlog:
                each.sent = False  # The commit has cleared away the files of unfinished uploads.

    def _arrive(self, steps: set[int]) -> None:
        self.refresh()
        if steps:
            self._backlog = [each for each in self._backlog if each.step not in steps]
            self._newest_went_last = max(steps) >= (self.stored_step or 0)
            if self._left_out and self._left_out.step <= (self.stored_step or 0):
                self._left_out = None
            if self.problem:
                logger.info("Uploads work again: %s has step %d.", self.url, self.stored_step)
            self.problem, self._failures_in_a_row, self._commits = "", 0, self._commits + 1

    def _choose(self) -> _Waiting:
        """The best goes before any manifest that names it. Then the newest and the kept ones take turns."""
        best = next((each for each in self._backlog if each.step == self._best), None)
        return best or self._backlog[0 if self._newest_went_last else -1]

    def _fail(self, problem: _Problem) -> None:
        failed, self._sending = self._sending, None
        self._failures, self._failures_in_a_row = self._failures + 1, self._failures_in_a_row + 1
        if problem.lasting or self._failures_in_a_row % 20 == 1:
            step = (failed or self._backlog[-1]).step
            then = "That checkpoint is left out" if problem.lasting else "It will be tried again"
            logger.warning("UPLOAD FAILED at step %d: %s %s.", step, problem.message, then)
        self.problem, self.outage = problem.message, problem.outage
        if failed and problem.lasting:
            self._backlog = [each for each in self._backlog if each is not failed]
            if failed.step > (self.stored_step or 0):
                self._left_out = self._left_out or failed
        elif failed and self._stage == "commit":
            failed.sent = False  # The store may have lost a file.
        self._drop_replaced()

    def _drop_replaced(self) -> None:
        if self._backlog:
            *older, newest = self._backlog
            staying = [each for each in older if each is self._sending or each.kept or each.step == self._best]
            newest.since = min(each.since for each in self._backlog if each not in staying)
            self._backlog = [*staying, newest]


def _graver(first: _Problem | None, second: _Problem | None) -> _Problem | None:
    return second if first is None or (second and second.lasting and not first.lasting) else first
