"""ELMo's LSTM, one time step after another."""

import torch
from torch import Tensor

from maskwork.ops.reference.precision import widen


def lstm(
    gates_x: Tensor,
    recurrent_weight: Tensor,
    projection_weight: Tensor,
    h0: Tensor,
    c0: Tensor,
    lengths: Tensor,
    *,
    cell_clip: float | None,
    proj_clip: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """An LSTM with projection and clipping: the outputs [T, B, P], and the last h and c.

    `gates_x` [T >= 1, B, 4C] is the input's projection with its bias, in the order i, j, f, o; the forget
    gate gets 1 more here. The weights are [4C, P] and [P, C], the states [B, P] and [B, C].
    A row's state stands still after `lengths` [B] steps.
    """
    recurrent = widen(recurrent_weight).T
    projection = widen(projection_weight).T
    h, c, outputs = widen(h0), widen(c0), []
    for time, step in enumerate(widen(gates_x).unbind()):
        live = (time < lengths)[:, None]
        i, j, f, o = torch.addmm(step, h, recurrent).chunk(4, dim=1)
        c = torch.where(live, _clip(torch.sigmoid(f + 1) * c + torch.sigmoid(i) * torch.tanh(j), cell_clip), c)
        h = torch.where(live, _clip((torch.sigmoid(o) * torch.tanh(c)) @ projection, proj_clip), h)
        outputs.append(h)
    return torch.stack(outputs).to(gates_x.dtype), h.to(gates_x.dtype), c.to(gates_x.dtype)


def _clip(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)
