"""Compile the Triton kernels ahead of time, without a GPU, and report what each needs.

Attention has hundreds of variants and each takes seconds, so by default a sample is compiled; `--all` takes every one.
"""

import argparse
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maskwork.ops.cases import Case, Cases
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.row_column_statistics import Block
from maskwork.ops.triton import Backend, launching
from maskwork.ops.triton.attention.launches import TILINGS
from maskwork.ops.triton.fp8 import TritonFp8Matmul

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_POINTERS = {
    **{dtype: f"*{name}" for name, dtype in TYPES.items()},
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


TERMS = ("none", "offset", "segments")
SIZES = (16, 32, 64, 128, 256)


class Variant(NamedTuple):
    """What decides the binaries of one attention layer, or with `terms` None, those of all the other ops."""

    type: str
    sm: int
    terms: str | None = None
    size: int = 64
    dropout: bool = True
    tiling: str = "triton"
    group: int = 1
    window: bool = False
    projected: bool = False
    """With rotations and the sums for a bias."""
    plain: bool = False
    private: bool = False


def every_variant() -> Iterator[Variant]:
    for choices in itertools.product(TYPES, SHARED_MEMORY, TERMS, SIZES, (True, False), TILINGS):
        variant = Variant(*choices)
        if variant.tiling == "triton" or (variant.type != "fp32" and variant.size <= 128):
            yield variant
            if variant.tiling == "triton":
                yield variant._replace(plain=True)
            if variant.terms == "none":  # No family has position terms as well as grouped heads or a window.
                for group, window, projected in list(itertools.product((1, 3), (False, True), (False, True)))[1:]:
                    yield variant._replace(group=group, window=window, projected=projected)
                yield from (variant._replace(private=True, window=window) for window in (False, True))


def sample_variants() -> Iterator[Variant]:
    """Each kind of attention at the usual head and at the one that needs most room, and every other choice once."""
    for terms, sm in itertools.product(TERMS, SHARED_MEMORY):
        yield from (Variant("bf16", sm, terms, 64), Variant("bf16", sm, terms, 128))
    for terms in TERMS:
        yield from (Variant("fp16", 80, terms, 32), Variant("fp16", 90, terms, 16, dropout=False))
        yield from (Variant("fp32", 80, terms, 128), Variant("fp32", 90, terms, 32, dropout=False))
        yield from (Variant("bf16", 90, terms, tiling=tiling) for tiling in TILINGS if tiling != "triton")
    yield Variant("bf16", 90, "none", 64, dropout=False, window=True, projected=True)
    yield Variant("bf16", 80, "none", 128, dropout=False, group=3, window=True, projected=True)
    yield from (Variant("bf16", sm, "none", 256, dropout=False, group=2, projected=True) for sm in SHARED_MEMORY)
    yield from (Variant("bf16", 80, "segments", 256), Variant("fp32", 80, "none", 256))
    yield from (Variant("bf16", 90, terms, plain=True) for terms in TERMS)
    yield Variant("bf16", 90, "none", window=True, plain=True, private=True)


def calls(cases: Cases, sizes: list[int]) -> Iterator[Case]:
    """Every combination that the models use, with attention for heads of these sizes."""
    for size, terms in itertools.product(sizes, TERMS):
        yield cases.attention(size=size, terms=terms)
    for rms in (False, True):
        yield cases.norm(channels=1024, rms=rms, bias=not rms)
        yield cases.dropout_add_norm(channels=1024, rms=rms, bias=not rms, norm_bias=not rms)
        yield cases.dropout_add(channels=1024, bias=not rms)
    yield from (cases.dropout(channels=1024), cases.dropout_add_norm(channels=1024, post_norm=True))
    for kind, (bias, gate) in itertools.product(
        ("relu", "gelu", "gelu_tanh"), ((True, False), (False, False), (False, True))
    ):
        yield cases.activation(channels=4096, kind=kind, bias=bias, gate=gate)
    yield cases.activation(channels=4096, kind="silu", bias=False, gate=True)
    yield from (cases.rotary(size=64), cases.rotary(size=128, norm=True).with_main_grads())
    yield from (cases.linear_cross_entropy(), cases.linear_cross_entropy(bias=False))
    yield from (cases.linear_distillation(), cases.linear_sample())
    yield cases.lstm(steps=1, cell=64, projection=32)


def compile_launch(kernel: Any, arguments: dict[str, Any], architecture: int) -> Any:
    """The binary that a launch would run, specialised on its arguments as Triton does."""
    arguments = dict(arguments)
    options = {name: arguments.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in arguments}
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
        if (pointer or (signature[name] == "i32" and value % 16 == 0)) and not parameter.do_not_specialize:
            aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def inspect_binary(compiled: Any, *command: str) -> str:
    """What one of NVIDIA's tools, which come with Triton, prints about a binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        return subprocess.run([*command, binary.name], capture_output=True, text=True, check=True).stdout


def resources(compiled: Any) -> dict[str, int]:
    """Bytes of shared memory, registers per thread, and bytes per thread that did not fit in them."""
    usage = inspect_binary(compiled, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled}


def is_serialised(compiled: Any) -> bool:
    """Whether ptxas has given up on overlapping Hopper's products, and waits after each of their instructions."""
    if "wgmma" not in compiled.asm["ptx"]:
        return False
    code = inspect_binary(compiled, triton.knobs.nvidia.nvdisasm.path, "-c")
    return code.count("WARPGROUP.ARRIVE") >= code.count("HGMMA") > 2


def compile_variant(variant: Variant) -> list[dict[str, Any]]:
    """A row of the report for each launch."""
    rows: list[dict[str, Any]] = []

    def instead(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        compiled = compile_launch(kernel, arguments, variant.sm)
        products = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", compiled.asm["ptx"]))
        row = {"type": variant.type, "sm": variant.sm, "kernel": kernel.__name__, "variant": _label(variant, arguments)}
        row |= resources(compiled) | {"products": "+".join(sorted(products)) or "none"}
        rows.append(row | {"serialised": is_serialised(compiled)})

    cases, backend = Cases(dtype=TYPES[variant.type]), Backend(torch.device("cuda"))
    with mock.patch.object(launching, "launch", instead):
        if variant.terms:
            case = cases.attention(
                2, 71, 71, 2 * variant.group, variant.size, terms=variant.terms, p=0.1 if variant.dropout else 0,
                group=variant.group, radius=9 if variant.window else None,
                pattern="private" if variant.private else "mixed",
            )  # fmt: skip
            if variant.projected:
                case = cases.projected(case, rotary=True, bias=True)
            case.results(FusedAttention(replace(TILINGS[variant.tiling], plain=variant.plain)).attention)
        else:
            for case in calls(cases, sizes=[]):
                case.results(getattr(backend, case.op))
            fp8, matrix = TritonFp8Matmul(), cases.floats(256, 256)
            fp8.cast(matrix)
            for transposed in (False, True):
                fp8.cast_weight(matrix, transposed)
            cases.activation(channels=256, kind="silu", bias=False, gate=True).results(fp8.activation)
            if variant.type == "fp32":
                lines = backend.row_column_statistics([Block(0, 8, 8, 0, 8)], torch.device("cpu"))
                for operation in (lines.add_squares, lines.scale):
                    operation(torch.empty(64), torch.empty(16))
    return rows


def _label(variant: Variant, arguments: dict[str, Any]) -> str:
    if variant.terms:
        return " ".join(f"{name}={value}" for name, value in variant._asdict().items() if name not in ("type", "sm"))
    constants = {name: arguments[name] for name in ("KIND", "RMS", "BACKWARD", "HALF") if name in arguments}
    return " ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in constants.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every variant of attention, which takes hours of CPU time")
    parser.add_argument("--types", nargs="+", default=list(TYPES))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()
    attention = [one for one in (every_variant() if options.all else sample_variants()) if one.size in options.sizes]
    others = itertools.starmap(Variant, itertools.product(TYPES, SHARED_MEMORY))
    variants = [variant for variant in (*attention, *others) if variant.type in options.types]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = [row for part in pool.map(compile_variant, variants, 1) for row in part]
    print("\t".join(rows[0]), *("\t".join(map(str, row.values())) for row in rows), sep="\n")
    too_large = [row for row in rows if row["shared"] > SHARED_MEMORY[row["sm"]]]
    sys.exit(f"Over the limit of shared memory: {too_large}" if too_large else 0)


if __name__ == "__main__":
    main()
