"""Finding the ring of bits whose mul1 weights are nearest to 256 given numbers.

Each position adds a symbol of `bits` bits to a 16-bit state. A node is the part of a state that
the next one keeps, and Viterbi's algorithm holds the cheapest path to each. A ring's path must end
at the node where it starts. So a first, short search runs across the seam to choose that node, and
a second goes from there all the way round.

Searches work on integers. A state's level is the sum of its hash's bytes, less their mean, and
targets count quarters of a level.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import Step, ThreadPool
from treadle.backends.packing import round_up
from treadle.quantize.gpu import gpu_for
from treadle.util import machine
from treadle.weights.trellis import MUL1_SLOPE, MUL1_START, RING, codebook
from treadle.weights.wrapped import Floats

_LEAD = 32  # positions on each side of the seam that the first search sees
_MEAN_BYTE_SUM = 510
_RINGS_AT_ONCE = 4

Ints = NDArray[np.int32]
Search = Callable[[Ints], Ints]  # from `[rings, 256]` targets to their symbols
RingFinder = Callable[[Floats], NDArray[np.uint32]]


@contextmanager
def ring_finder(
    bits: int, most_rings: int, device: str | None = "cpu", threads: int | None = None
) -> Iterator[RingFinder]:
    """Yields a function from `[rings, 256]` weights, in order of position, to the rings' words."""

    def find(search: Search, weights: Floats) -> NDArray[np.uint32]:
        targets = np.rint(4 * _levels(weights)).clip(-4 * _MEAN_BYTE_SUM, 4 * _MEAN_BYTE_SUM)
        return packed(search(targets.astype(np.int32)), bits)

    if gpu := gpu_for(device):
        from treadle.quantize.trellis_cuda import cuda_search

        yield partial(find, partial(cuda_search, gpu, bits, _LEAD))
    else:
        with closing(_CpuSearch(bits, most_rings, threads or machine.usable_cores())) as search:
            yield partial(find, search)


def packed(symbols: Ints, bits: int) -> NDArray[np.uint32]:
    """The words of rings, from each position's symbol or its whole state."""
    digits = np.unpackbits(symbols.astype(np.uint8)[..., None], axis=-1)[..., -bits:]
    return np.packbits(digits.reshape(len(symbols), -1), -1).view(">u4").astype(np.uint32)


def _levels(weights: Floats) -> Floats:
    return (weights - MUL1_START) / MUL1_SLOPE - _MEAN_BYTE_SUM


class _CpuSearch:
    def __init__(self, bits: int, most_rings: int, threads: int) -> None:
        shape = (round_up(most_rings, _RINGS_AT_ONCE), RING)
        self._targets, self._symbols = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self._items = np.zeros(1, np.int64)
        levels = np.rint(_levels(codebook("mul1").astype(np.float32))).astype(np.int32)
        arguments = {"levels": levels, "targets": self._targets, "symbols": self._symbols}
        step = Step(
            Spec("viterbi.search", (bits, _RINGS_AT_ONCE, _LEAD)), self._items, 1, arguments
        )
        scratch_bytes = _RINGS_AT_ONCE * RING * (len(levels) >> bits) + (2 << 20)
        self._team = ThreadPool([step], chosen_isa(), threads, scratch_bytes // 4)
        self.close = self._team.close

    def __call__(self, targets: Ints) -> Ints:
        self._targets[: len(targets)] = targets
        self._items[0] = -(-len(targets) // _RINGS_AT_ONCE)
        self._team.run(0, 1)
        return self._symbols[: len(targets)]
