"""From what a user names (files, folders, globs, brace ranges, URLs) to a list of files."""

import hashlib
import json
import logging
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from maskwork.config.urls import conceal, reveal
from maskwork.data_pipeline.shard_format import MANIFEST, UNFINISHED, not_fully_prepared
from maskwork.errors import UserError
from maskwork.io.files import make_folder, needing_room, user_cache, write_atomically
from maskwork.io.storage import Storage, is_missing, is_url, redact_url, version_of

MAX_NAMES = 1_000_000
PYTHON_REFERENCE = "builtin:python-reference"

_NEVER_DATA = re.compile(r"\..*|__MACOSX|_SUCCESS|dataset_infos?\.json|cache-[0-9a-f]{16}\w*\.arrow")
# These describe a data set if they lie at its top. Further down, as in a tree of source code, they are text.
_ABOUT_DATA = re.compile(r"(README|LICEN[CS]E)(\.(md|txt|rst))?|state\.json", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    """A file to read, local or remote."""

    url: str
    size: int = 0
    version: str = ""
    """Changes when the file does."""
    request: str = field(default="", repr=False, compare=False)
    """The URL with its secrets, if it has any. A file with a renewed signature is the same file."""

    @property
    def name(self) -> str:
        return redact_url(self.url)


def find_inputs(
    patterns: Iterable[str | Path], exclude: Path | str | None = None, cache: Path | None = None
) -> list[InputFile]:
    """Files in a fixed order, each once. Nothing under `exclude` is taken from a folder.

    Built-in text is written into `cache`, by default the user's.
    """
    patterns = [_python_reference(cache) if pattern == PYTHON_REFERENCE else pattern for pattern in patterns]
    found: dict[str, InputFile] = {}
    excluded = [os.path.realpath(str(exclude).removeprefix("file://"))] if exclude else []
    for name in (name for pattern in patterns for name in _expand_braces(reveal(str(pattern)))):
        if not name.strip():
            raise UserError("A path to read is empty, or has an empty choice in its braces.")
        files = list(_remote(name, f"{exclude}/") if is_url(name) else _local(name, set(excluded)))
        if not files:
            raise UserError(f"{redact_url(name)} {'holds no files' if Path(name).is_dir() else 'does not exist'}.")
        for file in files:
            found.setdefault(file.url if is_url(name) else os.path.realpath(file.url), file)
    return list(found.values())


def _python_reference(cache: Path | None) -> Path:
    from pydoc_data.topics import topics

    file = (cache or user_cache(f"python-{platform.python_version()}")) / "python-reference.jsonl"
    if not file.is_file():
        make_folder(file.parent)
        texts = dict.fromkeys(text for _, text in sorted(topics.items()))
        with needing_room(file.parent):
            write_atomically(file, "".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def _expand_braces(pattern: str) -> list[str]:
    if "{" in pattern and not os.path.lexists(pattern):
        is_huge = pattern.count("{") > 8 or re.search(r"\.\.-?0*[1-9]\d{7}|[1-9]\d{7}\.\.", pattern)
        with suppress(ValueError):  # Unbalanced braces are part of the name.
            if is_huge or len(names := list(islice(braceexpand(pattern), MAX_NAMES + 1))) > MAX_NAMES:
                raise UserError(f"{redact_url(pattern):.200} expands to more than {MAX_NAMES:,} names.")
            return names
    return [pattern]


def _local(name: str, visited: set[str]) -> Iterator[InputFile]:
    def walk(path: Path, is_top: bool) -> Iterator[InputFile]:
        if path.is_file():
            yield InputFile(str(path), path.stat().st_size, str(path.stat().st_mtime_ns))
        elif not path.is_dir():
            raise UserError(f"{path} is not a regular file: a broken link, a pipe or a device.")
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            for child in _data_among(sorted(entry.name for entry in path.iterdir()), str(path), is_top):
                yield from walk(path / child, is_top=False)

    path = Path(name).expanduser()
    pattern = str(path.relative_to(path.anchor))
    try:
        for match in [path] if path.exists() else sorted(Path(path.anchor).glob(pattern)):
            yield from walk(match, is_top=True)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename!s:.200}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"Cannot search for {name}: {error}. For all subfolders, write texts/**/*.txt.") from error


def _remote(url: str, excluded: str) -> Iterator[InputFile]:
    storage = Storage(url)
    fs, root = storage.fs, storage.root

    def listing() -> dict[str, dict[str, Any]]:
        if url.startswith("http") and "*" not in redact_url(url):
            return {root: fs.info(root)}
        files: dict[str, dict[str, Any]] = (fs.glob if "*" in url else fs.find)(root, detail=True)
        if not files:  # A search passes over a folder that it cannot list, so an outage would look like no files.
            try:
                fs.ls(root.partition("*")[0].rpartition("/")[0] + "/" if "*" in url else root)
            except FileNotFoundError as error:
                if storage.remote and not is_missing(error):
                    raise
        return files

    found = storage.retry(listing, url, missing_is_final=True)
    paths = [path for path in found if not (path.endswith("/") or fs.unstrip_protocol(path).startswith(excluded))]
    # Those in a folder are sifted. One that the user named, or that a pattern matched, is not.
    inside = sorted(path.removeprefix(f"{root}/") for path in paths if path.startswith(f"{root}/"))
    named = [path for path in paths if not path.startswith(f"{root}/")]
    for path in sorted([*named, *(f"{root}/{name}" for name in _data_under(inside, redact_url(url), is_top=True))]):
        if (entry := found[path])["type"] == "file":
            yield _remote_file(fs.unstrip_protocol(path), entry.get("size") or 0, version_of(entry))


def _remote_file(url: str, size: int, tag: str) -> InputFile:
    if (name := conceal(url)) == url:
        return InputFile(url, size, tag)
    # If the server says nothing of the content, only the query tells one file from another.
    return InputFile(name, size, tag if size or tag else hashlib.sha256(url.encode()).hexdigest(), url)


def _data_under(paths: Iterable[str], folder: str, is_top: bool) -> Iterator[str]:
    """`_data_among` in a folder and all its subfolders, given the paths from it to its files."""
    entries: dict[str, list[str]] = {}
    for path in paths:
        name, _, rest = path.partition("/")
        entries.setdefault(name, []).append(rest)
    for name in _data_among(list(entries), folder, is_top):
        if "" in entries[name]:
            yield name
        if below := list(filter(None, entries[name])):
            yield from (f"{name}/{rest}" for rest in _data_under(below, f"{folder}/{name}", is_top=False))


def _data_among(names: list[str], folder: str, is_top: bool) -> Iterator[str]:
    """A folder's entries, without those that are hidden or describe the data."""
    if {MANIFEST, "tokenizer.json"}.issubset(names):
        raise UserError(f"{folder} is already prepared. Give it as data.train, or name only the raw text.")
    if {UNFINISHED, "tokenizer.json"}.issubset(names):
        raise not_fully_prepared(folder)
    if "dataset_dict.json" in names:
        raise UserError(f"{folder} holds the splits of a data set. Name one, such as {folder}/train.")
    is_top = is_top or ".gitattributes" in names or "dataset_info.json" in names
    for name in names:
        if _NEVER_DATA.fullmatch(name) or (is_top and _ABOUT_DATA.fullmatch(name)):
            logging.getLogger(__name__).info("Leaving out %s/%s. To read it, name it.", folder, name)
        else:
            yield name
