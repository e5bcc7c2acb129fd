"""What the benchmarks share."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs

# Page faults otherwise add 20-60% to the peer's time.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def keep_freed_memory() -> None:
    """Start again with the allocator's settings, which it reads only once."""
    if any(os.environ.get(name) != value for name, value in KEEP_FREED_MEMORY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)


def made_up_text(characters: int, seed: int = 0) -> str:
    """Sentences of random words whose frequencies fall as those of real ones do."""
    spelling = np.random.default_rng(0)
    words = np.array(
        ["".join(spelling.choice(list("etaoinshrdlucmfw"), size)) for size in spelling.integers(2, 9, 40_000)] + ["."]
    )
    rng = np.random.default_rng(seed)
    drawn = (np.exp(rng.random(characters // 6) * np.log(len(words) - 1)) - 1).astype(int)
    return " ".join(words[np.where(rng.random(len(drawn)) < 0.05, -1, drawn)]).replace(" .", ".")


def long_document(folder: Path, characters: int = 12_000_000) -> Path:
    """A prepared corpus whose rows are full, with no short documents."""
    (folder / "text.txt").write_text(made_up_text(characters))
    Preparation(find_inputs([folder / "text.txt"]), folder / "corpus", vocab_size=32000).run()
    return folder / "corpus"


def corpus_of(texts: Iterable[str], folder: Path, vocab_size: int) -> Path:
    """A prepared corpus with a document for each text."""
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Preparation(find_inputs([folder / "text.jsonl"]), folder / "corpus", vocab_size=vocab_size).run()
    return folder / "corpus"


def maskwork(*arguments: object, environment: Mapping[str, str] | None = None, prefix: Sequence[str] = ()) -> Any:
    """Run a command with --json, and return its result."""
    command = [*prefix, sys.executable, "-m", "maskwork", *map(str, arguments), "--json"]
    ended = subprocess.run(command, env={**os.environ, **(environment or {})}, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{' '.join(command)} ended with status {ended.returncode}:\n{ended.stderr}")
    return json.loads(ended.stdout)


def history(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def step_seconds(run: Path, warm_up: int = 3) -> float:
    return float(statistics.median(line["step_seconds"] for line in history(run)[warm_up:]))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """In Markdown, under a line about the machine."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    print(f"\n{name}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    columns = list(dict.fromkeys(key for row in rows for key in row))
    for cells in (columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)):
        print(f"| {' | '.join(cells)} |", flush=True)
