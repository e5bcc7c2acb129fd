"""The settings of a run's second network: a teacher, or the generator of replaced tokens."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from maskwork.config.data import ObjectiveConfig
from maskwork.config.model import ModelConfig
from maskwork.config.section import Key, Section, validate
from maskwork.errors import UserError

GENERATOR = "generator"
"""The name of the network that fills the masks in."""
_TABLES = ("embedding.tokens", "embedding.positions")


class TeacherSettings(Section):
    model: Annotated[str, Key.READS | Key.FREE, Field(min_length=1)]
    """A run, an exported folder or a Hugging Face name, with the run's tokenizer. Every job reads it, and a resume
    checks that its weights are the same."""
    weight: Annotated[float, Field(ge=0, le=1), Key.PHASE] = 0.5
    """The share of the loss that is the divergence from the teacher. The rest is the loss on the labels."""
    temperature: Annotated[PositiveFloat, Key.PHASE] = 1.0
    """What both models' logits are divided by, in the divergence."""
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The blocks that the student starts from, counted from 0: those of the teacher, or of `model.init_from`."""
    family: Annotated[str | None, Key.JOB] = None
    """The teacher's family, if it is your own and not the student's, as module:name."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_section(cls, values: object) -> object:
        if isinstance(values, str):
            raise ValueError("Give its name as teacher.model.")
        return values


class OpenedTeacher(TeacherSettings):
    """The section once its model has been opened. A run stores only the settings."""

    shape: ModelConfig = Field(exclude=True)
    objectives: tuple[str, ...] = Field(exclude=True)
    """Those that it was last trained on, if it was trained here."""
    folder: Path = Field(exclude=True)
    """Where its tokenizer is."""


class GeneratorSettings(Section):
    """The keys of the objective `replaced_tokens` that are about its networks."""

    weight: PositiveFloat = 50
    """What the discriminator's loss is multiplied by."""
    sharing: Literal["electra", "deberta"] = "electra"
    """With `electra` both networks train one embedding. With `deberta`, as in DeBERTa-v3, only the generator trains the
    tables of tokens and positions, and the discriminator learns what to add to them."""
    generator_layers: PositiveInt | None = None
    """By default the model's; or half as many, if the generator has the model's width."""
    generator_width: PositiveInt | None = None
    """A multiple of the size of a head. By default the model's; for a BERT with `electra`, about a third."""

    @classmethod
    def of(cls, objective: ObjectiveConfig) -> Self | None:
        """None for any other objective."""
        own = {key: value for key, value in objective if key in cls.model_fields}
        return validate(cls, own, "objective") if objective.name == "replaced_tokens" else None

    def generator(self, model: ModelConfig) -> ModelConfig:
        """A dense masked language model, with the discriminator's size of head and of embedding."""
        can_narrow, size = model.has("embedding_size"), model.head_dim
        few_heads = min(model.heads, max(2, model.heads // 6 * 2))  # An even number, for tensor parallelism.
        width = self.generator_width or (few_heads * size if can_narrow and self.sharing == "electra" else model.width)
        if width != model.width and not can_narrow:
            raise UserError(
                f"A {model.family} is as wide as its embedding, which the generator shares. Leave "
                "objective.generator_width out, and lower objective.generator_layers."
            )
        if width % size:
            raise UserError(f"objective.generator_width={width} must be a multiple of {size}, the size of a head.")
        layers = self.generator_layers or (max(1, model.layers // 2) if width == model.width else model.layers)
        sizes = {"width": width, "heads": width // size, "ffn": model.ffn * width // model.width}
        smaller = model.with_layers([index % model.layers for index in range(layers)]).changed(head="lm", **sizes)
        dense = smaller.changed(experts=0) if smaller.get("experts") else smaller
        return dense.for_objectives(needs_pair_head=False, fine_tunes=True)

    def stored_name(self, name: str) -> str:
        """The name under which a run stores this parameter of the generator."""
        return name if self.sharing == "electra" and name.startswith("embedding.") else f"{GENERATOR}.{name}"

    @property
    def added_to(self) -> dict[str, str]:
        """The discriminator's tables that hold only a difference, each with the generator's that it is added to."""
        return {name: self.stored_name(name) for name in _TABLES} if self.sharing == "deberta" else {}
