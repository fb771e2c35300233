"""The Viterbi search for a trellis's rings. `quantize/trellis.py` defines the problem.

A state of level v costs (4 v - q)^2 / 8 against the target q. Costs are shifted up by `BITS`, and
below them a node has its own top bits. The least cost thus names its predecessor.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY
from treadle.backends.cuda.kernels.trellis import MUL1, RING

BARRED = tl.constexpr(1 << 30)


@triton.jit
def _levels(hashes):
    if HAS_ASSEMBLY:
        code: tl.constexpr = "dp4a.u32.s32 $0, $1, 0x01010101, -510;"
        return tl.inline_asm_elementwise(code, "=r,r", [hashes], tl.int32, True, 1)
    else:
        pairs = (hashes & 0xFF00FF) + (hashes >> 8 & 0xFF00FF)
        return (pairs + (pairs >> 16) & 0xFFFF).to(tl.int32) - 510


@triton.jit
def _advance(costs, trace, count, target, step, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """One step of the search: the cheapest path to each node. Two arrays of costs alternate."""
    FAN_IN: tl.constexpr = 1 << BITS
    NODES: tl.constexpr = 1 << 16 - BITS
    old, new = costs + step % 2 * NODES, costs + (step + 1) % 2 * NODES
    q = tl.load(target)
    # The count is NODES. Told that, the compiler would keep all levels between steps, and spill.
    for first in range(0, count, BLOCK):
        nodes = first + tl.arange(0, BLOCK)
        before, hashes = old + (nodes >> BITS), nodes.to(tl.uint32) * MUL1
        best = tl.full((BLOCK,), 2**31 - 1, tl.int32)
        for branch in tl.range(FAN_IN, loop_unroll_factor=min(FAN_IN, 16)):
            top = tl.cast(branch * NODES, tl.uint32) * MUL1
            v = _levels(hashes + top)
            cost = tl.load(before + branch * (NODES >> BITS)) + v * (v * 2 * FAN_IN - q * FAN_IN)
            best = tl.minimum(best, cost)
        tl.store(trace + step * NODES + nodes, best.to(tl.uint8))
        tl.store(new + nodes, (best & -FAN_IN | nodes >> 16 - 2 * BITS) + q * q // 8 * FAN_IN)
    tl.debug_barrier()


@triton.jit
def _predecessor(trace, step, node, BITS: tl.constexpr):
    branch = tl.load(trace + (step << 16 - BITS) + node).to(tl.int32) % (1 << BITS)
    return (branch << 16 - BITS | node) >> BITS


@triton.jit
def search(
    targets,
    symbols,
    costs,
    trace,
    count,
    BITS: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Find the symbols of the cheapest path around a ring, with a program for each ring.

    For each of `count` nodes, a program has two `costs` and 256 backpointers in `trace`.
    """
    NODES: tl.constexpr = 1 << 16 - BITS
    ring, nodes = tl.program_id(0).to(tl.int64), tl.arange(0, NODES)
    targets, symbols = targets + ring * RING, symbols + ring * RING
    costs, trace = costs + ring * 2 * NODES, trace + ring * RING * NODES

    tl.store(costs + nodes, 0)
    tl.debug_barrier()
    for step in range(2 * LEAD):
        _advance(costs, trace, count, targets + (RING - LEAD + step) % RING, step, BITS, BLOCK)
    node = tl.argmin(tl.load(costs + nodes), 0).to(tl.int32)
    for back in range(LEAD):
        node = _predecessor(trace, 2 * LEAD - 1 - back, node, BITS)
    tl.debug_barrier()

    tl.store(costs + nodes, tl.where(nodes == node, nodes >> 16 - 2 * BITS, BARRED))
    tl.debug_barrier()
    for step in range(RING):
        _advance(costs, trace, count, targets + step, step, BITS, BLOCK)
    for back in range(RING):
        tl.store(symbols + RING - 1 - back, node % (1 << BITS))
        node = _predecessor(trace, RING - 1 - back, node, BITS)
