"""The run folder: claiming it, and deciding whether these settings may go on with what it holds."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import Checkpoint
from maskwork.config import Settings, dump_config, load_config, validate
from maskwork.data_pipeline.prepare.run_cache import remove_unused_copies
from maskwork.data_pipeline.tokenizer.bundle import TOKENIZER, TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.distributed.stopping import STOP_FILE
from maskwork.errors import UserError
from maskwork.io.files import lock_folder, visible_entries, write_atomically
from maskwork.monitoring.sinks import jsonl
from maskwork.training.job import Job

CONFIG, STATUS = "config.yaml", "status.json"
_CLAIM = ".claim"


@dataclass(frozen=True)
class RunFolder:
    """A run folder that this job holds, with the checkpoint to resume from, if it has one."""

    path: Path
    collective: Collective
    checkpoint: Checkpoint | None
    restarts: int

    def bundle(self) -> TokenizerBundle | None:
        return TokenizerBundle.load(self.path) if self.checkpoint and (self.path / TOKENIZER).is_file() else None

    def begin(self, job: Job) -> None:
        """Refuse settings that would change the run; otherwise record them."""

        def record() -> None:
            if self.checkpoint:
                _check_same_run(validate(Settings, self.checkpoint.manifest.config), job.config, self.path)
                if self.checkpoint.manifest.fingerprints != job.loaders.fingerprints:
                    raise UserError(
                        f"The data is not what {self.path} was trained on. Restore it, "
                        f"or start a new run with model.init_from={self.path}."
                    )
            elif (self.path / jsonl.FILE).is_file() and (self.path / jsonl.FILE).stat().st_size:
                _check_same_run(load_config(self.path / CONFIG), job.config, self.path)
            try:
                write_atomically(self.path / CONFIG, dump_config(job.config))
                if job.bundle:
                    job.bundle.save(self.path)
            except OSError as error:
                raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
            if job.locations:
                remove_unused_copies(self.path / "data", job.locations)

        self.collective.run_on_rank0(record)
        self.mark("running")

    def mark(self, state: str, **details: Any) -> None:
        """Write status.json. Launchers misreport how a job ended, so the job says so itself."""
        if self.collective.rank == 0:
            with suppress(OSError):
                write_atomically(self.path / STATUS, json.dumps({"state": state, "restarts": self.restarts, **details}))


@contextmanager
def claim_run_folder(path: Path, collective: Collective) -> Iterator[RunFolder]:
    """Lock the folder against other jobs, check that all ranks see it, and find its newest whole checkpoint."""

    def claim() -> tuple[str, int]:
        ours = (path / CONFIG).is_file() and any((path / name).exists() for name in (".lock", "checkpoints"))
        leftovers = {"data"} if (path / ".lock").exists() else set()
        if not ours and (path.is_file() or {entry.name for entry in visible_entries(path)} - leftovers):
            raise UserError(f"{path} exists and is not a run folder. Nothing is overwritten: choose another `out`.")
        held.enter_context(lock_folder(path))
        CheckpointDir(path).delete_stale(".partial", ".old")
        (path / STOP_FILE).unlink(missing_ok=True)
        token = f"{_CLAIM}-{secrets.token_hex(8)}"
        for stale in path.glob(f"{_CLAIM}-*"):
            stale.unlink()
        (path / token).touch()
        return token, _restarts(path)

    def check_shared() -> None:
        # Listing the folder makes a network file system look again.
        if not path.is_dir() or token not in (entry.name for entry in path.iterdir()):
            raise UserError(
                f"Rank {collective.rank} does not see the same {path} as rank 0. All nodes must share `out`."
            )

    with ExitStack() as held:
        token, restarts = collective.run_on_rank0(claim)
        collective.all_gather_result(check_shared)
        yield RunFolder(path, collective, CheckpointDir(path).newest(collective, set_aside=True), restarts)


def _restarts(path: Path) -> int:
    with suppress(OSError, ValueError, KeyError):
        return int(json.loads((path / STATUS).read_text())["restarts"]) + 1
    return 0


def _identity(config: Settings) -> dict[str, Any]:
    """The settings that decide the run. The data counts by its content, wherever it now lies."""
    values = config.model_dump(mode="json", exclude={"model": {"init_from", "word_vectors"}})
    sections = {name: values[name] for name in ("model", "objective", "optimizer")}
    sections["task"] = {
        key: (values["task"] or {}).get(key) for key in ("prefix", "max_question", "overlap", "max_target", "mask_rate")
    }
    sections["data"] = {key: values["data"][key] for key in ("seq_len", "temperature", "size_cap")}
    sections["data"]["train"] = [
        {key: value for key, value in source.items() if key != "path" and value} for source in values["data"]["train"]
    ]
    return {"seed": config.seed, "batch.global_size": config.batch.global_size} | {
        f"{section}.{key}": value for section, settings in sections.items() for key, value in settings.items()
    }


def _check_same_run(before: Settings, now: Settings, path: Path) -> None:
    old, new = _identity(before), _identity(now)
    changed = [
        key
        for key in old | new
        if old.get(key) != new.get(key) and not (key == "batch.global_size" and now.batch.recut)
    ]
    if changed:
        listing = "; ".join(
            f"{key} was {json.dumps(old.get(key))}, now {json.dumps(new.get(key))}" for key in changed[:6]
        )
        remedy = (
            "Add batch.recut=true to cut the lanes anew"
            if changed == ["batch.global_size"]
            else f"Choose another `out`, with model.init_from={path} to keep the weights"
        )
        raise UserError(f"These settings would change the run in {path}: {listing}. {remedy}.")
