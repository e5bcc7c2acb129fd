"""Triton's kernels on the simulated device: each is one launch, run by Triton's interpreter."""

import functools
import sys

import torch

from maskwork.ops import backends
from tests.simulated_cuda import ops
from tests.simulated_cuda.streams import current


def install(enabled, dry):
    if not enabled:
        sys.modules["maskwork.ops.triton"] = None  # Importing it then raises ImportError.
        backends._BY_DEVICE["cuda"] = "reference"
        return
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from tests.ops import assembly

    assembly.add_assembly()
    assembly.add_bf16()
    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **named):
        if warmup:  # It would only be compiled.
            return
        tensors = ops.tensors_in([*args, *named.values()])
        ops.require_current_gpu(tensors, f"the kernel {kernel.__name__}")
        name, launch, written = f"triton {kernel.__name__}", functools.partial(interpret, kernel, warmup=warmup), []
        if capture := current.stream.capture:
            capture.will_write(tensors)
        if not dry:
            with ops.unobserved():
                before = [_bytes_of(tensor) for tensor in tensors]
                launch(*args, grid=grid, **named)
                # A kernel's signature does not say what it writes.
                written = [x for x, old in zip(tensors, before, strict=True) if not torch.equal(_bytes_of(x), old)]
        if capture:
            capture.add(name, functools.partial(launch, grid=grid), args, named, written)
        else:
            ops.launch(name, tensors, written)

    # TRITON_INTERPRET would come too late: Triton reads it at import, which DeepSpeed has done.
    interpreted = functools.cache(InterpretedFunction)
    InterpretedFunction.run = run
    JITFunction.run = lambda kernel, *args, **named: interpreted(kernel.fn).run(*args, **named)
    JITFunction.__call__ = lambda helper, *args, **named: interpreted(helper.fn)(*args, **named)


def _bytes_of(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
