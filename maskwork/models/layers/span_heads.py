"""Heads for extractive question answering. A row's labels are its answer's first and last token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Linear, Norm
from maskwork.models.layers.heads import Head, Loss, cross_entropy
from maskwork.models.layers.token_meta import States

_EXCLUDED = -1e30


class SpanHead(Head):
    def __init__(self, params: ParamStore, config: ModelConfig, final_dropout: bool = False) -> None:
        super().__init__(config, final_dropout=final_dropout)
        self.output = Linear(params / "task.span", config.width, 2, config.init_std)

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        losses = self.span_losses(states, ctx, ctx.batch.labels)
        return Loss.of(ctx, "target", losses)

    def span_losses(self, states: States, ctx: ForwardContext, spans: Tensor) -> Tensor:
        return cross_entropy(self.predict(states, ctx), spans)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Start and end logits, [rows, 2, length]."""
        x, stream = self.read(states, ctx)
        logits: Tensor = self.output(x).float().transpose(1, 2)
        return logits.masked_fill(stream.document[:, None] < 0, _EXCLUDED)


class ConditionalSpanHead(Head):
    """XLNet's own: the end depends on the start, and a third output says whether there is an answer.

    The passage is segment 0. `targets` holds the place of CLS, and `pair_label` is 1 without an answer.
    """

    STARTS = 5

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__(config, final_dropout=True)
        params, width = params / "task", config.width
        self.start, self.end = (Linear(params / name, width, 1, config.init_std) for name in ("start", "end"))
        self.end_inner, self.answer_inner = (
            Linear(params / name, 2 * width, width, config.init_std) for name in ("end_inner", "answer_inner")
        )
        self.end_norm = Norm(params / "end_norm", config)
        self.answer = Linear(params / "answer", width, 1, config.init_std, bias=False)

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        x, excluded, starts, no_answer = self._begin(states, ctx)
        ends = self._ends(x, excluded, ctx.batch.labels[:, 0].clamp(min=0), ctx)
        losses = cross_entropy(torch.stack((starts, ends), 1), ctx.batch.labels)
        flags = ctx.batch.pair_label
        by_pair = (
            F.binary_cross_entropy_with_logits(no_answer, flags.clamp(min=0).float(), reduction="none")
            * (flags >= 0)
            / 2
        )
        return Loss.of(ctx, "target", losses).plus(Loss.of(ctx, "pair", by_pair[:, None]))

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """[rows, 2 + STARTS, length]: start logits, the logit of no answer, then end logits for each best start."""
        x, excluded, starts, no_answer = self._begin(states, ctx)
        best = starts.topk(self.STARTS).indices.unbind(1)
        return torch.stack(
            [starts, no_answer[:, None].expand_as(starts), *(self._ends(x, excluded, at, ctx) for at in best)], 1
        )

    def span_losses(self, states: States, ctx: ForwardContext, spans: Tensor) -> Tensor:
        x, excluded, starts, _ = self._begin(states, ctx)
        return cross_entropy(torch.stack((starts, self._ends(x, excluded, spans[:, 0], ctx)), 1), spans)

    def _begin(self, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, stream = self.read(states, ctx)
        cls = ctx.batch.targets[:, :1]
        excluded = ((stream.document < 0) | (stream.segment != 0)).scatter(1, cls, False)
        starts = self.start(x)[..., 0].float().masked_fill(excluded, _EXCLUDED)
        summary = torch.cat(((starts.softmax(1).to(x.dtype)[:, None] @ x)[:, 0], _at(x, cls[:, 0])), 1)
        inner = ops.dropout(self.answer_inner(summary).tanh(), ctx.drop("head.answer", stream.places[:, 0]))
        return x, excluded, starts, self.answer(inner)[:, 0].float()

    def _ends(self, x: Tensor, excluded: Tensor, start: Tensor, ctx: ForwardContext) -> Tensor:
        inner = self.end_inner(torch.cat((x, _at(x, start)[:, None].expand_as(x)), 2)).tanh()
        logits: Tensor = self.end(self.end_norm(inner.flatten(0, 1), ctx.whole())).view(excluded.shape).float()
        return logits.masked_fill(excluded, _EXCLUDED)


def _at(x: Tensor, columns: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), columns]
