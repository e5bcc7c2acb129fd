"""What every layer of a model has in common."""

from typing import NamedTuple

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.token_meta import TokenMeta, input_tokens


class Update(NamedTuple):
    """A sublayer's result that is still to be added to the hidden states, as `dropout(values + bias)`."""

    field: str
    """The field of `States` that it belongs to."""
    values: Tensor
    bias: Tensor | None
    drop: ops.Dropout | None


class States(NamedTuple):
    """The hidden states that pass from layer to layer: matrices [rows * length, width]. The first layer gets ids."""

    hidden: Tensor
    """Of `batch.inputs`. A model with one stack of blocks has only these, even if it is causal."""
    decoder: Tensor | None = None
    """Of `batch.decoder`, in an encoder-decoder model."""
    earlier: tuple[Tensor, ...] = ()
    """The outputs of earlier layers, for a head that mixes them. They do not cross pipeline stages."""
    pending: Update | None = None
    """The last sublayer's update. It waits for the next norm, which adds it in the same pass."""
    next_input: Tensor | None = None
    """After a post-norm sublayer, the hidden states once more. Apart, their two gradients meet in the norm's kernel."""

    def settled(self) -> "States":
        """The plain hidden states, which any layer and any stage can take."""
        if self.pending is None:
            return self if self.next_input is None else self._replace(next_input=None)
        field, values, bias, drop = self.pending
        return self.having(field, ops.dropout_add(values, bias, getattr(self, field), drop))

    def having(self, field: str, x: Tensor) -> "States":
        """Settled states, in which this is `hidden` or `decoder`."""
        return States(x, self.decoder, self.earlier) if field == "hidden" else States(self.hidden, x, self.earlier)


class Layer(nn.Module):
    """One entry in a model's list of layers: the unit that ZeRO-3 gathers and that is recomputed."""

    encoder_only = False
    """Whether it is part of an encoder, which decoding with a cache runs only once."""
    takes_pending = False
    """Whether it can be given states that are not settled."""
    self_contained = False
    """Set under ZeRO-3, which frees a layer's parameters when it ends: it must then leave nothing pending."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.memory_shapes: dict[str, tuple[int, ...]] = {}
        """The shape of what it carries along each lane, by name."""

    def parts(self) -> list["Layer"]:
        """Layers that do its work one after another, between which a pipeline may split too."""
        return [self]

    def last_weight(self) -> Tensor | None:
        """The weight of a last product whose result no gradient needs, and which recomputation so leaves out."""
        return None

    def reconfigure(self, config: ModelConfig) -> None:
        """Take up the settings that a phase of a run may change. None of them shapes a parameter."""

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        """The tokens of the states that it works on, as `Stack.tokens` gives them."""
        return ctx.cached(input_tokens).share(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        raise NotImplementedError

    def cost(self, work: Workload) -> Cost:
        raise NotImplementedError

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes | None:
        """The model's common shapes with what this layer asks of the ops, if it is a kind of block."""
        return None
