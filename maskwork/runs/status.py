"""status.json, and how a run stands as any shell can tell it from the run's files.

A job cannot record that it was killed. So while it lives it keeps touching a file, and silence means that it is dead.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median_low
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from maskwork.config import Settings
from maskwork.config.phases import phases_of, steps_worth_left
from maskwork.config.urls import redact_url
from maskwork.errors import UserError
from maskwork.io.files import write_atomically
from maskwork.runs.history import last_lines
from maskwork.runs.layout import CHECKPOINTS, CONFIG, HEARTBEAT, HISTORY, STATUS, steps_among

BEAT_SECONDS = 10
DEAD_AFTER = 90
"""Seconds of silence. A network file system may show a file's old time for a minute."""
_RECENT_STEPS = 20
_LONGEST_ERROR, _LONGEST_REASON = 2000, 200
"""Characters. With these, status.json fits into the one block of the disk that it has already."""

State = Literal["running", "stopped", "finished", "failed", "dead"]


class Status(BaseModel):
    """status.json. In a folder a job records the first group of fields, and the run's other files give the rest.

    The copy in a store has them all.
    """

    state: State
    step: int | None = None
    restarts: int | None = None
    stopped_by: str | None = None
    error: str | None = None
    fallback_reasons: dict[str, str] = {}
    """By name, why a fast path has given way to the plain one."""

    steps: int | None = None
    phase: int = 1
    tokens: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    fallbacks: list[str] = []
    """The names of those fast paths, and of the ops that run on slow kernels."""
    last_checkpoint_step: int | None = None
    alive_at: float | None = None
    stepped_at: float | None = None

    @classmethod
    def parse(cls, content: bytes | None) -> Self | None:
        """None if the file is missing or damaged, or is another program's."""
        with suppress(ValidationError):
            return cls.model_validate_json(content or b"")
        return None

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """What a job has recorded in this folder."""
        with suppress(OSError):
            return cls.parse((run / STATUS).read_bytes())
        return None

    @property
    def has_ended_saved(self) -> bool:
        """Whether its job ended on purpose, and so with a checkpoint."""
        return self.state in ("stopped", "finished")

    def write(self, run: Path) -> None:
        values = self.model_dump(exclude_unset=True)
        if self.error:
            values["error"] = redact_url(self.error)[:_LONGEST_ERROR]
        if reasons := values.pop("fallback_reasons", None):
            values["fallback_reasons"] = {name: redact_url(why)[:_LONGEST_REASON] for name, why in reasons.items()}
        text = json.dumps(values)
        try:
            write_atomically(run / STATUS, text)
        except OSError:  # A full disk has no room for a second file, but lets this one be written over.
            with suppress(OSError), (run / STATUS).open("r+") as file:
                file.write(text)
                file.truncate()

    def or_dead(self) -> Self:
        """The same, unless it is of a running job that has been silent for too long."""
        is_dead = self.state == "running" and time.time() - (self.alive_at or 0) > DEAD_AFTER
        return self.model_copy(update={"state": "dead"}) if is_dead else self

    def shown(self) -> dict[str, Any]:
        """What `maskwork status --json` prints: it has ages in place of times."""

        def age(at: float | None) -> float | None:
            return at and round(max(0, time.time() - at), 1)

        ages = {"seconds_since_heartbeat": age(self.alive_at), "seconds_since_step": age(self.stepped_at)}
        return self.model_dump(exclude={"alive_at", "stepped_at"}, warnings=False) | ages


class Uploads(NamedTuple):
    """How far `checkpoint.remote` is behind."""

    stored_step: int | None
    backlog: int
    lag_seconds: float
    failures: int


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


def has_heartbeat(run: Path) -> bool:
    """Whether a job holds this folder, or held it when it was killed."""
    return bool(_modified(run / HEARTBEAT))


def status_of_folder(run: Path, settings: Settings | None) -> Status:
    """What the run's files say, with the job's heartbeat taken into account."""
    recorded, beat_at = Status.read(run), _modified(run / HEARTBEAT)
    status = recorded or Status(state="running")
    values = _progress(run, settings)
    values["fallbacks"] = list(dict.fromkeys([*values["fallbacks"], *status.fallback_reasons]))
    values["alive_at"] = max(beat_at, *(_modified(run / name) for name in (STATUS, HISTORY, CONFIG)))
    if beat_at > _modified(run / STATUS) and (status.state != "finished" or time.time() - beat_at < DEAD_AFTER):
        # A new job holds the folder, and may prepare text for long before it records anything.
        values |= {"state": "running", "stopped_by": None, "error": None}
    elif not (beat_at or recorded):
        # The job has ended by itself, or it would have left its heartbeat.
        is_finished = values["steps"] and values["last_checkpoint_step"] == values["steps"]
        values |= {"state": "finished"} if is_finished else {"state": "dead", "error": f"{STATUS} cannot be read."}
    return status.model_copy(update=values)


def status_for_store(run: Path, settings: Settings, stored_step: int | None) -> bytes:
    """The status.json that a live job keeps in its store. The state is the one that the job has recorded last."""
    recorded = (Status.read(run) or Status(state="running")).model_dump(include={"state", "stopped_by", "error"})
    status = status_of_folder(run, settings).model_copy(update=recorded | {"last_checkpoint_step": stored_step})
    return status.model_dump_json(warnings=False).encode()


def _progress(run: Path, settings: Settings | None) -> dict[str, Any]:
    lines = last_lines(run / HISTORY, _RECENT_STEPS) if (run / HISTORY).is_file() else []
    last: dict[str, Any] = lines[-1] if lines else {"step": 0, "total_tokens": 0}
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
        "fallbacks": last.get("fallback_ranks", ()),
        "last_checkpoint_step": max(steps_among(each.name for each in (run / CHECKPOINTS).glob("*")), default=None),
        "stepped_at": last.get("time"),
    }


def _modified(path: Path) -> float:
    """0 for a file that is not there."""
    try:
        return path.stat().st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
