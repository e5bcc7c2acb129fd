"""Where the lanes stood before a step that batches.jsonl lacks, as in a run of an earlier release.

The data is read again as the trainer read it, from the last checkpoint before that step or else from the run's start.
"""

import logging
from contextlib import closing, suppress

from maskwork.config.phases import in_force
from maskwork.data_pipeline.loader.skipping import batch_of
from maskwork.errors import UserError
from maskwork.planning.recipe import Recipe
from maskwork.runs.run import Run
from maskwork.training.lane_state import LaneState
from maskwork.training.past.sources import PastSources
from maskwork.training.past.waypoint import Waypoint

logger = logging.getLogger(__name__)


def replayed_waypoint(sources: PastSources, recipe: Recipe, step: int) -> Waypoint:
    """One in the step's own phase."""
    run, skip = sources.run, recipe.first.train.skip_batches
    newest = run.newest_unverified()
    places = newest.manifest.places.items() if newest else ()
    fingerprints = {place.origin: key.rpartition("-")[0] for key, place in places}
    by_position = bool(newest and newest.manifest.progress.held_out_by_position)
    done, lanes = _last_saved_lanes(run, recipe, step) if run.folder or by_position else (0, None)
    if by_position and not lanes:
        raise UserError(
            f"{run.name} began under a release that read the text in another order, and has no checkpoint of a later "
            f"release from before step {step:,}. So that step's rows cannot be made again."
        )
    logger.info(f"{run.name} has no record of step {step:,}, so its data is read again from step {done + 1:,} on.")

    while True:
        phase = in_force(recipe.phases, done + 1)
        known = [fingerprints.get(source.origin) for source in phase.config.data.train]
        mixture = sources.mixture(phase.config, known, by_position)
        lanes = lanes or LaneState.at_start(phase.config, [source.fingerprint for source in mixture.sources], None)
        lanes = lanes.for_phase(phase.config, mixture, None, None)
        waypoint = Waypoint(mixture, batch_of(done, skip), lanes.cursors, skip)
        if phase is in_force(recipe.phases, step):
            return waypoint
        done = min(later.start for later in recipe.phases if later.start > phase.start)
        with closing(mixture):
            lanes.cursors = waypoint.moved_to(batch_of(done, skip)).cursors


def _last_saved_lanes(run: Run, recipe: Recipe, step: int) -> tuple[int, LaneState | None]:
    """The step and the lanes of the last checkpoint before this step that has today's order of the text."""
    for saved in reversed([each for each in run.steps() if 0 < each < step]):
        with suppress(UserError):  # It may be damaged, or have been removed since.
            checkpoint = run.unverified(saved)
            if not checkpoint.manifest.positions_in_blocks:
                return saved, LaneState.from_checkpoint(checkpoint, recipe.at(saved), None)
    return 0, None
