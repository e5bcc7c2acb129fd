"""One record of a file, the limits on it, and how its fields are found."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from maskwork.errors import UserError, did_you_mean

MAX_RECORD = 256 << 20
"""Characters in a record. A text file that is one document is streamed, and has no limit."""
MAX_NESTING = 100

Format = Literal["auto", "text", "json", "table", "parquet", "tar"]
Documents = Literal["file", "line", "block"]

_FIELD = re.compile(r"\{([^{}]+)\}")
_NOT_TEXT = re.compile("[\ud800-\udfff]")


class BadRecord(UserError):
    """A fault that spoils one record and leaves the rest of the file readable."""

    def __init__(self, file: str, line: int, problem: str) -> None:
        super().__init__(f"{file}, line {line}: {problem}")
        self.file, self.line, self.problem = file, line, problem


def _stop(bad: BadRecord) -> None:
    raise bad


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    """For files that are not valid Unicode."""
    format: Format = "auto"
    documents: Documents = "file"
    text_field: str | None = None
    on_bad: Callable[[BadRecord], None] = _stop


@functools.lru_cache(4096)
def say_once(level: int, message: str) -> None:
    """A file may be read several times: for a first look, for the tokenizer and in full."""
    logging.getLogger(__name__).log(level, "%s", message)


def text_problem(text: str) -> str | None:
    """Undecodable bytes reach here as lone surrogates, so that they are reported with their line."""
    if text.isascii() or not _NOT_TEXT.search(text):
        return None
    return "it holds bytes or escapes that are not valid in the file's encoding."


def plain_name(name: object) -> str:
    """A field's name, without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@dataclass(frozen=True)
class Record:
    """`line` counts rows in Parquet, and samples in a tar."""

    values: Any
    file: str
    line: int

    def bad(self, problem: str) -> BadRecord:
        return BadRecord(self.file, self.line, problem)

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if any(True for _ in _follow(self.values, name))), None)

    def all(self, path: str) -> list[Any]:
        """The values at a dotted path. A list on the way yields one for each of its items."""
        found = list(_follow(self.values, path))
        if not found:
            fields = [name for name, _ in leaves(self.values)]
            raise self.bad(f"there is no field '{path}'. {did_you_mean(path, set(fields)) if fields else ''}".strip())
        return found

    def items(self, path: str) -> list[Any]:
        """A field's value, or each item of its list."""
        return [item for value in self.all(path) for item in (value if isinstance(value, list) else [value])]

    def texts(self, path: str) -> list[str]:
        """A field's text, or each text of its list."""
        return [self.as_text(value, path) for value in self.items(path)]

    def text(self, path: str) -> str:
        return " ".join(self.texts(path))

    def as_text(self, value: Any, path: str) -> str:
        if not isinstance(value, str | int | float):
            raise self.bad(f"'{path}' is {'empty (null)' if value is None else f'a {type(value).__name__}'}, not text.")
        if problem := text_problem(str(value)):
            raise self.bad(problem)
        return str(value)


def _follow(values: Any, path: str) -> Iterator[Any]:
    if isinstance(values, list):
        for item in values:
            yield from _follow(item, path)
    elif isinstance(values, dict):
        if path in values:
            yield values[path]
            return
        by_name = {plain_name(key): value for key, value in values.items()}
        head, _, rest = path.partition(".")
        if plain_name(path) in by_name:
            yield by_name[plain_name(path)]
        elif rest and plain_name(head) in by_name:
            yield from _follow(by_name[plain_name(head)], rest)


def leaves(values: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted path with its value, looking at the first item of each list."""
    if isinstance(values, dict):
        for key, value in values.items():
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    elif isinstance(values, list) and values:
        yield from leaves(values[0], path)
    elif path:
        yield path, values


def fields_of(template: str) -> list[str]:
    return _FIELD.findall(template) or [template]


def fill(template: str, record: Record) -> str:
    """A field's text, or a template with each {field} replaced by its text."""
    return (
        _FIELD.sub(lambda match: record.text(match[1]), template) if _FIELD.search(template) else record.text(template)
    )
