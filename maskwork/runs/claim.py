"""Keeping a second job out of a folder in an object store, which has no locks."""

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from maskwork.errors import UserError
from maskwork.io.object_store import ObjectStore

logger = logging.getLogger(__name__)

CLAIM = "claim.json"
RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 6
_RELEASE_SECONDS = 15


class _Record(NamedTuple):
    job: str
    host: str
    seat: str
    renewed_at: float


class Claim:
    """A lease: its holder keeps rewriting claim.json, and one that stays the same for a minute is a dead job's.

    Not every store can compare and swap, so two jobs may both believe for a moment that they hold it. Only the last to
    write does. Call `confirm` before any write that the other job could not bear.
    """

    def __init__(self, store: ObjectStore, seat: str, on_renewal: Callable[[], None]) -> None:
        """Only one job at a time can have the same `seat`, so an earlier claim from it is known to be dead."""
        self.store, self.on_renewal = store, on_renewal
        self._record = _Record(secrets.token_hex(8), socket.gethostname(), seat, 0.0)
        self._held = False
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="claim", daemon=True)
        self._thread.start()

    def take(self, store: ObjectStore) -> None:
        """Make the claim this job's, unless it is already. Another job that is alive is a `UserError`.

        `store` is the same folder, with as many retries as the caller has time for.
        """
        found = _read(store)
        if not (found and found.job == self._record.job):
            self._held = False
            if found and (found.host, found.seat) != (self._record.host, self._record.seat):
                self._outwait(store, found)
            if not self._over.is_set():
                self._write(store)
                self._over.wait(RENEW_SECONDS / 10)  # For the write of a job that started at the same moment.
            self.confirm(store)
        self._held = True

    def confirm(self, store: ObjectStore | None = None) -> None:
        found = _read(store or self.store)
        if found is None or self._over.is_set():
            raise UserError(f"This job's {self.store.name_of(CLAIM)} has gone.")
        if found.job != self._record.job:
            raise self._refusal(found)

    def close(self) -> None:
        """Give the claim up. A store that does not answer is not waited for: the claim then runs out."""
        self._over.set()
        self._thread.join(_RELEASE_SECONDS)

    def _outwait(self, store: ObjectStore, found: _Record) -> None:
        """The holder's clock only shortens the watch: a live job gets the time for two renewals in any case."""
        lease = _MISSED_RENEWALS * RENEW_SECONDS
        seconds = min(lease, max(2.5 * RENEW_SECONDS, found.renewed_at + lease - time.time()))
        name = store.name_of("")
        logger.info("A job on %s has claimed %s. Watching for %.0f s whether it lives.", found.host, name, seconds)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._over.wait(RENEW_SECONDS / 10):
            if (now := _read(store)) is None:
                return
            if now != found:
                raise self._refusal(now)

    def _keep(self) -> None:
        over = False
        while not over:
            over = self._over.wait(RENEW_SECONDS)
            with suppress(Exception):  # Whatever a store's client raises, the next renewal is tried.
                if self._held and ((found := _read(self.store)) is None or found.job == self._record.job):
                    if not over:
                        self._write(self.store)
                    self.on_renewal()
                    if over:
                        self.store.delete(CLAIM)

    def _write(self, store: ObjectStore) -> None:
        store.put(CLAIM, json.dumps(self._record._replace(renewed_at=time.time())._asdict()).encode())

    def _refusal(self, holder: _Record) -> UserError:
        return UserError(
            f"Another job, on {holder.host}, is using {self.store.name_of('')}. "
            "Stop it first, or choose another checkpoint.remote."
        )


def _read(store: ObjectStore) -> _Record | None:
    content = store.get(CLAIM)
    if content is None:
        return None
    with suppress(ValueError, TypeError, KeyError):
        values = json.loads(content)
        return _Record(values["job"], values["host"], values["seat"], float(values["renewed_at"]))
    return _Record(repr(content), "an unknown host", "", 0.0)
