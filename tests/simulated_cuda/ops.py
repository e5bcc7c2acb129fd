"""Every torch op passes through here: it is checked, counted, put on a stream, and then run on the CPU."""

import functools
import math
import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.simulated_cuda import dry, report
from tests.simulated_cuda.memory import gpu_of, is_pinned, memory_of, place, touch
from tests.simulated_cuda.streams import current, host_wait

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_addmm_activation"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_METADATA_ONLY = {"_unsafe_view", "is_same_size", "_has_compatible_shallow_copy_type", "sym_size", "sym_stride"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

unobserved = _disable_current_modes
"""A block in which tensors are the CPU tensors that they really are."""


def is_observed():
    return torch._C._len_torch_dispatch_stack() > 0


class Destination(NamedTuple):
    gpu: int | None
    pinned: bool = False


class _Requested(threading.local):
    destination = None


_requested = _Requested()


@contextmanager
def allocating_on(destination):
    """The dispatcher is only ever told of the CPU, so a call's `device` and `pin_memory` come this way."""
    outer, _requested.destination = _requested.destination, destination
    try:
        yield
    finally:
        _requested.destination = outer


class Traits:
    """What an op's schema and tags say about it."""

    def __init__(self, op):
        self.name = name = op.overloadpacket.__name__
        self.moves_no_data = op.is_view or torch.Tag.inplace_view in op.tags or name in _METADATA_ONLY
        self.only_allocates = name.startswith(("empty", "new_empty"))
        self.reads_values = not (name.startswith("new_") or name.endswith("_like"))
        self.tells_the_host = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))
        self.is_composite = op.has_kernel_for_dispatch_key(_COMPOSITE)
        self.argument_names = [argument.name for argument in op._schema.arguments]
        self.written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


_traits = functools.cache(Traits)


class Dispatcher(TorchDispatchMode):
    is_dry = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against it costs time in every op.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, traits = kwargs or {}, _traits(op)
        if traits.is_composite and torch.is_inference_mode_enabled():
            # In other modes autograd has already taken such an op apart.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if traits.moves_no_data or op.namespace in ("c10d", "profiler"):
            return op(*args, **kwargs)
        named = dict(zip(traits.argument_names, args, strict=False)) | kwargs
        inputs = tensors_in(named.values())
        gpu, guessed = _gpu_to_run_on(traits, named, inputs)
        waits = gpu is not None and _blocks_the_host(traits, named)
        capture = current.stream.capture if gpu is not None or guessed else None
        overwritten = tensors_in(named.get(name) for name in traits.written)
        if capture:
            capture.will_write(overwritten)
        if self.is_dry and gpu is not None and not traits.only_allocates and dry.skips(op, inputs):
            result = dry.result_of(op, args, kwargs, [named[name] for name in traits.written])
        else:
            result = _run(op, *args, **kwargs)
        outputs = tensors_in([result])
        given = {id(x.untyped_storage()) for x in inputs}
        made = [x for x in outputs if id(x.untyped_storage()) not in given]
        for tensor in made:
            place(tensor, *(_requested.destination or Destination(gpu)), guessed=guessed)
        if capture:
            if waits:
                host_wait()
            capture.allocated(made)
            if not traits.only_allocates:
                capture.add(traits.name, functools.partial(_run, op), args, kwargs, overwritten, outputs, made)
        elif not traits.only_allocates and (inputs or outputs):
            written, read = made + overwritten, inputs if traits.reads_values else []
            if gpu is None:
                touch_from_the_host(read, written)
            else:
                launch(traits.name, read, written)
        if gpu is not None and traits.name in _PRODUCTS:
            _count_product([x for x in inputs + outputs if x.dim() > 1])
        if waits:
            host_wait()
        return result


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if not value.is_meta:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def launch(name, read, written):
    """Put a kernel on the current stream."""
    stream, site = current.stream, report.call_site()
    stream.tick()
    report.count("launches", name)
    for tensor in read:
        touch(tensor, stream, False, site)
    for tensor in written:
        touch(tensor, stream, True, site)


def touch_from_the_host(read, written):
    for tensors, is_written in ((read, False), (written, True)):
        for tensor in filter(is_pinned, tensors):
            touch(tensor, None, is_written, report.call_site())


def require_current_gpu(tensors, user):
    """For Triton and NCCL, which take no host tensors at all."""
    for tensor in tensors:
        _settle(tensor, current.gpu)
        if gpu_of(tensor) is None:
            raise report.fault(f"a host tensor is given to {user} at {report.call_site()}")
        if gpu_of(tensor) != current.gpu:
            raise report.fault(f"a tensor of another GPU is given to {user} at {report.call_site()}")


def _gpu_to_run_on(traits, named, inputs):
    """The GPU's index or None for the host, and whether that is a guess. Raises if the inputs are on several."""
    if _requested.destination and not traits.tells_the_host:
        return _requested.destination.gpu, False
    memories = [memory_of(x) for x in inputs]
    if inputs and all(memory and memory.gpu == current.gpu and not memory.guessed for memory in memories):
        return current.gpu, False
    guesses = [x for x in inputs if _is_guessed(x)]
    certain = [x for x in inputs if not _is_guessed(x)]
    if traits.name != "copy_":
        certain = [x for x in certain if not _may_stay_on_the_host(x, traits, named)]
    places = {gpu_of(x) for x in certain}
    if not places and guesses:
        return gpu_of(guesses[0]), True
    if not inputs:
        in_backward_pass = torch._C._current_graph_task_id() != -1
        return (current.gpu if in_backward_pass else None), True
    if len(places) > 1 and traits.name != "copy_":
        mixed = "a host tensor" if None in places else "a tensor of another GPU"
        raise report.fault(f"{mixed} in the device op {traits.name} at {report.call_site()}")
    gpu = next(iter(places - {None}), None)
    for tensor in guesses:
        _settle(tensor, gpu)
    return gpu, False


def _is_guessed(tensor):
    memory = memory_of(tensor)
    return memory is not None and memory.guessed


def _settle(tensor, gpu):
    if not _is_guessed(tensor):
        return
    if gpu is not None and gpu_of(tensor) == gpu:
        memory_of(tensor).guessed = False
    else:
        place(tensor, gpu)


def _may_stay_on_the_host(tensor, traits, named):
    """CUDA ops take two kinds of host tensor: a scalar that they only read, and indices."""
    if gpu_of(tensor) is not None:
        return False
    if traits.name in _INDEXING and any(tensor is index for index in named["indices"]):
        return True
    return tensor.dim() == 0 and not any(tensor is named.get(name) for name in traits.written)


def _blocks_the_host(traits, named):
    if traits.name == "copy_":
        target, source = named["self"], named["src"]
        if gpu_of(target) is None:
            return not (named.get("non_blocking") and is_pinned(target))
        return gpu_of(source) is None and not named.get("non_blocking")
    if traits.name == "_grouped_mm":  # It has a kernel only for bf16. Otherwise it copies the offsets to the host.
        return named["self"].dtype != torch.bfloat16
    if traits.name in _INDEXING:
        indices = tensors_in(named["indices"])
        has_mask = any(index.dtype == torch.bool for index in indices)
        is_masked_fill = len(indices) == 1 and "values" in named and named["values"].dim() == 0
        return any(gpu_of(index) is None for index in indices) or (has_mask and not is_masked_fill)
    return traits.tells_the_host and named.get("output_size") is None


def _run(op, /, *args, **kwargs):
    """Only CUDA implements FP8 products with scales by block, and 16-bit products with a wider result."""
    if op is torch.ops.aten._scaled_mm_v2.default:
        dry.on_meta(op, args, kwargs)  # There torch checks the shapes and strides that CUDA asks for.
        return _block_scaled_product(*args, **kwargs)
    if op.overloadpacket.__name__ not in _PRODUCTS or "out_dtype" not in _traits(op).argument_names:
        return op(*args, **kwargs)
    named = dict(zip(_traits(op).argument_names, args, strict=False)) | kwargs
    wide = [x.to(named["out_dtype"]) for x in args if isinstance(x, torch.Tensor)]
    return op.overloadpacket(*wide, **{key: value for key, value in kwargs.items() if key != "out_dtype"})


def _block_scaled_product(a, b, scales_a, _recipe_a, _swizzle_a, scales_b, recipe_b, _swizzle_b, bias, out_dtype):
    """Each scale serves 128 elements along the sum, of one row or column or of 128."""
    assert bias is None
    (scale_a,), (scale_b,) = scales_a, scales_b
    if recipe_b == [F.ScalingType.BlockWise128x128.value]:
        scale_b = scale_b.T

    def scaled(matrix, scales):
        by_row = scales.repeat_interleave(len(matrix) // len(scales), 0)
        return matrix.float() * by_row.repeat_interleave(128, 1)[:, : matrix.shape[1]]

    return (scaled(a, scale_a) @ scaled(b.T, scale_b).T).to(out_dtype)


def _count_product(matrices):
    """The allocator aligns every storage, so what matters is each matrix's offset in it, and its strides."""
    offsets = []
    for matrix in matrices:
        strides = [stride for length, stride in zip(matrix.shape, matrix.stride(), strict=True) if length > 1]
        steps = [matrix.storage_offset(), *(stride for stride in strides if stride != 1)]
        offsets += [step * matrix.itemsize for step in steps]
    alignment = math.gcd(16, *offsets)
    report.count("products", str(alignment))
    if alignment < 16:
        report.count("misaligned", report.call_site())
        if max(matrix.numel() for matrix in matrices) >= 2**16:
            report.count("large_misaligned", report.call_site())


def install(is_dry):
    """A dispatch mode belongs to one thread, so each new thread gets its own."""
    Dispatcher.is_dry = is_dry
    start = threading.Thread.start

    def start_observed(thread):
        run = thread.run

        def run_observed():
            with Dispatcher():
                run()

        thread.run = run_observed
        start(thread)

    threading.Thread.start = start_observed
    Dispatcher().__enter__()
