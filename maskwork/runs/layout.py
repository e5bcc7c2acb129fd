"""The name of every file of a run. A run's copy in an object store has the same names as its folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

CONFIG = "config.yaml"
STATUS = "status.json"
HISTORY = "metrics.jsonl"
DROPPED_HISTORY = "metrics.dropped.jsonl"
"""The lines of steps that were done again after a resume."""
BATCHES = "batches.jsonl"
"""Where each step's rows came from."""
TRACKER_ID = "tracker-id"
"""The name under which trackers keep the history. It goes wherever the history goes."""
TOKENIZER_FILES = ("tokenizer.json", "words.txt", "conventions.json")
"""What `ModelTokenizer.save` writes. Only the first is always there."""
SOURCE_FILES = "source-files.zip"
"""The licence and other files of the published model that the run descends from, for its exports."""
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
"""In a checkpoint's folder."""
KEEP = "KEEP"
"""A checkpoint with this file in its folder is never removed, whatever the settings of a later start."""
STOP = "STOP"
"""A user makes this file to have the job save and stop."""
DATA = "data"
"""The prepared copies of raw text."""
TENSORBOARD, PROFILES, HANGS, TARGETS = "tensorboard", "profiles", "hangs", "prometheus-targets.json"

HEARTBEAT = ".heartbeat"
"""A live job keeps touching it."""
SAVED = ".saved"
"""It is there once the run has had a checkpoint. It lies outside `checkpoints`, which may be another disk."""
RUN_ID = ".run-id"
"""In the store and in each local folder. Where it is the same, they are of one run."""
HOLDER_ID = ".seat"
"""It tells a folder from another of the same path. The folder's lock then shows that an earlier lease is dead."""
DOWNLOAD = ".download"
"""The files that a job has fetched from the store to resume from."""
LEASE = "claim.json"
"""Only in a store, which has no locks."""

DESCRIPTION = (CONFIG, *TOKENIZER_FILES, SOURCE_FILES)
"""What makes a model of a checkpoint."""
RECORDS = (BATCHES, HISTORY, TRACKER_ID)
"""What rank 0 keeps of a run's course."""


@dataclass(frozen=True)
class RunFiles:
    """The paths in a run folder, for those who write or watch one of them."""

    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / CONFIG

    @property
    def history(self) -> Path:
        return self.folder / HISTORY

    @property
    def dropped_history(self) -> Path:
        return self.folder / DROPPED_HISTORY

    @property
    def batches(self) -> Path:
        return self.folder / BATCHES

    @property
    def tracker_id(self) -> Path:
        return self.folder / TRACKER_ID

    @property
    def stop(self) -> Path:
        return self.folder / STOP

    @property
    def data(self) -> Path:
        return self.folder / DATA

    @property
    def tensorboard(self) -> Path:
        return self.folder / TENSORBOARD

    @property
    def profiles(self) -> Path:
        return self.folder / PROFILES

    @property
    def hangs(self) -> Path:
        return self.folder / HANGS

    @property
    def targets(self) -> Path:
        return self.folder / TARGETS

    def includes(self, path: Path) -> bool:
        """Whether the run has, or may come to have, a file there that it cannot do without."""
        real, folder = path.resolve(), self.folder.resolve()
        parts = (*DESCRIPTION, *RECORDS, STATUS, CHECKPOINTS)
        return real == folder or any(real.is_relative_to(folder / part) for part in parts)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_name(step: int, file: str = "") -> str:
    """The name of a checkpoint's folder within a run, or of a file in it."""
    return f"{CHECKPOINTS}/{step_name(step)}/{file}".rstrip("/")


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps of those names that are a checkpoint's, in order."""
    matches = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def split_checkpoint_url(url: str) -> tuple[str, int | None]:
    """A run's URL, and the step if the URL is of one of its checkpoints."""
    match = re.fullmatch(rf"(.+)/{CHECKPOINTS}/([^/]+)/*", url)
    steps = steps_among([match[2]]) if match else []
    return (match[1], steps[0]) if match and steps else (url, None)
