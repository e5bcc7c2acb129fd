"""Reading from local disks, HTTP(S) and object stores, with time-outs and retries."""

import io
import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from maskwork.config import StorageConfig
from maskwork.errors import UserError

# Not every fsspec protocol: some of them run programs or mount other files.
SCHEMES = ("file", "http", "https", "s3", "gs", "gcs", "az", "abfs", "hf")

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.:-]*://", location) is not None


def shown(location: str) -> str:
    """A location for messages: without a password or a signed query."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?\S*", "", location) if "://" in location else location


class Storage:
    """A folder or a file, wherever it is."""

    def __init__(self, location: str, settings: StorageConfig | None = None) -> None:
        self.location = location
        self.settings = settings or StorageConfig()
        self.retries = 0
        scheme = location.partition("://")[0].lower() if is_url(location) else "file"
        if scheme not in SCHEMES or (scheme != "file" and re.search(r"::(?![^\[]*\])", location)):
            raise UserError(f"Cannot read {shown(location)}: use a path, or a URL of one of {', '.join(SCHEMES)}.")
        self.remote = scheme != "file"
        self.abandoned = threading.Event()
        """Ends the retries, which would otherwise keep a finished process alive."""
        try:
            self.system = fsspec.filesystem(scheme, **self._options(scheme))
        except ImportError as error:
            raise UserError(
                f"Reading {scheme}:// URLs needs another package: {error}. For HTTP and S3, "
                "run pip install '.[remote]' in the maskwork checkout."
            ) from error
        self.root: str = self.system._strip_protocol(location)

    def _options(self, scheme: str) -> dict[str, Any]:
        seconds = self.settings.timeout
        if scheme == "s3":
            limits = {"connect_timeout": seconds, "read_timeout": seconds, "retries": {"max_attempts": 0}}
            return {"config_kwargs": limits, "use_listings_cache": False}
        if scheme.startswith("http"):
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            return {
                "client_kwargs": {
                    "timeout": timeout,
                    "auto_decompress": False,
                    "headers": {"Accept-Encoding": "identity"},
                }
            }
        return {}

    def name_of(self, name: str) -> str:
        return f"{shown(self.location).rstrip('/')}/{name}" if name else shown(self.location)

    def path_of(self, name: str) -> str:
        folder, mark, query = self.root.partition("?") if self.root.startswith("http") else (self.root, "", "")
        return f"{folder.rstrip('/')}/{name}{mark}{query}" if name else self.root

    def exists(self, name: str) -> bool:
        def probe() -> bool:
            try:
                self.system.cat_file(self.path_of(name), start=0, end=1)
            except (FileNotFoundError, NotADirectoryError):
                return False
            return True

        return self.retry(probe, self.name_of(name)) if self.remote else Path(self.path_of(name)).is_file()

    def size(self, name: str) -> int:
        return int(self.retry(lambda: self.system.size(self.path_of(name)), self.name_of(name)))

    def read(
        self, name: str, span: tuple[int, int] | None = None, check: Callable[[bytes], None] | None = None
    ) -> bytes:
        """A file, or a range of its bytes. `check` raises OSError on wrong content, which is then read again."""

        def attempt() -> bytes:
            start, end = span or (None, None)
            data: bytes = self.system.cat_file(self.path_of(name), start=start, end=end)
            if span and len(data) > span[1] - span[0]:  # a server that ignores ranges
                data = data[span[0] : span[1]]
            if span and len(data) < span[1] - span[0]:
                raise OSError(f"it is cut short, before byte {span[1]:,}")
            if check:
                check(data)
            return data

        return self.retry(attempt, self.name_of(name))

    def open(self, size: int) -> IO[bytes]:
        """The location itself as a seekable file, each block of which is retried."""
        if not size:
            return io.BytesIO(self.read(""))
        return io.BufferedReader(_Ranges(self, size), 1 << 23)

    def retry(self, attempt: Callable[[], Result], name: str, missing_is_final: bool = False) -> Result:
        """A restarting store may deny that it has a file, so even that is tried again."""
        failures = 0
        while True:
            try:
                return attempt()
            except Exception as error:  # each client library has its own kinds
                missing = isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError)
                problem = (
                    "it does not exist" if missing else shown(str(error.__cause__ or error)) or type(error).__name__
                )
                denied = (
                    isinstance(error, PermissionError)
                    or "Credentials" in type(error).__name__
                    or getattr(error, "status", 0) in (401, 403)
                )
                spent = failures == self.settings.retries or self.abandoned.is_set()
                if not self.remote or spent or denied or (missing and missing_is_final):
                    raise UserError(f"Cannot read {shown(name)}: {problem}.") from error
            pause = min(30, 0.25 * 2**failures)
            logger.warning("Reading %s failed (%s); trying again in %g s.", shown(name), problem, pause)
            failures, self.retries = failures + 1, self.retries + 1
            self.abandoned.wait(pause)


class _Ranges(io.RawIOBase):
    def __init__(self, storage: Storage, size: int) -> None:
        self.storage, self.size, self.position = storage, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self.position))
        if count:
            buffer[:count] = self.storage.read("", (self.position, self.position + count))
        self.position += count
        return count
