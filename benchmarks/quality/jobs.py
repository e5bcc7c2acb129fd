"""The study's jobs, and the order in which they run."""

import logging
import statistics
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from benchmarks.quality import downstream, peer, pretraining, recipes
from benchmarks.quality.pretraining import Run
from benchmarks.quality.study import Study


@dataclass(frozen=True)
class Race:
    """The scored runs of one kind of model."""

    search: dict[float, float]
    trainer: list[Run]
    """The search's best, and then the one that is timed."""
    same: Run
    """The Trainer's recipe in maskwork."""
    speedruns: list[Run]
    changes: dict[str, Run]


@dataclass(frozen=True)
class Uses:
    zero_shot: dict[str, dict[str, Any]]
    sentiment: dict[tuple[str, str], dict[str, Any]]
    translation: dict[str, list[float]]


class Jobs:
    def __init__(self, study: Study, pool: Executor) -> None:
        self.study, self.pool = study, pool

    def start(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self.pool.submit(_quietly, work, self.study, *arguments)

    def races(self) -> dict[str, Race]:
        searches = {kind: self.start(peer.search, kind) for kind in recipes.SPEEDRUNS}
        finishes = {kind: self._race(kind, search.result()) for kind, search in searches.items()}
        return {kind: finish() for kind, finish in finishes.items()}

    def uses(self, races: dict[str, Race]) -> Uses:
        translation, scale = self.start(downstream.translation), self.study.sizes.scale
        others = {name: self.start(pretraining.run, name, recipes.other(name, scale)) for name in recipes.OTHERS}
        ours = {kind: race.speedruns[0]["models"][-1] for kind, race in races.items()}
        ours |= {name: job.result()["models"][-1] for name, job in others.items()}
        theirs = {f"{kind}-trainer": race.trainer[-1]["models"][-1] for kind, race in races.items()}
        zero_shot = {name: self.start(downstream.zero_shot, model) for name, model in (ours | theirs).items()}
        tuned = {name: self.study.folder / model for name, model in ours.items()} | {"published": recipes.PUBLISHED}
        sentiment = {
            (name, start): self.start(downstream.sentiment, name, model, start)
            for name, model in tuned.items()
            for start in downstream.STARTS
        }
        return Uses(_results(zero_shot), _results(sentiment), translation.result())

    def _race(self, kind: str, search: dict[float, float]) -> Callable[[], Race]:
        """A machine's speed drifts, so the Trainer's best runs again, beside the runs that are compared with it."""
        sizes, rate = self.study.sizes, min(search, key=search.__getitem__)
        speedrun, same = recipes.speedrun(kind, sizes.scale), recipes.trainers(kind, sizes.scale, rate)
        timed = self.start(_theirs, kind, rate, 1)
        seeds = [self.start(_ours, f"{kind}-{seed}", speedrun, sizes.points, seed) for seed in range(sizes.seeds)]
        ours = self.start(_ours, f"{kind}-same", same, sizes.points)
        changes = {
            title: self.start(_ours, f"{kind}-change-{number}", recipe)
            for number, (title, recipe) in enumerate(recipes.changes(kind, sizes.scale, rate).items())
        }
        trainer = [self.start(_theirs, kind, rate, 0), timed]
        return lambda: Race(
            search, [job.result() for job in trainer], ours.result(), [job.result() for job in seeds], _results(changes)
        )


def mean_of(runs: list[Run]) -> Run:
    """Of several seeds, point by point."""
    points = {key: zip(*(run[key] for run in runs), strict=True) for key in ("seconds", "tokens", "losses")}
    return {key: [statistics.fmean(point) for point in each] for key, each in points.items()}


def _theirs(study: Study, *arguments: Any) -> Run:
    return pretraining.scored(study, peer.run(study, *arguments))


def _ours(study: Study, *arguments: Any) -> Run:
    return pretraining.scored(study, pretraining.run(study, *arguments))


def _quietly(work: Callable[..., Any], *arguments: Any) -> Any:
    logging.getLogger("maskwork").setLevel(logging.ERROR)
    return work(*arguments)


def _results(jobs: dict[Any, Future[Any]]) -> dict[Any, Any]:
    return {key: job.result() for key, job in jobs.items()}
