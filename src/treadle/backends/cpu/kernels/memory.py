"""Plain reads, to measure what the memory can deliver."""

from treadle.backends.cpu.kernels.language import LANES, Function, Words
from treadle.backends.cpu.kernels.tiles import as_bits, load, prefetch, store, zeros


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
