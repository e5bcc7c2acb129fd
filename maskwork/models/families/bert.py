"""BERT, DistilBERT, RoBERTa, ELECTRA and UniLM, which differ in their embeddings, their heads and their objective."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from maskwork import ops
from maskwork.batch import TokenBatch
from maskwork.config import ModelConfig
from maskwork.config.model import OnStart
from maskwork.errors import UserError
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import BlockConfig, stack_of_blocks
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.detection import DetectionHead
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, HeadTransform, LanguageHead, SpanHead, cross_entropy
from maskwork.models.layers.token_meta import targets
from maskwork.models.losses import TARGET, Loss, LossTerm
from maskwork.models.settings import Causal, InitStd, Positions
from maskwork.models.spec import ModelSpec
from maskwork.rows import UnilmRows

PAIR = LossTerm("pair", per="pairs")
"""Next-sentence prediction."""
Segments = Annotated[NonNegativeInt, Field(le=2**20)]


class BertBaseConfig(ModelConfig):
    """The keys that BERT and UniLM have in common."""

    unsmoothed: ClassVar[int | None] = None
    """A token id to which label smoothing gives nothing."""

    activation: Literal["gelu", "relu", "gelu_tanh"] = "gelu"
    init_std: InitStd = 0.02
    positions: Positions
    segments: Segments = 2
    """The number of token types. With 0 it is exported as a DistilBERT."""
    next_sentence: Annotated[bool | None, OnStart.GROWS] = None
    """Have the next-sentence head; by default if an objective uses it."""
    causal: Causal = False

    @property
    def has_pair_head(self) -> bool:
        return bool(self.next_sentence)

    def for_objectives(self, needs_pair_head: bool, fine_tunes: bool) -> Self:
        if needs_pair_head and self.next_sentence is False and not fine_tunes:
            raise UserError("The objective predicts the next sentence, but model.next_sentence is false.")
        return self.changed(next_sentence=not fine_tunes and (needs_pair_head or self.has_pair_head))


class BertConfig(BertBaseConfig):
    norm_eps: PositiveFloat = 1e-12
    padding_id: NonNegativeInt | None = None
    """Set it to the id of the padding token to get a RoBERTa, whose positions start after that number."""
    multilingual: bool = False
    """Export a RoBERTa as an XLM-R, which computes the same."""
    embedding_size: Annotated[PositiveInt | None, Field(le=2**20), OnStart.GROWS] = None
    """Set it to get an ELECTRA, whose embedding has this size and is then projected to `width`. The objective
    `replaced_tokens` sets it to `width`."""

    @property
    def can_be_electra(self) -> bool:
        return self.padding_id is None and self.segments > 0

    def for_objectives(self, needs_pair_head: bool, fine_tunes: bool) -> Self:
        model = super().for_objectives(needs_pair_head, fine_tunes)
        becomes_electra = self.head == "detect" and self.can_be_electra and not self.embedding_size
        return model.changed(embedding_size=self.width) if becomes_electra else model

    def check(self) -> None:
        if self.embedding_size and not self.can_be_electra:
            raise UserError("model: With 'embedding_size' it is an ELECTRA, which has 'segments' and no 'padding_id'.")
        if self.padding_id is None and self.multilingual:
            raise UserError(
                "model: 'multilingual' makes a RoBERTa an XLM-R. Set model.padding_id too, or leave it out."
            )
        if self.padding_id is not None and self.segments == 0:
            raise UserError(
                "model: With 'padding_id' it is a RoBERTa, which has at least one token type in 'segments'."
            )


class UnilmConfig(BertBaseConfig):
    unsmoothed: ClassVar[int | None] = 0  # Padding, in BERT's vocabularies and in ours.

    segments: Segments = 6
    """The number of token types."""

    @classmethod
    def converting(cls, stored: ModelConfig) -> dict[str, Any] | None:
        """It starts from a BERT, with more token types. A DistilBERT or a RoBERTa has none to start them from."""
        return {"segments": 6} if isinstance(stored, BertConfig) and _adapter(stored) == "bert" else None


def _cls_and_targets(ctx: ForwardContext) -> Tensor:
    return F.pad(ctx.batch.targets, (1, 0))


class RobertaEmbedding(Embedding):
    """Positions count on from the padding token's id. That token takes the row of its id, and is not counted."""

    def __init__(self, params: ParamStore, config: BertBaseConfig, padding_id: int) -> None:
        super().__init__(params, config, normed=True)
        self.padding_id = padding_id
        # The rows before the first position. They are held apart, so that `positions` can grow as BERT's table does.
        self.reserved = params.random("embedding.reserved", padding_id + 1, config.width, std=config.init_std)

    def embed_positions(self, inputs: TokenBatch) -> Tensor:
        padding = inputs.ids == self.padding_id
        counted = (inputs.position - padding.cumsum(1)).clamp(min=0)
        rows = torch.where(padding, self.padding_id, counted + len(self.reserved))
        return F.embedding(rows.flatten(), torch.cat((self.reserved, self.positions)))


class ProjectedEmbedding(Embedding):
    """ELECTRA's, where its tables are not as wide as its blocks."""

    def __init__(self, params: ParamStore, config: BertBaseConfig) -> None:
        super().__init__(params, _at_embedding_size(config), normed=True)
        self.projection = Linear(params / "projection", self.width, config.width, config.init_std)
        self.block_width = config.width

    def forward(self, states: States, ctx: ForwardContext) -> States:
        weight, bias = map(ctx.tp.sync_grad_in_sp, self.projection.parameters(recurse=False))
        return States(ops.linear(super().forward(states, ctx).hidden, weight, bias))

    def cost(self, work: Workload) -> Cost:
        size, output = work.length * self.width, work.length * self.block_width
        return super().cost(work).then(Cost(flops=2 * size * self.block_width, by_token=size, output=output))


def _at_embedding_size(config: BertBaseConfig) -> BertBaseConfig:
    return config.changed(width=config.get("embedding_size") or config.width)


class MaskedHead(LanguageHead):
    """The masked-LM head and, with `model.next_sentence`, next-sentence prediction from the CLS token."""

    def __init__(self, params: ParamStore, config: BertBaseConfig) -> None:
        width, std = config.width, config.init_std
        tied = _at_embedding_size(config)
        output = VocabParallelOutput(params, tied, std, bias=True)
        positions = _cls_and_targets if config.next_sentence else targets
        super().__init__(config, output, output_positions=positions, pre_gathered=True)
        # RoBERTa's and ELECTRA's heads have GELU whatever their blocks have.
        has_gelu = config.get("padding_id") is not None or config.get("embedding_size")
        self.hidden = HeadTransform(params, tied.changed(activation="gelu") if has_gelu else tied, inputs=width)
        self.pooler = Linear(params / "pooler", width, width, std) if config.next_sentence else None
        self.pair = Linear(params / "head.pair", width, 2, std) if config.next_sentence else None
        self.loss_terms = (TARGET, PAIR) if self.pair else (TARGET,)
        self.unsmoothed = config.unsmoothed

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        transformed: Tensor = self.hidden(x, ctx)
        return transformed

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        x, _ = self.read(states, ctx)
        if not (self.pooler and self.pair):
            return self.loss(x, ctx)
        # Rows without a pair take this path too, so that all ranks use the same parameters.
        words = self.loss(x[:, 1:], ctx)
        by_pair = cross_entropy(self.pair(self.pooler(x[:, 0]).tanh()), ctx.batch.pair_label)
        return words.plus(ctx.loss(PAIR, by_pair[:, None]))


def layers(params: ParamStore, config: BertBaseConfig) -> list[Layer]:
    embedding: Embedding
    if (padding_id := config.get("padding_id")) is not None:
        embedding = RobertaEmbedding(params, config, padding_id)
    elif _at_embedding_size(config).width != config.width:
        embedding = ProjectedEmbedding(params, config)
    else:
        embedding = Embedding(params, config, normed=True)
    head = _head(params, config)
    blocks = [BlockConfig(causal=config.causal)] * config.layers
    return [embedding, *stack_of_blocks(params, config, blocks, head), head]


def _head(params: ParamStore, config: BertBaseConfig) -> Head:
    match config.head:
        case "lm":
            return MaskedHead(params, config)
        case "detect" if config.get("embedding_size"):
            return DetectionHead(params, config, HeadTransform(params, config, name="head.detection", normed=False))
        case "classify" if config.get("embedding_size"):
            return ClassifierHead(params, config, F.gelu, final_dropout=True)
        case "classify":
            return ClassifierHead(params, config, torch.tanh if config.segments else torch.relu)
        case "qa":
            return SpanHead(params, config)
    return Head(config)


def _adapter(config: BertBaseConfig) -> str:
    if isinstance(config, BertConfig) and config.padding_id is not None:
        return "xlm-roberta" if config.multilingual else "roberta"
    if config.get("embedding_size"):
        return "electra"
    return "bert" if config.segments else "distilbert"


BERT = ModelSpec(
    layers=layers,
    row_kinds=("cloze", "causal", "mixed"),
    objective="masked_lm",
    settings=BertConfig,
    template=("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1"),
    tasks={"classify": {}, "qa": {}},
    adapter=_adapter,
)


UNILM = replace(
    BERT,
    row_kinds=("directed_cloze", "cloze", "causal", "mixed"),
    objective="unilm",
    settings=UnilmConfig,
    row_format=UnilmRows,
    tasks={"classify": {}, "qa": {}, "seq2seq": {"optimizer.label_smoothing": 0.1}},
)
