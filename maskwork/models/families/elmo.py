"""ELMo: a character CNN under two independent stacks of LSTMs.

In pretraining a row belongs to one direction. Under any other head both directions read every row, and a
layer's output holds the two side by side.
"""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from maskwork import ops
from maskwork.batch import CHARACTERS
from maskwork.config import ModelConfig
from maskwork.config.model import OnStart
from maskwork.config.section import Section
from maskwork.errors import UserError
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.families.elmo_heads import LayersHead, MixHead, WordHead, rows_by_direction
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.token_meta import input_tokens
from maskwork.models.spec import ModelSpec
from maskwork.rows import WordRows


class CharacterConfig(Section):
    """A word encoder: convolutions over characters, then highway layers."""

    size: PositiveInt = 16
    """Size of a character's vector."""
    per_word: Annotated[int, Field(ge=3)] = 50
    """The most characters of a word that are read, counting a start and an end symbol."""
    filters: tuple[tuple[PositiveInt, PositiveInt], ...] = (
        (1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024),
    )  # fmt: skip
    """The convolutions over characters, each as its width and its number of filters."""
    highways: NonNegativeInt = 2
    """Highway layers after the convolutions."""

    @model_validator(mode="after")
    def _check_filters(self) -> "CharacterConfig":
        if not self.filters or max(width for width, _ in self.filters) > self.per_word:
            raise ValueError(f"There must be a filter, and none wider than a word's {self.per_word} slots.")
        return self


class ElmoConfig(ModelConfig):
    activation: Literal["relu", "tanh"] = "relu"  # type: ignore[assignment]
    """The activation after the convolutions."""
    characters: CharacterConfig = Field(default_factory=CharacterConfig)
    """The word encoder."""
    cell_clip: PositiveFloat | None = 3.0
    """Bound on the LSTM's cell."""
    projection_clip: PositiveFloat | None = 3.0
    """Bound on the LSTM's output."""
    skip_connections: bool = True
    """Add the input of each LSTM but the first to its output."""
    negatives: Annotated[NonNegativeInt, Field(le=2**24), OnStart.FREE] = 8192
    """Words sampled for the softmax in training. 0, or as many as there are words, takes all."""

    @property
    def characters_per_word(self) -> int:
        return self.characters.per_word

    def check(self) -> None:
        if self.word_vectors:
            raise UserError("model: 'word_vectors' applies to an embedding of tokens, not to elmo, which has none.")


class Highway(nn.Module):
    def __init__(self, params: ParamStore, size: int) -> None:
        super().__init__()
        self.transform = Linear(params / "transform", size, size, size**-0.5)
        self.gate = Linear(params / "gate", size, size, size**-0.5, bias=False)
        self.gate.bias = params.constant("gate.bias", size, value=-2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.lerp(x, self.transform(x).relu(), self.gate(x).sigmoid())


class WordEncoder(Layer):
    def __init__(self, params: ParamStore, config: ElmoConfig) -> None:
        super().__init__("embedding")
        self.config, shape, params = config, config.characters, params / self.name
        self.characters = params.random("characters", CHARACTERS, shape.size, std=0.58)
        features = sum(count for _, count in shape.filters)
        self.filters = nn.ModuleList(
            Linear(params / f"filters.{index}", width * shape.size, count, (width * shape.size) ** -0.5)
            for index, (width, count) in enumerate(shape.filters)
        )
        self.highways = nn.Sequential(
            *(Highway(params / f"highways.{index}", features) for index in range(shape.highways))
        )
        self.projection = (
            Linear(params / "projection", features, config.width, features**-0.5) if features != config.width else None
        )

    def forward(self, states: States, ctx: ForwardContext) -> States:
        assert ctx.batch.inputs.characters is not None
        spelled = F.embedding(ctx.batch.inputs.characters.flatten(0, 1).long(), self.characters).flatten(1)
        size = self.config.characters.size
        windows = (spelled.unfold(1, width * size, size) for width, _ in self.config.characters.filters)
        x = torch.cat(
            [convolve(window).max(1).values for convolve, window in zip(self.filters, windows, strict=True)], 1
        )
        x = self.highways(x.relu() if self.config.activation == "relu" else x.tanh())
        x = self.projection(x) if self.projection else x
        return States(x if self.config.head == "lm" else torch.cat((x, x), 1))

    def cost(self, work: Workload) -> Cost:
        shape, width = self.config.characters, self.config.width
        features = sum(count for _, count in shape.filters)
        windows = [((shape.per_word - span + 1) * span * shape.size, count) for span, count in shape.filters]
        flops = sum(size * count for size, count in windows) + features * (2 * shape.highways * features + width)
        kept = sum(size for size, _ in windows) + features * (4 + 3 * shape.highways)
        return Cost(flops=2 * work.length * flops, gathered=work.length * kept, output=work.length * width)


class Lstm(nn.Module):
    def __init__(self, params: ParamStore, config: ElmoConfig) -> None:
        super().__init__()
        self.config, (width, cell) = config, (config.width, config.ffn)
        self.input = Linear(params / "input", width, 4 * cell, (2 * width) ** -0.5)
        self.recurrent = params.matrix("recurrent", 4 * cell, width, std=(2 * width) ** -0.5)
        self.projection = params.matrix("projection", width, cell, std=cell**-0.5)

    def forward(self, x: Tensor, state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`state` is h and c side by side."""
        h, c = state.split((self.config.width, self.config.ffn), 1)
        clips = {"cell_clip": self.config.cell_clip, "proj_clip": self.config.projection_clip}
        outputs, h, c = ops.lstm(self.input(x.transpose(0, 1)), self.recurrent, self.projection, h, c, lengths, **clips)
        return outputs.transpose(0, 1), torch.cat((h, c), 1)


class LstmLayer(Layer):
    def __init__(self, params: ParamStore, config: ElmoConfig, index: int) -> None:
        super().__init__(f"blocks.{index}")
        self.config = config
        self.skip = config.skip_connections and index > 0
        self.directions = nn.ModuleList(Lstm(params / self.name / name, config) for name in ("forward", "backward"))
        self.memory_shapes[self.name] = (2, config.width + config.ffn)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        tokens, batch = ctx.cached(input_tokens), ctx.batch
        x = ops.dropout(states.hidden, ctx.drop(self.name, tokens.dropout_ids.flatten())).view(*tokens.shape, -1)
        lengths = (tokens.document >= 0).sum(1)
        carried = x.new_zeros(len(x), *self.memory_shapes[self.name])
        if ctx.memory:
            carried = ctx.memory.recall(self.name, batch) * (batch.history > 0)[:, None, None]
        outputs, carried = (self._each_row_one_way if self.config.head == "lm" else self._both_ways)(
            x, carried, lengths, ctx
        )
        if ctx.memory:
            ctx.memory.set_pending(self.name, batch, carried)
        outputs = outputs + x if self.skip else outputs
        return States(outputs.flatten(0, 1), earlier=(*states.earlier, states.hidden))

    def _each_row_one_way(
        self, x: Tensor, carried: Tensor, lengths: Tensor, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        outputs = torch.zeros_like(x)
        after = torch.zeros_like(carried)
        for direction, rows in enumerate(ctx.cached(rows_by_direction)):
            outputs[rows], after[rows, direction] = self.directions[direction](
                x[rows], carried[rows, direction], lengths[rows]
            )
        return outputs, after

    def _both_ways(self, x: Tensor, carried: Tensor, lengths: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        ahead, behind = x.chunk(2, 2)
        mirror = ((lengths[:, None] - 1 - ctx.cached(input_tokens).index) % x.shape[1])[:, :, None].expand_as(behind)
        ahead, first = self.directions[0](ahead, carried[:, 0], lengths)
        behind, second = self.directions[1](behind.gather(1, mirror), carried[:, 1], lengths)
        return torch.cat((ahead, behind.gather(1, mirror)), 2), torch.stack((first, second), 1)

    def cost(self, work: Workload) -> Cost:
        width, cell = self.config.width, self.config.ffn
        return Cost(
            flops=18 * work.length * width * cell,
            gathered=work.length * (6 * cell + 2 * width),
            output=work.length * width,
        )


def layers(params: ParamStore, config: ElmoConfig) -> list[Layer]:
    head = {"lm": WordHead, "classify": MixHead}.get(config.head, LayersHead)
    return [
        WordEncoder(params, config),
        *(LstmLayer(params, config, index) for index in range(config.layers)),
        head(params, config),
    ]


ELMO = ModelSpec(
    layers=layers,
    row_kinds=("words",),
    objective="bidirectional_lm",
    optimizer="adagrad",
    settings=ElmoConfig,
    row_format=WordRows,
    recurrent=True,
    splittable=False,
    tasks={"classify": {"optimizer.lr": 1e-3}},
    adapter=lambda config: "elmo",
)
