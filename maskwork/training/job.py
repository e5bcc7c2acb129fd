"""What the loop is given to train. Pretraining is one kind of job, and each fine-tuning task another."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from maskwork.batch import Example
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Config, Settings
from maskwork.config.phases import all_sources, phases_after, with_phases
from maskwork.data_pipeline.loader.build import DataLoaders, SourceCatalog, origin_of
from maskwork.data_pipeline.loader.held_out import HeldOutSets
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import CorpusSource, LanePosition
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.tokenizer.additions import lacking_tokens, with_special_tokens
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.inference.pairs import MinimalPair, read_pairs
from maskwork.inference.runner import Runner
from maskwork.models import get_model_spec
from maskwork.objectives.custom import CustomObjective
from maskwork.planning.amendment import StoredRun
from maskwork.planning.resolve import run_with_weights, with_vocabulary
from maskwork.training.scoring import pair_rows

logger = logging.getLogger(__name__)

Score = Callable[[Runner], dict[str, float]]
"""Computes a task's scores. All ranks call it together."""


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
    pairs: Sequence[MinimalPair] = ()
    """Those of `data.pairs` that each validation scores."""
    copies: str = ""
    """`HeldOutSets.copies`."""
    command: Mapping[str, str] = field(default_factory=dict)
    """What `resuming.record_of` keeps of the command."""

    def continuing(self, stored: StoredRun) -> "Job":
        """This job as the future of a stored run, or a refusal. Its settings then hold the run's past too."""
        fingerprints = {
            origin_of(listed): source.fingerprint
            for phase, mixture in zip(phases_after(self.config, stored.step), self.loaders.phases, strict=True)
            for listed, source in zip(phase.config.data.train, mixture.sources, strict=True)
        }
        config = stored.continued(self.config, fingerprints)
        stored.check_unchanged(config, fingerprints)
        return replace(self, config=config)

    def digests(self) -> dict[str, str]:
        """What a checkpoint records of this job, so that another cannot pass for it."""
        run = run_with_weights(self.config.out, self.config.train.branch_from)
        from_elsewhere = self.start and not self.start.is_of_run(run)
        digests = {
            "tokenizer": self.bundle.digest if self.bundle else None,
            "start": self.start.digest() if self.start and from_elsewhere else None,
            "held_out": self.held_out,
            "copies": self.copies,
            **self.command,
        }
        return {kind: digest for kind, digest in digests.items() if digest}


def pretraining_job(
    settings: Settings,
    start: SavedModel | None,
    collective: Collective,
    resumed: TokenizerBundle | None,
    stored: StoredRun | None = None,
) -> Job:
    """The job of `maskwork train`, which goes on with the `stored` run if there is one.

    One rank prepares raw text while the others wait. Of the phases that have ended, only validation needs any text.
    """
    if settings.task or settings.attack or settings.harden:
        raise UserError("The keys task, attack and harden are not for `train`, which pretrains.")
    if settings.model.head != "lm":
        raise UserError(f"model.head is {settings.model.head}, but `train` pretrains. Use `maskwork finetune`.")
    pairs = collective.run_on_rank0(lambda: _pairs(settings))
    step, rows = stored.step if stored else 0, get_model_spec(settings.model.family).rows
    inherited = start.bundle if start and (start.has_tokenizer or not rows.predicts_words) and not resumed else None

    def complete(bundle: TokenizerBundle) -> TokenizerBundle:
        return bundle if resumed else with_special_tokens(bundle, settings, rows)

    def prepare(
        phases: Settings, known: TokenizerBundle | None, trains: bool = True
    ) -> tuple[TokenizerBundle, dict[str, str]]:
        bundle, locations = prepare_sources(phases, settings.out / "data", known, rows.predicts_words, complete, trains)
        return bundle, dict(zip((source.path for source in all_sources(phases)), locations, strict=True))

    to_come = with_phases(phases_after(settings, step))
    bundle, locations = collective.run_on_rank0(lambda: prepare(to_come, resumed or inherited))
    config = with_vocabulary(settings, bundle)
    catalog = SourceCatalog(bundle, locations, by_position=bool(stored and stored.held_out_by_position))
    if start and not rows.predicts_words:
        _check_vocabulary(config, bundle, start)
    phases = [phase.config for phase in phases_after(config, step)]
    catalog.open(config, all_sources(to_come), collective, split=all_sources(to_come))
    mixtures = collective.run_on_all(lambda: [_mixture(catalog, phase, stored) for phase in phases])
    if pairs:  # What a later phase could not score is refused now.
        starts = [phase.start for phase in phases_after(config, step)]
        collective.run_on_all(lambda: [pair_rows(pairs, config, after + 1, bundle) for after in starts])
    job = Job(config, bundle, DataLoaders(mixtures), start, pairs=pairs)
    if stored:
        job = collective.run_on_all(lambda: job.continuing(stored))

    # Validation has the first phase's settings, and by default its sources.
    first = job.config.changed(phases=())
    sets = (tuple(first.data.valid.values()) or first.data.train) if first.train.valid_every else ()
    if missing := tuple(source for source in sets if source.path not in catalog.locations):
        only_those = first.changed(data={"train": missing})
        catalog.locations |= collective.run_on_rank0(
            lambda: _for_validation(lambda: prepare(only_those, bundle, trains=False), first)
        )

    job = _with_validation(job, catalog, collective, stored) if sets else job
    _log_contexts(phases, mixtures)
    return replace(job, locations=list(catalog.locations.values()))


def _with_validation(job: Job, catalog: SourceCatalog, collective: Collective, stored: StoredRun | None) -> Job:
    first = job.config.changed(phases=())
    if stored and not first.data.valid:
        collective.run_on_all(
            lambda: stored.check_unchanged(
                first, {origin_of(each): catalog.fingerprint(first, each) for each in first.data.train}
            )
        )
    trained = [source for source in all_sources(job.config) if source.path in catalog.locations]
    sets = HeldOutSets(catalog, first, trained, collective, stored.digests.get("copies", "") if stored else "")

    def rows_of(phase: Config) -> tuple[object, ...]:
        return phase.data.seq_len, phase.objective, () if phase.data.valid else phase.data.train

    def loaders() -> DataLoaders:
        phases = phases_after(job.config, stored.step if stored else 0)
        by_phase = {phase.start: sets.of(phase.config) for phase in phases if rows_of(phase.config) != rows_of(first)}
        return replace(job.loaders, valid=sets.of(first), valid_by_phase=by_phase)

    return replace(job, loaders=collective.run_on_all(loaders), copies=sets.copies)


def _log_contexts(phases: Sequence[Config], mixtures: Sequence[Mixture]) -> None:
    """Long rows train long context only if the documents are long too."""
    lines = []
    for phase, mixture in zip(phases, mixtures, strict=True):
        length, shared = phase.data.seq_len, zip(mixture.sources, mixture.shares, strict=True)
        contexts = [
            (each.split.mean_context(length), share) for each, share in shared if isinstance(each, CorpusSource)
        ]
        if contexts and not phase.model.rows.predicts_words:
            mean = sum(context * share for context, share in contexts) / sum(share for _, share in contexts)
            lines.append(f"In rows of {length:,}, the mean context within a document is {mean:,.0f} tokens.")
    for line in dict.fromkeys(lines):
        logger.info(line)


def _check_vocabulary(config: Config, bundle: TokenizerBundle, start: SavedModel) -> None:
    """The embedding of the model that a run starts from grows by the tokens that the run adds, and no further."""
    if config.model.vocab_size > (most := max(start.config.vocab_size, bundle.vocabulary.size)):
        raise UserError(
            f"model.vocab_size is {config.model.vocab_size}, but {start.name} has {most} in this run. The model that "
            "a run starts from decides its shape: leave out model.vocab_size."
        )


def _mixture(catalog: SourceCatalog, phase: Config, stored: StoredRun | None) -> Mixture:
    """A phase's data. An amendment or a branch may name an objective for which the run has no tokens."""
    try:
        return catalog.mixture(phase)
    except UserError:
        if stored and (lacking := lacking_tokens(catalog.bundle, phase, phase.model.rows)):
            raise UserError(
                f"The new objective needs {', '.join(lacking)}, which the tokenizer of {stored.folder} lacks. An "
                "amendment or a branch cannot add tokens, as it keeps the embedding and its optimizer's state. A new "
                f"run does: choose another `out`, with model.init_from={stored.folder}."
            ) from None
        raise


def _pairs(settings: Settings) -> list[MinimalPair]:
    try:
        return read_pairs(settings.data.pairs, settings.train.valid_pairs) if settings.data.pairs else []
    except UserError as error:
        raise UserError(f"data.pairs: {error}") from error


def _for_validation(prepare: Callable[[], tuple[TokenizerBundle, dict[str, str]]], config: Config) -> dict[str, str]:
    try:
        return prepare()[1]
    except UserError as error:
        if config.data.valid:
            raise UserError(f"data.valid: {error}") from error
        raise UserError(
            f"{error} Validation reads what is held out of the first phase's sources: restore them, or set data.valid."
        ) from error


def try_own_objectives(mixtures: Sequence[Mixture]) -> None:
    """Before a run starts, refuse a user's objective from which the model could learn nothing."""

    def examples(source: CorpusSource, objective: int) -> Iterator[Example]:
        rng, cursor = np.random.default_rng(0), 0
        while True:
            example, cursor = source.read(LanePosition(0, cursor, 0, rng.random()), objective, rng)
            yield example

    for source in (source for mixture in mixtures for source in mixture.sources):
        if isinstance(source, CorpusSource):
            for index, choice in enumerate(source.choices):
                if isinstance(choice.objective, CustomObjective):
                    choice.objective.check_teaches(examples(source, index))
