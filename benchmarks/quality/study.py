"""A study's folders and sizes, and the results that it has so far."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.quality.sizes import Sizes
from maskwork.io.files import write_result


@dataclass(frozen=True)
class Study:
    data: Path
    folder: Path
    sizes: Sizes

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        """Each result is kept in a file, so that a stopped study goes on."""
        if not (file := self.folder / f"{name}.json").exists():
            write_result(file, json.dumps(compute()))
        return json.loads(file.read_text())
