"""BERT, DistilBERT and UniLM, which differ only in token types and in what the objective lets tokens see."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import Block
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead, Loss, SpanHead, cross_entropy
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.sublayers import BlockConfig
from maskwork.models.layers.token_meta import targets
from maskwork.models.spec import ModelSpec


def _cls_and_targets(ctx: ForwardContext) -> Tensor:
    return torch.nn.functional.pad(ctx.batch.targets, (1, 0))


class MaskedHead(LanguageHead):
    """The masked-LM head and, with `model.next_sentence`, next-sentence prediction from the CLS token."""

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        width, std = config.width, config.init_std
        output = VocabParallelOutput(params, config, std, bias=True)
        positions = _cls_and_targets if config.next_sentence else targets
        super().__init__(config, output, output_positions=positions, pre_gathered=True)
        self.dense = Linear(params / "head.dense", width, width, std)
        self.norm = Norm(params / "head.norm", config)
        self.pooler = Linear(params / "pooler", width, width, std) if config.next_sentence else None
        self.pair = Linear(params / "head.pair", width, 2, std) if config.next_sentence else None
        # UniLM's smoothing spares padding, which is id 0 in BERT's vocabularies and in ours.
        self.unsmoothed = 0 if config.family == "unilm" else None

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = ops.activation(self.dense.forward_no_bias(x), self.dense.bias, self.config.activation)
        normed: Tensor = self.norm(x, ctx.tp.without_sp())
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
    blocks = []
    for index in range(config.layers):
        output_positions = head.output_positions if index == config.layers - 1 else None
        blocks.append(Block(params / f"blocks.{index}", config, BlockConfig(), output_positions=output_positions))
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
