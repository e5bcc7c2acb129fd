"""What the loop is given to train. Pretraining is one kind of job, and each fine-tuning task another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maskwork.batch import Example
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Config, Settings
from maskwork.data_pipeline.loader.build import DataLoaders, build_data_loaders
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import CorpusSource, LanePosition
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor
from maskwork.models import get_model_spec
from maskwork.objectives.custom import CustomObjective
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
    held_out: str | None = None
    """A hash of the examples that `score` is computed on."""

    def digests(self) -> dict[str, str]:
        """What a checkpoint records of this job, so that another cannot pass for it."""
        from_elsewhere = self.start and not self.start.is_of_run(self.config.out)
        digests = {
            "tokenizer": self.bundle.digest if self.bundle else None,
            "start": self.start.digest() if self.start and from_elsewhere else None,
            "held_out": self.held_out,
        }
        return {kind: digest for kind, digest in digests.items() if digest}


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


def try_own_objectives(mixture: Mixture) -> None:
    """Before a run starts, refuse a user's objective from which the model could learn nothing."""

    def examples(source: CorpusSource, objective: int) -> Iterator[Example]:
        rng, cursor = np.random.default_rng(0), 0
        while True:
            example, cursor = source.read(LanePosition(0, cursor, 0), objective, rng)
            yield example

    for source in mixture.sources:
        if isinstance(source, CorpusSource):
            for index, choice in enumerate(source.choices):
                if isinstance(choice.objective, CustomObjective):
                    choice.objective.check_teaches(examples(source, index))
