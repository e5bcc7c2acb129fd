"""Distillation (Hinton et al., 2015): the student also learns a frozen teacher's distribution at each target.

The teacher runs first, as far as its output layer. The student's head then makes both models' logits, chunk by chunk.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from maskwork.config import Config, ModelConfig
from maskwork.config.teacher import OpenedTeacher, TeacherSettings
from maskwork.errors import UserError
from maskwork.model_parallel.vocab_parallel import TeacherOutput
from maskwork.models import ForwardContext, build_model, get_model_spec
from maskwork.models.forward_context import TEACHER
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.losses import DISTILLATION, TARGET, LossTerm
from maskwork.models.model import Network, Output
from maskwork.objectives.estimates import expected_choices
from maskwork.objectives.registry import OBJECTIVES, parts_of, run_objectives
from maskwork.steps.step import Engine, Step


class Distillation(Step):
    """The step of a run with a `teacher`. Validation leaves the teacher out, and so compares with any other run's."""

    teacher: TeacherSettings

    @classmethod
    def check(cls, phases: Sequence[Config]) -> None:
        first = phases[0]
        if first.task:
            raise UserError("Only `train` distils, on an objective that predicts tokens. Leave `teacher` out.")
        if isinstance(first.teacher, OpenedTeacher):
            _check_heads(first.model, first.teacher)
            for phase in phases:
                _check_reads_the_rows(phase, first.teacher)

    def begin_phase(self, config: Config) -> None:
        assert config.teacher
        self.teacher = config.teacher
        vars(self).pop("terms", None)  # A phase may change their weights.
        super().begin_phase(config)
        if isinstance(head := self.model.head, LanguageHead) and head.teacher:
            head.teacher.temperature = self.teacher.temperature

    def declare_networks(self) -> dict[str, Network]:
        """A command that only looks at a run's settings has not opened its teacher, and finds none here."""
        if not isinstance(self.teacher, OpenedTeacher):
            return super().declare_networks()
        shape, params, head = self.teacher.shape, self.model.params, self.model.head
        teacher = self.network(TEACHER, _beside(self.model.config, shape), trained=False)
        params.freeze(params.used_by(teacher.model), saved=False)
        assert isinstance(head, LanguageHead) and isinstance(teacher.model.head, LanguageHead)
        head.teacher = TeacherOutput(teacher.model.head.output, shape.vocab_size)
        return super().declare_networks() | {TEACHER: teacher}

    def declare_terms(self) -> list[LossTerm]:
        share = self.teacher.weight
        shared = [replace(TARGET, weight=1 - share, held_out_weight=1), replace(DISTILLATION, weight=share)]
        return [*super().declare_terms(), *(shared if share else ())]

    def run(self, engine: Engine, micro_batches: Sequence[ForwardContext], learn: bool) -> list[Output]:
        if learn and self.teacher.weight:
            states = self.read_ahead(engine, micro_batches, self._output_layers_input, TEACHER)
            pairs = zip(micro_batches, states, strict=False)  # Only the last stage has any.
            micro_batches = [replace(ctx, given={TEACHER: x}) for ctx, x in pairs] or micro_batches
        return super().run(engine, micro_batches, learn)

    def reads_ahead(self) -> list[str]:
        return [TEACHER] if self.teacher.weight else []

    def waiting(self, work: Workload) -> float:
        return work.targets * self.teacher.shape.width if isinstance(self.teacher, OpenedTeacher) else 0

    def _output_layers_input(self, head: Head, states: States, ctx: ForwardContext) -> Tensor:
        assert isinstance(head, LanguageHead)
        x, _ = head.read_share(states, ctx)
        return head.transform(x.flatten(0, 1), ctx)


def _beside(student: ModelConfig, teacher: ModelConfig) -> ModelConfig:
    """The teacher with the student's rows of tokens, so that both are sharded at the same ids.

    It has no head for pairs of texts, and no memory: it reads each row by itself.
    """
    alone = teacher.changed(memory=0) if teacher.memory_length else teacher
    return alone.for_objectives(needs_pair_head=False, fine_tunes=True).changed(vocab_size=student.vocab_size)


def _check_heads(student: ModelConfig, teacher: OpenedTeacher) -> None:
    for who, config in (("This run's model", student), (f"The teacher {teacher.model}", teacher.shape)):
        head = None if config.rows.predicts_words else build_model(config).head
        if not (isinstance(head, LanguageHead) and type(head).loss is LanguageHead.loss):
            raise UserError(
                f"{who} (family {config.family}, head {config.head}) has no softmax over its tokenizer's tokens, which "
                "distillation compares. Choose a pretrained language model, or leave `teacher` out."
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
