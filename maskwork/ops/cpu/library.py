"""The compiled kernels: finding the build for this CPU, and calling into it."""

import ctypes
import importlib.util
from typing import Any

import torch
from torch import Tensor

from maskwork.errors import UserError
from maskwork.ops.randomness import Dropout

_BUILDS = {"AVX512": ("avx512", "avx2", "portable"), "AVX2": ("avx2", "portable")}


def usable_builds() -> tuple[str, ...]:
    """The instruction sets that are built and that this CPU runs, widest first."""
    wanted = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("portable",))
    return tuple(build for build in wanted if _path(build))


def _path(build: str) -> str | None:
    spec = importlib.util.find_spec(f"maskwork.ops.cpu._{build}")
    return spec.origin if spec else None


class Values(ctypes.Structure):
    """A tensor's elements, as vectors.h takes them."""

    _fields_ = (("data", ctypes.c_void_p), ("bf16", ctypes.c_int64))


_NO_VALUES = Values()


class DropoutCall(ctypes.Structure):
    """`Dropout` of randomness.h."""

    _fields_ = (
        ("ids", ctypes.c_void_p),
        ("key", ctypes.c_uint64),
        ("offset", ctypes.c_int64),
        ("threshold", ctypes.c_int64),
        ("scale", ctypes.c_double),
    )


def typed_fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Several fields of one type, for a structure."""
    return [(name, kind) for name in names.split()]


class Arguments:
    """Turns tensors into pointers, and keeps any copy that it had to make alive for the call.

    The kernels read and write fp32 and bf16. fp16 goes through fp32.
    """

    def __init__(self) -> None:
        self._alive: list[Tensor] = []
        self._widened: list[tuple[Tensor, Tensor]] = []

    def pointer(self, x: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
        if x is None:
            return None
        if x.dtype != dtype or not x.is_contiguous():
            x = x.to(dtype).contiguous()
        self._alive.append(x)
        return x.data_ptr()

    def values(self, x: Tensor | None) -> Values:
        if x is None:
            return _NO_VALUES
        bf16 = x.dtype == torch.bfloat16
        return Values(self.pointer(x, torch.bfloat16 if bf16 else torch.float32), bf16)

    def output(self, x: Tensor | None) -> Values:
        """A tensor that the kernel writes. It is complete after `write_back`."""
        values = self.values(x)
        if x is not None and self._alive[-1] is not x:
            self._widened.append((x, self._alive[-1]))
        return values

    def write_back(self) -> None:
        for x, widened in self._widened:
            x.copy_(widened)

    def dropout(self, drop: Dropout | None) -> DropoutCall:
        if drop is None:
            return DropoutCall()
        ids = self.pointer(drop.ids, torch.int64)
        return DropoutCall(ids, int(drop.key), drop.offset, drop.threshold, drop.scale)


class Library:
    """One build. `library("name", ...)` calls a kernel, adding torch's number of threads."""

    def __init__(self, build: str | None = None) -> None:
        builds = usable_builds()
        if not builds:
            raise UserError("Its C++ kernels were not built; install a C++17 compiler and reinstall maskwork.")
        self.build = build or builds[0]
        try:
            self._handle = ctypes.CDLL(_path(self.build))
        except OSError as error:
            raise UserError(f"Its C++ kernels cannot be loaded ({error}); reinstall maskwork.") from error

    def __call__(self, kernel: str, *arguments: Any) -> None:
        function = getattr(self._handle, kernel)
        if function.argtypes is None:
            function.argtypes = [*map(_c_type, arguments), ctypes.c_int64]
        function(*[x.data_ptr() if isinstance(x, Tensor) else x for x in arguments], torch.get_num_threads())


class Kernels:
    """The calls into one op's kernels."""

    def __init__(self, library: Library) -> None:
        self.library = library


def _c_type(value: object) -> Any:
    """`Values` go by value, and other structures by reference."""
    if isinstance(value, ctypes.Structure):
        return Values if isinstance(value, Values) else ctypes.POINTER(type(value))
    if isinstance(value, int | float):
        return ctypes.c_int64 if isinstance(value, int) else ctypes.c_double
    return ctypes.c_void_p
