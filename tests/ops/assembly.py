"""What Triton's interpreter lacks: the few PTX instructions of our inline assembly, and bf16 arithmetic."""

import operator
import re

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TYPES = {"f32": np.float32, "s32": np.int32, "b32": np.int32}
_OPERATIONS = {
    "mov": lambda a: a,
    "add": operator.add,
    "and": operator.and_,
    "mad.lo": lambda a, b, c: a * b + c,
    "selp": lambda a, b, p: np.where(p, a, b),
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "ge")},
}


def run_ptx(text, constraints, operands):
    """The value of $0. As on a GPU, a register is 32 bits that each instruction reads as its own type."""
    assert constraints.split(",") == ["=f", *("f" if x.dtype == np.float32 else "r" for x in operands)]
    registers = {f"${index}": np.ascontiguousarray(x) for index, x in enumerate(operands, 1)}

    def read(name, kind):
        value = np.array([int(name.removeprefix("0f"), 16)], np.uint32) if name[0] == "0" else registers[name]
        return value if value.dtype == bool else value.view(_TYPES[kind])

    for statement in text.strip("{ }").split(";")[:-1]:
        if not statement.strip().startswith(".reg"):
            guard, name, kind, listed = re.fullmatch(r" *(?:@(\w+) )?([\w.]+)\.(\w+) (.*)", statement).groups()
            target, *sources = listed.split(", ")
            result = _OPERATIONS[name](*(read(source, kind) for source in sources))
            registers[target] = np.where(registers[guard], result, registers[target]) if guard else result
    return registers["$0"]


def add_assembly():
    class Call:
        def __init__(self, builder, text, constraints, values, types, is_pure, pack):
            self.result = TensorHandle(run_ptx(text, constraints, [value.data for value in values]), tl.float32)

        def get_result(self, index):
            return self.result

    InterpreterBuilder.create_inline_asm = lambda *arguments: Call(*arguments)


def add_bf16():
    """The interpreter holds bf16 as integers, multiplies them as such, and rounds to them toward zero."""
    dot = InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(data):
        narrow = torch.from_numpy(np.array(data, np.float32)).bfloat16()
        return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)

    def cast(builder, x, target, cast=InterpreterBuilder.cast_impl):
        return rounded(widened(x).data) if target.scalar == tl.bfloat16 else cast(builder, widened(x), target)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest)
