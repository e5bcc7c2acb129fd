"""The rows that one step of a run trained on, made again by the data loader that made them."""

import math
from contextlib import closing
from typing import NamedTuple

from maskwork.batch import Example
from maskwork.collation import StackedRows
from maskwork.data_pipeline.loader.mixture import MixtureComponent, starting_cursors
from maskwork.data_pipeline.loader.origins import OriginFinder
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.data_pipeline.loader.skipping import batch_of
from maskwork.data_pipeline.readers import Origin
from maskwork.errors import UserError
from maskwork.monitoring.batch_log import BatchLine, last_line, latest_opening, line_up_to
from maskwork.planning.recipe import Recipe
from maskwork.runs.layout import BATCHES
from maskwork.runs.run import Run
from maskwork.training.host_batches import checksum_of
from maskwork.training.past.sources import PastSources
from maskwork.training.past.waypoint import Waypoint


class PastRow(NamedTuple):
    row: int
    """Its place in the global batch, from 0."""
    component: MixtureComponent
    example: Example
    origins: list[Origin | None]


class PastStep(NamedTuple):
    batch: int
    size: int
    """How many rows it had."""
    highest: dict[int, float]
    """By row, the highest losses, where the run has kept them."""
    rows: list[PastRow]


def rows_of_step(sources: PastSources, recipe: Recipe, step: int, count: int | None = None) -> PastStep:
    """All of them in order; or `count` of them, from the highest loss down as far as that is known."""
    line = _line_of(sources.run, step)
    if line:
        waypoint = _recorded_waypoint(sources, recipe, line)
    else:
        from maskwork.training.past.replay import replayed_waypoint  # It imports the engine.

        waypoint = replayed_waypoint(sources, recipe, step)
    with closing(mixture := waypoint.mixture):
        number, everyone = line.batch if line else batch_of(step, waypoint.skip), range(len(waypoint.cursors))
        waypoint = waypoint.moved_to(number - 1)
        batch = waypoint.next_batch(everyone)
        if line and checksum_of(StackedRows.of(batch.examples)) != line.checksum:
            raise UserError(
                f"The rows of step {step:,} no longer come out as {sources.run.name} saw them. Its settings have been "
                "edited, or its objective's code has changed. Restore them, or use the release that trained that step."
            )
        highest = {row: math.inf if loss is None else loss for row, loss in (line.highest if line else ())}
        shown = list(dict.fromkeys([*highest, *everyone]))[:count] if count else everyone
        finder = OriginFinder(mixture, sources.tokenizer.vocabulary, sources.records)
        rows = [
            PastRow(
                row,
                mixture.components[batch.components[row]],
                batch.examples[row],
                finder.origins(row, waypoint.after, waypoint.cursors[row]),
            )
            for row in shown
        ]
    return PastStep(number, len(everyone), highest, rows)


def _line_of(run: Run, step: int) -> BatchLine | None:
    """None for a step that the run has made and not recorded."""
    line = line_up_to(run, step)
    if line and line.step == step:
        return line
    newest = last_line(run)
    last = newest.step if newest else max((each["step"] for each in run.history()), default=0)
    if step > last:
        raise UserError(f"{run.name} has not trained step {step:,}: its last is step {last:,}.")
    return None


def _recorded_waypoint(sources: PastSources, recipe: Recipe, line: BatchLine) -> Waypoint:
    run, config = sources.run, recipe.at(line.step)
    start, opened = line_up_to(run, line.waypoint_at), line_up_to(run, line.opening_at)
    is_whole = start and opened and (start.step, opened.step) == (line.waypoint_at, line.opening_at)
    if not (is_whole and start and opened and opened.opening and start.after is not None and start.cursors is not None):
        raise UserError(
            f"{run.name}/{BATCHES} is damaged before step {line.step:,}. Move it away, and the data is read again."
        )
    opening, latest = opened.opening, latest_opening(run)
    # The settings have a source's path as the latest job named it.
    folders = [each.folder for each in (latest, opening) if each]
    fingerprints = [source.fingerprint for source in opening.sources]
    mixture = sources.mixture(config, fingerprints, opening.held_out_by_position, folders)
    for source, state in zip(mixture.sources, opening.sources, strict=True):
        source.resume_from(DataPosition.from_stored(source.name, state.position))
    cursors = start.cursors.reshape(starting_cursors(0, len(fingerprints)).shape[1], -1).T
    return Waypoint(mixture, start.after, cursors, config.train.skip_batches)
