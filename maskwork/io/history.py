"""Reading metrics.jsonl, a run's history. `monitoring/sinks/jsonl.py` writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE = "metrics.jsonl"


def read_history(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each step's line, with the offset of its end. Other lines, such as a blank or a torn one, are passed over."""
    with path.open("rb") as file:
        for line in file:
            try:
                values = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(values, dict) and isinstance(values.get("step"), int) and "step_seconds" in values:
                yield values, file.tell()
