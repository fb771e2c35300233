"""Dot products within each 32-bit lane: all that differs between the instruction sets."""

from functools import reduce
from typing import Any

from llvmlite import ir

from treadle.backends.cpu.kernels.language import (
    I8,
    I16,
    I32,
    INTS,
    ISA,
    LANES,
    Function,
    TileType,
    call_llvm,
    primitive,
)
from treadle.backends.cpu.kernels.tiles import lanewise

_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_VNNI = f"llvm.x86.avx512.{{}}.{32 * LANES}"
_LOOKUPS = {
    16: "llvm.x86.avx512.pshuf.b.512",
    8: "llvm.x86.avx2.pshuf.b",
    4: "llvm.aarch64.neon.tbl1.v16i8",
}


def _widening_dot(b: Any, x: Any, y: Any) -> Any:
    """Multiply signed shorts, and add each pair of neighbours. LLVM knows this pattern."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(x, wide), b.sext(y, wide))
    pairs = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return b.add(*(b.shuffle_vector(products, products, picks) for picks in pairs))


def _in_order(b: Any, sums: Any) -> Any:
    """An empty, opaque instruction. LLVM would regroup plain additions until registers run out."""
    return b.asm(ir.FunctionType(INTS, [INTS]), "", "=x,0", [sums], side_effect=True)


@lanewise()
def narrow_dot(b: Any, pairs: Any, codes: Any, x: Any) -> Any:
    """AVX2's dot product: adds two unsigned bytes times two signed ones to each int16."""
    codes, x = b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES)
    products = call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, codes, x)
    return _in_order(b, b.bitcast(b.add(b.bitcast(pairs, _SHORTS), products), INTS))


@lanewise()
def odd_bytes(b: Any, words: Any) -> Any:
    """Each word's second and fourth byte, as int16."""
    return b.bitcast(b.lshr(b.bitcast(words, _SHORTS), _SHORTS(8)), INTS)


@lanewise()
def dot_bytes(b: Any, sums: Any, codes: Any, x: Any) -> Any:
    """Add four codes times four int8. Only under VNNI are the codes unsigned."""
    codes, x = b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES)
    if ISA.has_vnni:
        return call_llvm(b, _VNNI.format("vpdpbusd"), INTS, sums, codes, x)
    if ISA.name == "neon-dot":
        return call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, codes, x)

    def shorts(vector: Any, shift: int) -> Any:
        return b.ashr(b.shl(b.bitcast(vector, _SHORTS), _SHORTS(shift)), _SHORTS(8))

    return reduce(b.add, (_widening_dot(b, shorts(codes, s), shorts(x, s)) for s in (0, 8)), sums)


@lanewise()
def dot_shorts(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Add two int16 times two int16."""
    x, y = b.bitcast(x, _SHORTS), b.bitcast(y, _SHORTS)
    if ISA.has_vnni:
        return call_llvm(b, _VNNI.format("vpdpwssd"), INTS, sums, x, y)
    if ISA.name == "avx2":
        return _in_order(b, b.add(sums, call_llvm(b, "llvm.x86.avx2.pmadd.wd", INTS, x, y)))
    return b.add(sums, _widening_dot(b, x, y))


@lanewise()
def short_fields(b: Any, words: Any, following: Any, start: Any, bits: Any) -> Any:
    """The signed field at this bit of each int16, which may run on into the following words."""

    def shorts(counts: Any) -> Any:
        return b.bitcast(b.mul(counts, INTS(0x10001)), _SHORTS)

    low, high = b.bitcast(words, _SHORTS), b.bitcast(following, _SHORTS)
    end, width = shorts(b.add(start, bits)), _SHORTS(16)
    joined = b.or_(b.lshr(low, b.sub(end, width)), b.shl(high, b.sub(_SHORTS(32), end)))
    on_top = b.select(b.icmp_signed(">", end, width), joined, b.shl(low, b.sub(width, end)))
    return b.bitcast(b.ashr(on_top, b.sub(width, shorts(bits))), INTS)


@lanewise()
def dot_of_short_sums(b: Any, sums: Any, *terms: Any) -> Any:
    """`dot_shorts` of the first two terms' sum and the last two's."""
    w, x, y, z = (b.bitcast(term, _SHORTS) for term in terms)
    return dot_shorts(b, sums, b.add(w, x), b.add(y, z))


@lanewise()
def byte_sums(b: Any, x: Any, y: Any) -> Any:
    return b.bitcast(b.add(b.bitcast(x, _BYTES), b.bitcast(y, _BYTES)), INTS)


@lanewise()
def dot_of_byte_sums(b: Any, sums: Any, w: Any, x: Any, y: Any, z: Any) -> Any:
    return dot_bytes(b, sums, byte_sums(b, w, x), byte_sums(b, y, z))


NARROW_ONES = 0x01010101 if ISA.has_vnni else 0x00010001


@primitive(TileType(INTS, 1, 1))
def spread_narrow(b: Any, tile: TileType, pointer: Any) -> Any:
    """An int16 within the range of int8, repeated as `dot_byte_sums` wants it."""
    vector = _BYTES if ISA.has_vnni else _SHORTS
    number = b.load(b.bitcast(pointer, vector.element.as_pointer()))
    first = b.insert_element(vector(None), number, I32(0))
    repeated = b.shuffle_vector(first, first, ir.VectorType(I32, vector.count)(None))
    return tile.build(b, lambda r, c: b.bitcast(repeated, INTS))


@lanewise()
def dot_byte_sums(b: Any, sums: Any, words: Any, x: Any) -> Any:
    """Add the sum of each word's four unsigned bytes, times x."""
    if ISA.has_vnni:
        return dot_bytes(b, sums, words, x)
    if ISA.name == "avx2":
        unsigned = b.bitcast(words, _BYTES)
        pairs = call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, unsigned, _BYTES(1))
        return dot_shorts(b, sums, pairs, x)
    shorts = b.bitcast(words, _SHORTS)
    return dot_shorts(b, sums, b.add(b.and_(shorts, _SHORTS(255)), b.lshr(shorts, _SHORTS(8))), x)


@lanewise()
def signed_powers(b: Any, words: Any) -> Any:
    """For each int16, 4, 8, 1 or 2 by its bits 10 and 11, with its sign."""
    shorts = b.bitcast(words, _SHORTS)
    exponents = b.lshr(shorts, _SHORTS(10))
    if LANES == 16:
        low, high = (_SHORTS([4 * sign, 8 * sign, sign, 2 * sign] * 8) for sign in (1, -1))
        name = "llvm.x86.avx512.vpermi2var.hi.512"
        return b.bitcast(call_llvm(b, name, _SHORTS, low, exponents, high), INTS)
    picks = b.bitcast(b.or_(b.and_(exponents, _SHORTS(3)), _SHORTS(0x400)), INTS)
    powers = b.bitcast(_look_up(b, [4, 8, 1, 2, *[0] * 12], picks), _SHORTS)
    signs = b.ashr(shorts, _SHORTS(15))
    return b.bitcast(b.sub(b.xor(powers, signs), signs), INTS)


def table_lookup(table: list[int]) -> Function:
    """A primitive that replaces each byte below 16 by its entry."""
    return lanewise()(lambda b, codes: _look_up(b, table, codes))


def _look_up(b: Any, table: list[int], codes: Any) -> Any:
    codes = b.bitcast(codes, _BYTES)
    if ISA.machine:
        found = call_llvm(b, _LOOKUPS[LANES], _BYTES, _BYTES(table * (LANES // 4)), codes)
    else:
        found = _BYTES(table[0])
        for code in range(1, 16):
            found = b.select(b.icmp_signed("==", codes, _BYTES(code)), _BYTES(table[code]), found)
    return b.bitcast(found, INTS)
