"""Dividing a graph among ranks. Tensor parallelism, layer splits and offloading are all this pass.

Going back from the logits, each rank asks an op for the features that it needs. Where that would
repeat much work, or ask a rank for an op that it has no share of, the op is cut and exchanged.
"""

from functools import cache, reduce
from itertools import accumulate, pairwise
from operator import add

import numpy as np

from treadle.graph import ops
from treadle.graph.cuts import Cuts, Edges, Shares, edges_for
from treadle.graph.ops import AllGather, Op
from treadle.graph.slicing import MATRIX_ROWS, Mask, Slicer, needs, picked, widened
from treadle.graph.spaces import spaces
from treadle.weights.trellis import RowTrellisCoding

_MOST_REPEATED = 1.25  # of an op's work, before an exchange is cheaper


class Sharding:
    """Of a graph that `passes.simplify` gave. Rank 0 gets the logits."""

    def __init__(self, logits: Op, shares: Shares) -> None:
        self._order, self._spaces, self._shares = ops.in_order(logits), spaces(logits), shares
        self._cuts, ranks = Cuts(self._order, shares), len(shares[logits])
        # Ranks must choose the same experts, so they take the scores from one source.
        self._scores = {op.scores for op in self._order if isinstance(op, ops.Router)}
        self._exchanged: dict[Op, tuple[Edges, tuple[int, ...]]] = {}  # with their receivers
        self._made: dict[Op, Mask] = {}  # each [rank, feature]
        wanted = {op: np.zeros((ranks, op.width), bool) for op in self._order}
        wanted[logits][0] = True
        for op in reversed(self._order):
            made = asked = wanted.pop(op)
            if is_exchanged := op is logits or self._is_exchanged(op, asked):
                receivers = tuple(np.flatnonzero(asked.any(1)).tolist())
                self._exchanged[op] = self._edges(op), receivers
            if is_exchanged or isinstance(op, ops.Attention | ops.LinearAttention):
                made = self._own(op)
            if is_exchanged and (router := self._spaces[op].router):
                wanted[router][:] = True  # even a rank that only looks on must count the rows
            self._made[op] = np.array([widened(op, mask) for mask in made])
            for rank in np.flatnonzero(made.any(1)):
                for x in op.inputs:
                    wanted[x][rank] |= needs(op, self._made[op][rank], x)

    def graph(self, rank: int) -> Op:
        sliced, last = Slicer(), None
        held: dict[Op, tuple[Op, Mask]] = {}

        @cache
        def features(x: Op, mask: bytes) -> Op:
            op, has = held[x]
            return picked(op, np.flatnonzero(np.frombuffer(mask, bool)[has]))

        def given(x: Op) -> Op:
            return features(x, needs(op, made, x).tobytes())

        for op in self._order:
            if (made := self._made[op][rank]).any():
                held[op] = sliced(op, made, given), made
            if op not in self._exchanged:
                continue
            (edges, receivers), space = self._exchanged[op], self._spaces[op]
            piece: Op | None = None
            if isinstance(op, ops.Embed) and made.any():
                first, end = self._table_edges(op)[rank : rank + 2]
                piece = ops.Embed(sliced.rows(op.table, 1, first, end), first=first)
            elif made.any():
                piece = picked(held[op][0], np.flatnonzero(self._own(op)[rank][made]))
            router = held[space.router][0] if space.router else None
            assert router is None or isinstance(router, ops.Router)
            last = AllGather(last, piece, router, edges, rank, receivers, space.outputs_only)
            if rank in receivers:
                whole = _sum_of_pieces(last) if isinstance(op, ops.Embed) else last
                held[op] = whole, np.ones(op.width, bool)
        assert last
        return last

    def _is_exchanged(self, op: Op, wanted: Mask) -> bool:
        askers = wanted.any(1)
        match op:
            case ops.Embed(table, "tokens") if not isinstance(table.coding, RowTrellisCoding):
                return bool(askers.sum() > 1 or (askers != self._own(op).any(1)).any())
            case ops.Embed() | ops.Constant() | ops.Router():
                return False
            case ops.Attention() | ops.LinearAttention():
                return bool((wanted & ~self._own(op)).any())
        if (askers & (np.array(self._shares[op]) == 0)).any():
            return True
        if op in self._scores:
            return bool(askers.sum() > 1)
        is_work = isinstance(
            op, ops.Linear | ops.Elementwise | ops.Combine
        ) and self._cuts.is_divisible(op)
        return is_work and bool(wanted.sum() > _MOST_REPEATED * wanted.any(0).sum())

    def _edges(self, op: Op) -> Edges:
        if not isinstance(op, ops.Embed):
            return self._cuts.edges(op)
        widths = (op.width * (start < stop) for start, stop in pairwise(self._table_edges(op)))
        return tuple(accumulate(widths, initial=0))

    def _table_edges(self, op: ops.Embed) -> Edges:
        """A table is cut by its tokens, as the head is."""
        return edges_for(op.table.shape[0], MATRIX_ROWS, self._shares[op])

    def _own(self, op: Op) -> Mask:
        own = np.zeros((len(self._shares[op]), op.width), bool)
        for mask, (start, stop) in zip(own, pairwise(self._edges(op)), strict=True):
            mask[slice(stop - start) if isinstance(op, ops.Embed) else slice(start, stop)] = True
        return own


def _sum_of_pieces(all_gather: AllGather) -> Op:
    """All but one of them are zeros."""
    pieces = (np.arange(*pair) for pair in pairwise(all_gather.edges))
    return reduce(add, (picked(all_gather, piece) for piece in pieces if len(piece)))
