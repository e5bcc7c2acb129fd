"""Claiming a run folder: locking it, and finding the checkpoint, if any, that the job goes on from."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from maskwork.runs.directory import SAVED, CheckpointDir
from maskwork.checkpoint.format import MANIFEST, Checkpoint
from maskwork.checkpoint.saved_model import open_model
from maskwork.config import Settings, read_settings
from maskwork.config.phases import all_sources, phases_after, with_phases
from maskwork.config.yaml_text import parse_yaml
from maskwork.data_pipeline.corpus import is_prepared
from maskwork.distributed.collective import Collective
from maskwork.distributed.stopping import STOP_FILE
from maskwork.errors import UserError
from maskwork.runs import history
from maskwork.io.files import lock_folder, visible_entries
from maskwork.io.storage import is_url, redact_url
from maskwork.runs.status import RecordedStatus, heartbeat
from maskwork.runs.disks import find_disk
from maskwork.runs.remote_resume import RemoteStart
from maskwork.runs.run_folder import CONFIG, RunFolder


@contextmanager
def claim_run_folder(settings: Settings, collective: Collective) -> Iterator[RunFolder]:
    """Lock the folder against other jobs, see which ranks share it, and find the checkpoint to go on from."""
    path, branch_from = settings.out, settings.train.branch_from

    def claim() -> tuple[RecordedStatus | None, bool, list[Path]]:
        held.enter_context(_locked(path))
        held.enter_context(heartbeat(path))
        return RecordedStatus.read(path), (path / STOP_FILE).exists(), visible_entries(path / "data")

    with ExitStack() as held:
        status, old_stop, prepared = collective.run_on_rank0(claim)
        disk, remote = find_disk(path, collective, must_share=not settings.checkpoint.remote), None
        if settings.checkpoint.remote:
            collective.run_on_all(lambda: held.enter_context(_locked(path)) if disk.leads and collective.rank else None)
            remote = held.enter_context(closing(RemoteStart(settings, collective, disk)))
        checkpoint = remote.find_checkpoint() if remote else CheckpointDir(path).newest(collective)
        earlier = [each for each in (status, remote.status if remote else None) if each]
        restarts = max(((each.restarts or 0) + 1 for each in earlier), default=0)
        folder = RunFolder(path, collective, disk, remote, checkpoint, restarts, old_stop)
        try:
            if checkpoint is None:
                collective.run_on_rank0(lambda: _check_never_saved(folder, status))
                folder.unsaved = collective.run_on_rank0(lambda: _unsaved_settings(path))
            if branch_from:
                _open_parent(folder, branch_from, settings.model.family)
            if not (disk.shared or settings.task):
                collective.run_on_rank0(lambda: _check_prepared(settings, folder.checkpoint))
            yield folder
        except BaseException as error:
            if folder.state == "running":
                folder.mark("failed", error=str(error) or type(error).__name__)
            elif isinstance(error, UserError) and checkpoint and folder.state is None and collective.rank == 0:
                for copy in set(visible_entries(path / "data")) - set(prepared):
                    shutil.rmtree(copy, ignore_errors=True)  # The run was refused for this text.
            if remote and remote.fetched and isinstance(error, UserError) and "another `out`" in str(error):
                cause = f"This resumes the run in {remote.url}, so a new one needs another checkpoint.remote too."
                error.args = (f"{cause} {error}",)
            raise


def _locked(path: Path) -> AbstractContextManager[object]:
    leftovers = {"data"} if (path / ".lock").exists() else set()
    if not _is_run(path) and (path.is_file() or {entry.name for entry in visible_entries(path)} - leftovers):
        raise UserError(f"{path} exists and is not a run folder. Nothing is overwritten: choose another `out`.")
    return lock_folder(path)


def _is_run(path: Path) -> bool:
    """Many a project has a config.yaml and a `checkpoints` of its own, so those names alone prove nothing."""
    if not (path / CONFIG).is_file():
        return False
    if ((status := RecordedStatus.read(path)) and status.restarts is not None) or CheckpointDir(path).steps():
        return True
    with suppress(OSError, UserError):  # A run records every section, as hardly a user does.
        stored = parse_yaml((path / CONFIG).read_bytes(), CONFIG)
        is_whole = isinstance(stored, dict) and stored.keys() >= {"seed", "parallel", "checkpoint", "monitoring"}
        return is_whole and any((path / name).exists() for name in (".lock", "checkpoints"))
    return False


def _unsaved_settings(path: Path) -> dict[str, Any] | None:
    has_steps = (path / history.FILE).is_file() and (path / history.FILE).stat().st_size
    return read_settings(path / CONFIG) if has_steps else None


def _open_parent(folder: RunFolder, branch_from: str, family: str) -> None:
    """Give a branch that has not saved yet the checkpoint that it begins from."""
    collective = folder.collective
    collective.run_on_rank0(lambda: _check_is_branch(folder, branch_from))
    if folder.checkpoint is None:
        parent = open_model(branch_from, collective, family)
        if parent.checkpoint is None:
            collective.raise_on_all(
                UserError(f"train.branch_from={branch_from} is no run. Set model.init_from instead.")
            )
        folder.checkpoint, folder.parent = parent.checkpoint, parent.folder


def _check_is_branch(folder: RunFolder, branch_from: str) -> None:
    """A branch begins in a folder of its own, from a checkpoint that it then never reads again."""
    origin = Path(branch_from)
    if stored := folder.checkpoint.manifest.config if folder.checkpoint else folder.unsaved:
        began = stored.get("train", {}).get("branch_from")
        if not began or Path(began).resolve() != origin.resolve():
            if folder.remote and folder.remote.fetched:
                raise UserError(
                    f"checkpoint.remote={folder.remote.url} holds a run that is no branch from {branch_from}. A branch "
                    "is a new run: give it its own checkpoint.remote, or checkpoint.remote=null."
                )
            raise UserError(
                f"{folder.path} already holds a run that is no branch from {branch_from}. A branch is a new run, "
                "which leaves the first as it is: choose another `out`."
            )
    if not (folder.checkpoint or is_url(branch_from) or any((origin / name).is_file() for name in (MANIFEST, CONFIG))):
        kept = ", ".join(path.name for path in sorted(origin.parent.glob("step-*")) if not path.suffix)
        raise UserError(
            f"train.branch_from={branch_from} is neither a checkpoint nor a run. "
            + (f"{origin.parent} has: {kept}." if kept else "To start from a model's weights, set model.init_from.")
        )


def _check_prepared(settings: Settings, checkpoint: Checkpoint | None) -> None:
    """Raw text is prepared into rank 0's folder, where nodes with disks of their own could not read it."""
    to_come = with_phases(phases_after(settings, checkpoint.manifest.progress.step if checkpoint else 0))
    valid = settings.data.valid.values() if settings.train.valid_every else ()
    for source in (*all_sources(to_come), *valid):
        if not source.input and not is_prepared(source.path, settings.data.storage):
            raise UserError(
                f"The nodes do not share {settings.out}, so they need prepared data, and {redact_url(source.path)} is "
                "no prepared corpus. Run `maskwork data prepare`, and copy the result to each node or to the store."
            )


def _check_never_saved(folder: RunFolder, status: RecordedStatus | None) -> None:
    """A run that died before its first checkpoint starts again. One whose checkpoints have gone does not."""
    checkpoints, ended = CheckpointDir(folder.path), ("stopped", "finished")
    others = any(entry.suffix != ".partial" for entry in checkpoints.folder.glob("step-*"))
    # On a disk of one node's own, these are signs of a checkpoint that the store never got, and so was never complete.
    if (folder.disk.shared and (others or (folder.path / SAVED).exists())) or (status and status.state in ended):
        raise UserError(
            f"The run in {folder.path} has saved before, but {checkpoints.folder} now holds no checkpoint named "
            "step-N. Put one back. To start again, choose another `out` or remove the whole folder."
        )
    remote = folder.remote
    if remote and remote.status and (remote.status.state in ended or remote.status.last_checkpoint_step is not None):
        raise UserError(
            f"The run in {remote.url} has saved before, but now has no checkpoint there. Put one back. To start "
            "again, choose another checkpoint.remote or delete all that it holds."
        )
