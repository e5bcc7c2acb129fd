"""Keeping a second job out of a folder on a file system that is mounted without locks."""

import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 6


class Lease:
    """Its holder keeps rewriting a file, and empties it at the end. One that stays the same is a dead job's."""

    def __init__(self, path: Path) -> None:
        """Raises `BlockingIOError`, as a lock would, if another job is alive."""
        self.path, self._over = path, threading.Event()
        if found := path.read_text():
            seconds = _MISSED_RENEWALS * RENEW_SECONDS
            logger.info("%s has no locks. Watching for %.0f s whether an earlier job lives.", path.parent, seconds)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and path.read_text() == found:
                time.sleep(RENEW_SECONDS / 10)
            if path.read_text() not in (found, ""):
                raise BlockingIOError
        own = self._renew()
        time.sleep(RENEW_SECONDS / 10)  # For the write of a job that started at the same moment.
        if path.read_text() != own:
            raise BlockingIOError
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._over.set()
        self._thread.join()
        with suppress(OSError):
            self.path.write_text("")

    def _keep(self) -> None:
        while not self._over.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._renew()

    def _renew(self) -> str:
        with self.path.open("r+") as file:  # Never empty, which would say that the job has ended.
            file.write(token := secrets.token_hex(8))
        return token
