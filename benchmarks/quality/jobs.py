"""The study's jobs, and the order in which they run."""

import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from benchmarks.quality import downstream, pretraining, report
from benchmarks.quality.plan import BASELINES, PUBLISHED, RECIPES, Study


def _job(work: Callable[..., Any], study: Study, *arguments: Any) -> Any:
    logging.getLogger("maskwork").setLevel(logging.ERROR)
    started = time.process_time()
    result = work(study, *arguments)
    names = " ".join([work.__name__, *(argument for argument in arguments if isinstance(argument, str))])
    print(f"{names}: {time.process_time() - started:.0f} s of processor time", file=sys.stderr, flush=True)
    return result


def run(study: Study, pool: ProcessPoolExecutor) -> tuple[list[report.Table], dict[str, report.Run]]:
    """The longest jobs go first, and fine-tuning last, so that each timed run has a busy core beside it."""
    translation = pool.submit(_job, downstream.translation, study)
    pretrained = [pool.submit(_job, pretraining.baseline, study, family) for family in BASELINES]
    pretrained += [pool.submit(_job, pretraining.our_recipe, study, name) for name in RECIPES]
    runs, tuned = {}, {}
    for job in as_completed(pretrained):
        name, result = next(iter(job.result().items()))  # A baseline's second run is only there for its time and loss.
        runs |= job.result()
        for start in downstream.STARTS if name in RECIPES else ["pretrained"]:
            tuned[name, start] = pool.submit(
                _job, downstream.sentiment, study, name, study.folder / result["export"], start
            )
    for start in downstream.STARTS:
        tuned["published", start] = pool.submit(_job, downstream.sentiment, study, "published", PUBLISHED, start)
    reviews = pool.submit(_job, downstream.reviews_bits_per_byte, study, study.folder / runs["llama"]["export"])
    sentiment = {key: job.result() for key, job in tuned.items()}
    fine_tuning = report.fine_tuning(sentiment, translation.result())
    return [report.headline(runs), report.quality(runs), fine_tuning, report.domains(runs, reviews.result())], runs
