"""Opening any MODEL argument: a run, a checkpoint, an exported folder, a weight file, a URL or a hub name."""

import logging
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from maskwork.checkpoint.format import Checkpoint, PrefixedReader
from maskwork.checkpoint.importing import ImportedWeights
from maskwork.checkpoint.networks import Summed, generator_of
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.training_record import TrainingRecord
from maskwork.checkpoint.weights import AveragedWeights, InScoreUnits, Weights
from maskwork.config import Settings, validate
from maskwork.config.methods.networks import GENERATOR, GeneratorSettings
from maskwork.config.model import ORIGIN_KEYS
from maskwork.config.phases import in_force, phases_of
from maskwork.config.urls import is_url
from maskwork.data_pipeline.tokenizer.loading import has_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import TOKENIZER
from maskwork.data_pipeline.tokenizer.published import DESCRIBING
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.downloads import cached_folder
from maskwork.io.files import LOCK, read_json
from maskwork.io.hub import LEGAL_FILES, locate
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError, version_of
from maskwork.models import build_model, resolve_model
from maskwork.models.forward_context import MAIN
from maskwork.planning.recipe import is_causal_at
from maskwork.runs.directory import CheckpointDir, open_checkpoint, verified
from maskwork.runs.layout import CHECKPOINTS, DATA, MANIFEST, SOURCE_FILES, split_checkpoint_url
from maskwork.runs.remote import FetchedCheckpoint
from maskwork.runs.run import READING, Run, fetch

logger = logging.getLogger(__name__)

HARDENING = "hardening.json"
"""In the folder of `maskwork harden`, which holds a run for each round. It names the latest."""
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".hdf5")


def open_model(name: str | Path, collective: Collective | None = None, family: str | None = None) -> SavedModel:
    """Open a MODEL argument. A run stands for its best checkpoint if it scores them, and otherwise for its newest.

    The ranks of `collective` share the verifying of a checkpoint. `family` is the one that the user has named, if any.
    """
    name, collective = str(name), collective or Collective()
    found = _fetch(name, collective) if is_url(name) else _find(name, collective)
    if not isinstance(found, Checkpoint):
        return _imported(name, found)
    saved = _from_checkpoint(name, found, family)
    if not found.manifest.progress.updates:
        logger.warning("%s stands for a checkpoint from before its first update: the run has taught it nothing.", name)
    return saved


def open_on_all(name: str, collective: Collective, family: str | None, own: SavedModel | None = None) -> SavedModel:
    """Open a model on every rank, so that they fail as one. A rank that has its `own` takes that instead."""
    if collective.any(own is not None or not may_be_checkpoint(name)):
        return collective.run_on_all(lambda: own or open_model(name, family=family))
    return open_model(name, collective, family)


def open_initial_model(
    name: str | Path,
    out: Path,
    branch_from: str | None = None,
    remote: str | None = None,
    family: str | None = None,
    collective: Collective | None = None,
) -> SavedModel:
    """The model that the run in `out` starts from. `remote` is the URL of that run's store.

    Once the run has a checkpoint, that supplies the shape and the tokenizer, and `name` is not read again. The job that
    resumes verifies the checkpoint, so that is not done here.
    """
    collective = collective or Collective()
    run = collective.run_on_all(lambda: _run_with_weights(out, branch_from))
    own = collective.run_on_all(lambda: _own_model(str(name), run, family, remote))
    saved = open_on_all(str(name), collective, family, own)
    lies_in = saved.checkpoint.folder.parent.resolve() if saved.checkpoint else None
    is_own = own is not None or (run.folder is not None and lies_in == CheckpointDir(run.folder).folder.resolve())
    return replace(saved, is_resumed=is_own)


def averaged(saved: SavedModel, count: int) -> SavedModel:
    """The mean of this model's checkpoint and those that its run has kept before it, `count` in all."""
    if count < 1:
        raise UserError(f"An average takes at least 1 checkpoint, not {count}.")
    if count == 1:
        return saved
    run = Run(split_checkpoint_url(saved.name)[0] if is_url(saved.name) else saved.folder)
    if not (saved.checkpoint and run.exists()):
        raise UserError(f"{saved.name} is no run, and lies in none, so it has no checkpoints to average.")
    last = saved.checkpoint.manifest.progress.step
    steps = [*[step for step in run.steps() if step < last][1 - count :], last]
    if len(steps) < count:
        raise UserError(
            f"{run.name} has only the checkpoints of steps {', '.join(map(str, steps))} to average, and not {count}. "
            "checkpoint.keep says how many a run keeps."
        )
    earlier = [_from_checkpoint(saved.name, run.checkpoint(step), saved.config.family) for step in steps[:-1]]
    for step, other in zip(steps, earlier, strict=False):
        if other.config.changed(dropout=saved.config.dropout) != saved.config:
            raise UserError(
                f"A phase has changed what the model computes between steps {step} and {last} of {run.name}, "
                "so the mean of their weights would suit neither. Average fewer checkpoints."
            )
    logger.info("Averaging the weights of steps %s.", ", ".join(map(str, steps)))
    weights = AveragedWeights([each.weights for each in (*earlier, saved)])
    return replace(saved, weights=weights, averaged_steps=tuple(steps))


def network_of(saved: SavedModel, network: str) -> SavedModel:
    """The model itself, or the generator that its run has trained beside it."""
    if network in (MAIN, "discriminator"):
        return saved
    if network != GENERATOR:
        raise UserError(f"There is no network '{network}' to export. Choose {MAIN} or {GENERATOR}.")
    if (generator := generator_of(saved)) is None:
        raise UserError(f"{saved.name} has no generator. Only a run with the objective replaced_tokens has one.")
    return generator


def may_be_checkpoint(name: str) -> bool:
    """Whether this names a run or a checkpoint. Any URL may."""
    with suppress(OSError, UserError):
        return is_url(name) or Path(name, MANIFEST).is_file() or Run(name).exists()
    return False


def _run_with_weights(out: Path, branch_from: str | None) -> Run:
    """The run whose checkpoints this one resumes from: itself, unless it is a branch that has not saved yet."""
    if not branch_from or Run(out).steps():
        return Run(out)
    if is_url(branch_from):
        return Run(split_checkpoint_url(branch_from)[0])
    origin = Path(branch_from).absolute()
    return Run(origin if Run(origin).steps() else origin.parent.parent)


def _own_model(name: str, run: Run, family: str | None, remote: str | None) -> SavedModel | None:
    """The run's own checkpoint, if it has one and began from this name."""
    checkpoint = None
    if remote:  # The store comes first, because all nodes see the same there.
        with suppress(StorageError) if run.folder and run.steps() else nullcontext():
            checkpoint = Run(remote).newest_unverified()
    if checkpoint is None and run.folder:
        checkpoint = CheckpointDir(run.folder).newest_unverified(complete=bool(remote))
    elif checkpoint is None:
        checkpoint = run.newest_unverified()
    began_from = checkpoint.manifest.config["model"]["init_from"] if checkpoint else None
    if checkpoint and began_from and Path(began_from).resolve() == Path(name).resolve():
        return _from_checkpoint(name, checkpoint, family)
    return None


def _find(name: str, collective: Collective) -> Checkpoint | Path:
    """What a path or a hub name stands for: a verified checkpoint, or else another program's model."""
    path = Path(name) if Path(name).is_file() else locate(name, weights=True)
    if (path / HARDENING).is_file():
        if not (latest := read_json(path / HARDENING).get("model")):
            raise UserError(f"{path} has not finished a round of hardening yet.")
        path = path / Path(latest).name
    if Run(path).exists():
        return Run(path).checkpoint(collective=collective)
    if (path / LOCK).is_file() and (path / DATA).is_dir():
        raise UserError(f"{path} is a run that has not started to train, so it has no checkpoint yet.")
    if not (path / MANIFEST).is_file():
        return path
    if (path / TOKENIZER).is_file() and not any(path.glob("rank-*.safetensors")):
        raise UserError(f"{path} is a prepared corpus, not a model.")
    return verified(open_checkpoint(path), collective)


class _Listing(NamedTuple):
    """The files of a model in a store, outside any run."""

    url: str
    """Of the folder."""
    version: bytes
    """It changes with what the folder holds."""
    files: list[str]
    weights: str
    """The file that the URL named, if it named one."""


def _fetch(url: str, collective: Collective) -> Checkpoint | Path:
    """The same for a URL. The files are read through the user's cache."""
    run, step = split_checkpoint_url(url)
    if collective.run_on_rank0(lambda: Run(run).exists() or (step is not None and bool(Run(run).steps()))):
        return Run(run).checkpoint(step, collective)
    listing = collective.run_on_rank0(lambda: _list(url))
    store = ObjectStore(listing.url, READING)
    folder = collective.run_on_all(lambda: fetch(store, listing.files, cached_folder(listing.version)))
    if MANIFEST in listing.files:  # A checkpoint that was copied out of its run.
        return verified(collective.run_on_all(lambda: FetchedCheckpoint(store, "", folder)), collective)
    return folder / listing.weights


def _list(url: str) -> _Listing:
    store, weights = ObjectStore(url, READING), ""
    name, entries = store.name_of(""), store.entries()
    if not entries:
        if not (url.endswith(_WEIGHT_FILES) and store.has("")):
            raise UserError(f"{name} does not exist, or is empty.")
        url, _, weights = name.rpartition("/")
        entries = ObjectStore(url, READING).entries()
    files = [file for file, entry in sorted(entries.items()) if entry["type"] != "directory"]
    if MANIFEST in files and not any(file.startswith("rank-") for file in files):
        raise UserError(f"{name} is a prepared corpus, not a model.")
    legal = tuple(pattern.rstrip("*") for pattern in LEGAL_FILES)
    wanted = [file for file in files if file.endswith(DESCRIBING) or file.upper().startswith(legal)]
    if weights:
        wanted.append(weights)
    elif MANIFEST not in files:
        kinds = ".safetensors" if any(file.endswith(".safetensors") for file in files) else _WEIGHT_FILES
        wanted += [file for file in files if file.endswith(kinds)]
    stamps = [(entries[file]["name"], entries[file].get("size"), version_of(entries[file])) for file in wanted]
    return _Listing(url, repr((url, stamps)).encode(), wanted, weights)


def _imported(name: str, path: Path) -> SavedModel:
    imported = ImportedWeights(path)
    training = imported.training
    if not is_url(name) and not Path(name).exists():
        training = training.model_copy(update={"base_model": name})
    return SavedModel(
        name, imported.config, imported.specs, imported, imported.folder, None, imported.options, training=training
    )


def _from_checkpoint(name: str, checkpoint: Checkpoint, family: str | None) -> SavedModel:
    """A stored file never decides what code is imported: `family` is the one that the user named, if any."""
    phases, progress = phases_of(validate(Settings, checkpoint.manifest.config)), checkpoint.manifest.progress
    run_config = in_force(phases, progress.step).config
    stored = run_config.model.family
    if ":" in stored and family != stored:
        raise UserError(
            f"{name} is a model of the family {stored}. To run that code, name it yourself: "
            f"model.family={stored}, or --family {stored} on a command that takes no settings."
        )
    model, causal = run_config.model.changed(**dict.fromkeys(ORIGIN_KEYS)), is_causal_at(phases, progress.step)
    config = resolve_model(model, run_config.data.seq_len)
    config = config if causal is None else config.directed(causal)
    weights: Weights = PrefixedReader(checkpoint, "weights")
    if config.regresses and run_config.task and run_config.task.score_units:
        weights = InScoreUnits(weights, *run_config.task.score_units)
    if replacing := GeneratorSettings.of(run_config.objective):
        weights = Summed(weights, replacing.added_to)
    specs = build_model(config).params.specs
    folder, training = _tokenizer_folder(checkpoint), TrainingRecord.of_run(phases, progress)
    history = Run(folder).history
    return SavedModel(
        name,
        config,
        specs,
        weights,
        folder,
        run_config,
        checkpoint=checkpoint,
        training=training,
        history=history,
        source_archive=folder / SOURCE_FILES,
    )


def _tokenizer_folder(checkpoint: Checkpoint) -> Path:
    """A checkpoint's tokenizer is in its run's folder. One that was copied out of its run must hold its own."""
    if not has_tokenizer(checkpoint.folder):
        for folder in (checkpoint.folder.absolute(), checkpoint.folder.resolve()):
            if folder.parent.name == CHECKPOINTS or Run(folder.parent.parent).exists():
                return folder.parent.parent
    return checkpoint.folder
