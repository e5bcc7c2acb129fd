"""BERT, DistilBERT, RoBERTa and UniLM, which differ in their embeddings and in what the objective lets tokens see."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import TokenBatch
from maskwork.config import ModelConfig, ModelSettings
from maskwork.errors import UserError
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import stack_of_blocks
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, HeadTransform, LanguageHead, SpanHead, cross_entropy
from maskwork.models.layers.sublayers import BlockConfig
from maskwork.models.layers.token_meta import targets
from maskwork.models.losses import TARGET, Loss, LossTerm
from maskwork.models.spec import ModelSpec
from maskwork.rows import UnilmRows

PAIR = LossTerm("pair", per="pairs")
"""Next-sentence prediction."""


def _cls_and_targets(ctx: ForwardContext) -> Tensor:
    return F.pad(ctx.batch.targets, (1, 0))


class RobertaEmbedding(Embedding):
    """Positions count on from the padding token's id. That token takes the row of its id, and is not counted."""

    def __init__(self, params: ParamStore, config: ModelConfig, padding_id: int) -> None:
        super().__init__(params, config, normed=True)
        self.padding_id = padding_id
        # The rows before the first position. They are held apart, so that `positions` can grow as BERT's table does.
        self.reserved = params.random("embedding.reserved", padding_id + 1, config.width, std=config.init_std)

    def embed_positions(self, inputs: TokenBatch) -> Tensor:
        padding = inputs.ids == self.padding_id
        counted = (inputs.position - padding.cumsum(1)).clamp(min=0)
        rows = torch.where(padding, self.padding_id, counted + len(self.reserved))
        return F.embedding(rows.flatten(), torch.cat((self.reserved, self.positions)))


class MaskedHead(LanguageHead):
    """The masked-LM head and, with `model.next_sentence`, next-sentence prediction from the CLS token."""

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        width, std = config.width, config.init_std
        output = VocabParallelOutput(params, config, std, bias=True)
        positions = _cls_and_targets if config.next_sentence else targets
        super().__init__(config, output, output_positions=positions, pre_gathered=True)
        # RoBERTa's head has GELU whatever its blocks have.
        self.hidden = HeadTransform(params, config if config.padding_id is None else config.changed(activation="gelu"))
        self.pooler = Linear(params / "pooler", width, width, std) if config.next_sentence else None
        self.pair = Linear(params / "head.pair", width, 2, std) if config.next_sentence else None
        self.loss_terms = (TARGET, PAIR) if self.pair else (TARGET,)
        # UniLM's smoothing spares padding, which is id 0 in BERT's vocabularies and in ours.
        self.unsmoothed = 0 if config.family == "unilm" else None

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


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    if config.padding_id is None:
        embedding = Embedding(params, config, normed=True)
    else:
        embedding = RobertaEmbedding(params, config, config.padding_id)
    head = _head(params, config)
    blocks = [BlockConfig(causal=config.causal)] * config.layers
    return [embedding, *stack_of_blocks(params, config, blocks, head), head]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    match config.head:
        case "lm":
            return MaskedHead(params, config)
        case "classify":
            return ClassifierHead(params, config, torch.tanh if config.segments else torch.relu)
        case "qa":
            return SpanHead(params, config)
    return Head(config)


def check(settings: ModelSettings) -> None:
    if settings.padding_id is None and settings.multilingual:
        raise UserError("model: 'multilingual' makes a RoBERTa an XLM-R. Set model.padding_id too, or leave it out.")
    if settings.padding_id is not None and settings.segments == 0:
        raise UserError("model: With 'padding_id' it is a RoBERTa, which has at least one token type in 'segments'.")


def _adapter(config: ModelConfig) -> str:
    if config.padding_id is not None:
        return "xlm-roberta" if config.multilingual else "roberta"
    return "bert" if config.segments else "distilbert"


_SETTINGS = ("init_std", "word_vectors", "positions", "segments", "next_sentence", "causal")

BERT = ModelSpec(
    layers=layers,
    row_kinds=("cloze", "causal", "mixed"),
    objective="masked_lm",
    settings=(*_SETTINGS, "padding_id", "multilingual"),
    check=check,
    defaults=lambda settings, seq_len: {"norm_eps": 1e-12, "segments": 2},
    template=("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1"),
    tasks={"classify": {}, "qa": {}},
    adapter=_adapter,
)


def _unilm_from_bert(stored: ModelConfig) -> dict[str, Any] | None:
    """UniLM starts from a BERT, with more token types. A DistilBERT or a RoBERTa has none to start them from."""
    return {"segments": 6} if stored.family == "bert" and _adapter(stored) == "bert" else None


UNILM = replace(
    BERT,
    row_kinds=("directed_cloze", "cloze", "causal", "mixed"),
    objective="unilm",
    settings=_SETTINGS,
    defaults=lambda settings, seq_len: {"norm_eps": 1e-5, "segments": 6},
    convert=_unilm_from_bert,
    row_format=UnilmRows,
    tasks={"classify": {}, "qa": {}, "seq2seq": {"optimizer.label_smoothing": 0.1}},
)
