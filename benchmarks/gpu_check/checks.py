"""What a check is, how checks are run, and the file of their results."""

import json
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

PASSED, FAILED, NOT_MEASURED = "passed", "failed", "not measured"

Figures = dict[str, Any]


class CheckFailed(Exception):
    """A result is wrong, or could not be measured."""


@dataclass(frozen=True)
class Check:
    name: str
    measure: Callable[[], Figures]
    """Returns what it measured, or raises."""
    shares_gpu: bool
    """False if it is timed, fills the memory or uses NCCL."""


class Results:
    """The JSON file. Each check stands in it as not measured until it ends, so a killed job never reads as a pass."""

    def __init__(self, path: Path, checks: list[Check], setting: dict[str, Any]) -> None:
        self.path, self.setting = path, setting
        self.entries: dict[str, dict[str, Any]] = {check.name: {"status": NOT_MEASURED} for check in checks}
        self.started = time.monotonic()
        self._lock = threading.Lock()
        self._write()

    @property
    def passed(self) -> bool:
        return {entry["status"] for entry in self.entries.values()} == {PASSED}

    def announce(self, name: str) -> None:
        with self._lock:
            print(f"{round(time.monotonic() - self.started):>5} s  {'started':<15}{name}", flush=True)

    def record(self, name: str, status: str, figures: Figures, reason: str = "") -> None:
        seconds = round(time.monotonic() - self.started)
        brief = ", ".join(f"{key} {value:.6g}" for key, value in figures.items() if isinstance(value, int | float))
        with self._lock:
            self.entries[name] = {"status": status, "reason": reason, "figures": figures, "after_seconds": seconds}
            self._write()
            print(f"{seconds:>5} s  {status:<15}{name}: {reason or brief}", flush=True)

    def summary(self) -> str:
        counts = Counter(entry["status"] for entry in self.entries.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{'PASSED' if self.passed else 'NOT PASSED'}: {tally}."

    def _write(self) -> None:
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"passed": self.passed, **self.setting, "checks": self.entries}, indent=1) + "\n")
        partial.replace(self.path)


def run_checks(checks: list[Check], results: Results, jobs: int) -> None:
    """Start the checks in their order: `jobs` at a time where they can share the GPU, and otherwise one by one."""
    for sharing, neighbours in groupby(checks, lambda check: check.shares_gpu):
        with ThreadPoolExecutor(jobs if sharing else 1) as pool:
            list(pool.map(lambda check: _run(check, results), neighbours))


def _run(check: Check, results: Results) -> None:
    results.announce(check.name)
    try:
        figures = check.measure()
        if not figures:
            raise CheckFailed("It measured nothing.")
    except CheckFailed as error:
        results.record(check.name, FAILED, {}, str(error))
    except Exception:  # A fault in one check must not end the rest.
        results.record(check.name, FAILED, {}, traceback.format_exc())
    else:
        results.record(check.name, PASSED, figures)
