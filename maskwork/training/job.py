"""What the loop is given to train. Pretraining is one kind of job, and each fine-tuning task another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Config, Settings
from maskwork.data_pipeline.loader.build import DataLoaders, build_data_loaders
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor
from maskwork.models import get_model_spec
from maskwork.training.resolve import with_vocabulary

Score = Callable[[Predictor, Collective], dict[str, float]]
"""Computes a task's scores, sharing the work over a group of ranks."""


@dataclass(frozen=True)
class Job:
    """The settings, tokenizer and data of one run, and the model that it starts from."""

    config: Config
    bundle: TokenizerBundle | None
    loaders: DataLoaders
    start: SavedModel | None = None
    score: Score | None = None
    best_score: str | None = None
    """The name of the score whose highest value marks the checkpoint to keep."""
    locations: Sequence[str] = ()
    """Where each source of a pretraining run is, once it is prepared."""


def pretraining_job(
    settings: Settings, start: SavedModel | None, collective: Collective, resumed: TokenizerBundle | None
) -> Job:
    """The job of `maskwork train`. One rank prepares raw text while the others wait."""
    if settings.task or settings.attack or settings.harden:
        raise UserError("The keys task, attack and harden are not for `train`, which pretrains.")
    if settings.model.head != "lm":
        raise UserError(f"model.head is {settings.model.head}, but `train` pretrains. Use `maskwork finetune`.")

    def prepare() -> tuple[TokenizerBundle, list[str]]:
        reads_words = get_model_spec(settings.model.family).reads_words
        inherits = start and (start.has_tokenizer or not reads_words)
        return prepare_sources(
            settings, settings.out / "data", resumed or (start.bundle if start and inherits else None), reads_words
        )

    bundle, locations = collective.run_on_rank0(prepare)
    config = with_vocabulary(settings, bundle)
    loaders = collective.run_on_all(lambda: build_data_loaders(config, bundle, locations))
    return Job(config, bundle, loaders, start, locations=locations)
