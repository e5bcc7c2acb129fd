"""Expert parallelism: each token goes by all-to-all to the ranks that hold its experts, and the results come back.

No token is dropped, so the sizes of the messages depend on the routing. The ranks exchange their counts first, and
the host waits for those once in each layer's forward pass.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Route:
    """The way of one pass's assignments to their experts and back. Here all experts are on this rank.

    An assignment is one token with one of its experts.
    """

    def __init__(self, counts: Tensor) -> None:
        self.ends = counts.cumsum(0, dtype=torch.int32)
        """Where the rows of each of this rank's experts end, among those that `dispatch` returns."""

    def dispatch(self, rows: Tensor) -> Tensor:
        """From a row for each of this rank's assignments, sorted by expert, to the rows for this rank's experts."""
        return rows

    def combine(self, rows: Tensor) -> Tensor:
        """The reverse of `dispatch`."""
        return rows


class _RouteOverRanks(Route):
    """Rows arrive rank by rank. They are then sorted by expert, and stay in the order of the ranks within each."""

    def __init__(self, counts: Tensor, group: dist.ProcessGroup) -> None:
        leaving = counts.view(group.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=group)
        super().__init__(arriving.sum(0))
        self._group, (ranks, experts) = group, arriving.shape
        self._sent, self._received = _on_host(torch.stack((leaving, arriving)).sum(2))
        of_block = torch.arange(experts, device=counts.device).repeat(ranks)
        of_row = of_block.repeat_interleave(arriving.flatten(), output_size=sum(self._received))
        self._by_expert = of_row.argsort(stable=True)
        self._by_rank = self._by_expert.argsort()

    def dispatch(self, rows: Tensor) -> Tensor:
        arrived = _AllToAll.apply(rows, self._sent, self._received, self._group)
        by_expert: Tensor = _Permute.apply(arrived, self._by_expert, self._by_rank)
        return by_expert

    def combine(self, rows: Tensor) -> Tensor:
        by_rank = _Permute.apply(rows, self._by_rank, self._by_expert)
        returned: Tensor = _AllToAll.apply(by_rank, self._received, self._sent, self._group)
        return returned


def _on_host(sizes: Tensor) -> list[list[int]]:
    """`tolist` alone would wait too, but the watchdog would not know that this rank waits for others."""
    copy = sizes.to("cpu", non_blocking=True)
    if sizes.is_cuda:
        torch.cuda.current_stream().synchronize()
    return copy.tolist()


class ExpertExchange(nn.Module):
    """The part of a mixture of experts that knows where its experts are. An engine that shares them out tells it."""

    group: dist.ProcessGroup | None = None

    def route(self, counts: Tensor) -> Route:
        """`counts` has this rank's assignments to each of the layer's experts. The group's ranks call it together."""
        return Route(counts) if self.group is None else _RouteOverRanks(counts, self.group)


def spread_experts(module: nn.Module, group: dist.ProcessGroup) -> None:
    """From now on the module's mixtures send their tokens to the group's ranks. See `ParamStore.share_out_experts`."""
    for exchange in module.modules():
        if isinstance(exchange, ExpertExchange):
            exchange.group = group


class _AllToAll(torch.autograd.Function):
    """Runs of rows go to the group's ranks, and their gradients come back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class _Permute(torch.autograd.Function):
    """`index_select` by a permutation. Its gradient is a gather too. torch's would zero a tensor and add to it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.inverse), None, None
