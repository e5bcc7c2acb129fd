"""A trained model, from a checkpoint or from another program's files. `runs/models.py` opens one by name."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from maskwork.checkpoint.format import Checkpoint
from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.sentence_files import sentence_model_of
from maskwork.checkpoint.source_files import SourceFiles
from maskwork.checkpoint.training_record import TrainingRecord
from maskwork.checkpoint.weights import Weights
from maskwork.config import ModelConfig, Settings
from maskwork.data_pipeline.tokenizer.loading import has_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.io.hub import locate
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import get_model_spec
from maskwork.objectives.contrastive import SentenceModel

logger = logging.getLogger(__name__)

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
    is_resumed: bool = False
    """Whether it is a run's own checkpoint, in the place of the model that the run began from."""
    training: TrainingRecord = field(default_factory=TrainingRecord)
    """The same for a run and for its export."""
    history: Callable[[], Iterable[dict[str, Any]]] = tuple
    """Reads the record of each step of its run."""
    source_archive: Path | None = None
    """Where its run keeps its `source_files`."""
    averaged_steps: tuple[int, ...] = ()
    """Of the checkpoints whose mean its weights are, if they are one."""

    @property
    def longest_row(self) -> int:
        """The most tokens that it is made for: its table of positions, or the longest rows that it was trained on."""
        if self.config.max_positions:
            return self.config.max_positions
        stated = self.hf_options.get("max_position_embeddings")
        began = self.run_config.model if self.run_config else None
        if began and began.init_from and not began.trained_length and self.has_tokenizer and self.tokenizer.conventions:
            stated = self.tokenizer.conventions.longest_row  # An earlier release kept it only with the tokenizer.
        return max(self.training.longest_row or 0, stated if isinstance(stated, int) else 0) or USUAL_ROW

    @property
    def row_length(self) -> int:
        """That of its last pretraining here, or else the most that it is made for."""
        return self.training.seq_len or self.longest_row

    def read(self, name: str, box: Box) -> Tensor:
        """As `weights.read`, for those who will compute with the values: one that is not finite is refused."""
        values = self.weights.read(name, box)
        if values.numel() and not all(map(math.isfinite, values.aminmax())):
            raise UserError(
                f"The weight {name} of {self.name} holds NaN or infinity, so no result would mean anything. "
                "Use an earlier checkpoint, or another copy of the model."
            )
        return values

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        tokenizer, rows = self.tokenizer_as_found, self.config.vocab_size
        if (size := tokenizer.vocabulary.size) > rows and not self.config.rows.predicts_words:
            raise UserError(
                f"The tokenizer of {self.name} has {size} entries, but the model only {rows}. To give it rows for the "
                f"others, train with model.init_from={self.name}."
            )
        return tokenizer

    @cached_property
    def tokenizer_as_found(self) -> ModelTokenizer:
        """It may have been given tokens for which the model has no rows yet."""
        spec = get_model_spec(self.config.family)
        if (
            not self.has_tokenizer
            and spec.adapter
            and (name := adapter_for(self.config).default_tokenizer(self.config))
        ):
            logger.info("%s has no tokenizer; using that of %s, as the published model does.", self.name, name)
            return ModelTokenizer.load(locate(name, weights=False))
        if self.run_config and not self.has_tokenizer:
            raise UserError(
                f"{self.name} has no tokenizer. Copy tokenizer.json into {self.folder} from the run that wrote it, "
                "with words.txt and conventions.json if the run has them."
            )
        tokenizer = ModelTokenizer.load(self.folder)
        if self.checkpoint:
            self.checkpoint.check_tokenizer(tokenizer, self.folder)
        if spec.encoder_decoder and not self.run_config:
            _check_encoder_decoder(self.name, tokenizer)
        return tokenizer

    @property
    def generation_config(self) -> dict[str, Any]:
        """The generation settings of the published model that this one is, or began as, in transformers' words."""
        settings = self.tokenizer.conventions.generation_config if self.tokenizer.conventions else {}
        if settings and self.run_config and self.stop_ids != self.tokenizer.stop_ids:
            return settings | {"eos_token_id": list(self.stop_ids)}
        return settings

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end its output. Training here teaches the tokenizer's, whichever it was published with."""
        stops, eos = self.tokenizer.stop_ids, self.tokenizer.vocabulary.named.get("eos")
        trained_here = self.training.longest_row is not None
        return (*stops, eos) if trained_here and eos is not None and eos not in stops else stops

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    def source_files(self) -> SourceFiles:
        """The other files of the published model that this one is, or descends from."""
        if self.run_config:
            return SourceFiles.of_archive(self.source_archive) if self.source_archive else SourceFiles()
        return SourceFiles.of_folder(self.folder, self.tokenizer_as_found.backend if self.has_tokenizer else None)

    @cached_property
    def sentence_model(self) -> SentenceModel | None:
        """If it is an embedder, how it makes a vector of a text."""
        return sentence_model_of(self)

    def digest(self) -> str:
        """A hash of the first row of a few matrices, to tell models apart. Runs store it, so it must not change."""
        names = sorted(name for name, spec in self.specs.items() if len(spec.shape) == 2)
        rows = (
            self.weights.read(name, Box(0, 1, 0, self.specs[name].shape[1])) for name in names[:: len(names) // 8 + 1]
        )
        return hashlib.sha256(b"".join(row.float().numpy().tobytes() for row in rows)).hexdigest()


def _check_encoder_decoder(name: str, tokenizer: ModelTokenizer) -> None:
    """Every objective and task ends an input with the end token, and starts the decoder from padding."""
    if not tokenizer.conventions:
        return
    pad, eos = (tokenizer.vocabulary.need(role, name) for role in ("pad", "eos"))
    for options in (tokenizer.conventions.token_ids, tokenizer.conventions.generation_config):
        if (start := options.get("decoder_start_token_id")) not in (None, pad):
            raise UserError(f"{name} has decoder_start_token_id={start}; only its padding token, {pad}, is supported.")
    if (template := tokenizer.conventions.template[0]) != f"$A:0 {{{eos}}}:0":
        raise UserError(
            f"The tokenizer of {name} has the template '{template}'; only a text and its end token will do."
        )
