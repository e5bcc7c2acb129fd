"""Reading metrics.jsonl, a run's history. `monitoring/sinks/jsonl.py` writes it."""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskwork.config.urls import is_url, redact_url
from maskwork.io.files import write_atomically

FILE = "metrics.jsonl"
TRACKER_ID = "tracker-id"
"""The file with the name under which trackers keep this history. It goes wherever the history goes."""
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
                yield _without_secrets(values), file.tell()


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 could name a source with a part of its URL's password, or with its query."""

    def public(name: str) -> str:
        if is_url(name):
            return redact_url(name)
        if not re.search(r"[?&][\w-]+=", name):
            return name
        return name.partition("?")[0] if "?" in name else "train"  # It was cut at a slash within the query.

    named = {key: values[key] for key in ("source_loss", "valid_loss_by_set") if isinstance(values.get(key), dict)}
    return values | {key: {public(name): loss for name, loss in losses.items()} for key, losses in named.items()}


def drop_secrets(path: Path) -> None:
    """Rewrite a history that has any, because the file itself goes to stores and branches."""

    def cleaned(line: bytes) -> bytes:
        with suppress(ValueError, RecursionError, AttributeError):
            if (clean := _without_secrets(values := json.loads(line))) != values:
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


def copy_history(run: Path, branch: Path, step: int) -> None:
    """Give a branch the lines of its run up to this step."""
    end = end_of_step(run / FILE, step)
    os.truncate(shutil.copyfile(run / FILE, branch / FILE), end)


def keep_later_lines(old: Path, new: Path, step: int) -> None:
    """Before `new` replaces the history `old`, give it that one's lines beyond this step, for a resume to set aside."""
    if old.is_file():
        with old.open("rb") as source, new.open("ab") as copy:
            source.seek(end_of_step(old, step))
            copy.write(b"\n")
            shutil.copyfileobj(source, copy)
