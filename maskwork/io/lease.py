"""A lease, which keeps a second job out of a folder that has no locks: in an object store, or on some file systems."""

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from maskwork.errors import UserError

logger = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 6
_RELEASE_SECONDS = 15


class LeaseFile(Protocol):
    """The file in which a lease is recorded."""

    @property
    def folder(self) -> str:
        """The name of the folder that the lease is for."""

    @property
    def remedy(self) -> str:
        """What a job that is refused can do, other than stopping the holder."""

    def read(self) -> bytes | None:
        """None if nobody holds the lease."""

    def write(self, content: bytes) -> None: ...

    def clear(self) -> None: ...


class _Record(NamedTuple):
    job: str
    host: str
    seat: str
    """The holder id."""
    renewed_at: float


class Lease:
    """Its holder keeps rewriting a file. A file that stays the same for a minute is a dead job's.

    Without compare-and-swap, two jobs may both believe for a moment that they hold it. Only the last to write does.
    Call `confirm` before any write that the other job could not bear.
    """

    def __init__(self, file: LeaseFile, holder_id: str = "", on_renewal: Callable[[], None] = lambda: None) -> None:
        """Only one job on a host can have a `holder_id` at a time, so an earlier lease with it is known to be dead."""
        self._file, self._on_renewal = file, on_renewal
        job = secrets.token_hex(8)
        self._record = _Record(job, socket.gethostname(), holder_id or job, 0.0)
        self._held = False
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._thread.start()

    def take(self, file: LeaseFile | None = None) -> None:
        """Make the lease this job's, unless it is already. Another job that is alive is a `UserError`.

        `file` is the same file, with as many retries as the caller has time for.
        """
        file = file or self._file
        found = _read(file)
        if not (found and found.job == self._record.job):
            self._held = False
            if found and (found.host, found.seat) != (self._record.host, self._record.seat):
                self._wait_for_expiry(file, found)
            if not self._over.is_set():
                self._write(file)
                self._over.wait(RENEW_SECONDS / 10)  # For the write of a job that started at the same moment.
            self.confirm(file)
        self._held = True

    def confirm(self, file: LeaseFile | None = None) -> None:
        """Raise unless this job still holds the lease."""
        found = _read(file or self._file)
        if found is None or self._over.is_set():
            raise UserError(f"This job's lease on {self._file.folder} has gone.")
        if found.job != self._record.job:
            raise self._refusal(found)

    def close(self) -> None:
        """Give the lease up. A store that does not answer is not waited for: the lease then expires."""
        self._over.set()
        self._thread.join(_RELEASE_SECONDS)

    def _wait_for_expiry(self, file: LeaseFile, found: _Record) -> None:
        """The holder's clock only shortens the wait: a live job gets the time for two renewals in any case."""
        term = _MISSED_RENEWALS * RENEW_SECONDS
        seconds = min(term, max(2.5 * RENEW_SECONDS, found.renewed_at + term - time.time()))
        logger.info(
            f"A job on {found.host} has a lease on {file.folder}. Watching for {seconds:.0f} s whether it lives."
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._over.wait(RENEW_SECONDS / 10):
            if (now := _read(file)) is None:
                return
            if now != found:
                raise self._refusal(now)

    def _renew(self) -> None:
        over = False
        while not over:
            over = self._over.wait(RENEW_SECONDS)
            with suppress(Exception):  # Whatever a store's client raises, the next renewal is tried.
                if self._held and ((found := _read(self._file)) is None or found.job == self._record.job):
                    if not over:
                        self._write(self._file)
                    self._on_renewal()
                    if over:
                        self._file.clear()

    def _write(self, file: LeaseFile) -> None:
        file.write(json.dumps(self._record._replace(renewed_at=time.time())._asdict()).encode())

    def _refusal(self, holder: _Record) -> UserError:
        file = self._file
        return UserError(f"Another job, on {holder.host}, is using {file.folder}. Stop it first, or {file.remedy}.")


def _read(file: LeaseFile) -> _Record | None:
    content = file.read()
    if content is None:
        return None
    with suppress(ValueError, TypeError, KeyError):
        values = json.loads(content)
        return _Record(values["job"], values["host"], values["seat"], float(values["renewed_at"]))
    return _Record(repr(content), "an unknown host", "", 0.0)
