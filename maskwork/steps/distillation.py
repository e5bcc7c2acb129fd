"""Distillation (Hinton et al., 2015): the student also learns a frozen teacher's distribution at each target.

The teacher runs first, as far as its output layer. The student's head then makes both models' logits, chunk by chunk.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from maskwork.config import Config, ModelConfig
from maskwork.config.methods.networks import OpenedTeacher, TeacherSettings
from maskwork.errors import UserError
from maskwork.model_parallel.vocab_parallel import TeacherOutput
from maskwork.models import ForwardContext, build_model
from maskwork.models.forward_context import TEACHER
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.losses import DISTILLATION, TARGET, LossTerm
from maskwork.models.model import Network, Output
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
