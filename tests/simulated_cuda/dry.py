"""A device that does no floating-point arithmetic, so that a full-sized model can be counted in seconds.

Shapes, types, strides and integers stay true. Large results get memory that is never touched. Small ones are made up:
finite, over 1 and all different, so that a step clips, applies, and gives each tensor a rate of its own.
"""

import torch
from torch.utils._pytree import tree_map_only

_SMALL = 2**16
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.copy_.default)
"""These may bring small results to the host."""


def skips(op, tensors):
    if op in _READS and tensors[0].numel() <= _SMALL:
        return False
    return any(tensor.is_floating_point() for tensor in tensors)


def result_of(op, args, kwargs, written):
    """What `op` would return, without its values. `written` are the arguments that it writes."""
    if written:
        return written[0] if op._schema.returns else None
    if kwargs.get("device") == torch.device("meta"):  # It was asked to have no memory.
        return op(*args, **kwargs)
    return tree_map_only(torch.Tensor, _unwritten, on_meta(op, args, kwargs))


def on_meta(op, args, kwargs):
    """The result of `op` on tensors of the same shapes, types and strides that have no memory."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: _like(tensor, "meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return op(*args, **kwargs)


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _unwritten(meta):
    tensor = _like(meta, "cpu")
    if tensor.numel() > _SMALL:
        return tensor
    return tensor.uniform_(2, 3) if tensor.is_floating_point() else tensor.zero_()
