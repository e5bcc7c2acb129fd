"""What the loop is given to train on: the tokenizer, the data and the initial model."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwork.batch import Example
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Config, Settings
from maskwork.config.methods.networks import OpenedTeacher
from maskwork.config.phases import Phase, sources_of
from maskwork.data_pipeline.corpus import PreparedFolders
from maskwork.data_pipeline.loader.build import DataLoaders, SourceCatalog, location_key
from maskwork.data_pipeline.loader.held_out import HeldOutSets
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import CorpusSource, LanePosition
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.tokenizer.additions import lacking_tokens, size_without_additions, with_special_tokens
from maskwork.data_pipeline.tokenizer.adopting import TokenSources, adopted, token_sources, within
from maskwork.data_pipeline.tokenizer.loading import same_ids
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import AnotherRun, UserError
from maskwork.inference.pairs import MinimalPair, read_pairs
from maskwork.inference.runner import Runner
from maskwork.objectives.custom import CustomObjective
from maskwork.planning.amendment import check_content, with_places
from maskwork.planning.appends import paths_to_read, with_appends
from maskwork.planning.facts import Facts, StoredRun
from maskwork.planning.recipe import Recipe
from maskwork.planning.resolve import with_tokens_of_model, with_vocab_size, with_vocabulary
from maskwork.training.scoring import pair_rows

logger = logging.getLogger(__name__)

Score = Callable[[Runner], dict[str, float]]
"""Computes a task's scores. All ranks call it together."""


@dataclass(frozen=True)
class TrainingInputs:
    """Those of pretraining, or of a fine-tuning task. They hold no settings: those are the `RunPlan`'s."""

    tokenizer: ModelTokenizer | None
    loaders: DataLoaders
    initial_model: SavedModel | None = None
    score: Score | None = None
    best_score: str | None = None
    """The name of the score whose highest value marks the checkpoint to keep."""
    pairs: Sequence[MinimalPair] = ()
    """Those of `data.pairs` that each validation scores."""
    locations: Sequence[str] = ()
    """Where each source of a pretraining run is, once it is prepared."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """What checkpoints record of the data, such as a hash of the examples that `score` is computed on."""
    token_sources: TokenSources = field(default_factory=TokenSources)
    """How `tokenizer`'s ids follow from those of the initial model."""
    teacher: SavedModel | None = None


def prepare_inputs(
    recipe: Recipe,
    facts: Facts,
    initial_model: SavedModel | None,
    resumed: ModelTokenizer | None,
    cache: Path,
    collective: Collective,
    repeats: bool = False,
) -> tuple[Recipe, TrainingInputs]:
    """The inputs of pretraining, and the recipe with what only they can tell: its vocabulary, and where sources lie.

    Rank 0 prepares raw text into `cache` while the others wait. Only it has the `resumed` run's tokenizer. Of the
    phases that have ended, only validation needs any text. `repeats` is as for `with_appends`.
    """
    stored, on_all, on_rank0 = facts.stored, collective.run_on_all, collective.run_on_rank0
    pairs = on_rank0(lambda: _pairs(recipe.first))
    folders = PreparedFolders(recipe.first.data.storage)
    versions = on_rank0(lambda: folders.versions(paths_to_read(recipe)))
    recipe = with_appends(recipe, stored, versions, repeats)
    text = on_rank0(lambda: prepare_text(recipe, recipe.to_come, initial_model, resumed, cache, folders))
    tokenizer, completed = text.tokenizer, on_all(lambda: with_tokenizer(recipe, text, facts))

    catalog = SourceCatalog(tokenizer, text.locations, by_position=bool(stored and stored.held_out_by_position))
    phases, sources = completed.to_come, sources_of(completed.to_come)
    catalog.open(completed.first, sources, collective, split=sources)
    loaders = DataLoaders(on_all(lambda: [_mixture(catalog, phase.config, stored) for phase in phases]))
    if pairs:  # What a later phase could not score is refused now.
        on_all(lambda: [pair_rows(pairs, completed, max(phase.start, recipe.step) + 1, tokenizer) for phase in phases])
    final = on_all(lambda: with_places(completed, stored, fingerprints_of(completed, loaders)) if stored else completed)

    inputs = TrainingInputs(tokenizer, loaders, initial_model, pairs=pairs, token_sources=text.token_sources)
    if final.first.train.valid_every:
        inputs = _with_validation(inputs, final, stored, catalog, cache, collective)
    _log_contexts([phase.config for phase in phases], loaders.phases)
    _log_chats(loaders.phases)
    return final, replace(inputs, locations=list(catalog.locations.values()))


class PreparedText(NamedTuple):
    tokenizer: ModelTokenizer
    locations: dict[str, str]
    """By its path, where each source is, once raw text is prepared."""
    token_sources: TokenSources


def prepare_text(
    recipe: Recipe,
    phases: Sequence[Phase[Config]],
    initial_model: SavedModel | None,
    resumed: ModelTokenizer | None,
    cache: Path,
    folders: PreparedFolders | None = None,
) -> PreparedText:
    """Choose the run's tokenizer, and prepare the raw sources of these phases."""
    config, sources, known, trained_with = phases[0].config, sources_of(phases), resumed, None
    rows = config.model.rows
    if initial_model and not resumed and not rows.predicts_words:
        trained_with, known = _tokenizers_of(initial_model, config)
    elif initial_model and not resumed and initial_model.has_tokenizer:
        known = initial_model.tokenizer
    teacher = config.teacher if isinstance(config.teacher, OpenedTeacher) else None
    if teacher and not (known or config.data.tokenizer):
        trained_with = known = ModelTokenizer.load(teacher.folder)

    def complete(tokenizer: ModelTokenizer) -> ModelTokenizer:
        later = [phase.config for phase in recipe.phases[1:]]
        tokenizer = tokenizer if resumed else with_special_tokens(tokenizer, recipe.first, rows, later)
        if teacher:
            _check_teachers_tokenizer(teacher, tokenizer)
        return tokenizer

    later_sources = sources[len(config.data.train) :]
    tokenizer, locations = prepare_sources(
        config, cache, known, rows.predicts_words, complete, later=later_sources, folders=folders
    )
    by_path = dict(zip(map(location_key, sources), locations, strict=True))
    if trained_with is None or trained_with is known:
        return PreparedText(tokenizer, by_path, TokenSources())
    return PreparedText(tokenizer, by_path, token_sources(trained_with, tokenizer))


def _check_teachers_tokenizer(teacher: OpenedTeacher, tokenizer: ModelTokenizer) -> None:
    """Each id must mean the same to both. Only the teacher may have further special tokens."""
    known = ModelTokenizer.load(teacher.folder)
    if not same_ids(tokenizer.backend, known.backend):
        raise UserError(
            f"The teacher {teacher.model} has another tokenizer than this run, so their predictions do not compare. "
            f"Choose a teacher with the run's tokenizer, or give the run the teacher's: data.tokenizer={teacher.model}."
        )
    if unknown := range(known.vocabulary.size, tokenizer.vocabulary.size):
        tokens = ", ".join(str(tokenizer.backend.id_to_token(each)) for each in unknown[:5])
        raise UserError(
            f"The teacher {teacher.model} does not know the tokens {tokens}, which this run's objective or data have "
            "added to its tokenizer. Choose a teacher that was trained with them."
        )


def _tokenizers_of(model: SavedModel, config: Config) -> tuple[ModelTokenizer, ModelTokenizer]:
    """The one that the model was trained with, and the one that it continues with: by default that in its folder."""
    tokenizer = model.tokenizer_as_found
    trained_with = within(tokenizer, model.config.vocab_size)
    if name := config.data.tokenizer:
        given = ModelTokenizer.named(name)
        if given.vocabulary.size > tokenizer.vocabulary.size or not same_ids(given.backend, tokenizer.backend):
            tokenizer = adopted(tokenizer, given)
    padding, old, new = model.config.get("padding_id"), *(each.vocabulary.named for each in (trained_with, tokenizer))
    if padding is not None and padding == old.get("pad") != new.get("pad"):
        raise UserError(
            f"{model.name} counts positions from its padding token, which has the id {padding}. "
            f"Give data.tokenizer={name} a padding token with that id."
        )
    return trained_with, tokenizer


def with_tokenizer(recipe: Recipe, text: PreparedText, facts: Facts) -> Recipe:
    """The recipe of a run that reads this text."""
    tokenizer, initial = text.tokenizer, facts.initial_model
    if recipe.first.model.rows.predicts_words:
        return with_vocab_size(recipe, len(tokenizer.words))
    if initial and not (initial.resumed or recipe.step):
        return with_tokens_of_model(recipe, tokenizer.vocabulary.size, initial, text.token_sources.keeps_ids)
    return with_vocabulary(recipe, tokenizer.vocabulary.size, size_without_additions(tokenizer))


def fingerprints_of(recipe: Recipe, loaders: DataLoaders) -> dict[str, str]:
    """By origin, a hash of each source that is still to be read."""
    return {
        listed.origin: source.fingerprint
        for phase, mixture in zip(recipe.to_come, loaders.phases, strict=True)
        for listed, source in zip(phase.config.data.train, mixture.sources, strict=True)
    }


def _with_validation(
    inputs: TrainingInputs,
    recipe: Recipe,
    stored: StoredRun | None,
    catalog: SourceCatalog,
    cache: Path,
    collective: Collective,
) -> TrainingInputs:
    """Validation has the first phase's rows, and by default its sources."""
    first = recipe.first
    catalog.locations |= collective.run_on_rank0(lambda: _prepare_for_validation(first, catalog, cache))
    if stored and not first.data.valid:
        collective.run_on_all(
            lambda: check_content(
                stored, first, {each.origin: catalog.fingerprint(first, each) for each in first.data.train}
            )
        )
    trained = [source for source in sources_of(recipe.phases) if location_key(source) in catalog.locations]
    sets = HeldOutSets(catalog, first, trained, collective, stored.digests.get("copies", "") if stored else "")

    def rows_of(phase: Config) -> tuple[object, ...]:
        return phase.data.seq_len, phase.objective, () if phase.data.valid else phase.data.train

    def loaders() -> DataLoaders:
        others = (phase for phase in recipe.to_come if rows_of(phase.config) != rows_of(recipe.validated))
        by_phase = {phase.start: sets.of(phase.config) for phase in others}
        return replace(inputs.loaders, valid=sets.of(recipe.validated), valid_by_phase=by_phase)

    return replace(inputs, loaders=collective.run_on_all(loaders), digests={"copies": sets.copies})


def _prepare_for_validation(first: Config, catalog: SourceCatalog, cache: Path) -> dict[str, str]:
    """By its path, where each set is that training does not read."""
    sets = tuple(first.data.valid.values()) or first.data.train
    missing = tuple(source for source in sets if location_key(source) not in catalog.locations)
    if not missing:
        return {}
    only_those, words = first.changed(data={"train": missing, "tokenizer": None}), first.model.rows.predicts_words
    try:
        _, locations = prepare_sources(only_those, cache, catalog.tokenizer, words, trains=False)
    except UserError as error:
        if first.data.valid:
            raise UserError(f"data.valid: {error}") from error
        raise UserError(
            f"{error} Validation reads what is held out of the first phase's sources: restore them, or set data.valid."
        ) from error
    return dict(zip(map(location_key, missing), locations, strict=True))


def _log_chats(mixtures: Sequence[Mixture]) -> None:
    corpora = (source for mixture in mixtures for source in mixture.sources if isinstance(source, CorpusSource))
    for level, remark in dict.fromkeys(remark for source in corpora for remark in source.remarks_on_chats()):
        logger.log(level, remark)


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


def _mixture(catalog: SourceCatalog, phase: Config, stored: StoredRun | None) -> Mixture:
    """A phase's data. An amendment or a branch may name an objective for which the run has no tokens."""
    try:
        return catalog.mixture(phase)
    except UserError:
        if stored and (lacking := lacking_tokens(catalog.tokenizer, phase, phase.model.rows)):
            raise AnotherRun(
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
