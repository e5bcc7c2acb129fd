"""The transformer block, which is a list of sublayers, and `BlockConfig`, which builds the usual ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.attention import Attention, EncoderKeys, OwnKeys, Projections, RememberedKeys
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.experts.mixture import MixtureOfExperts
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.layers.feed_forward import FeedForward
from maskwork.models.layers.heads import Head
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.normed_projections import NormedProjections
from maskwork.models.layers.positions import PositionScheme, Rotary
from maskwork.models.layers.stack import SINGLE_STACK, Stack
from maskwork.models.layers.sublayer import Branch, Sublayer
from maskwork.models.layers.token_meta import OutputPositions, TokenMeta


class InitStds(NamedTuple):
    """The initial standard deviations of a block's weights, where they are not `model.init_std`."""

    query: float | None = None
    key_value: float | None = None
    output: float | None = None
    up: float | None = None
    down: float | None = None

    @classmethod
    def scaled_by_depth(cls, config: ModelConfig) -> "InitStds":
        """As in GPT-2: what writes to the residual starts smaller, so that the sum of all keeps its size."""
        std = config.weight_std / (2 * config.layers) ** 0.5
        return cls(output=std, down=std)


@dataclass(frozen=True)
class BlockConfig:
    """How a family's block differs from BERT's. For other parts than these options give, override a method."""

    pre_norm: bool = False
    """Normalise each sublayer's input, and not the sum after it."""
    rms_norm: bool = False
    attention_bias: bool = True
    feed_forward_bias: bool = True
    scaled: bool = True
    """Divide scores by the root of the head's size."""
    gated: bool = False
    """Multiply the feed-forward network's activation by a second projection, as in GEGLU and SwiGLU."""
    inner_dropout: bool = False
    """Dropout after that activation too."""
    causal: bool = False
    """Only for counting useful work; the objective decides who sees what."""
    stds: InitStds = field(default_factory=InitStds)
    norm_bias: bool = True
    attention_norm: bool = True
    """Without it, a pre-norm block's attention reads the residual as it is."""
    qkv_bias: bool = False
    """Biases on queries, keys and values, even without `attention_bias`."""
    rotary: bool = False
    """Rotary positions, with `model.rope_base` and `model.rope_scaling`."""
    local_rope: bool = False
    """Take `model.local_rope_base` and `model.local_rope_scaling` instead."""
    qk_norm: bool = False
    """An RMSNorm on each head's queries and keys, before the rotation."""
    reach: int | None = None
    """The radius of the sliding window."""
    score_divisor: float | None = None
    """With `scaled`, in place of the head's size."""
    output_norms: bool = False
    """A norm after each branch too, before the sum."""
    centred_gains: bool = False
    """Every norm's gain is 1 + its weight."""
    score_dropout: bool = True
    """Dropout on attention's probabilities. torch's flash attention cannot draw our masks."""
    feed_forward_dropout: bool = True
    """Dropout on the feed-forward network's output."""
    experts: bool = False
    """A mixture of `model.experts` in place of that network. `stack_of_blocks` sets it."""
    whole_qk_norm: bool = False
    """An RMSNorm on a token's queries and keys across all heads. The block must keep all its tokens."""

    def sublayers(
        self, params: ParamStore, config: ModelConfig, stack: Stack, kept: Stack, positions: PositionScheme | None
    ) -> list[Sublayer]:
        """Self-attention, cross-attention in a decoder, and the feed-forward network.

        Give `stack` to a branch that comes before self-attention, and `kept` to one that comes after it. In a last
        block, self-attention goes on with only the tokens that the head reads, and those are `kept`.
        """
        own = params / "attention"
        norm = self.norm(own, config) if self.attention_norm else None
        sublayers = [self._sublayer(own, config, norm, self.self_attention(params, config, stack, kept, positions))]
        if stack.cross_attends:
            own = params / "cross_attention"
            sublayers.append(
                self._sublayer(own, config, self.norm(own, config), self.cross_attention(own, config, kept))
            )
        own = params / "feed_forward"
        norm, branch = self.norm(own, config), self.feed_forward(own, config, kept)
        return [*sublayers, self._sublayer(own, config, norm, branch, self.feed_forward_dropout)]

    def _sublayer(
        self, params: ParamStore, config: ModelConfig, norm: Norm | None, branch: Branch, drops: bool = True
    ) -> Sublayer:
        output_norm = self._norm(params / "output_norm", config) if self.output_norms else None
        return Sublayer(norm, branch, self.pre_norm, drops, output_norm)

    def norm(self, params: ParamStore, config: ModelConfig) -> Norm:
        return self._norm(params / "norm", config)

    def _norm(self, params: ParamStore, config: ModelConfig) -> Norm:
        return Norm(params, config, self.rms_norm, self.norm_bias, self.centred_gains)

    def self_attention(
        self, block: ParamStore, config: ModelConfig, stack: Stack, kept: Stack, positions: PositionScheme | None
    ) -> Branch:
        if config.memory_length and (self.rotary or self.reach is not None):
            raise UserError("model.memory keeps no positions, so it cannot go with rotary positions or a window.")
        if self.qk_norm and not self.rotary:
            raise UserError("A block's qk_norm is part of its rotation, so it needs rotary positions.")
        params = block / "attention"
        projections = self._projections(params, config)
        keys = RememberedKeys(block.prefix, config.memory_length) if config.memory_length else OwnKeys(block.prefix)
        rotary = Rotary(params, config, self.local_rope, self.qk_norm, self.centred_gains) if self.rotary else None
        return Attention(
            *(params, stack, projections, keys, [scheme for scheme in (rotary, positions) if scheme]),
            kept=kept,
            window_radius=self.reach,
            scale=self._scale(config),
            score_dropout=self.score_dropout,
            causal=self.causal,
        )

    def cross_attention(self, params: ParamStore, config: ModelConfig, stack: Stack) -> Branch:
        projections, keys = self._projections(params, config), EncoderKeys(params.prefix)
        return Attention(params, stack, projections, keys, scale=self._scale(config), score_dropout=self.score_dropout)

    def feed_forward(self, params: ParamStore, config: ModelConfig, stack: Stack) -> Branch:
        if self.experts:
            assert isinstance(config, ExpertsConfig)
            if not self.gated or self.feed_forward_bias or self.inner_dropout:
                raise UserError("model.experts needs a gated feed-forward network without biases or inner dropout.")
            return MixtureOfExperts(params, config, stack, self.stds.up, self.stds.down)
        return FeedForward(
            params,
            config,
            stack,
            gated=self.gated,
            bias=self.feed_forward_bias,
            inner_dropout=self.inner_dropout,
            up_std=self.stds.up,
            down_std=self.stds.down,
        )

    def _scale(self, config: ModelConfig) -> float:
        return math.pow(self.score_divisor or config.head_dim, -0.5) if self.scaled else 1.0

    def _projections(self, params: ParamStore, config: ModelConfig) -> Projections:
        return (NormedProjections if self.whole_qk_norm else Projections)(
            params,
            config,
            qkv_bias=self.attention_bias or self.qkv_bias,
            output_bias=self.attention_bias,
            query_std=self.stds.query,
            key_value_std=self.stds.key_value,
            output_std=self.stds.output,
        )


class Sublayers(Layer):
    """Sublayers that run one after another: a block, or the part of one that a pipeline stage holds."""

    takes_pending = True

    def __init__(self, name: str, width: int, sublayers: Sequence[Sublayer]) -> None:
        super().__init__(name)
        self.width, self.sublayers, self.registered = width, list(sublayers), nn.ModuleList(sublayers)
        self.stack = sublayers[0].branch.stack
        self.encoder_only = self.stack.encoder_only
        for sublayer in sublayers:
            self.memory_shapes |= sublayer.branch.memory_shapes

    def reconfigure(self, config: ModelConfig) -> None:
        for sublayer in self.sublayers:
            sublayer.branch.reconfigure(config)

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        return self.stack.tokens(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        for sublayer in self.sublayers:
            states = sublayer(states, ctx)
        return states.settled() if self.self_contained else states

    def last_weight(self) -> Tensor | None:
        last = self.sublayers[-1]
        return last.branch.last_weight() if last.pre_norm and not last.output_norm else None

    def cost(self, work: Workload) -> Cost:
        return reduce(Cost.then, (sublayer.cost(work, self.width) for sublayer in self.sublayers))

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        for sublayer in self.sublayers:
            shapes = sublayer.op_shapes(shapes)
        return shapes


class Block(Sublayers):
    """The sublayers that `block` builds. A pipeline may be cut before the last of them.

    A last block may be given the head's `output_positions`. It then computes only those tokens.
    """

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        block: BlockConfig,
        stack: Stack = SINGLE_STACK,
        positions: PositionScheme | None = None,
        output_positions: OutputPositions | None = None,
    ) -> None:
        *earlier, last = block.sublayers(params, config, stack, stack.only(output_positions), positions)
        super().__init__(params.prefix, config.width, [*earlier, last])
        self._parts: list[Layer] = [self]
        if earlier:
            self._parts = [Sublayers(self.name, self.width, earlier), Sublayers(last.branch.name, self.width, [last])]

    def parts(self) -> list[Layer]:
        return self._parts


def stack_of_blocks(params: ParamStore, config: ModelConfig, blocks: Sequence[BlockConfig], head: Head) -> list[Layer]:
    """A model's only stack. Its last block drops the tokens that the head does not read, if the head expects that."""
    if config.expert_layers:  # A router's balance is over all tokens.
        head.pre_gathered = False
        blocks = [replace(block, experts=index in config.expert_layers) for index, block in enumerate(blocks)]
    gathers = {len(blocks) - 1: head.output_positions} if head.pre_gathered else {}
    return [
        Block(params / f"blocks.{index}", config, block, output_positions=gathers.get(index))
        for index, block in enumerate(blocks)
    ]
