"""T5, versions 1.0 and 1.1. Both sides are embedded at the start, so a pipeline can split anywhere."""

from dataclasses import replace
from typing import Any

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.block import Block, Style
from maskwork.models.forward_pass import Pass
from maskwork.models.heads import Head, LanguageHead
from maskwork.models.layers import Cost, Layer, Norm, Workload, input_vectors, look_up, token_table
from maskwork.models.positions import BucketBias
from maskwork.models.streams import States, decoder_stream, input_stream, targets


def defaults(config: ModelConfig, length: int) -> dict[str, Any]:
    activation = "relu" if config.version == "1.0" else "gelu_tanh"
    return {
        "activation": activation,
        "norm_eps": 1e-6,
        "decoder_layers": config.layers,
        "head_size": config.size_of_head,
    }


class Embedding(Layer):
    def __init__(self, make: Parameters, config: ModelConfig) -> None:
        super().__init__("embedding")
        self.width = config.width
        self.tokens = token_table(make, config, 1.0)

    def forward(self, states: States, run: Pass) -> States:
        assert run.batch.decoder is not None
        sides = (
            (input_vectors(self.tokens, run), input_stream),
            (look_up(self.tokens, run.batch.decoder.ids, run), decoder_stream),
        )
        return tuple(
            ops.dropout(run.tensor.scatter(x), run.drop(self.name, run.once(stream).local_places(run)))
            for x, stream in sides
        )

    def cost(self, work: Workload) -> Cost:
        size = (work.length + work.targets) * self.width
        return Cost(output=size, exchanged=size)


class EncoderOutput(Layer):
    encoder_only = True

    def __init__(self, make: Parameters, config: ModelConfig) -> None:
        super().__init__("encoder.output")
        self.width = config.width
        self.norm = Norm(make / "encoder.norm", config, rms=True)

    def forward(self, states: States, run: Pass) -> States:
        source = run.once(input_stream)
        encoded = ops.dropout(self.norm(states[0], run), run.drop(self.name, source.local_places(run)))
        # Once for all decoder layers, so that the tensor group sums their gradients only once.
        return run.tensor.enter(encoded, source.tokens), states[1]

    def cost(self, work: Workload) -> Cost:
        return Cost(
            by_token=2 * work.length * self.width,
            exchanged=work.length * self.width,
            output=(work.length + work.targets) * self.width,
        )


def layers(make: Parameters, config: ModelConfig) -> list[Layer]:
    width, size = config.width, config.size_of_head
    stds = dict.fromkeys(("key", "value", "expand"), width**-0.5)
    stds |= {"query": (width * size) ** -0.5, "output": (config.heads * size) ** -0.5, "contract": config.ffn**-0.5}
    style = Style(
        pre_norm=True,
        rms_norm=True,
        attention_bias=False,
        feed_forward_bias=False,
        scaled=False,
        gated=config.version == "1.1",
        inner_dropout=True,
        stds=stds,
    )
    encoder, decoder = make / "encoder", make / "decoder"
    return [
        Embedding(make, config),
        *(
            Block(encoder / str(index), config, style, input_stream, BucketBias(encoder, config, True))
            for index in range(config.layers)
        ),
        EncoderOutput(make, config),
        *(
            Block(
                decoder / str(index),
                config,
                replace(style, causal=True),
                decoder_stream,
                BucketBias(decoder, config, False),
            )
            for index in range(config.decoder_layers or 0)
        ),
        _head(make, config),
    ]


def _head(make: Parameters, config: ModelConfig) -> Head:
    norm = Norm(make / "decoder.norm", config, rms=True)
    if config.head == "none":
        return Head(config, decoder_stream, norm=norm)
    head = LanguageHead(config, decoder_stream, targets, norm=norm, final_dropout=True)
    if config.version == "1.1":
        return head.project_with(token_table(make, config, config.width**-0.5, "head.tokens"), None)
    head.scale = config.width**-0.5
    return head.project_with(token_table(make, config, 1.0), None)
