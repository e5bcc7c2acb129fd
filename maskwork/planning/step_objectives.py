"""Whether a run's objectives suit its step, and its teacher."""

from collections.abc import Iterable, Sequence

from maskwork.config import Config
from maskwork.config.methods.networks import OpenedTeacher
from maskwork.errors import UserError
from maskwork.models import get_model_spec
from maskwork.objectives.estimates import expected_choices
from maskwork.objectives.registry import OBJECTIVES, parts_of, run_objectives
from maskwork.steps.implied import STEP_BY_OBJECTIVE
from maskwork.steps.registry import check_step


def check_step_and_objectives(phases: Sequence[Config]) -> None:
    _check_one_step(phases)
    check_step(phases)
    for phase in phases:
        if isinstance(phase.teacher, OpenedTeacher):
            _check_reads_the_rows(phase, phase.teacher)


def _check_one_step(phases: Sequence[Config]) -> None:
    """A run has one step. So an objective that brings its own must be the only one, in all phases and sources."""
    first = phases[0].objective.name
    for phase in phases:
        of_sources = (source.objective for source in (*phase.data.train, *phase.data.valid.values()))
        for part in parts_of([phase.objective, *filter(None, of_sources)]):
            if part.name != first and (own := {str(part.name), str(first)} & STEP_BY_OBJECTIVE.keys()):
                raise UserError(
                    f"The objective {min(own)} has a loss of its own, and so must be the run's `objective`, and the "
                    "only one in all its phases, sources and mixtures. To follow one objective with another, start a "
                    "second run with model.init_from."
                )


def _check_reads_the_rows(phase: Config, teacher: OpenedTeacher) -> None:
    """The teacher is given the student's rows, and must predict the same token at each of their targets."""
    name, shape, length = teacher.model, teacher.shape, phase.data.seq_len
    if length > (shape.max_positions or length):
        raise UserError(f"The teacher {name} has {shape.max_positions} positions. Lower data.seq_len from {length}.")
    if get_model_spec(shape.family).encoder_decoder != get_model_spec(phase.model.family).encoder_decoder:
        raise UserError(f"Of the teacher {name} and this run's model, one has an encoder and a decoder. Both must.")
    if any(source.input for source in phase.data.train) and type(shape.rows) is not type(phase.model.rows):
        raise UserError(f"The teacher {name} lays a supervised source out otherwise. Choose one of the run's kind.")
    try:
        expected_choices(phase.changed(model=shape))
    except UserError as error:
        raise UserError(f"The teacher {name} cannot read this run's rows. {error}") from None
    learned = _next_token(teacher.objectives).values() if teacher.objectives else [shape.is_causal]
    for objective, is_next in _next_token(str(part.name) for part in parts_of(run_objectives(phase))).items():
        if learned and is_next not in learned:
            places = ("the token that is hidden at a place", "the token after a place")
            raise UserError(
                f"The objective {objective} predicts {places[is_next]}, but the teacher {name} predicts "
                f"{places[not is_next]}. Choose a teacher that was trained on an objective of this kind."
            )


def _next_token(objectives: Iterable[str]) -> dict[str, bool]:
    """For the built-in ones among these objectives, whether a prediction is read before its token."""
    known = (name for name in objectives if name in OBJECTIVES)
    return {name: OBJECTIVES[name].makes == "causal" or name == "masked_next_token" for name in known}
