"""Replaced-token detection (Clark et al., 2020): its settings and the generator that they describe.

Its rows are masked as for `masked_lm`. `steps/replaced_tokens.py` fills the masks in.
"""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from maskwork.config import ModelConfig, ObjectiveConfig, validate
from maskwork.errors import UserError
from maskwork.objectives.cloze import MaskingSettings, Probability

REPLACED_TOKENS = "replaced_tokens"
GENERATOR = "generator"
"""The name of the network that fills the masks in."""
_TABLES = ("embedding.tokens", "embedding.positions")


class ReplacedSettings(MaskingSettings):
    """The settings of `replaced_tokens`."""

    random_share: Probability = 0.0
    """Share of the predicted tokens that the generator sees as a random token, and not the mask."""
    kept_share: Probability = 0.15
    """Share of the predicted tokens that the generator sees as they are."""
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
    def of(cls, objective: ObjectiveConfig) -> "ReplacedSettings | None":
        """None for any other objective."""
        return validate(cls, objective.model_extra or {}, "objective") if objective.name == REPLACED_TOKENS else None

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
