"""The keys of a family that can have experts."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from maskwork.config.model import ModelConfig, OnStart
from maskwork.errors import UserError
from maskwork.models.settings import Resolve, RunFacts

_SHAPE = ("experts", "expert_inner", "expert_layers")


def _checked(experts: int, model: "ExpertsConfig", run: RunFacts) -> int:
    if (last := max(model.dense_layers, default=0)) >= model.layers:
        raise UserError(f"model: dense_layers names layer {last}, but the layers are 0 to {model.layers - 1}.")
    if experts and not model.expert_layers:
        raise UserError("model: dense_layers names every layer, which leaves none for experts.")
    if 0 < experts < model.experts_per_token:
        raise UserError(
            f"model: A token cannot go to {model.experts_per_token} of {experts} experts. "
            "Lower model.experts_per_token, or raise model.experts."
        )
    if run.earlier and isinstance(parent := run.earlier[-1], ExpertsConfig):
        _check_descent(model, parent)
    return experts


def _check_descent(model: "ExpertsConfig", parent: "ExpertsConfig") -> None:
    """A run may give experts to a dense model. It cannot reshape those that a model has."""
    if parent.experts and any(getattr(model, key) != getattr(parent, key) for key in _SHAPE):
        raise UserError(
            f"The model that this run continues has {parent.experts} experts of size {parent.expert_inner} in "
            f"{len(parent.expert_layers)} layers, and that cannot change. Leave out model.experts, model.expert_ffn "
            "and model.dense_layers."
        )
    if model.experts and not parent.experts and model.expert_inner != model.ffn:
        raise UserError(
            f"Each expert starts as a copy of the dense model's feed-forward network, whose size is {model.ffn}. "
            "Leave out model.expert_ffn."
        )


class ExpertsConfig(ModelConfig):
    """The base of such a family's settings class."""

    experts: Annotated[NonNegativeInt, Field(le=1024), Resolve(_checked), OnStart.DEFAULT] = 0
    """Make each feed-forward network a [mixture](experts.md) of so many. With a dense `init_from`, each starts as a
    copy of its network."""
    experts_per_token: Annotated[PositiveInt, OnStart.DEFAULT] = 2
    """How many of them each token goes to."""
    expert_ffn: Annotated[PositiveInt | None, Field(le=2**20), OnStart.DEFAULT] = None
    """The inner size of one expert; by default `ffn`."""
    dense_layers: Annotated[tuple[NonNegativeInt, ...], OnStart.DEFAULT] = ()
    """The layers without experts, counted from 0."""
    rescale_routing: Annotated[bool, OnStart.DEFAULT] = True
    """Rescale the weights of a token's experts to sum to 1. With one expert a token, set it to false, or only the
    balance loss trains the router."""
    balance_loss: Annotated[NonNegativeFloat, OnStart.DEFAULT] = 0.01
    """The weight of the loss that evens out the experts' loads."""
    router_z_loss: Annotated[NonNegativeFloat, OnStart.DEFAULT] = 0.0
    """The weight of the mean squared log-sum-exp of the routers' logits. OLMoE has 0.001."""

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(index for index in range(self.layers) if self.experts and index not in self.dense_layers)

    @property
    def expert_inner(self) -> int:
        """The inner size of one expert."""
        return self.expert_ffn or self.ffn
