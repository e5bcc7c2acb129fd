"""Which tokens are the keys of self-attention: Transformer-XL's memory, if there is one, and then the row's own."""

import torch
from torch import Tensor

from maskwork.batch import PADDING
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.stack import Stack
from maskwork.models.layers.token_meta import TokenMeta


def key_meta(ctx: ForwardContext, stack: Stack, memory_length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The document, rank and segment of each key, memory included."""
    tokens = stack.tokens(ctx)
    document, rank, segment = (x[:, : tokens.num_keys] for x in (tokens.document, tokens.rank, tokens.segment))
    if not memory_length:
        return document.contiguous(), rank.contiguous(), segment.contiguous()
    # Memory ranks before every token, and is hidden where it predates the lane's last break.
    age = torch.arange(memory_length, 0, -1, device=rank.device)
    memory_document = torch.where(age <= ctx.batch.history[:, None], 0, PADDING).int()
    return (
        torch.cat((memory_document, document), 1),
        torch.cat((torch.full_like(memory_document, -1), rank), 1),
        torch.cat((torch.zeros_like(memory_document), segment), 1),
    )


def key_states(name: str, x: Tensor, tokens: TokenMeta, memory_length: int, ctx: ForwardContext) -> Tensor:
    """Each row's memory in the layer `name`, then those of its tokens that are keys.

    The newest of them become the next step's memory.
    """
    rows, length = tokens.shape
    if not memory_length and tokens.num_keys == length:
        return x
    own = x.view(rows, length, -1)[:, : tokens.num_keys]
    if not (memory_length and ctx.memory):
        return own.flatten(0, 1)
    states = torch.cat((ctx.memory.recall(name, ctx.batch), own), 1).flatten(0, 1)
    newest = ctx.cached(_next_memory_rows, memory_length, tokens.num_keys)
    ctx.memory.set_pending(name, ctx.batch, states.detach()[newest])
    return states


def _next_memory_rows(ctx: ForwardContext, memory_length: int, num_keys: int) -> Tensor:
    """The rows of the key states that are the next step's memory: a row's memory, moved on by `batch.remember`."""
    device = ctx.batch.rows.device
    starts = torch.arange(len(ctx.batch), device=device) * (memory_length + num_keys) + ctx.batch.remember
    return starts[:, None] + torch.arange(memory_length, device=device)
