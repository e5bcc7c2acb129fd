"""Any MODEL argument: a run, one of its checkpoints, an exported folder, a weight file or a Hugging Face name."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import MANIFEST, Checkpoint, PrefixedReader
from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.hf.weight_files import read_json
from maskwork.checkpoint.importing import ImportedWeights
from maskwork.checkpoint.weights import Weights
from maskwork.config import ModelConfig, Settings, validate
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.loading import has_tokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.hub import locate
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.models import build_model, get_model_spec, resolve_model

logger = logging.getLogger(__name__)

HARDENING = "hardening.json"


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
    """The settings of the run that trained it. An import has none."""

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
        bundle = TokenizerBundle.load(self.folder)
        size, rows = bundle.vocabulary.size, self.config.vocab_size
        if size > rows and not spec.reads_words:
            raise UserError(f"The tokenizer of {self.name} has {size} entries, but the model only {rows}.")
        return bundle

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)


def open_model(name: str | Path, collective: Collective | None = None, family: str | None = None) -> SavedModel:
    """Open a MODEL argument. A run stands for its best checkpoint if it scores them, and otherwise for its newest."""
    collective = collective or Collective()
    path = Path(name) if Path(name).is_file() else locate(str(name), weights=True)
    if (path / HARDENING).is_file():
        if not (latest := read_json(path / HARDENING).get("model")):
            raise UserError(f"{path} has not finished a round of hardening yet.")
        path = path / Path(latest).name
    if (path / "config.yaml").is_file():
        checkpoint = CheckpointDir(path).newest(collective)
        if checkpoint is None:
            raise UserError(f"The run {path} has no checkpoint yet.")
        best = checkpoint.manifest.progress.best_step
        if best is None or best == checkpoint.manifest.progress.step:
            return _from_checkpoint(str(name), checkpoint, family)
        path = CheckpointDir(path).path(best)
    if (path / MANIFEST).is_file():
        if (path / "tokenizer.json").is_file():
            raise UserError(f"{path} is a prepared corpus, not a model.")
        checkpoint = Checkpoint(path)
        collective.all_gather_result(lambda: checkpoint.verify(collective.rank, collective.size))
        return _from_checkpoint(str(name), checkpoint, family)
    imported = ImportedWeights(path)
    return SavedModel(str(name), imported.config, imported.specs, imported, imported.folder)


def _from_checkpoint(name: str, checkpoint: Checkpoint, family: str | None) -> SavedModel:
    """A stored file never decides what code is imported: `family` is the one that the user named, if any."""
    run_config = validate(Settings, checkpoint.manifest.config)
    stored = run_config.model.family
    if ":" in stored and family != stored:
        raise UserError(
            f"{name} is a model of the family {stored}. To run that code, name it yourself: "
            f"model.family={stored}, or --family {stored} on a command that takes no settings."
        )
    config = resolve_model(run_config.model.changed(init_from=None, word_vectors=None), run_config.data.seq_len)
    weights = PrefixedReader(checkpoint, "weights")
    run_folder = checkpoint.folder.absolute().parent.parent
    return SavedModel(name, config, build_model(config).params.specs, weights, run_folder, run_config)
