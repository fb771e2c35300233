"""How fast this machine's threads can read memory."""

from time import perf_counter

import numpy as np

from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.thread_pool import Argument, Step, ThreadPool

_PATTERNS = [(1, 1024), (4, 0), (4, 512), (8, 0), (8, 256)]  # streams a thread, and lookahead
_ITEM_WORDS = 16 * 1031  # an odd number of lines keeps the streams out of each other's cache sets


def read_bandwidth(threads: int, size: int = 1 << 30, rounds: int = 5) -> float:
    """Bytes a second over `size` bytes: the median for the best of several access patterns."""
    data = allocate(size // 4, np.int32, huge=True)
    data[:] = 1
    steps, sizes = [], []
    for streams, lookahead in _PATTERNS:
        items = (len(data) // streams // _ITEM_WORDS - 1) | 1
        stride = items * _ITEM_WORDS
        arguments: dict[str, Argument] = {"data": data, "words": _ITEM_WORDS, "stride": stride}
        spec = Spec("peaks.read", (streams, lookahead))
        steps.append(Step(spec, np.ones(1, np.int64), items, arguments))
        sizes.append(4 * streams * stride)
    pool = ThreadPool(steps, chosen_isa(), threads, scratch_words=1024)

    def rate(index: int) -> float:
        started = perf_counter()
        pool.run(index, index + 1)
        return sizes[index] / (perf_counter() - started)

    rates = [[rate(index) for index in range(len(steps))] for _ in range(rounds)]
    pool.close()
    return float(np.median(rates, axis=0).max())
