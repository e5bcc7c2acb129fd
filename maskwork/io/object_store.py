"""A folder in an object store, to list and to write. A file there appears whole or not at all."""

import secrets
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from fsspec.callbacks import Callback

from maskwork.config import StorageConfig
from maskwork.config.values import store_url
from maskwork.errors import UserError
from maskwork.io.files import make_durable, write_atomically
from maskwork.io.storage import Storage, is_missing, is_url

_S3_PARTS_AT_ONCE = 4
"""Each takes 50 MiB and one of the client's ten connections, which the data loader may need too."""

Result = TypeVar("Result")


class _Progress(Callback):  # type: ignore[misc]
    def __init__(self, moved: Callable[[], None]) -> None:
        super().__init__()
        self.moved = moved

    def call(self, *arguments: Any, **options: Any) -> None:
        self.moved()


class ObjectStore(Storage):
    """Every method raises `StorageError` once its retries are spent. A path or a `file://` URL stands for a disk.

    None uses fsspec's `exists` or `isdir`, which on some stores answer "no" when the request has failed.
    """

    def __init__(self, url: str, settings: StorageConfig | None = None, quiet: bool = False) -> None:
        try:
            super().__init__(store_url(url) if is_url(url) else url, settings, quiet)
        except ValueError as error:
            raise UserError(str(error)) from None
        self._transfer = {"max_concurrency": _S3_PARTS_AT_ONCE} if url.lower().startswith("s3:") else {}

    def entries(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """fsspec's details of what a folder holds, by name. A folder that does not exist is empty."""
        path = self.path_of(folder).rstrip("/")
        listed = self._unless_missing(lambda: self.fs.ls(path, detail=True, refresh=True), folder) or []
        named = {PurePosixPath(entry["name"]).name: entry for entry in listed if entry["name"].rstrip("/") != path}
        return {name: entry for name, entry in named.items() if name not in ("", "..")}

    def files(self, folder: str = "") -> list[str]:
        return sorted(name for name, entry in self.entries(folder).items() if entry["type"] != "directory")

    def has(self, name: str) -> bool:
        details = self._unless_missing(lambda: self.fs.info(self.path_of(name)), name)
        return details is not None and details["type"] != "directory"

    def get(self, name: str) -> bytes | None:
        """A small file, or None if there is none."""
        return self._unless_missing(lambda: self.fs.cat_file(self.path_of(name)), name)

    def download(self, name: str, to: Path) -> bool:
        """Whether the file exists. A failure may leave a part of it."""
        path = self.path_of(name)
        return bool(self._unless_missing(lambda: self.fs.get_file(path, str(to), **self._transfer) or True, name))

    def put(self, name: str, content: bytes) -> None:
        def attempt() -> None:
            if self.remote:
                self.fs.pipe_file(self.path_of(name), content)
            else:
                write_atomically(self._on_disk(name), content, secrets.token_hex(6))  # Containers share process ids.

        self.retry(attempt, self.name_of(name), missing_is_final=True, writing=True)

    def upload(self, file: Path, name: str, moved: Callable[[], None] = lambda: None) -> None:
        """`moved` is called whenever a part of the file has arrived."""

        def attempt() -> None:
            if self.remote:
                self.fs.put_file(str(file), self.path_of(name), callback=_Progress(moved), **self._transfer)
                return
            path = self._on_disk(name)
            partial = path.with_name(f".{path.name}.partial")
            with file.open("rb") as source, partial.open("wb") as copy:
                while part := source.read(1 << 24):
                    copy.write(part)
                    moved()
            make_durable(partial)
            partial.replace(path)

        self.retry(attempt, self.name_of(name), missing_is_final=True, writing=True)

    def delete(self, name: str) -> None:
        self._unless_missing(lambda: self.fs.rm_file(self.path_of(name)), name, writing=True)

    def delete_folder(self, folder: str) -> None:
        self._unless_missing(lambda: self.fs.rm(self.path_of(folder), recursive=True), folder, writing=True)

    def _on_disk(self, name: str) -> Path:
        path = Path(self.path_of(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _unless_missing(self, request: Callable[[], Result], name: str, writing: bool = False) -> Result | None:
        def attempt() -> Result | None:
            try:
                return request()
            except (FileNotFoundError, NotADirectoryError) as error:
                if self.remote and not is_missing(error):
                    raise
                return None

        return self.retry(attempt, self.name_of(name), writing=writing)
