"""BERT, DistilBERT and UniLM, which differ only in token types and in what the objective lets tokens see."""

from typing import Any

import torch
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.block import Block, Style
from maskwork.models.embeddings import Embedding
from maskwork.models.forward_pass import Pass
from maskwork.models.heads import ClassifierHead, Head, LanguageHead, Loss, cross_entropy
from maskwork.models.layers import Layer, Linear, Norm, token_table
from maskwork.models.span_heads import SpanHead
from maskwork.models.streams import States, first_and_targets, input_stream, targets


def defaults(config: ModelConfig, length: int) -> dict[str, Any]:
    own = {"norm_eps": 1e-5, "segments": 6} if config.family == "unilm" else {"norm_eps": 1e-12, "segments": 2}
    return {"activation": "gelu", "positions": max(512, length), **own}


class MaskedHead(LanguageHead):
    def __init__(self, make: Parameters, config: ModelConfig) -> None:
        super().__init__(config, input_stream, first_and_targets if config.next_sentence else targets, narrowed=True)
        self.project_with(
            token_table(make, config, config.init_std), make.constant("head.bias", config.vocab_size or 0, split=0)
        )
        self.dense = Linear(make / "head.dense", config.width, config.width, config.init_std)
        self.norm = Norm(make / "head.norm", config)
        self.pooler = (
            Linear(make / "pooler", config.width, config.width, config.init_std) if config.next_sentence else None
        )
        self.pair = Linear(make / "head.pair", config.width, 2, config.init_std) if config.next_sentence else None
        # UniLM's smoothing spares padding, which is id 0 in BERT's vocabularies and in ours.
        self.unsmoothed = 0 if config.family == "unilm" else None

    def transform(self, x: Tensor, run: Pass) -> Tensor:
        normed: Tensor = self.norm(
            ops.activation(self.dense.product(x), self.dense.bias, str(self.config.activation)), run
        )
        return normed

    def forward(self, states: States, run: Pass) -> Loss:  # type: ignore[override]
        x, _ = self.read(states, run)
        if not (self.pooler and self.pair):
            return self.loss(x, run)
        # Rows without a pair take this path too, so that all ranks use the same parameters.
        words = self.loss(x[:, 1:], run)
        by_pair = cross_entropy(self.pair(self.pooler(x[:, 0]).tanh()), run.batch.pair_label)
        return Loss(words.total + by_pair.sum() * run.pair_weight, words.by_target, by_pair.detach())


def layers(make: Parameters, config: ModelConfig) -> list[Layer]:
    embedding = Embedding(make, config, normed=True)
    head = _head(make, config)
    last = config.layers - 1
    blocks = (
        Block(make / f"blocks.{index}", config, Style(), only=head.readout if index == last else None)
        for index in range(config.layers)
    )
    return [embedding, *blocks, head]


def _head(make: Parameters, config: ModelConfig) -> Head:
    match config.head:
        case "lm":
            return MaskedHead(make, config)
        case "classify":
            return ClassifierHead(make, config, torch.tanh if config.segments else torch.relu)
        case "qa":
            return SpanHead(make, config)
    return Head(config)
