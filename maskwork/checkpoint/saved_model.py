"""Any MODEL argument: a run, one of its checkpoints, an exported folder, a weight file, a URL or a hub name."""

import hashlib
import logging
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from maskwork.checkpoint.format import MANIFEST, Checkpoint, PrefixedReader
from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.importing import ImportedWeights
from maskwork.checkpoint.training_record import TrainingRecord
from maskwork.checkpoint.weights import InScoreUnits, Weights
from maskwork.config import ModelConfig, Settings, read_settings, validate
from maskwork.config.model import ORIGIN_KEYS
from maskwork.config.phases import in_force, phases_of
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.loading import has_tokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.files import read_json
from maskwork.io.hub import locate
from maskwork.io.storage import StorageError, is_url
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import build_model, get_model_spec, resolve_model
from maskwork.objectives.registry import run_objectives, trains_causally
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.remote_model import fetch_description, fetch_model

logger = logging.getLogger(__name__)

HARDENING = "hardening.json"
USUAL_ROW = 512
"""The row length of a model that states none. T5 and XLNet were published with it."""


@dataclass(frozen=True)
class SavedModel:
    """A model's settings, weights and tokenizer, wherever they came from. Weights are read only when asked for."""

    name: str
    """What the user called it, for messages."""
    config: ModelConfig
    specs: dict[str, ParamSpec]
    """The parameters that `weights` has."""
    weights: Weights
    folder: Path
    """Where its tokenizer is."""
    run_config: Settings | None = None
    """The settings of the phase in which it was saved. An import has none."""
    hf_options: dict[str, Any] = field(default_factory=dict)
    """An import's options that change nothing here. Its export hands them on."""
    checkpoint: Checkpoint | None = None
    """The one that holds the weights, unless they are imported."""
    stands_in: bool = False
    """Whether it is a run's own checkpoint, in the place of the model that the run began from."""
    training: TrainingRecord = field(default_factory=TrainingRecord)
    """The same for a run and for its export."""

    @property
    def longest_row(self) -> int:
        """The most tokens that it is made for: its table of positions, or the longest rows that it was trained on."""
        if self.config.positions:
            return self.config.positions
        stated = self.hf_options.get("max_position_embeddings")
        began = self.run_config.model if self.run_config else None
        if began and began.init_from and not began.trained_length and self.has_tokenizer and self.bundle.conventions:
            stated = self.bundle.conventions.longest_row  # An earlier release kept it only with the tokenizer.
        return max(self.training.longest_row or 0, stated if isinstance(stated, int) else 0) or USUAL_ROW

    @property
    def row_length(self) -> int:
        """That of its last pretraining here, or else the most that it is made for."""
        return self.training.seq_len or self.longest_row

    def read(self, name: str, box: Box) -> Tensor:
        """As `weights.read`, for those who will compute with the values: one that is not finite is refused."""
        values = self.weights.read(name, box)
        if not values.isfinite().all():
            raise UserError(
                f"The weight {name} of {self.name} holds NaN or infinity, so no result would mean anything. "
                "Use an earlier checkpoint, or another copy of the model."
            )
        return values

    @cached_property
    def bundle(self) -> TokenizerBundle:
        spec = get_model_spec(self.config.family)
        if (
            not self.has_tokenizer
            and spec.adapter
            and (name := adapter_for(self.config).default_tokenizer(self.config))
        ):
            logger.info("%s has no tokenizer; using that of %s, as the published model does.", self.name, name)
            return TokenizerBundle.load(locate(name, weights=False))
        if self.run_config and not self.has_tokenizer:
            raise UserError(
                f"{self.name} has no tokenizer. Copy tokenizer.json into {self.folder} from the run that wrote it, "
                "with words.txt and conventions.json if the run has them."
            )
        bundle = TokenizerBundle.load(self.folder)
        if self.checkpoint:
            self.checkpoint.check_tokenizer(bundle, self.folder)
        if spec.encoder_decoder and not self.run_config:
            _check_encoder_decoder(self.name, bundle)
        size, rows = bundle.vocabulary.size, self.config.vocab_size
        if size > rows and not spec.rows.predicts_words:
            raise UserError(f"The tokenizer of {self.name} has {size} entries, but the model only {rows}.")
        return bundle

    @property
    def generation_config(self) -> dict[str, Any]:
        """The generation settings of the published model that this one is, or began as, in transformers' words."""
        settings = self.bundle.conventions.generation_config if self.bundle.conventions else {}
        if settings and self.run_config and self.stop_ids != self.bundle.stop_ids:
            return settings | {"eos_token_id": list(self.stop_ids)}
        return settings

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end its output. Training here teaches the tokenizer's, whichever it was published with."""
        stops, eos = self.bundle.stop_ids, self.bundle.vocabulary.named.get("eos")
        trained_here = self.training.longest_row is not None
        return (*stops, eos) if trained_here and eos is not None and eos not in stops else stops

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    def is_of_run(self, run: Path | str) -> bool:
        """Whether it is a checkpoint of this run."""
        folder = CheckpointDir(Path(run)).folder.resolve()
        return self.stands_in or bool(self.checkpoint and self.checkpoint.folder.parent.resolve() == folder)

    def digest(self) -> str:
        """A hash of the first row of a few matrices, to tell models apart. Runs store it, so it must not change."""
        names = sorted(name for name, spec in self.specs.items() if len(spec.shape) == 2)
        rows = (
            self.weights.read(name, Box(0, 1, 0, self.specs[name].shape[1])) for name in names[:: len(names) // 8 + 1]
        )
        return hashlib.sha256(b"".join(row.float().numpy().tobytes() for row in rows)).hexdigest()


def _check_encoder_decoder(name: str, bundle: TokenizerBundle) -> None:
    """Every objective and task ends an input with the end token, and starts the decoder from padding."""
    if not bundle.conventions:
        return
    pad, eos = (bundle.vocabulary.need(role, name) for role in ("pad", "eos"))
    for options in (bundle.conventions.token_ids, bundle.conventions.generation_config):
        if (start := options.get("decoder_start_token_id")) not in (None, pad):
            raise UserError(f"{name} has decoder_start_token_id={start}; only its padding token, {pad}, is supported.")
    if (template := bundle.conventions.template[0]) != f"$A:0 {{{eos}}}:0":
        raise UserError(
            f"The tokenizer of {name} has the template '{template}'; only a text and its end token will do."
        )


def open_model(name: str | Path, collective: Collective | None = None, family: str | None = None) -> SavedModel:
    """Open a MODEL argument. A run stands for its best checkpoint if it scores them, and otherwise for its newest."""
    saved = _open(name, collective or Collective(), family)
    if saved.checkpoint and not saved.checkpoint.manifest.progress.updates:
        logger.warning("%s stands for a checkpoint from before its first update: the run has taught it nothing.", name)
    return saved


def _open(name: str | Path, collective: Collective, family: str | None) -> SavedModel:
    if is_url(str(name)):
        path = fetch_model(str(name), collective)
        if isinstance(path, Checkpoint):
            return _from_checkpoint(str(name), path, family)
    else:
        path = Path(name) if Path(name).is_file() else locate(str(name), weights=True)
    if (path / HARDENING).is_file():
        if not (latest := read_json(path / HARDENING).get("model")):
            raise UserError(f"{path} has not finished a round of hardening yet.")
        path = path / Path(latest).name
    if (path / "config.yaml").is_file():
        return _from_checkpoint(str(name), _checkpoint_of_run(path, collective), family)
    if (path / MANIFEST).is_file():
        if (path / "tokenizer.json").is_file() and not any(path.glob("rank-*.safetensors")):
            raise UserError(f"{path} is a prepared corpus, not a model.")
        return _from_checkpoint(str(name), _verified(path, collective), family)
    imported = ImportedWeights(path)
    training = imported.training
    if not is_url(str(name)) and not Path(name).exists():
        training = training.model_copy(update={"base_model": str(name)})
    return SavedModel(
        str(name), imported.config, imported.specs, imported, imported.folder, None, imported.options, training=training
    )


def _checkpoint_of_run(run: Path, collective: Collective) -> Checkpoint:
    try:
        checkpoint = CheckpointDir(run).newest(collective)
        if checkpoint is None:
            raise UserError(f"The run {run} has no checkpoint yet.")
        best = checkpoint.manifest.progress.best_step
        if not best or best == checkpoint.manifest.progress.step:
            return checkpoint
        return _verified(CheckpointDir(run).path(best), collective)
    except UserError as error:
        # A node's folder may have only its own ranks' files, and one that was wiped lacks an earlier best.
        with suppress(UserError, KeyError, TypeError):
            if url := read_settings(run / "config.yaml")["checkpoint"]["remote"]:
                error.args = (f"{error} The run keeps its checkpoints in {url} too: name that URL as the model.",)
        raise


def _verified(folder: Path, collective: Collective) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    collective.run_on_all(lambda: checkpoint.verify(collective.rank, collective.size))
    return checkpoint


def open_start(
    name: str | Path,
    run: Path | str,
    family: str | None = None,
    remote: str | None = None,
    collective: Collective | None = None,
) -> SavedModel:
    """The model that a run starts from. `run` is its folder or its URL, and `remote` the URL of a folder's copy.

    Once the run has a checkpoint, that supplies the shape and the tokenizer, and `name` is not read again. The caller
    that resumes checks the checkpoint's hashes, so they are not checked here. Those of another run's checkpoint are,
    and the ranks of `collective` share that work.
    """
    collective = collective or Collective()
    own = collective.run_on_all(lambda: _own_start(name, run, family, remote))
    if collective.any(own is not None or not _may_be_checkpoint(str(name))):
        return collective.run_on_all(lambda: own or open_model(name, family=family))
    return open_model(name, collective, family)


def _may_be_checkpoint(name: str) -> bool:
    with suppress(OSError):
        return is_url(name) or any(Path(name, file).is_file() for file in ("config.yaml", MANIFEST))
    return False


def _own_start(name: str | Path, run: Path | str, family: str | None, remote: str | None) -> SavedModel | None:
    """The run's own checkpoint, if it has one and began from this name."""
    checkpoint = None
    if remote:  # The store comes first, because all nodes see the same there.
        with suppress(StorageError) if CheckpointDir(Path(run)).steps() else nullcontext():
            checkpoint = fetch_description(remote)
    if checkpoint is None:
        checkpoint = fetch_description(run) if isinstance(run, str) else _newest_manifest(run, whole=bool(remote))
    began_from = checkpoint.manifest.config["model"]["init_from"] if checkpoint else None
    if checkpoint and began_from and Path(began_from).resolve() == Path(name).resolve():
        return replace(_from_checkpoint(str(name), checkpoint, family), stands_in=True)
    return None


def _newest_manifest(run: Path, whole: bool) -> Checkpoint | None:
    """With `whole`, a node's part of a checkpoint does not count."""
    checkpoints = CheckpointDir(run)
    for step in reversed(checkpoints.steps()):
        with suppress(UserError):
            checkpoint = checkpoints.open(step)
            if not whole or len(list(checkpoint.folder.glob("rank-*"))) >= len(checkpoint.manifest.files):
                return checkpoint
    return None


def _from_checkpoint(name: str, checkpoint: Checkpoint, family: str | None) -> SavedModel:
    """A stored file never decides what code is imported: `family` is the one that the user named, if any."""
    settings, step = validate(Settings, checkpoint.manifest.config), checkpoint.manifest.progress.step
    run_config = in_force(phases_of(settings), step).config
    stored = run_config.model.family
    if ":" in stored and family != stored:
        raise UserError(
            f"{name} is a model of the family {stored}. To run that code, name it yourself: "
            f"model.family={stored}, or --family {stored} on a command that takes no settings."
        )
    model = run_config.model.changed(**dict.fromkeys(ORIGIN_KEYS), **direction(settings, step))
    config = resolve_model(model, run_config.data.seq_len)
    weights: Weights = PrefixedReader(checkpoint, "weights")
    if config.regresses and run_config.task and run_config.task.score_units:
        weights = InScoreUnits(weights, *run_config.task.score_units)
    specs = build_model(config).params.specs
    folder, training = _tokenizer_folder(checkpoint), TrainingRecord.of_run(settings, checkpoint.manifest.progress)
    return SavedModel(name, config, specs, weights, folder, run_config, checkpoint=checkpoint, training=training)


def direction(settings: Settings, step: int) -> dict[str, bool]:
    """`model.causal` as the last objective that is of one kind has left it by this step; empty if none has."""
    if settings.task or "causal" not in get_model_spec(settings.model.family).settings:
        return {}
    begun = (phase for phase in reversed(phases_of(settings)) if phase.start < max(1, step))
    kinds = (trains_causally(run_objectives(phase.config)) for phase in begun)
    return next(({"causal": causal} for causal in kinds if causal is not None), {})


def _tokenizer_folder(checkpoint: Checkpoint) -> Path:
    """A checkpoint's tokenizer is in its run's folder. One that was copied out of its run must hold its own."""
    if not has_tokenizer(checkpoint.folder):
        for folder in (checkpoint.folder.absolute(), checkpoint.folder.resolve()):
            if folder.parent.name == "checkpoints" or (folder.parent.parent / "config.yaml").is_file():
                return folder.parent.parent
    return checkpoint.folder
