"""How a run stands, as any shell can tell it from the run's files. This imports no torch, so that it answers at once.

A job cannot record that it was killed. So while it lives it keeps touching a file, and silence means that it is dead.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median_low
from typing import Any

from pydantic import BaseModel, ValidationError

from maskwork.config import Settings, StorageConfig, read_settings, validate
from maskwork.config.phases import phases_of, steps_worth_left
from maskwork.errors import UserError
from maskwork.io.files import write_atomically
from maskwork.runs.history import FILE, last_lines
from maskwork.io.storage import Storage, is_url, redact_url

STATUS, HEARTBEAT = "status.json", ".heartbeat"
BEAT_SECONDS = 10
DEAD_AFTER = 90
"""Seconds of silence. A network file system may show a file's old time for a minute."""
_RECENT_STEPS = 20
_LONGEST_ERROR = 2000
"""Characters. With these, status.json fits into the one block of the disk that it has already."""


class RecordedStatus(BaseModel):
    """What a job says of itself in status.json."""

    state: str
    restarts: int | None = None
    step: int | None = None
    stopped_by: str | None = None
    error: str | None = None
    last_checkpoint_step: int | None = None
    """Only in a store."""

    @classmethod
    def parse(cls, content: bytes | None) -> "RecordedStatus | None":
        with suppress(ValidationError):
            return cls.model_validate_json(content or b"")
        return None

    @classmethod
    def read(cls, run: Path) -> "RecordedStatus | None":
        """None if the file is missing or damaged."""
        with suppress(OSError):
            return cls.parse((run / STATUS).read_bytes())
        return None

    def write(self, run: Path) -> None:
        values = self.model_dump(exclude_unset=True)
        text = json.dumps(values | ({"error": redact_url(self.error)[:_LONGEST_ERROR]} if self.error else {}))
        try:
            write_atomically(run / STATUS, text)
        except OSError:  # A full disk has no room for a second file, but lets this one be written over.
            with suppress(OSError), (run / STATUS).open("r+") as file:
                file.write(text)
                file.truncate()


@contextmanager
def heartbeat(run: Path) -> Iterator[None]:
    """Show that a job holds this folder. Only rank 0 does, from a thread, so a long start or save is no silence."""
    path, over = run / HEARTBEAT, threading.Event()

    def beat() -> None:
        with suppress(OSError):
            path.touch()

    def keep_beating() -> None:
        while not over.wait(BEAT_SECONDS):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        with suppress(OSError):
            path.unlink()


def run_status(location: str | Path) -> dict[str, Any]:
    """What `maskwork status` shows of a run folder, or of a run's copy in an object store."""
    status = _from_store(str(location)) if is_url(str(location)) else _from_folder(Path(location))
    now, alive_at, stepped_at = time.time(), status.pop("alive_at"), status.pop("stepped_at", None)
    if status["state"] == "running" and now - alive_at > DEAD_AFTER:
        status["state"] = "dead"
    return status | {
        "seconds_since_heartbeat": round(max(0, now - alive_at), 1),
        "seconds_since_step": stepped_at and round(max(0, now - stepped_at), 1),
    }


def snapshot(run: Path) -> dict[str, Any]:
    """What the run's files say, with times in Unix seconds. The state is the one that its job last recorded."""
    recorded = RecordedStatus.read(run) or RecordedStatus(state="running")
    signs_of_life = [_modified(run / name) for name in (HEARTBEAT, STATUS, FILE, "config.yaml")]
    whole = (folder.name.removeprefix("step-") for folder in (run / "checkpoints").glob("step-*"))
    return {
        "state": recorded.state,
        **_progress(run),
        "last_checkpoint_step": max((int(step) for step in whole if step.isdecimal()), default=None),
        **recorded.model_dump(include={"restarts", "stopped_by", "error"}),
        "alive_at": max(signs_of_life),
    }


def _from_folder(run: Path) -> dict[str, Any]:
    beat_at = _modified(run / HEARTBEAT)
    if not (beat_at or _modified(run / STATUS)):
        problem = f"has no {STATUS}" if run.exists() else "does not exist"
        raise UserError(f"{run} is not a run: it {problem}. Give the folder that was `out`.")
    status = snapshot(run)
    if beat_at > _modified(run / STATUS) and (status["state"] != "finished" or time.time() - beat_at < DEAD_AFTER):
        # A new job holds the folder, and may prepare text for long before it records anything.
        status |= {"state": "running", "stopped_by": None, "error": None}
    elif not (beat_at or RecordedStatus.read(run)):
        # The job has ended by itself, or it would have left its heartbeat.
        is_finished = status["steps"] and status["last_checkpoint_step"] == status["steps"]
        status |= {"state": "finished"} if is_finished else {"state": "dead", "error": f"{STATUS} cannot be read."}
    return status


def _from_store(url: str) -> dict[str, Any]:
    """A job keeps its `snapshot` there."""
    content = Storage(url, StorageConfig(retries=1)).read(STATUS)
    with suppress(ValueError, KeyError, TypeError):
        status = json.loads(content)
        return {**status, "state": status["state"], "alive_at": float(status["alive_at"])}
    raise UserError(f"{redact_url(url)} is not a run's checkpoint.remote: its {STATUS} is of another kind.")


def _progress(run: Path) -> dict[str, Any]:
    lines = last_lines(run / FILE, _RECENT_STEPS) if (run / FILE).is_file() else []
    last: dict[str, Any] = lines[-1] if lines else {"step": 0, "total_tokens": 0}
    settings = _settings(run)
    # A mean would carry the slow first step for long, and another phase has steps of another size.
    seconds = median_low([line["step_seconds"] for line in lines if line.get("phase") == last.get("phase")] or [0])
    steps_left = steps_worth_left(phases_of(settings), last["step"]) if settings and seconds else None
    return {
        "step": last["step"],
        "steps": settings.train.steps if settings else None,
        "phase": last.get("phase", 1),
        "tokens": last.get("total_tokens"),
        "loss": last.get("loss"),
        "tokens_per_second": round(last["tokens"] / seconds, 1) if seconds else None,
        "seconds_left": None if steps_left is None else round(max(0, steps_left) * seconds, 1),
        "fallbacks": list(last.get("fallback_ranks", ())),
        "stepped_at": last.get("time"),
    }


def _settings(run: Path) -> Settings | None:
    """A config.yaml that was cut at a line's end may be valid, but lacks its last section."""
    with suppress(UserError):
        if (run / "config.yaml").is_file() and "monitoring" in (values := read_settings(run / "config.yaml")):
            return validate(Settings, values)
    return None


def _modified(path: Path) -> float:
    """0 for a file that is not there."""
    try:
        return path.stat().st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
