"""The layers that an encoder-decoder model has besides its blocks.

Its list of layers is: `EncoderDecoderEmbedding`, blocks in `ENCODER`, `EncoderOutput`, blocks in `DECODER`, a head.
"""

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.embeddings import TokenEmbedding
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import DECODER, ENCODER


class EncoderDecoderEmbedding(TokenEmbedding):
    """Embeds the encoder's and the decoder's tokens at once, so that a pipeline can split anywhere after it."""

    def forward(self, states: States, ctx: ForwardContext) -> States:
        assert states.decoder is not None
        encoder = ctx.tp.scatter(self.embed_inputs(states.hidden, ctx))
        decoder = ctx.tp.scatter(self.tokens(ctx.cp.share(states.decoder), ctx.tp))
        return States(self.dropout(encoder, ENCODER.tokens(ctx), ctx), self.dropout(decoder, DECODER.tokens(ctx), ctx))

    def cost(self, work: Workload) -> Cost:
        size = (work.length + work.targets) * self.width
        return Cost(output=size, exchanged=size)


class EncoderOutput(Layer):
    """The encoder's final norm and dropout. After it, every tensor peer holds all of the encoder's states."""

    encoder_only = takes_pending = True

    def __init__(self, params: ParamStore, config: ModelConfig, rms: bool = False) -> None:
        super().__init__("encoder.output")
        self.width = config.width
        self.norm = Norm(params / "encoder.norm", config, rms)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        tokens = ENCODER.tokens(ctx)
        _, normed = self.norm.after(states.hidden, states.pending, ctx.tp)
        encoded = ops.dropout(normed, ctx.drop(self.name, tokens.local_dropout_ids(ctx)))
        # Once for all decoder blocks, so that the tensor group sums their gradients only once.
        return ENCODER.write(states, ctx.tp.copy_to_tp_region(encoded, tokens.count))

    def cost(self, work: Workload) -> Cost:
        size = work.length * self.width
        return Cost(by_token=2 * size, exchanged=size, output=size + work.targets * self.width)
