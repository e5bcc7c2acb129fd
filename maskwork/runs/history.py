"""Reading and cutting a run's files of a line per step: metrics.jsonl, its history, and batches.jsonl.

`monitoring/sinks/jsonl.py` and `monitoring/batch_log.py` write them.
"""

import json
import os
import re
import shutil
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from maskwork.io.files import write_atomically
from maskwork.runs.upgrade import upgraded_line

_TAIL_BYTES = 1 << 20
_BATCH_LINE = re.compile(rb'\{"step":(\d+),.*\}\r?\n')


def read_history(path: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each step's line, with the offset of its end. Other lines, such as a blank or a torn one, are passed over."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            try:
                values = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(values, dict) and isinstance(values.get("step"), int) and "step_seconds" in values:
                yield upgraded_line(values), file.tell()


def drop_secrets(path: Path) -> None:
    """Rewrite a history that has any, because the file itself goes to stores and branches."""

    def cleaned(line: bytes) -> bytes:
        with suppress(ValueError, RecursionError, AttributeError):
            if (clean := upgraded_line(values := json.loads(line))) != values:
                return json.dumps(clean).encode()
        return line

    old = path.read_bytes() if path.is_file() else b""
    if (new := b"\n".join(map(cleaned, old.split(b"\n")))) != old:
        write_atomically(path, new)


def last_lines(path: Path, count: int) -> list[dict[str, Any]]:
    """From the end of the file alone, so that a long run answers as quickly as a short one."""
    start = max(0, path.stat().st_size - _TAIL_BYTES)
    return list(deque((values for values, _ in read_history(path, start)), count))


def end_of_step(path: Path, step: int) -> int:
    """The offset at which the lines up to this step end."""
    return max((end for values, end in read_history(path) if values["step"] <= step), default=0)


def copy_history(parent: Path, branch: Path, step: int) -> None:
    """Give a branch's history the lines of its parent's up to this step."""
    end = end_of_step(parent, step)
    os.truncate(shutil.copyfile(parent, branch), end)


def keep_later_lines(old: Path, new: Path, step: int) -> None:
    """Before `new` replaces the history `old`, give it that one's lines beyond this step, for a resume to set aside."""
    if old.is_file():
        with old.open("rb") as source, new.open("ab") as copy:
            source.seek(end_of_step(old, step))
            copy.write(b"\n")
            shutil.copyfileobj(source, copy)


def batch_line(file: BinaryIO, step: int) -> tuple[bytes, int]:
    """The last whole line of a batches.jsonl up to this step, and the offset of its end. It reads only a few lines."""

    def next_step(offset: int) -> int:
        """That of the first whole line that begins at this offset or later."""
        file.seek(max(0, offset - 1))
        if offset:
            file.readline()
        lines = map(_BATCH_LINE.fullmatch, iter(file.readline, b""))
        return next((int(line[1]) for line in lines if line), step + 1)

    if not (beyond := bisect_right(range(file.seek(0, os.SEEK_END)), step, key=next_step)):
        return b"", 0
    file.seek(beyond - 1)
    return file.readline(), file.tell()


def cut_batches(path: Path, step: int, parent: Path | None = None) -> None:
    """Leave in a batches.jsonl only the lines up to the step that its run resumes from. A branch takes its parent's."""
    if parent and parent.is_file():
        shutil.copyfile(parent, path)
    elif parent:
        path.unlink(missing_ok=True)
    if path.is_file():
        with path.open("r+b") as file:
            file.truncate(batch_line(file, step)[1])
