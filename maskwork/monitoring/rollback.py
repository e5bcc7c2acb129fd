"""The commands that the report prints for a spike: one shows its rows, and one goes back and passes over them."""

import json
import math
import os
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from maskwork.config import Key, dotted
from maskwork.config.loading import code_named_in
from maskwork.config.run import properties_of
from maskwork.config.urls import had_secrets, is_url
from maskwork.config.yaml_text import usual_key
from maskwork.data_pipeline.loader.skipping import batch_of
from maskwork.errors import UserError
from maskwork.io.files import read_json
from maskwork.monitoring.batch_log import latest_opening, line_up_to
from maskwork.monitoring.spikes import Spike
from maskwork.runs.layout import KEEP, MANIFEST, RunFiles, checkpoint_name, steps_among
from maskwork.runs.run import Run

_MOST_ROWS_SHOWN = 64
"""Of a larger batch, the command shows only the rows with the highest losses."""


class Advice(NamedTuple):
    """What to do about one spike. A command is one or two lines for a shell."""

    show: str
    roll_back: str
    notes: list[str]
    """What the second command does, and anything that it needs."""


class Rollbacks:
    """For one pretraining run. Its folder is named in full, so that a command works from any other."""

    def __init__(self, folder: Path, settings: dict[str, Any], is_running: bool) -> None:
        self._folder, self._settings, self._is_running = folder.resolve(), settings, is_running
        self._by_key, self._run = dotted(settings), Run(self._folder)
        self._skip = [list(each) for each in self._by_key.get("train.skip_batches") or ()]
        self._opening, self._steps = None, list[int]()
        with suppress(UserError):
            self._opening = latest_opening(self._run)
        self._working_folder = self._opening.folder if self._opening and Path(self._opening.folder).is_dir() else ""
        with suppress(UserError):
            self._steps = self._run.steps()

    def advice(self, spike: Spike, last_step: int) -> Advice:
        """`last_step` is the run's."""
        notes: list[str] = []
        return Advice(self._show(spike.first), self._roll_back(spike, last_step, notes), notes)

    def _show(self, step: int) -> str:
        words = ["maskwork", "data", "preview", str(self._folder), "--step", str(step)]
        phases = [self._settings, *self._settings.get("phases", ())]
        sizes = [dotted(each).get("batch.global_size") for each in phases if (each.get("after_step") or 0) < step]
        with suppress(UserError):
            line = line_up_to(self._run, step)
            if [0, *filter(None, sizes)][-1] > _MOST_ROWS_SHOWN and line and line.step == step and line.highest:
                words += ["--count", str(len(line.highest))]
        code = dict.fromkeys(code_named_in(self._settings))
        return self._command([*words, *(word for name in code for word in ("--import", name))], bool(code))

    def _roll_back(self, spike: Spike, last_step: int, notes: list[str]) -> str:
        first, last = (batch_of(step, self._skip) for step in (spike.first, spike.last))
        names = (f"-skip-{spike.first}" + f"-{number}" * (number > 1) for number in count(1))
        suffix = next(name for name in names if not Path(f"{self._folder}{name}").exists())
        start = self._start(spike.first, notes)
        passed = f"batch {first:,}" if first == last else f"batches {first:,} to {last:,}"
        notes[0] += f", in a new folder, and passes over {passed}."
        given = {
            "out": f"{self._folder}{suffix}",
            "train.branch_from": start or "null",
            "train.skip_batches": json.dumps(sorted([*self._skip, [first, last]]), separators=(",", ":")),
        }
        if (stop := self._by_key.get("train.stop_at")) and stop <= last_step:
            given["train.stop_at"] = "null"
        if remote := self._by_key.get("checkpoint.remote"):
            given["checkpoint.remote"] = remote.rstrip("/") + suffix
        if self._is_running:
            notes.append(f"This run is still going. To stop it first, make the file {RunFiles(self._folder).stop}.")
        if not self._working_folder and self._has_relative_names():
            notes.append("The settings have relative paths, so run both in the folder from which those count.")
        if had_secrets(self._settings):
            notes.append("A URL's password or query is never stored: add the whole URL to both, as data.train=URL.")
        words = ["maskwork", "train", str(RunFiles(self._folder).config), *map("=".join, given.items())]
        return self._command([*words, *self._ranks(notes)], True)

    def _start(self, step: int, notes: list[str]) -> str | None:
        """The last checkpoint from before this step, of the run or else of the one that it branched from."""
        remote = self._by_key.get("checkpoint.remote") or ""
        for saved in reversed([each for each in self._steps if 0 < each < step]):
            path = self._folder / checkpoint_name(saved)
            if (is_here := _is_whole(path)) or remote:
                notes.append(f"It goes back to step {saved:,}")
                if self._is_running and not (path / KEEP).exists():
                    notes.append(f"The run will remove that checkpoint, unless you make the file {path / KEEP}.")
                return str(path) if is_here else f"{remote.rstrip('/')}/{checkpoint_name(saved)}"
        parent = Path(self._working_folder, self._by_key.get("train.branch_from") or "")
        if (steps := steps_among([parent.name])) and steps[0] < step and _is_whole(parent):
            notes.append(f"It goes back to step {steps[0]:,} of the run that this one branched from")
            return str(parent)
        notes.append(f"No checkpoint from before step {step:,} is left here, so this trains again from step 0")
        notes.append("checkpoint.keep_every keeps checkpoints to go back to.")
        if remote:
            notes.append(f"If {remote} still has an earlier one, give that as train.branch_from.")
        return None

    def _ranks(self, notes: list[str]) -> list[str]:
        """The option that starts as many ranks as the run had; or, if they were on several machines, a note."""
        if opening := self._opening:
            ranks, are_here = opening.ranks, opening.ranks == opening.local_ranks
        else:
            axes = ("tensor", "pipeline", "context", "expert")
            ranks, are_here = math.prod(self._by_key.get(f"parallel.{axis}") or 1 for axis in axes), True
        if not are_here:
            notes.append(f"The run had {ranks:,} ranks on several machines: start this under the same launcher.")
        return ["--ranks", str(ranks)] if are_here and ranks > 1 else []

    def _command(self, words: list[str], may_need_folder: bool) -> str:
        """After a line that enters the run's working folder, if its settings name files or code relative to that."""
        command = " ".join(map(quoted, words))
        if may_need_folder and self._working_folder and self._has_relative_names():
            return f"cd {quoted(self._working_folder)}\n{command}"
        return command

    def _has_relative_names(self) -> bool:
        paths = (path for key, path in _paths_read_in(self._settings) if key != "train.branch_from")
        is_relative = (not (is_url(path) or path.startswith(("/", "builtin:"))) for path in paths)
        return any(is_relative) or bool(code_named_in(self._settings))


def _paths_read_in(value: Any, key: str = "") -> list[tuple[str, str]]:
    """Each path among these settings that the run reads, with its key."""
    if isinstance(value, dict):
        return [each for name, item in value.items() for each in _paths_read_in(item, f"{key}.{name}".lstrip("."))]
    if isinstance(value, list | tuple):
        return [each for item in value for each in _paths_read_in(item, key)]
    return [(key, value)] if isinstance(value, str) and Key.READS in properties_of(usual_key(key)) else []


def quoted(word: str) -> str:
    """For a shell. A character that a terminal would obey, or a page would hide, is spelled out."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        each if each.isprintable() and each not in "\\'" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(each))
        for each in word
    )
    return f"$'{''.join(spelled)}'"


def _is_whole(checkpoint: Path) -> bool:
    """Whether every rank's file is here. Where nodes have disks of their own, only the store has them all."""
    with suppress(UserError, KeyError, TypeError):
        return all((checkpoint / file["name"]).is_file() for file in read_json(checkpoint / MANIFEST)["files"])
    return False
