"""The choices that attention makes for each score: dropout, visibility and XLNet's segments.

Each is a comparison and a select. Given `tl.where`, LLVM packs the comparisons of a tile into bit vectors and unpacks
them again, which about doubles their instructions. So with `PTX` each is inline assembly, which LLVM leaves alone.
All arguments broadcast.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.hashing import is_kept

# $0 is the result and $1 the score. 0fFF800000 is minus infinity.
_DROP = tl.constexpr(
    "{ .reg .pred p; .reg .s32 t; mad.lo.s32 t, $2, $4, $3; setp.ge.s32 p, t, $5; selp.f32 $0, $1, 0f00000000, p; }"
)
_HIDE = tl.constexpr(
    "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, 0fFF800000, p; }"
)
_ADD_WHERE_EQUAL = tl.constexpr("{ .reg .pred p; setp.eq.s32 p, $3, $4; mov.f32 $0, $1; @p add.f32 $0, $1, $2; }")


@triton.jit
def drop(x: T, multiplier: T, addend: T, column: T, threshold: T, PTX: tl.constexpr) -> T:
    """x where dropout keeps it, and zero elsewhere."""
    if PTX:
        x = tl.inline_asm_elementwise(
            _DROP, "=f,f,r,r,r,r", [x, multiplier, addend, column, threshold], tl.float32, True, 1
        )
    else:
        x = tl.where(is_kept(multiplier, addend, column, threshold), x, 0.0)
    return x


@triton.jit
def hide(qk: T, word: T, bit: T, PTX: tl.constexpr) -> T:
    """Minus infinity where that bit of the word is not set."""
    if PTX:
        qk = tl.inline_asm_elementwise(_HIDE, "=f,f,r,r", [qk, word, bit], tl.float32, True, 1)
    else:
        qk = tl.where(word & bit != 0, qk, float("-inf"))
    return qk


@triton.jit
def add_where_equal(x: T, addend: T, first: T, second: T, PTX: tl.constexpr) -> T:
    if PTX:
        x = tl.inline_asm_elementwise(_ADD_WHERE_EQUAL, "=f,f,f,r,r", [x, addend, first, second], tl.float32, True, 1)
    else:
        x = tl.where(first == second, x + addend, x)
    return x
