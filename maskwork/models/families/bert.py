"""BERT, DistilBERT and UniLM, which differ only in token types and in what the objective lets tokens see."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, Linear, Norm, token_table
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead, Loss, cross_entropy
from maskwork.models.layers.span_heads import SpanHead
from maskwork.models.layers.token_meta import States, first_and_targets, input_stream, targets
from maskwork.models.spec import ModelSpec


class MaskedHead(LanguageHead):
    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__(config, input_stream, first_and_targets if config.next_sentence else targets, narrowed=True)
        self.project_with(
            token_table(params, config, config.init_std), params.constant("head.bias", config.vocab_size or 0, split=0)
        )
        self.dense = Linear(params / "head.dense", config.width, config.width, config.init_std)
        self.norm = Norm(params / "head.norm", config)
        self.pooler = (
            Linear(params / "pooler", config.width, config.width, config.init_std) if config.next_sentence else None
        )
        self.pair = Linear(params / "head.pair", config.width, 2, config.init_std) if config.next_sentence else None
        # UniLM's smoothing spares padding, which is id 0 in BERT's vocabularies and in ours.
        self.unsmoothed = 0 if config.family == "unilm" else None

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        normed: Tensor = self.norm(
            ops.activation(self.dense.product(x), self.dense.bias, str(self.config.activation)), ctx
        )
        return normed

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        x, _ = self.read(states, ctx)
        if not (self.pooler and self.pair):
            return self.loss(x, ctx)
        # Rows without a pair take this path too, so that all ranks use the same parameters.
        words = self.loss(x[:, 1:], ctx)
        by_pair = cross_entropy(self.pair(self.pooler(x[:, 0]).tanh()), ctx.batch.pair_label)
        return words.plus(Loss.of(ctx, "pair", by_pair[:, None]))


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    embedding = Embedding(params, config, normed=True)
    head = _head(params, config)
    last = config.layers - 1
    blocks = (
        Block(params / f"blocks.{index}", config, BlockConfig(), only=head.readout if index == last else None)
        for index in range(config.layers)
    )
    return [embedding, *blocks, head]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    match config.head:
        case "lm":
            return MaskedHead(params, config)
        case "classify":
            return ClassifierHead(params, config, torch.tanh if config.segments else torch.relu)
        case "qa":
            return SpanHead(params, config)
    return Head(config)


BERT = ModelSpec(
    layers=layers,
    row_kinds=("cloze", "mixed"),
    objective="masked_lm",
    settings=("init_std", "word_vectors", "positions", "segments", "next_sentence"),
    defaults=lambda settings, seq_len: {"norm_eps": 1e-12, "segments": 2},
    template=("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1"),
    tasks={"classify": {}, "qa": {}},
    adapter=lambda config: "bert" if config.segments else "distilbert",
)


def _unilm_from_bert(stored: ModelConfig) -> dict[str, Any] | None:
    """UniLM starts from a BERT, with more token types. A DistilBERT has none to start them from."""
    return {"segments": 6} if stored.family == "bert" and stored.segments else None


UNILM = replace(
    BERT,
    row_kinds=("directed_cloze", "cloze", "mixed"),
    objective="unilm",
    defaults=lambda settings, seq_len: {"norm_eps": 1e-5, "segments": 6},
    convert=_unilm_from_bert,
    decoding="mask_token",
    tasks={"classify": {}, "qa": {}, "seq2seq": {"optimizer.label_smoothing": 0.1}},
)
