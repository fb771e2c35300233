"""Plain reads and plain multiplications, to measure what the hardware can deliver."""

from treadle.backends.cpu.kernels.dots import dot_bytes, dot_shorts, narrow_dot
from treadle.backends.cpu.kernels.language import ISA, LANES, Function, Words, floats_at
from treadle.backends.cpu.kernels.tiles import as_bits, fma, load, prefetch, spread, store, zeros


def read(streams: int, lookahead: int) -> Function:
    """An item reads `words` from each of several streams."""

    def kernel(item: int, scratch: Words, data: Words, words: int, stride: int) -> None:
        total = as_bits(zeros(1, streams))
        for line in range(item * words, (item + 1) * words, 16):
            for stream in range(streams if lookahead else 0):
                prefetch(data + line + stream * stride + lookahead)
            for at in range(0, 16, LANES):
                total = total + load(data + line + at, streams, stride)
        store(scratch, total)

    return kernel


def multiply(bits: int) -> Function:
    """An item is `count` rounds of a tile's multiplications at this width, and no more."""
    rows, cols = ISA.tile
    add_bytes = narrow_dot if ISA.name == "avx2" else dot_bytes

    def kernel(item: int, scratch: Words, count: int) -> None:
        totals = zeros(rows, cols)
        sums = as_bits(totals)
        for index in range(count):
            words = scratch + (index & 15) * cols * LANES
            if bits == 8:
                sums = add_bytes(sums, load(words, cols), spread(words, rows, 1))
            elif bits == 16:
                sums = dot_shorts(sums, load(words, cols), spread(words, rows, 1))
            else:
                totals = fma(
                    load(floats_at(words), cols), spread(floats_at(words), rows, 1), totals
                )
        store(scratch + 1024, sums ^ as_bits(totals), cols * LANES)

    return kernel
