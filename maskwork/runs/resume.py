"""What a job resumes from, and the refusals of a command that is not this run's. Nothing here writes to a run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskwork.checkpoint.format import Checkpoint
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Settings, TrainConfig, validate
from maskwork.config.urls import is_url, redact_url
from maskwork.data_pipeline.corpus import is_prepared
from maskwork.data_pipeline.tokenizer.model_tokenizer import TOKENIZER, ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import AnotherRun, UserError
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.disks import Disk
from maskwork.runs.layout import HISTORY, SAVED, steps_among
from maskwork.runs.models import may_be_checkpoint, open_model
from maskwork.runs.remote_resume import RemoteResume
from maskwork.runs.run import Run
from maskwork.runs.status import Status
from maskwork.runs.upgrade import digest_of_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    """How far the run in `out` has come, and where the files of that moment lie."""

    out: Path
    checkpoint: Checkpoint | None
    settings: dict[str, Any] | None
    """The checkpoint's, or those of a run that has made steps and never saved."""
    folder: Path
    """It has the checkpoint's tokenizer and history."""
    url: str | None = None
    """Of the run's store, if the checkpoint comes from there."""
    parent: str | None = None
    """While a branch has only the checkpoint of another run: that run's name."""

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.progress.step if self.checkpoint else 0

    def tokenizer(self) -> ModelTokenizer | None:
        """The checkpoint's, if it is still there."""
        if not (self.checkpoint and (self.folder / TOKENIZER).is_file()):
            return None
        self.checkpoint.check_tokenizer(tokenizer := Run(self.folder).tokenizer(), self.folder)
        return tokenizer

    def check_has_moved(self, settings: Settings, given: Mapping[str, Any]) -> None:
        """A run that moves comes with its command. Another `out` with another length is a new experiment.

        The steps that the user has `given` count, as a length that the run has passed is no longer in `settings`.
        """
        if not (self.url and (stored := self.settings)):
            return
        train = settings.train
        if given.get("train.steps") and not given.get("train.tokens"):
            train = validate(TrainConfig, {"steps": given["train.steps"]}, "train")
        unit = "tokens" if train.tokens and stored["train"].get("tokens") else "steps"
        then, now = stored["train"][unit], getattr(train, unit)
        if then != now and Path(stored["out"]).resolve() != self.out.resolve():
            raise UserError(
                f"{self.url} holds the run of out={stored['out']} with train.{unit}={then}, and this command "
                f"has another folder and train.{unit}={now}. Give a new run its own checkpoint.remote. To move that "
                f"run here, give its length{'' if settings.task else ', or add --amend to change it'}."
            )

    def check_is_prepared(self, phases: Sequence[Settings]) -> None:
        """For nodes with disks of their own. Raw text is prepared into rank 0's folder, which they could not read."""
        settings = phases[0]
        valid = settings.data.valid.values() if settings.train.valid_every else ()
        for source in (*(source for phase in phases for source in phase.data.train), *valid):
            if source.is_corpus(settings.objective) and not is_prepared(source.path, settings.data.storage):
                raise UserError(
                    f"The nodes do not share {self.out}, so they need prepared data, and {redact_url(source.path)} is "
                    "no prepared corpus. Run `maskwork data prepare`, and copy the result to each node or to the store."
                )

    def accepted_digests(
        self, settings: Settings, tokenizer: ModelTokenizer | None, initial: SavedModel | None, more: Mapping[str, str]
    ) -> dict[str, str]:
        """Refuse another tokenizer, initial model or held-out set. Returns what the checkpoints will record."""
        start = initial.digest() if initial and not initial.is_resumed else None
        given = {"tokenizer": tokenizer.digest if tokenizer else None, "start": start, **more}
        digests = {kind: digest for kind, digest in given.items() if digest}
        if self.checkpoint is None:
            return digests
        manifest = self.checkpoint.manifest
        if initial and start:
            if manifest.digests.get("start") not in (start, digest_of_name(settings.model.init_from or "")):
                raise AnotherRun(
                    f"The run in {self.out} began from {manifest.config['model']['init_from'] or 'random weights'}, "
                    f"not from {initial.name}. Choose another `out`. To resume that run, name its model as before; "
                    "the model need not exist any more."
                )
        elif initial:
            logger.info("%s has its own weights by now, so %s is not read again.", self.out, initial.name)
        if tokenizer:
            self.checkpoint.check_tokenizer(tokenizer, self.folder)
        if manifest.digests.get("held_out", digests.get("held_out")) != digests.get("held_out"):
            raise AnotherRun(
                f"The run in {self.out} chose its best checkpoint on other examples than those of --valid. "
                "Choose another `out`, or score the run on them with `maskwork evaluate`."
            )
        return manifest.digests | digests


def own_resume_point(
    out: Path, status: Status | None, remote: RemoteResume | None, disk: Disk, collective: Collective
) -> ResumePoint:
    """From the run's newest intact checkpoint, in its folder or its store. `status` is the last job's in the folder."""
    checkpoint = remote.find_checkpoint() if remote else CheckpointDir(out).newest(collective)
    if checkpoint and remote and remote.fetched:
        return ResumePoint(out, checkpoint, checkpoint.manifest.config, remote.download, remote.url)
    if checkpoint:
        return ResumePoint(out, checkpoint, checkpoint.manifest.config, out)

    def unsaved_settings() -> dict[str, Any] | None:
        _check_never_saved(out, status, remote, disk)
        return Run(out).settings() if (out / HISTORY).is_file() and (out / HISTORY).stat().st_size else None

    return ResumePoint(out, None, collective.run_on_rank0(unsaved_settings), out)


def branched(own: ResumePoint, branch_from: str, family: str | None, collective: Collective) -> ResumePoint:
    """For a branch: until it has saved, it resumes from its parent's checkpoint, which it then never reads again."""
    collective.run_on_rank0(lambda: _check_is_branch(own, branch_from))
    if own.checkpoint:
        return own
    parent = open_model(branch_from, collective, family)
    if parent.checkpoint is None:
        collective.raise_on_all(UserError(f"train.branch_from={branch_from} is no run. Set model.init_from instead."))
    assert parent.checkpoint
    name = branch_from if is_url(branch_from) else str(parent.folder)
    settings = parent.checkpoint.manifest.config
    return replace(own, checkpoint=parent.checkpoint, settings=settings, folder=parent.folder, parent=name)


def check_same_on_all_ranks(initial: SavedModel, collective: Collective) -> None:
    """Each rank has opened the model for itself, and a run that is still going may have saved in between."""
    saved_at = initial.checkpoint.manifest.saved_at if initial.checkpoint else None
    if collective.any(saved_at != collective.broadcast(saved_at)):
        problem = f"The ranks have found different checkpoints in {initial.name}. Name one: RUN/checkpoints/step-N."
        collective.raise_on_all(UserError(problem))


def _check_is_branch(own: ResumePoint, branch_from: str) -> None:
    origin = Path(branch_from)
    if own.settings:
        began = own.settings.get("train", {}).get("branch_from")
        if not began or Path(began).resolve() != origin.resolve():
            if own.url:
                raise UserError(
                    f"checkpoint.remote={own.url} holds a run that is no branch from {branch_from}. A branch "
                    "is a new run: give it its own checkpoint.remote, or checkpoint.remote=null."
                )
            raise AnotherRun(
                f"{own.out} already holds a run that is no branch from {branch_from}. A branch is a new run, "
                "which leaves the first as it is: choose another `out`."
            )
    if not (own.checkpoint or may_be_checkpoint(branch_from)):
        kept = ", ".join(path.name for path in sorted(origin.parent.glob("step-*")) if steps_among([path.name]))
        raise UserError(
            f"train.branch_from={branch_from} is neither a checkpoint nor a run. "
            + (f"{origin.parent} has: {kept}." if kept else "To start from a model's weights, set model.init_from.")
        )


def _check_never_saved(out: Path, status: Status | None, remote: RemoteResume | None, disk: Disk) -> None:
    """A run that died before its first checkpoint starts again. One whose checkpoints have gone does not."""
    checkpoints = CheckpointDir(out).folder
    others = any(entry.suffix != ".partial" for entry in checkpoints.glob("step-*"))
    # On a disk of one node's own, these are signs of a checkpoint that the store never got, and so was never complete.
    if (disk.shared and (others or (out / SAVED).exists())) or (status and status.has_ended_saved):
        raise UserError(
            f"The run in {out} has saved before, but {checkpoints} now holds no checkpoint named "
            "step-N. Put one back. To start again, choose another `out` or remove the whole folder."
        )
    if remote and (stored := remote.status) and (stored.has_ended_saved or stored.last_checkpoint_step is not None):
        raise UserError(
            f"The run in {remote.url} has saved before, but now has no checkpoint there. Put one back. To start "
            "again, choose another checkpoint.remote or delete all that it holds."
        )
