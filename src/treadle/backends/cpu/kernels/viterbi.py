"""The Viterbi search for a trellis's rings. `quantize/trellis.py` defines the problem.

Neighbouring nodes lie across the lanes, and a few rings down the rows, which share loaded levels.

A state of level v costs (4 v - q)^2 / 8 against the target q. That is 2 v^2 - v q and a term that
is the same for all states, so one dot product of int16 pairs adds it to a path. Costs are shifted
up by `bits`, and below them a node has its own top bits. The least cost thus names its predecessor.
"""

from itertools import accumulate

from treadle.backends.cpu.kernels.dots import dot_shorts
from treadle.backends.cpu.kernels.language import LANES, Function, Tile, Words, inline
from treadle.backends.cpu.kernels.tiles import (
    load,
    load_column,
    minimum,
    rearranger,
    spread,
    store,
    store_bytes,
)
from treadle.weights.trellis import RING

_STATES = 1 << 16
_BARRED = 1 << 30
_SQUARE_OFFSET = 1 << 15  # a quarter of v^2, less this, fits an int16


def search(bits: int, rings: int, lead: int) -> Function:
    """An item is this many rings. Scratch needs a byte for each ring, step and node, and 2 MB."""
    ways, nodes, level_shift = 1 << bits, _STATES >> bits, bits // 2
    stride = nodes + 48  # keeps the rings' costs in different sets of the cache
    sizes = [rings * stride, rings * stride, RING * rings * nodes // 4, _STATES, nodes]
    costs_at, other_costs_at, ways_at, pairs_at, tags_at, small_at = accumulate(sizes, initial=0)
    # With few bits, a vector's nodes have several predecessors. Interleaving them along the
    # lanes makes their costs one broadcast; the results are put back in order afterwards.
    sources = max(1, LANES >> bits)
    repeated = rearranger(lambda place, _: place % sources)
    interleaved = rearranger(lambda place, _: place % sources * ways + place // sources)
    in_order = rearranger(lambda place, _: place % ways * sources + place // ways)

    @inline
    def prepare(scratch: Words, levels: Words) -> None:
        pairs = scratch + pairs_at
        for node in range(0, nodes, LANES):
            for way in range(ways):
                v = interleaved(load(levels + way * nodes + node))
                pair = (v << level_shift) & 0xFFFF | ((v * v >> 2) - _SQUARE_OFFSET) << 16
                store(pairs + node * ways + way * LANES, pair)
        for node in range(nodes):
            scratch[tags_at + node] = node >> 16 - 2 * bits

    @inline
    def extended(before: Words, pairs: Words, way: int, factors: Tile) -> Tile:
        costs = repeated(load_column(before + way * (nodes >> bits), rings, stride))
        return dot_shorts(costs, load(pairs + way * LANES), factors)

    @inline
    def advance(scratch: Words, targets: Words, step: int) -> None:
        """One step of the search. Steps alternate between two arrays of costs."""
        small = scratch + small_at
        for ring in range(rings):
            q = targets[ring * RING]
            small[ring] = (-q << bits - level_shift) & 0xFFFF | 8 << bits << 16
            small[rings + ring] = (q * q >> 3) + 8 * _SQUARE_OFFSET << bits
        factors, constants = spread(small, rings, 1), spread(small + rings, rings, 1)
        old = scratch + (other_costs_at if step % 2 else costs_at)
        new = scratch + (costs_at if step % 2 else other_costs_at)
        for node in range(0, nodes, LANES):
            before, pairs = old + (node >> bits), scratch + pairs_at + node * ways
            best = extended(before, pairs, 0, factors)
            for way in range(1, ways):
                best = minimum(best, extended(before, pairs, way, factors))
            best = in_order(best)
            store_bytes(scratch + ways_at + (step * nodes + node) * rings // 4, best, LANES // 4)
            store(new + node, (best & -ways | load(scratch + tags_at + node)) + constants, stride)

    @inline
    def predecessor(scratch: Words, step: int, ring: int, node: int) -> int:
        at = (step * nodes + (node & -LANES)) * rings + ring * LANES + node % LANES
        way: int = scratch[ways_at + at // 4] >> at % 4 * 8 & ways - 1
        return (way * nodes + node) >> bits

    @inline
    def cheapest(costs: Words) -> int:
        found, least = 0, costs[0]
        for node in range(nodes):
            if costs[node] < least:
                found, least = node, costs[node]
        return found

    def kernel(item: int, scratch: Words, levels: Words, targets: Words, symbols: Words) -> None:
        targets, symbols = targets + item * rings * RING, symbols + item * rings * RING
        costs, seams = scratch + costs_at, scratch + small_at + 2 * rings
        prepare(scratch, levels)

        for at in range(rings * stride):
            costs[at] = 0
        for step in range(2 * lead):
            advance(scratch, targets + (step - lead) % RING, step)
        for ring in range(rings):
            node = cheapest(costs + ring * stride)
            for step in range(2 * lead - 1, lead - 1, -1):
                node = predecessor(scratch, step, ring, node)
            seams[ring] = node

        for at in range(rings * stride):
            costs[at] = _BARRED
        for ring in range(rings):
            costs[ring * stride + seams[ring]] = scratch[tags_at + seams[ring]]
        for step in range(RING):
            advance(scratch, targets + step, step)
        for ring in range(rings):
            node = seams[ring]
            for step in range(RING - 1, -1, -1):
                symbols[ring * RING + step] = node % ways
                node = predecessor(scratch, step, ring, node)

    return kernel
