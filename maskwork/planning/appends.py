"""Which version a run reads of a corpus that has been appended to. Each source's `appends` records it."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from maskwork.config import Config, SourceConfig
from maskwork.config.phases import Phase, distinct, sources_of, spliced
from maskwork.planning.facts import StoredRun
from maskwork.planning.recipe import Recipe

logger = logging.getLogger(__name__)

Versions = Mapping[str, Sequence[str]]
"""By path, a corpus's fingerprint as it was first prepared, and after each append."""


def paths_to_read(recipe: Recipe) -> list[str]:
    """Those of the phases to come, and of validation, that may be corpora."""
    first = recipe.first
    scored = (first.data.valid.values() or first.data.train) if first.train.valid_every else ()
    return [source.path for source in (*sources_of(recipe.to_come), *scored) if source.is_corpus(first.objective)]


def with_appends(recipe: Recipe, run: StoredRun | None, versions: Versions, repeats: bool = False) -> Recipe:
    """The recipe with the version of each corpus that has several: for a new run the latest, and else the run's own.

    `--amend` moves the phases to come on to the latest, but never the past or the sets of `data.valid`. A new run
    that `repeats` another, from that one's config.yaml, reads none of the appends that the file does not record.
    """
    if not (versions := {path: each for path, each in versions.items() if len(each) > 1}):
        return recipe
    is_amended = bool(run and run.amend and run.folder == recipe.first.out and not run.held_out_by_position)
    takes_up = is_amended and recipe.first.data.take_up_appends
    unread: dict[str, None] = {}

    def to_begin_with(source: SourceConfig) -> int:
        return 0 if repeats and not run else len(versions[source.path]) - 1

    def to_train_on(source: SourceConfig) -> int:
        latest, own = len(versions[source.path]) - 1, _read_so_far(source.path, versions[source.path], run)
        if own is None or source.appends not in (None, own):
            return to_begin_with(source) if source.appends is None else source.appends
        if own < latest and not takes_up:
            unread[source.changed(appends=None).origin] = None
        return latest if takes_up else own

    def to_validate_on(source: SourceConfig) -> SourceConfig:
        if source.path not in versions or source.appends is not None:
            return source
        own = _recorded(source.path, run.first.data.valid.values() if run else ())
        return source.changed(appends=to_begin_with(source) if own is None else own)

    def pinned(phase: Phase[Config], is_past: bool) -> Phase[Config]:
        data = phase.config.data
        train = tuple(
            each.changed(appends=(each.appends or 0) if is_past else to_train_on(each))
            if each.path in versions
            else each
            for each in data.train
        )
        valid = {name: to_validate_on(each) for name, each in data.valid.items()}
        return Phase(phase.start, phase.config.changed(data=data.model_copy(update={"train": train, "valid": valid})))

    future = [pinned(phase, is_past=False) for phase in recipe.commanded or recipe.phases]
    for origin in unread:
        remedy = "" if is_amended else " To take it up, add --amend."
        logger.info(f"Text has been appended to {origin}. The run goes on without it.{remedy}")
    if not recipe.commanded:
        return Recipe(future, recipe.step)
    past = [pinned(phase, is_past=True) for phase in recipe.phases]
    return Recipe(distinct(spliced(past, future, recipe.step)), recipe.step, future)


def _read_so_far(path: str, versions: Sequence[str], run: StoredRun | None) -> int | None:
    """The version that the run has come to, wherever the corpus lay then, or has planned. None if it is new to it."""
    if not run:
        return None
    begun = [appends for appends, fingerprint in enumerate(versions) if fingerprint in run.fingerprints.values()]
    return max(begun) if begun else _recorded(path, sources_of(run.phases))


def _recorded(path: str, sources: Iterable[SourceConfig]) -> int | None:
    """A run records nothing for a corpus that has had no append yet."""
    return min((source.appends or 0 for source in sources if source.path == path), default=None)
