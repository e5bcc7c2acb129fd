"""From what a user names (files, folders, globs, brace ranges, URLs) to a list of files."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from maskwork.errors import UserError
from maskwork.io.storage import Storage, is_url, redact_url

MAX_NAMES = 1_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputFile:
    url: str
    size: int = 0
    version: str = ""
    """Changes when the file does."""

    @property
    def name(self) -> str:
        return redact_url(self.url)


def find_inputs(patterns: Iterable[str | Path], exclude: Path | None = None) -> list[InputFile]:
    """Files in a fixed order, each once. Nothing under `exclude` is taken from a folder."""
    found: dict[str, InputFile] = {}
    for pattern in map(str, patterns):
        for name in _expand_braces(pattern):
            files = list(_remote(name) if is_url(name) else _local(name, exclude and exclude.resolve()))
            if not files:
                raise UserError(f"{redact_url(name)} {'holds no files' if Path(name).is_dir() else 'does not exist'}.")
            for file in files:
                found.setdefault(file.url if is_url(name) else os.path.realpath(file.url), file)
    return list(found.values())


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):  # noqa: PTH110 (Path.exists raises on a long name)
        return [pattern]
    digits = "".join(character if character.isdigit() else " " for character in pattern[pattern.index("{") :]).split()
    if pattern.count("{") > 8 or (".." in pattern and any(int(number[:20]) > 10 * MAX_NAMES for number in digits)):
        raise UserError(f"{redact_url(pattern):.200} expands to too many names.")
    try:
        names = list(islice(braceexpand(pattern), MAX_NAMES + 1))
    except ValueError:  # unbalanced braces
        return [pattern]
    if len(names) > MAX_NAMES:
        raise UserError(f"{redact_url(pattern):.200} expands to more than {MAX_NAMES:,} names.")
    return names


def _local(name: str, exclude: Path | None) -> Iterator[InputFile]:
    path = Path(name).expanduser()
    matches = (
        [path] if path.exists() or not name else sorted(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    )
    for match in matches:
        for file in _walk(match, exclude, set()) if match.is_dir() else [match]:
            if not file.is_file():
                raise UserError(f"{file} is not a regular file: a broken link, a pipe or a device.")
            status = file.stat()
            yield InputFile(str(file), status.st_size, str(status.st_mtime_ns))


def _walk(folder: Path, exclude: Path | None, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() == exclude or folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if (folder / "manifest.json").is_file() and (folder / "tokenizer.json").is_file():
        raise UserError(f"{folder} is already prepared. Give it as data.train, or name only the raw text.")
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            logger.info("Leaving out the hidden %s.", entry)
        elif entry.is_dir():
            yield from _walk(entry, exclude, visited)
        else:
            yield entry


def _remote(url: str) -> Iterator[InputFile]:
    storage = Storage(url)
    system, path = storage.fs, storage.root

    def listing() -> dict[str, dict[str, Any]]:
        if url.startswith("http") and "*" not in url:
            return {path: system.info(path)}
        entries: dict[str, dict[str, Any]] = (
            system.glob(path, detail=True) if "*" in url else system.find(path, detail=True)
        )
        return entries

    for name, details in sorted(storage.retry(listing, url, missing_is_final=True).items()):
        if details["type"] == "file" and not name.endswith("/"):
            yield InputFile(system.unstrip_protocol(name), details.get("size") or 0, str(details.get("ETag", "")))
