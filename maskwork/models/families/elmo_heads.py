"""What sits on ELMo's LSTMs: the word softmax, the scalar mix, or nothing."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.heads import Head, LanguageHead, RowHead, cross_entropy
from maskwork.models.layers.token_meta import input_tokens
from maskwork.models.losses import TARGET, Loss
from maskwork.models.step_values import StepValues
from maskwork.ops.gather_rows import gather_rows


def rows_by_direction(ctx: ForwardContext) -> list[Tensor]:
    backward = sum(ctx.batch.directions)
    return list(ctx.batch.backward.int().argsort(stable=True).split((len(ctx.batch) - backward, backward)))


def sampling_chance(words: Tensor, size: int) -> Tensor:
    """Log-uniform, as words are sorted by frequency."""
    return torch.log1p(1 / (words + 1.0)) / math.log(size + 1)


def _draw_negatives(values: StepValues, count: int, size: int) -> NDArray[np.int64]:
    """[directions, count], the same for every micro-batch of a step."""
    draws = [np.random.default_rng([values.seed, values.step, direction]).random(count) for direction in (0, 1)]
    words: NDArray[np.int64] = np.exp(np.stack(draws) * math.log(size + 1)).astype(np.int64) - 1
    return words


class WordHead(LanguageHead):
    """Trains on a sample of the words, shared by a direction's rows in a step; evaluates on all."""

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        output = VocabParallelOutput(params, config, config.width**-0.5, "head.tokens", bias=True)
        super().__init__(config, output, final_dropout=True)
        self.size = config.vocab_size
        negatives: int = config.get("negatives")
        self.negatives = negatives if negatives < self.size else 0

    def loss(self, x: Tensor, ctx: ForwardContext) -> Loss:
        if not (ctx.training and self.negatives):
            return super().loss(x, ctx)
        labels = ctx.batch.labels
        gold, negatives = labels.clamp(min=0), ctx.step_value(_draw_negatives, self.negatives, self.size)

        # All words are looked up at once, so that the table gets one gradient, of their rows alone.
        assert self.output.bias is not None
        words, counts = torch.cat((gold.flatten(), *negatives)), (gold.numel(), self.negatives, self.negatives)
        gold_vectors, *vectors = gather_rows(self.output.weight, words).split(counts)
        gold_bias, *biases = self.output.bias.index_select(0, words).split(counts)

        # Each logit loses the log of how often its word is expected among them. The label is there at most once, as
        # its copies are hidden. Counting those would inflate frequent words.
        true = (x * gold_vectors.view_as(x)).sum(2, dtype=torch.float32)
        true = true + (gold_bias.view_as(gold) - self._expected(gold).clamp(max=1).log())
        losses = x.new_zeros(labels.shape, dtype=torch.float32)
        for rows, drawn, vector, bias in zip(ctx.cached(rows_by_direction), negatives, vectors, biases, strict=True):
            false = ops.linear(x[rows], vector, None) + (bias - self._expected(drawn).log())
            logits = torch.cat((true[rows, :, None], false.masked_fill(gold[rows, :, None] == drawn, -torch.inf)), 2)
            losses[rows] = cross_entropy(logits, labels[rows].clamp(max=0))
        return ctx.loss(TARGET, losses)

    def _expected(self, words: Tensor) -> Tensor:
        return self.negatives * sampling_chance(words, self.size)

    def cost(self, work: Workload) -> Cost:
        words = self.negatives or self.size
        return Cost(flops=2 * work.targets * self.config.width * words, gathered=work.targets * 2 * self.negatives)


class LayersHead(Head):
    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__(config)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Every layer's vectors, [layers + 1, rows, length, 2 * width]."""
        return torch.unflatten(torch.stack((*states.earlier, states.hidden)), 1, ctx.batch.inputs.ids.shape)


class MixHead(RowHead):
    """A learned mix of the layers, then a hidden layer, pooled over each segment."""

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__(config)
        params, width = params / "task", 2 * config.width
        self.mix = params.constant("mix", config.layers + 1)
        self.gain = params.constant("gain", 1, value=1)
        self.inner = Linear(params / "inner", width, width, width**-0.5)
        self.output = Linear(params / "classes", 4 * width, len(config.labels), 0.02)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        tokens = ctx.cached(input_tokens)
        mixed = self.gain * (self.mix.softmax(0)[:, None, None] * torch.stack((*states.earlier, states.hidden))).sum(0)
        x = (
            self.inner(ops.dropout(mixed, ctx.drop("head.input", tokens.dropout_ids.flatten())))
            .relu()
            .unflatten(0, tokens.shape)
        )
        first, second = (
            (x * ((tokens.document >= 0) & (tokens.segment == side))[..., None]).amax(1) for side in (0, 1)
        )
        logits: Tensor = self.output(torch.cat((first, second, first * second, (first - second).abs()), 1))
        return logits[:, None]
