"""Single instructions that the compiler would not find, or would take apart.

Each is also written out, for Triton's interpreter.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY


@triton.jit
def _ternary(CODE: tl.constexpr, first, second, third):
    operands = tl.cast(first, tl.uint32), tl.cast(second, tl.uint32), tl.cast(third, tl.uint32)
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def masked_or(words, mask, others):
    if HAS_ASSEMBLY:
        return _ternary("lop3.b32 $0, $1, $2, $3, 0xEA;", words, mask, others).to(tl.int32)
    else:
        return words & mask | others


@triton.jit
def funnel_shift(high, low, SHIFT: tl.constexpr):
    """The low word of two unsigned ones, after a shift to the right."""
    if HAS_ASSEMBLY and SHIFT:
        return _ternary("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, SHIFT)
    else:
        return ((high.to(tl.uint64) << 32 | low) >> SHIFT).to(tl.uint32)


@triton.jit
def permute(low, high, selectors):
    """A byte permute: each of the lowest four nibbles picks one of the eight bytes of two words.

    A nibble's top bit asks for that byte's sign in all eight bits.
    """
    if HAS_ASSEMBLY:
        return _ternary("prmt.b32 $0, $1, $2, $3;", low, high, selectors).to(tl.int32)
    else:
        both = tl.cast(high, tl.uint32).to(tl.int64) << 32 | tl.cast(low, tl.uint32).to(tl.int64)
        word = 0
        for n in tl.static_range(4):
            nibble = selectors >> 4 * n & 15
            byte = (both >> nibble % 8 * 8 & 255).to(tl.int32)
            word |= (byte + nibble // 8 * (byte // 128 * 255 - byte)) << 8 * n
        return word


@triton.jit
def _in_pairs(CODE: tl.constexpr, operands):
    TYPES: tl.constexpr = "=r,r,r" if len(operands) == 2 else "=r,r,r,r"
    return tl.inline_asm_elementwise(CODE, TYPES, operands, tl.float16, True, 2)


@triton.jit
def subtract(x, y):
    """Of float16, two at a time, as are the next two."""
    return _in_pairs("sub.rn.f16x2 $0, $1, $2;", (x, y)) if HAS_ASSEMBLY else x - y


@triton.jit
def multiply(x, y):
    return _in_pairs("mul.rn.f16x2 $0, $1, $2;", (x, y)) if HAS_ASSEMBLY else x * y


@triton.jit
def multiply_add(x, y, z):
    if HAS_ASSEMBLY:
        return _in_pairs("fma.rn.f16x2 $0, $1, $2, $3;", (x, y, z))
    else:
        return (x.to(tl.float32) * y + z).to(tl.float16)
