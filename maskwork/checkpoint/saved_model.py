"""Any MODEL argument: a run, one of its checkpoints, an exported folder, a weight file or a Hugging Face name."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from maskwork.checkpoint.directory import CheckpointDir
from maskwork.checkpoint.format import MANIFEST, Checkpoint, PrefixedReader
from maskwork.checkpoint.hf.weight_files import read_json
from maskwork.checkpoint.importing import Imported
from maskwork.checkpoint.weights import Weights
from maskwork.config import ModelConfig, Settings, validate
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.hub import locate
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.models import build_model, resolve_model

logger = logging.getLogger(__name__)

HARDENING = "hardening.json"
_CASED_BERT, _CASED_BERT_SIZE = "google-bert/bert-base-cased", 28996


@dataclass(frozen=True)
class SavedModel:
    name: str
    config: ModelConfig
    specs: dict[str, ParamSpec]
    weights: Weights
    folder: Path
    """Where its tokenizer is."""
    run_config: Settings | None = None

    @cached_property
    def bundle(self) -> TokenizerBundle:
        if not self.has_tokenizer and (self.config.family, self.config.vocab_size) == ("unilm", _CASED_BERT_SIZE):
            logger.info("%s has no tokenizer; using that of %s, as UniLM v1 does.", self.name, _CASED_BERT)
            return TokenizerBundle.load(locate(_CASED_BERT, weights=False))
        bundle = TokenizerBundle.load(self.folder)
        if self.config.family != "elmo" and bundle.vocabulary.size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {bundle.vocabulary.size} entries, "
                f"but the model only {self.config.vocab_size}."
            )
        return bundle

    @property
    def has_tokenizer(self) -> bool:
        return any(
            (self.folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
        )


def open_model(name: str | Path, collective: Collective | None = None, family: str | None = None) -> SavedModel:
    """Of a run, the best checkpoint if it scores them, and else the newest."""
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
        if best in (None, checkpoint.manifest.progress.step):
            return _of_checkpoint(str(name), checkpoint, family)
        path = CheckpointDir(path).path(best or 0)
    if (path / MANIFEST).is_file() and (path / "tokenizer.json").is_file():
        raise UserError(f"{path} is a prepared corpus, not a model.")
    if (path / MANIFEST).is_file():
        checkpoint, collective = Checkpoint(path), collective or Collective()
        collective.all_gather_result(lambda: checkpoint.verify(collective.rank, collective.size))
        return _of_checkpoint(str(name), checkpoint, family)
    imported = Imported(path)
    return SavedModel(str(name), imported.config, imported.specs, imported, path.parent if path.is_file() else path)


def _of_checkpoint(name: str, checkpoint: Checkpoint, family: str | None) -> SavedModel:
    """A stored file never decides what code is imported: `family` is the one that the user named, if any."""
    run = validate(Settings, checkpoint.manifest.config)
    stored = run.model.family
    if ":" in stored and family != stored:
        raise UserError(
            f"{name} is a model of the family {stored}. To run that code, name it yourself: "
            f"model.family={stored}, or --family {stored} on a command that takes no settings."
        )
    config = resolve_model(run.model.changed(init_from=None, word_vectors=None), run.data.seq_len)
    return SavedModel(
        name,
        config,
        build_model(config).store.specs,
        PrefixedReader(checkpoint, "weights"),
        checkpoint.folder.absolute().parent.parent,
        run,
    )
