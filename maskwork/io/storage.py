"""Reading from local disks, HTTP(S) and object stores, with time-outs and retries."""

import errno
import logging
import re
import threading
from collections.abc import Callable, Mapping
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import fsspec
import tenacity
from fsspec.spec import AbstractBufferedFile

from maskwork.config import StorageConfig
from maskwork.config.urls import has_password, reveal
from maskwork.config.urls import is_url as is_url
from maskwork.config.urls import redact_url as redact_url
from maskwork.errors import Unavailable, UserError, causes

# Not every fsspec protocol: some of them run programs or mount other files.
SCHEMES = ("file", "http", "https", "s3", "gs", "gcs", "az", "abfs", "hf")

# Each client library has its own exceptions for a failed request, so it is these that are listed.
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, LookupError, NameError, NotImplementedError, TypeError)
# What a network file system gives while its server is away.
_DISK_OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_LOCAL_PROBLEMS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class StorageError(UserError):
    """A request failed, and so did its retries. That says nothing of the file: it may be there, and whole."""


class StoreUnavailable(StorageError, Unavailable):
    """The store has not answered, or has answered that it cannot serve now."""


class _WrongContent(OSError):
    """The store has answered, but not with the bytes that belong there."""


class Storage:
    """A folder or a file, wherever it is. Methods take the name of a file in the folder, or "" for the file itself."""

    def __init__(
        self,
        location: str,
        settings: StorageConfig | None = None,
        quiet: bool = False,
        on_retry: Callable[[], None] = lambda: None,
    ) -> None:
        """Unless it is `quiet`, each retry is a warning."""
        self.location, self.quiet, self.on_retry = location, quiet, on_retry
        self.settings = settings or StorageConfig()
        self.retries = 0
        scheme = location.partition("://")[0].lower() if is_url(location) else "file"
        if scheme not in SCHEMES or (scheme != "file" and re.search(r"::(?![^\[]*\])", location)):
            raise UserError(f"Cannot read {redact_url(location)}: use a path, or a URL of one of {', '.join(SCHEMES)}.")
        self.remote, url = scheme != "file", reveal(location)
        if self.remote and has_password(url) and not scheme.startswith("http"):
            raise UserError(f"{self.name_of('')} takes no password. Its client reads that from the environment.")
        self.abandoned = threading.Event()
        """Ends the retries, which would otherwise keep a finished process alive."""
        try:
            self.fs = fsspec.filesystem(scheme, **self._options(scheme))
        except ImportError as error:
            raise UserError(
                f"Reading {scheme}:// URLs needs another package: {error}. For HTTP and S3, "
                "run pip install '.[remote]' in the maskwork checkout."
            ) from error
        except ValueError as error:  # Such as Azure's client, if the environment names no account.
            raise UserError(f"Cannot open {redact_url(location)}: {redact_url(str(error))}") from None
        self.root: str = self.fs._strip_protocol(url)
        """For fsspec only: it has the URL's secrets."""
        self._has_secrets = url != redact_url(url)

    def _options(self, scheme: str) -> dict[str, Any]:
        seconds = self.settings.timeout
        if scheme == "s3":
            limits = {"connect_timeout": seconds, "read_timeout": seconds, "retries": {"max_attempts": 0}}
            return {"config_kwargs": limits, "use_listings_cache": False}
        if scheme.startswith("http"):
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            headers = {"Accept-Encoding": "identity"}
            return {"client_kwargs": {"timeout": timeout, "auto_decompress": False, "headers": headers}}
        return {} if scheme in ("file", "hf") else {"use_listings_cache": False}

    def name_of(self, name: str) -> str:
        """A file's name for messages."""
        return f"{redact_url(self.location).rstrip('/')}/{name}" if name else redact_url(self.location)

    def path_of(self, name: str) -> str:
        """A file's path for fsspec. An HTTP query, which may be a signature, stays at the end."""
        folder, mark, query = self.root.partition("?") if self.root.startswith("http") else (self.root, "", "")
        return f"{folder.rstrip('/')}/{name}{mark}{query}" if name else self.root

    def exists(self, name: str) -> bool:
        def probe() -> bool:
            try:
                self.fs.cat_file(self.path_of(name), start=0, end=1)
            except (FileNotFoundError, NotADirectoryError):
                return False
            except Exception as error:
                # S3 says "forbidden" of a name that it lacks, unless one may list the bucket. So does any store of a
                # name that a URL's signature does not cover. But a location that is a file holds no others.
                if _is_denied(error) and self.fs.isfile(self.root):
                    return False
                raise
            return True

        return self.retry(probe, self.name_of(name)) if self.remote else Path(self.path_of(name)).is_file()

    def size(self, name: str) -> int:
        return int(self.retry(lambda: self.fs.size(self.path_of(name)), self.name_of(name)))

    def read(
        self, name: str, span: tuple[int, int] | None = None, check: Callable[[bytes], None] | None = None
    ) -> bytes:
        """A file, or a range of its bytes. `check` raises OSError on wrong content, which is then read again."""

        def attempt() -> bytes:
            start, end = span or (None, None)
            data: bytes = self.fs.cat_file(self.path_of(name), start=start, end=end)
            if span and len(data) > span[1] - span[0]:  # a server that ignores ranges
                data = data[span[0] : span[1]]
            if span and len(data) < span[1] - span[0]:
                raise _WrongContent(f"it is cut short, before byte {span[1]:,}")
            try:
                if check:
                    check(data)
            except OSError as error:
                raise _WrongContent(error) from None
            return data

        return self.retry(attempt, self.name_of(name))

    def open(self, size: int) -> IO[bytes]:
        """The location itself as a seekable file, each block of which is retried."""
        if not size:
            return BytesIO(self.read(""))
        return BufferedReader(_RetriedFile(self, self.root, size=size, cache_type="none"), 1 << 23)

    def retry(
        self, attempt: Callable[[], Result], name: str, missing_is_final: bool = False, writing: bool = False
    ) -> Result:
        """Call `attempt`, and for a remote store call it again after a failure, with growing pauses.

        A restarting store may deny that it has a file, so even that is tried again unless `missing_is_final`.
        """

        def is_retried(error: BaseException) -> bool:
            if not isinstance(error, Exception) or isinstance(error, (*_PROGRAMMING_ERRORS, ValueError)):
                return False
            return self.remote and not _is_denied(error) and not (missing_is_final and is_missing(error))

        def note(state: tenacity.RetryCallState) -> None:
            self.retries += 1
            self.on_retry()
            problem = _describe(state.outcome.exception() if state.outcome else None, writing)
            if not self.quiet:
                doing = "Writing" if writing else "Reading"
                logger.warning("%s %s failed (%s); trying again in %g s.", doing, name, problem, state.upcoming_sleep)

        name = redact_url(name)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_retried),
            stop=tenacity.stop_after_attempt(self.settings.retries + 1) | tenacity.stop_when_event_set(self.abandoned),
            wait=tenacity.wait_exponential(multiplier=0.25, max=30),
            sleep=tenacity.sleep_using_event(self.abandoned),
            before_sleep=note,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _PROGRAMMING_ERRORS:
            raise
        except Exception as error:
            passing = is_outage(error) if self.remote else getattr(error, "errno", None) in _DISK_OUTAGES
            message = f"Cannot {'write' if writing else 'read'} {name}: {_describe(error, writing)}."
            # In a Python caller's traceback, the library's error would show the whole URL.
            raise (StoreUnavailable if passing else StorageError)(message) from (None if self._has_secrets else error)


def is_outage(error: BaseException) -> bool:
    """Whether a request that failed so may succeed later. An HTTP status decides, and without one the first cause."""
    chain = list(causes(error))
    if status := next((status for status in map(_http_status, chain) if status >= 400), 0):
        return status in (408, 425, 429) or (status >= 500 and status != 501)
    lasting = isinstance(chain[-1], (*_PROGRAMMING_ERRORS, ValueError, FileNotFoundError, _WrongContent))
    invalid = any(re.search("Invalid|Validation|Unsupported|Offline", type(each).__name__) for each in chain)
    return not (lasting or invalid or _is_denied(error) or getattr(error, "errno", None) in _LOCAL_PROBLEMS)


def version_of(entry: Mapping[str, Any]) -> str:
    """Of a file in one of fsspec's listings: a text that changes when the file does, or none. Stores differ in it."""
    return str(entry.get("ETag") or entry.get("etag") or entry.get("mtime") or "")


def is_missing(error: BaseException | None) -> bool:
    """Over HTTP, fsspec raises FileNotFoundError from any failure to learn a file's size, so the cause decides."""
    if not isinstance(error, FileNotFoundError):
        return False
    if status := _http_status(cause := error.__cause__):
        return status == 404
    return not (isinstance(cause, OSError) or type(cause).__module__.startswith("aiohttp"))


def _is_denied(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")  # gcsfs has no other mark of it.
        or (_http_status(error) or _http_status(error.__cause__)) in (401, 403)
    )


def _http_status(error: BaseException | None) -> int:
    """As the errors of aiohttp, of gcsfs, and of S3's, the hub's and Azure's clients give it. 0 if there is none."""
    if isinstance(response := getattr(error, "response", None), dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    for holder, name in ((error, "status"), (error, "code"), (response, "status_code")):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return 0


def _describe(error: BaseException | None, writing: bool) -> str:
    if is_missing(error):
        return "its bucket does not exist" if writing else "it does not exist"
    return redact_url(str(error and (error.__cause__ or error))) or type(error).__name__


class _RetriedFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's file object, with a `Storage` in the place of its file system."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return cast(Storage, self.fs).read("", (start, min(end, self.size)))
