"""The most tokens a second that the memory and the multipliers allow, as measured just now."""

import timeit

import numpy as np
from peers import Work

from treadle.backends.cpu.bandwidth import read_bandwidth
from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import DensePanels, panels_for
from treadle.backends.cpu.thread_pool import Step, ThreadPool
from treadle.backends.kv_cache import PAGE
from treadle.graph import ops
from treadle.graph.passes import simplify
from treadle.graph.spaces import spaces
from treadle.load.plan import LoadPlan
from treadle.weights import FloatCoding, StoredMatrix

_ITEMS, _ROUNDS = 256, 20_000


def multiplications(bits: int, threads: int) -> float:
    """The peak multiplications a second, of numbers this wide."""
    isa = chosen_isa()
    step = Step(Spec("peaks.multiply", (bits,)), np.ones(1, np.int64), _ITEMS, {"count": _ROUNDS})
    pool = ThreadPool([step], isa, threads, scratch_words=2048)
    seconds = min(timeit.repeat(lambda: pool.run(0, 1), number=1, repeat=3))
    pool.close()
    each = isa.tile.rows * isa.tile.cols * isa.lanes * 32 // bits
    return _ITEMS * _ROUNDS * each / seconds


def limit(plan: LoadPlan, work: Work, threads: int) -> float:
    """The roofline in tokens a second, for a model with no sliding windows."""
    rates = {bits: multiplications(bits, threads) for bits in (8, 16, 32)}
    tokens = work.prompt or work.sequences
    seen = work.depth + (work.prompt or work.generated) / 2
    arithmetic = sum(
        space.rows(tokens, work.sequences) * op.matrix.size / op.experts / rates[_bits(op.matrix)]
        for op, space in spaces(simplify(plan.graph)).items()
        if isinstance(op, ops.Linear)
    )
    features = sum(op.queries.width + op.width for op in ops.attention_layers(plan.graph))
    arithmetic += tokens * seen * features / rates[16]
    read = plan.bytes_read(tokens) + work.sequences * seen * plan.footprint.pages[0] / PAGE
    read += work.sequences * 2 * plan.footprint.state  # it is read and written
    return tokens / max(arithmetic, read / read_bandwidth(threads, rounds=3))


def _bits(matrix: StoredMatrix) -> int:
    coding = matrix.coding
    if not isinstance(coding, FloatCoding):
        return 8
    return 32 if isinstance(panels_for(coding, chosen_isa()), DensePanels) else 16
