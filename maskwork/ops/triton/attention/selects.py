"""The choices that attention makes for each score: dropout, visibility and XLNet's segments.

Each is a comparison and a select. Given `tl.where`, LLVM packs the comparisons of a tile into bit vectors and unpacks
them again, which about doubles their instructions. So with `PTX` each is inline assembly, which LLVM leaves alone.
All arguments broadcast.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention.tiles import within
from maskwork.ops.triton.hashing import is_kept

# $0 is the result and $1 the score. 0fFF800000 is minus infinity.
_DROP = tl.constexpr(
    "{ .reg .pred p; .reg .s32 t; mad.lo.s32 t, $2, $4, $3; setp.ge.s32 p, t, $5; selp.f32 $0, $1, 0f00000000, p; }"
)
_HIDE = tl.constexpr(
    "{ .reg .pred p; setp.eq.s32 p, $2, $4; setp.le.and.s32 p, $5, $3, p; selp.f32 $0, $1, 0fFF800000, p; }"
)
_HIDE_IN_WINDOW = tl.constexpr(
    "{ .reg .pred p; .reg .s32 t; sub.s32 t, $7, $6; setp.lt.u32 p, t, $8; setp.eq.and.s32 p, $2, $4, p; "
    "setp.le.and.s32 p, $5, $3, p; selp.f32 $0, $1, 0fFF800000, p; }"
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
def hide(qk: T, query_document: T, query_rank: T, key_document: T, key_rank: T, PTX: tl.constexpr) -> T:
    if PTX:
        qk = tl.inline_asm_elementwise(
            _HIDE, "=f,f,r,r,r,r", [qk, query_document, query_rank, key_document, key_rank], tl.float32, True, 1
        )
    else:
        qk = tl.where((query_document == key_document) & (key_rank <= query_rank), qk, float("-inf"))
    return qk


@triton.jit
def hide_in_window(
    qk: T, query_document: T, query_rank: T, key_document: T, key_rank: T,
    own_position: T, other_position: T, radius: T, PTX: tl.constexpr,
) -> T:  # fmt: skip
    """`hide`, and also where the two positions are further apart than `radius`."""
    earliest, extent = own_position - radius, 2 * radius + 1
    if PTX:
        qk = tl.inline_asm_elementwise(
            _HIDE_IN_WINDOW, "=f,f,r,r,r,r,r,r,r",
            [qk, query_document, query_rank, key_document, key_rank, earliest, other_position, extent],
            tl.float32, True, 1,
        )  # fmt: skip
    else:
        qk = hide(qk, query_document, query_rank, key_document, key_rank, PTX)
        qk = tl.where(within(other_position - earliest, 0, extent), qk, float("-inf"))
    return qk


@triton.jit
def add_where_equal(x: T, addend: T, first: T, second: T, PTX: tl.constexpr) -> T:
    if PTX:
        x = tl.inline_asm_elementwise(_ADD_WHERE_EQUAL, "=f,f,f,r,r", [x, addend, first, second], tl.float32, True, 1)
    else:
        x = tl.where(first == second, x + addend, x)
    return x
