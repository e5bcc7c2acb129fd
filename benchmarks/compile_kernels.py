"""Compile every variant of every Triton kernel ahead of time, without a GPU, and report what each needs."""

import argparse
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maskwork.ops.cases import Case, Cases
from maskwork.ops.triton import Backend, launching

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_POINTERS = {**{dtype: f"*{name}" for name, dtype in TYPES.items()}, torch.int32: "*i32", torch.int64: "*i64"}


def calls(cases: Cases, sizes: list[int]) -> Iterator[Case]:
    """Every combination that the models use."""
    for size, terms in itertools.product(sizes, ("none", "offset", "segments")):
        yield cases.attention(size=size, terms=terms)
    for rms in (False, True):
        yield cases.norm(channels=1024, rms=rms, bias=not rms)
        yield cases.dropout_add_norm(channels=1024, rms=rms, bias=not rms, norm_bias=not rms)
        yield cases.dropout_add(channels=1024, bias=not rms)
    yield cases.dropout(channels=1024)
    for kind, (bias, gate) in itertools.product(
        ("relu", "gelu", "gelu_tanh"), ((True, False), (False, False), (False, True))
    ):
        yield cases.activation(channels=4096, kind=kind, bias=bias, gate=gate)
    yield cases.linear_cross_entropy()


def compile_launch(kernel: Any, arguments: dict[str, Any], architecture: int) -> dict[str, Any]:
    options = {name: arguments.pop(name) for name in ("num_warps", "num_stages") if name in arguments}
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        pointer = isinstance(value, torch.Tensor)
        signature[name] = (
            _POINTERS[value.dtype]
            if pointer
            else "fp32"
            if isinstance(value, float)
            else "i32"
            if -(2**31) <= value < 2**31
            else "i64"
        )
        if pointer or (signature[name] == "i32" and value % 16 == 0 and not parameter.do_not_specialize):
            aligned[index,] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32), options
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name], text=True
        )
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    variant = " ".join(
        f"{name}={getattr(value, '__name__', value)}"
        for name, value in constants.items()
        if name in ("TERMS", "SIZE", "KIND", "RMS")
    )
    return {
        "kernel": kernel.__name__,
        "variant": variant,
        "shared": compiled.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "tensor cores": "mma" in compiled.asm["ptx"],
    }


def compile_all(target: tuple[str, int, list[int]]) -> list[dict[str, Any]]:
    precision, architecture, sizes = target
    rows: list[dict[str, Any]] = []
    backend = Backend(torch.device("cuda"))

    def instead(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        rows.append({"type": precision, "sm": architecture} | compile_launch(kernel, arguments, architecture))

    with mock.patch.object(launching, "launch", instead):
        for case in calls(Cases(dtype=TYPES[precision]), sizes):
            case.results(getattr(backend, case.op))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=list(TYPES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[16, 32, 64, 128])
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool() as pool:
        targets = [
            (precision, architecture, options.sizes) for precision in options.types for architecture in SHARED_MEMORY
        ]
        rows = [row for part in pool.map(compile_all, targets, 1) for row in part]
    print("\t".join(rows[0]), *("\t".join(map(str, row.values())) for row in rows), sep="\n")
    too_large = [row for row in rows if row["shared"] > SHARED_MEMORY[row["sm"]]]
    sys.exit(f"Over the limit of shared memory: {too_large}" if too_large else 0)


if __name__ == "__main__":
    main()
