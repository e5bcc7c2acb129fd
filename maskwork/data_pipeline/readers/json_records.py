"""JSON Lines, and JSON: a list of records, several values in a row, or one object around the records."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from maskwork.data_pipeline.readers.encodings import lines_of
from maskwork.data_pipeline.readers.record import MAX_NESTING, MAX_RECORD, BadRecord, ReadOptions, Record
from maskwork.errors import UserError

_WRAPPERS = ("data", "records", "rows", "items", "examples", "documents", "results")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep."
_BETWEEN = re.compile(r"[\s,\ufeff]*")


def is_json_lines(head: str) -> bool:
    """Whether one of the first two lines is a whole object; the other may be a bad record."""
    lines = [line for line in head.split("\n", 200) if line.strip()][:2]
    if not lines or not lines[0].lstrip().startswith("{") or lines[0].strip() == "{":
        return False
    return any(isinstance(_parse(line)[0], dict) for line in lines)


def read_json(chunks: Iterator[str], name: str, options: ReadOptions) -> Iterator[Record]:
    head = ""
    for chunk in chunks:
        head += chunk
        if head.strip().count("\n") >= 2 or len(head) > 1 << 24:
            break
    chunks = chain([head], chunks)
    several = "\n" in head.strip()
    if (
        several
        and (is_json_lines(head) or re.search(r"\.(jsonl|ndjson)\b", name.lower()))
        and head.split()[0] not in "[{"
    ):
        return _read_lines(chunks, name, options)
    return _Values(chunks, name).records()


def _parse(text: str) -> tuple[Any, str | None]:
    try:
        value = json.loads(text.lstrip("\ufeff"), strict=False)
    except RecursionError:
        return None, _TOO_DEEP
    except ValueError as error:
        return None, f"it is not valid JSON: {getattr(error, 'msg', error)}."
    return (None, _TOO_DEEP) if _too_deep(value) else (value, None)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := list(chain.from_iterable(groups))):
            return False
    return True


def _read_lines(chunks: Iterator[str], name: str, options: ReadOptions) -> Iterator[Record]:
    for number, line in enumerate(lines_of(chunks, name), start=1):
        if line.strip():
            value, problem = _parse(line)
            if problem:
                options.on_bad(BadRecord(name, number, problem))
            else:
                yield Record(value, name, number)


class _Values:
    """Parses a list one item at a time, so that its size does not matter."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name, self.text, self.at, self.line = chunks, name, "", 0, 1
        self.decoder = json.JSONDecoder(strict=False)

    def records(self) -> Iterator[Record]:
        in_list = False
        while character := self._skip():
            if character == ("]" if in_list else "["):
                in_list = not in_list
                self._move(self.at + 1)
                continue
            line, value = self.line, self._value()
            for values in [value] if in_list else _unwrap(value):
                yield Record(values, self.name, line)
        if in_list:
            raise UserError(f"{self.name}, line {self.line}: the file ends before its list does.")

    def _skip(self) -> str:
        while True:
            gap = _BETWEEN.match(self.text, self.at)
            self._move(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except RecursionError:
                raise UserError(f"{self.name}, line {self.line}: {_TOO_DEEP}") from None
            except ValueError as error:
                position = getattr(error, "pos", self.at)
                problem = getattr(error, "msg", str(error))
                line = self.line + self.text.count("\n", self.at, position)
                if (position > len(self.text) - 16 or "Unterminated" in problem) and self._read_more():
                    continue
                raise UserError(f"{self.name}, line {line}: it is not valid JSON: {problem}.") from None
            if _too_deep(value):
                raise UserError(f"{self.name}, line {self.line}: {_TOO_DEEP}")
            if end < len(self.text) or not self._read_more():
                self._move(min(end, len(self.text)))
                return value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is parsed only a few times."""
        unread, more, size = len(self.text) - self.at, [], 0
        if unread > MAX_RECORD:
            raise UserError(
                f"{self.name}, line {self.line}: one value is over {MAX_RECORD:,} characters. Use JSON Lines."
            )
        for chunk in self.chunks:
            more.append(chunk)
            if (size := size + len(chunk)) > unread:
                break
        if size:
            self.text = "".join((self.text[self.at :], *more))
            self.at = 0
        return bool(size)


def _unwrap(value: Any) -> list[Any]:
    """The records in `{"data": [...]}` or in `{"0": {...}, "1": {...}}`."""
    if not isinstance(value, dict):
        return [value]
    for key, inner in value.items():
        wraps = key.lower() in _WRAPPERS or len(value) == 1
        if wraps and isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
            return inner
    inner = list(value.values())
    if len(inner) > 1 and all(isinstance(item, dict) and item.keys() == inner[0].keys() for item in inner):
        return inner
    return [value]
