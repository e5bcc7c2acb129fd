"""What Python code sees of a tensor's place: `.device`, `.to(...)`, the `device` argument of a factory, and so on.

C++ code goes on seeing CPU tensors, and so does the simulator's own work.
"""

import functools

import torch

from tests.simulated_cuda import report
from tests.simulated_cuda.memory import gpu_of, is_pinned, memory_of
from tests.simulated_cuda.ops import Destination, allocating_on, is_observed, touch_from_the_host, unobserved
from tests.simulated_cuda.streams import current, host_wait

_FACTORIES = (
    "arange empty empty_strided eye full linspace logspace ones rand randint randn randperm scalar_tensor "
    "tril_indices triu_indices zeros"
).split()
_LIKE_FACTORIES = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like".split()
_NEW_METHODS = "new_empty new_empty_strided new_full new_ones new_zeros".split()
_real = torch._C.TensorBase


def gpu_named(device):
    """The index of the GPU that a `device` argument names, or None for the host."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return current.gpu if device.index is None else device.index


def _is_meta(device):
    return not isinstance(device, int) and torch.device(device).type == "meta"


def _seen_on_gpu(tensor):
    return is_observed() and gpu_of(tensor) is not None


def _device(tensor):
    return torch.device("cuda", gpu_of(tensor)) if _seen_on_gpu(tensor) else _real.device.__get__(tensor)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu, non_blocking):
        ctx.source = gpu_of(tensor)
        # torch pins the result of a copy to the host that does not block.
        with allocating_on(Destination(gpu, pinned=gpu is None and non_blocking)):
            moved = torch.ops.aten.empty_like(tensor)
        return moved.copy_(tensor, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.source, False), None, None


def _to(tensor, *args, device=None, dtype=None, non_blocking=False, copy=False, **options):
    flags = [non_blocking, copy]
    positional_flags = [value for value in args if isinstance(value, bool)]
    non_blocking, copy = positional_flags + flags[len(positional_flags) :]
    for value in args:
        if isinstance(value, torch.Tensor):
            device, dtype = value.device, value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif value is not None and not isinstance(value, bool):
            device = value
    if not is_observed() or tensor.is_meta or (device is not None and _is_meta(device)):
        return _real.to(tensor, device=device, dtype=dtype, copy=copy, **options)
    moves = device is not None and gpu_named(device) != gpu_of(tensor)
    converted = _real.to(tensor, dtype=dtype, copy=copy and not moves, **options)
    return _Move.apply(converted, gpu_named(device), non_blocking) if moves else converted


def _cuda(tensor, device=None, non_blocking=False):
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking)


def _pin_memory(tensor, device=None):
    if _seen_on_gpu(tensor):
        raise report.fault(f"a device tensor is pinned at {report.call_site()}")
    return tensor if is_pinned(tensor) else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _numpy(tensor, *, force=False):
    if force:
        tensor = tensor.detach().cpu()
    if _seen_on_gpu(tensor):
        raise report.fault(f"a device tensor is given to numpy at {report.call_site()}")
    touch_from_the_host([tensor], [])
    with unobserved():
        return _real.numpy(tensor, force=force)


def _tolist(tensor):
    tensor = tensor.detach().cpu()
    touch_from_the_host([tensor], [])
    with unobserved():
        return _real.tolist(tensor)


def _type(tensor, *args, **options):
    result = _real.type(tensor, *args, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _seen_on_gpu(tensor) else result


def _placing(factory, default_device):
    """A factory that obeys `device` and `pin_memory`. `default_device` takes the factory's positional arguments."""

    @functools.wraps(factory)
    def make(*args, device=None, pin_memory=False, **options):
        if device is None:
            device = options["out"].device if options.get("out") is not None else default_device(*args)
        if not is_observed() or _is_meta(device):
            return factory(*args, device=device, **options)
        with allocating_on(Destination(gpu_named(device), pin_memory)):
            return factory(*args, device="cpu", **options)

    return make


def _uploading(factory):
    """A factory from data, which makes its tensor on the host and then copies it."""

    @functools.wraps(factory)
    def make(data, *args, device=None, pin_memory=False, requires_grad=False, **options):
        tensor = factory(data, *args, **options)
        if isinstance(data, list | tuple) and any(isinstance(x, torch.Tensor) and x.is_cuda for x in data):
            host_wait()
        if device is not None:
            tensor = tensor.to(device)
        if pin_memory:
            tensor = tensor.pin_memory()
        return tensor.requires_grad_() if requires_grad else tensor

    return make


def _new_tensor(tensor, data, *, dtype=None, device=None, **options):
    return torch.tensor(
        data, dtype=dtype or tensor.dtype, device=tensor.device if device is None else device, **options
    )


def install():
    members = {
        "device": property(_device),
        "is_cuda": property(_seen_on_gpu),
        "is_cpu": property(lambda tensor: _device(tensor).type == "cpu"),
        "get_device": lambda tensor: gpu_of(tensor) if _seen_on_gpu(tensor) else -1,
        "to": _to,
        "cpu": lambda tensor, **options: _to(tensor, "cpu", **options),
        "cuda": _cuda,
        "type": _type,
        "type_as": lambda tensor, other: _to(tensor, other),
        "pin_memory": _pin_memory,
        "is_pinned": is_pinned,
        "numpy": _numpy,
        "tolist": _tolist,
        "new_tensor": _new_tensor,
        "record_stream": lambda tensor, stream: memory_of(tensor).recorded_streams.add(stream),
    }
    for name in _NEW_METHODS:
        members[name] = _placing(getattr(_real, name), lambda like, *_: like.device)
    for name, member in members.items():
        setattr(torch.Tensor, name, member)
    for name in _FACTORIES:
        setattr(torch, name, _placing(getattr(torch, name), lambda *_: torch.get_default_device()))
    for name in _LIKE_FACTORIES:
        setattr(torch, name, _placing(getattr(torch, name), lambda like, *_: like.device))
    torch.tensor, torch.as_tensor = _uploading(torch.tensor), _uploading(torch.as_tensor)
