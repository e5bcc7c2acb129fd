"""Writing files so that a crash, or a second job, cannot spoil them."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from maskwork.errors import UserError
from maskwork.io.lease import Lease
from maskwork.io.outputs import check_replaceable, mark_as_result

LOCK = ".lock"
"""The file by which `lock_folder` keeps other jobs out."""


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def write_atomically(path: Path, content: str | bytes, writer: str = "") -> None:
    """Write a file so that a reader finds the old content or the new, and never a part.

    `writer` tells apart those who may write it at once. By default the process id does.
    """
    partial = path.with_name(f".{path.name}.{writer or os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_result(path: Path, content: str | bytes) -> None:
    """Write a file that the user named, by the rule of `outputs.py`. Its folder is made, and a link is followed."""
    check_replaceable(path)
    make_folder(path.resolve().parent)
    try:
        write_atomically(path.resolve(), content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    mark_as_result(path)


@contextmanager
def needing_room(folder: Path | str) -> Iterator[None]:
    """Report a full disk or quota as the user's to fix."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Make room there, and start again.") from error


def make_durable(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def user_cache(kind: str) -> Path:
    """The folder for things of this kind that are kept between runs. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "maskwork", kind)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}.") from error


def lock_folder(folder: Path) -> AbstractContextManager[object]:
    """Keep other jobs out until the returned context is left, or this process ends in any way."""
    make_folder(folder)
    try:
        return _lock(folder / LOCK)
    except BlockingIOError:
        raise UserError(f"Another job is using {folder}. Stop it first, or choose another folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error


def _lock(path: Path) -> AbstractContextManager[object]:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise
        with ExitStack() as held:  # Some cluster file systems are mounted without locks.
            held.enter_context(closing(Lease(_LockFile(path)))).take()
            return held.pop_all()
    return file


class _LockFile(NamedTuple):
    """A lock's file as a `LeaseFile`. It is written in place, which works on a full disk too."""

    path: Path
    remedy: str = "choose another folder"

    @property
    def folder(self) -> str:
        return str(self.path.parent)

    def read(self) -> bytes | None:
        return self.path.read_bytes() or None

    def write(self, content: bytes) -> None:
        with self.path.open("r+b") as file:  # It is never empty meanwhile, which would say that the job has ended.
            file.write(content.ljust(self.path.stat().st_size))

    def clear(self) -> None:
        os.truncate(self.path, 0)


def visible_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")) if folder.is_dir() else []


def refuse_to_overwrite(path: Path) -> None:
    """For a result that is never replaced. Only an empty folder may be in its place: no file, device or broken link."""
    if (os.path.lexists(path) and not path.is_dir()) or visible_entries(path):
        raise UserError(f"{path} already exists, and nothing is overwritten. Choose another name.")


class Appender:
    """The end of a file. What cannot be written yet is kept for the next try."""

    def __init__(self, path: Path) -> None:
        self.path, self.unwritten = path, bytearray()
        self.file: BinaryIO | None = None

    def write(self) -> None:
        while self.unwritten:
            self.file = self.file or self.path.open("ab", buffering=0)
            del self.unwritten[: self.file.write(self.unwritten)]

    def close(self) -> None:
        if self.file:
            self.file.close()
