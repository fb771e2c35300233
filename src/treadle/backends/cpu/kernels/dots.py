"""Dot products within each 32-bit lane: all that differs between the instruction sets."""

from functools import reduce
from typing import Any

from llvmlite import ir

from treadle.backends.cpu.kernels.language import FLOATS, I8, I16, I32, INTS, ISA, LANES, call_llvm
from treadle.backends.cpu.kernels.tiles import lanewise

_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_VNNI = f"llvm.x86.avx512.{{}}.{32 * LANES}"


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _widening_dot(b: Any, x: Any, y: Any) -> Any:
    """Multiply signed shorts, and add each pair of neighbours. LLVM knows this pattern."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(x, wide), b.sext(y, wide))
    pairs = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return b.add(*(b.shuffle_vector(products, products, picks) for picks in pairs))


def _dot_bytes(b: Any, sums: Any, codes: Any, x: Any, signed: bool) -> Any:
    codes, x = b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES)
    if ISA.has_vnni:
        return call_llvm(b, _VNNI.format("vpdpbusd"), INTS, sums, codes, x)
    if ISA.name == "neon-dot":
        return call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, codes, x)
    if ISA.name == "avx2":
        if signed:  # with the sign moved to x, pairs of products stay within 16 bits
            x, codes = (call_llvm(b, "llvm.x86.avx2.psign.b", _BYTES, v, codes) for v in (x, codes))
        pairs = call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, codes, x)
        return b.add(sums, call_llvm(b, "llvm.x86.avx2.pmadd.wd", INTS, pairs, _SHORTS(1)))

    def shorts(vector: Any, shift: int) -> Any:
        return b.ashr(b.shl(b.bitcast(vector, _SHORTS), _SHORTS(shift)), _SHORTS(8))

    return reduce(b.add, (_widening_dot(b, shorts(codes, s), shorts(x, s)) for s in (0, 8)), sums)


@lanewise()
def dot_codes(b: Any, sums: Any, codes: Any, x: Any) -> Any:
    """Add four unsigned codes times four int8. Without VNNI, codes have at most 7 bits."""
    return _dot_bytes(b, sums, codes, x, signed=False)


@lanewise()
def dot_signed_codes(b: Any, sums: Any, codes: Any, x: Any) -> Any:
    """Add four int8 times four int8 above -128. For processors without VNNI."""
    return _dot_bytes(b, sums, codes, x, signed=True)


@lanewise()
def dot_shorts(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Add two int16 times two int16."""
    x, y = b.bitcast(x, _SHORTS), b.bitcast(y, _SHORTS)
    if ISA.has_vnni:
        return call_llvm(b, _VNNI.format("vpdpwssd"), INTS, sums, x, y)
    if ISA.name == "avx2":
        return b.add(sums, call_llvm(b, "llvm.x86.avx2.pmadd.wd", INTS, x, y))
    return b.add(sums, _widening_dot(b, x, y))


@lanewise()
def dot_bfloats(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Add two bfloat16 times two bfloat16, in float32. Only where the processor has it."""
    pairs = (b.bitcast(v, ir.VectorType(_BFloat(), 2 * LANES)) for v in (x, y))
    return call_llvm(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
