"""JSON Lines, and JSON: a list of records, several values in a row, or one object around the records."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import ijson

from maskwork.data_pipeline.readers.chats import is_chat
from maskwork.data_pipeline.readers.record import MAX_RECORD, TEXT_FIELDS, ReadOptions, Record, Row, as_list, fields_of
from maskwork.data_pipeline.readers.streams import CHUNK, lines_of
from maskwork.errors import UserError

MAX_NESTING = 100

_WRAPPERS = ("data", "records", "rows", "items", "examples", "documents", "results")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep."
_CONTAINERS = frozenset({dict, list})
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")
_DECODER = json.JSONDecoder(strict=False)


def read_json(utf8: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    head = utf8.peek().strip()
    # Even a file named as JSON Lines may hold a list, or indented objects, or one line that wraps the records.
    is_whole = re.match(rb"\[\s*\{|[\[{]\s*[\r\n]", head) or (len(head) < CHUNK // 2 and len(head.splitlines()) == 1)
    if re.match(rb"\{[^\r\n]*\}\s*[\r\n]\s*\{", head) or (re.search(r"(?i)\.(jsonl|ndjson)\b", name) and not is_whole):
        records = _read_lines(utf8, name, options)
    else:
        records = (Record(item, name, n, "record") for n, item in enumerate(_read_whole(utf8, name, options), start=1))
    for record in records:
        is_flat = isinstance(record.values, dict) and _CONTAINERS.isdisjoint(map(type, record.values.values()))
        if not is_flat and _is_too_deep([record.values]):
            options.skip(record.bad(_TOO_DEEP))
        else:
            yield record


def _read_lines(utf8: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    for number, line in lines_of(utf8, name):
        try:
            if line.strip():
                yield Record(_DECODER.decode(line.lstrip("\ufeff")), name, number)
        except (ValueError, RecursionError) as error:
            options.skip(Record(line, name, number).bad(_problem(error)))


def _read_whole(utf8: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Any]:
    """A file that is too large to hold must be a list. ijson streams it, and takes only strict JSON: no NaN."""
    data = utf8.read(MAX_RECORD)
    if utf8.peek():
        yield from _stream_list(data, utf8, name)
        return
    text, at = data.decode("utf-8", "surrogatepass"), 0
    first = len(text) - len(text.lstrip())
    while start := _NEXT_VALUE.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name}, line {getattr(error, 'lineno', 1)}: {_problem(error)}") from None
        if isinstance(value, dict):
            yield from _unwrap(value, name, options)
        else:  # Of several lists of messages in a row, each is a conversation.
            is_one_of_several = start.start() > first or _NEXT_VALUE.search(text, at)
            yield from [value] if is_one_of_several and is_chat(value) else as_list(value)


def _stream_list(start: bytes, rest: io.BufferedReader, name: str) -> Iterator[Any]:
    too_large = UserError(f"{name}: one value is over {MAX_RECORD:,} bytes. Use JSON Lines, named .jsonl.")
    items, unfinished = ijson.sendable_list(), 0
    parser = ijson.items_coro(items, "item")
    if not re.match(rb"\s*\[", start):
        raise too_large
    try:
        for stream in (io.BytesIO(start), rest):
            while chunk := stream.read(CHUNK):
                parser.send(chunk)
                if (unfinished := 0 if items else unfinished + len(chunk)) > MAX_RECORD:
                    raise too_large
                yield from items
                items.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise UserError(f"{name} is cut short, or is not strict JSON: {str(error).splitlines()[0]}") from None


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError) and not error.doc[error.pos :].strip():
        return "it is not valid JSON: it ends before its list or object does."
    return _TOO_DEEP if isinstance(error, RecursionError) else f"it is not valid JSON: {getattr(error, 'msg', error)}."


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_NESTING + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := list(chain.from_iterable(groups))):
            return False
    return True


def _unwrap(value: dict[str, Any], name: str, options: ReadOptions) -> list[Any]:
    """The records in `{"data": [...]}` or in `{"0": {...}, "1": {...}}`. An object with text of its own is one."""
    whole, inner = Record(value, name, 1), list(value.values())
    if (rows := _pandas_rows(value)) is not None:
        options.say(f"{name}: reading it as a table that pandas saved.", about="pandas")
        return rows
    own = whole.first_of(fields_of(options.text_field) or TEXT_FIELDS)
    if own and not any(isinstance(item, dict) for item in whole.items(own)):
        return [value]
    # So is a conversation, unless the user has named a field of its messages.
    if (own or not options.text_field) and any(is_chat(value[key]) for key in value if key.lower() not in _WRAPPERS):
        return [value]
    wrappers = [key for key in value if key.lower() in _WRAPPERS or len(value) == 1]
    lists = [key for key in wrappers if isinstance(value[key], list) and {*map(type, value[key])} <= {dict}]
    filled = [key for key in lists if value[key]]
    if len(filled) == 1 or (lists and not filled and str not in map(type, inner)):
        options.say(f"{name}: the records are in '{(filled or lists)[0]}'.", about=f"in {filled}")
        return [item for key in filled for item in value[key]]
    is_keyed = len(inner) > 1 and all(isinstance(item, dict) and item.keys() == inner[0].keys() for item in inner)
    return inner if is_keyed else [value]


def _pandas_rows(value: dict[str, Any]) -> list[Row] | None:
    """The rows of what `DataFrame.to_json` writes: by default an object for each column, or with orient="split"."""
    if value.keys() - {"index"} == {"columns", "data"} and isinstance(names := value["columns"], list):
        rows = as_list(value["data"])
        if all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [Row(zip(map(str, names), row, strict=True)) for row in rows]
    index = next(iter(value.values()), None)
    if not (index and isinstance(index, dict) and all(map(str.isdecimal, index))) or all(map(str.isdecimal, value)):
        return None
    if not all(isinstance(column, dict) and column.keys() == index.keys() for column in value.values()):
        return None
    return [Row({name: column[number] for name, column in value.items()}) for number in index]
