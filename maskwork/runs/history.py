"""Reading metrics.jsonl, a run's history. `monitoring/sinks/jsonl.py` writes it."""

import json
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskwork.io.files import write_atomically
from maskwork.runs.upgrade import upgraded_line

_TAIL_BYTES = 1 << 20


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
