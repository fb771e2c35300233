"""Sharding: the one pass for tensor parallelism, layer splits and offloading.

A rank is one process with its device. Going back from the result, each rank asks an op for the
features that it needs. Where that would repeat much work, or ask a rank for an op that it has no
share of, the op is cut among the ranks, and an all-gather joins the pieces. Each feature is still
computed as in the whole op, to the bit. Only GPUs also split sums, as `partial_sums.py` tells.

A new op that mixes its features says how in `_needs` and `_sliced`, and in `cuts.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise
from operator import add

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.cuts import MATRIX_ROWS, Cuts, Edges, Shares, edges_for, grain_of, heads_of
from treadle.graph.maths import columns
from treadle.graph.ops import AllGather, AllReduce, Op
from treadle.graph.partial_sums import PartialSums, Total
from treadle.graph.spaces import spaces
from treadle.weights import StoredMatrix, stack
from treadle.weights.stored import picked_rows, submatrix
from treadle.weights.trellis import RowTrellisCoding

Mask = NDArray[np.bool_]  # a choice of features
_Piece = Callable[[StoredMatrix, int, Edges, range], StoredMatrix]  # as `_piece`

_MOST_REPEATED = 1.25  # of an op's work, before an all-gather is cheaper
_ADDED = ops.Embed | Total  # each rank's piece of these has all features


class Sharding:
    """Which features of each op each rank computes, and which ops are all-gathered or all-reduced.

    It takes a simplified graph (`passes.simplified`). Rank 0 gets the result.
    """

    def __init__(self, result: Op, shares: Mapping[Op, Shares], gpus: Sequence[bool]) -> None:
        """`gpus` says of each rank whether it is one."""
        self._cuts, self._gpus = Cuts(gpus), gpus
        self._sums = PartialSums(result, shares, self._cuts)
        result, holders = self._sums.result, self._sums.holders
        self._order, self._spaces = ops.in_order(result), spaces(result)
        # Ranks that gather each other's results of experts must have chosen the same ones, so
        # they take the scores from one source. Those that add partial sums need not.
        mixes = (op for op in self._order if isinstance(op, ops.Combine) and op not in holders)
        self._scores = {op.router.scores for op in mixes}
        self._shared = _shared_heads(self._order)
        self._gathered: dict[Op, tuple[Edges, tuple[int, ...]]] = {}  # with their receivers
        self._made: dict[Op, Mask] = {}  # each [rank, feature]
        wanted = {op: np.zeros((len(gpus), op.width), bool) for op in self._order}
        wanted[result][0] = True
        for op in reversed(self._order):
            made = asked = wanted.pop(op)
            if op in holders:
                made = asked & [[rank in holders[op]] for rank in range(len(gpus))]
            is_gathered = op is result or (op not in holders and self._is_gathered(op, asked))
            if is_gathered:
                receivers = tuple(np.flatnonzero(asked.any(1)).tolist())
                self._gathered[op] = self._edges(op), receivers
            if is_gathered or isinstance(op, ops.Attention | ops.LinearAttention):
                made = self._own(op)
            if is_gathered and (router := self._spaces[op].router):
                wanted[router][:] = True  # even a rank that only looks on must count the rows
                self._scores.add(router.scores)
            self._made[op] = np.array([self._widened(op, mask) for mask in made])
            for rank in np.flatnonzero(made.any(1)).tolist():
                for x in op.inputs:
                    wanted[x][rank] |= self._needs(op, rank, x)

    def graph(self, rank: int) -> Op:
        """The graph that one rank runs. It ends in an all-gather."""
        piece_of = cache(_piece)  # the cache keeps a tied matrix tied
        last: AllGather | None = None
        held: dict[Op, tuple[Op, Mask]] = {}

        @cache
        def features(x: Op, mask: bytes) -> Op:
            wanted = np.frombuffer(mask, bool)
            if x in self._sums.holders and x not in held:  # this rank adds nothing to it
                return ops.Constant(np.zeros(wanted.sum(), np.float32))
            op, has = held[x]
            return _picked(op, np.flatnonzero(wanted[has]))

        def given(x: Op) -> Op:
            return features(x, self._needs(op, rank, x).tobytes())

        for op in self._order:
            if (made := self._made[op][rank]).any():
                held[op] = self._sliced(op, rank, given, piece_of), made
            if op not in self._gathered:
                continue
            (edges, receivers), space = self._gathered[op], self._spaces[op]
            piece: Op | None = None
            if isinstance(op, ops.Embed) and made.any():
                first, end = self._table_edges(op)[rank : rank + 2]
                piece = ops.Embed(piece_of(op.table, 1, (first, end), range(op.width)), first=first)
            elif made.any():
                piece = _picked(held[op][0], np.flatnonzero(self._own(op)[rank][made]))
            router = held[space.router][0] if space.router else None
            assert router is None or isinstance(router, ops.Router)
            # Only GPUs all-reduce, and not experts' rows, which each has in an order of its own.
            is_reduced = isinstance(op, Total) and all(self._gpus) and not router
            kind = AllReduce if is_reduced else AllGather
            receivers = tuple(range(len(self._gpus))) if is_reduced else receivers
            last = kind(last, piece, router, edges, rank, receivers, space.outputs_only)
            if rank in receivers:
                whole = _sum_of_pieces(last) if isinstance(op, _ADDED) and not is_reduced else last
                held[op] = whole, np.ones(op.width, bool)
        assert last
        return last

    def _needs(self, op: Op, rank: int, x: Op) -> Mask:
        """The features of its input x that a rank needs for its part of an op."""
        if isinstance(op, ops.Linear) and x is op.x and op in self._sums.input_edges:
            inputs = self._inputs(op, rank)
            return np.pad(np.ones(len(inputs), bool), (inputs.start, x.width - inputs.stop))
        return _needs(op, self._made[op][rank], x)

    def _inputs(self, op: ops.Linear, rank: int) -> range:
        """The columns of a matrix that a rank has."""
        edges = self._sums.input_edges.get(op)
        return range(*edges[rank : rank + 2]) if edges else range(op.matrix.shape[1])

    def _widened(self, op: Op, wanted: Mask) -> Mask:
        """The wanted features, with all that share a grain with them."""
        grain = grain_of(op)
        # GPUs take any rows, such as those that an act-order matrix wants for its inputs.
        is_matrix = isinstance(op, ops.Linear) and not heads_of(op) and grain == MATRIX_ROWS
        if grain == 1 or (is_matrix and self._cuts.is_among_gpus(self._cuts.shares[op])):
            return wanted
        grains = np.logical_or.reduceat(wanted, np.arange(0, op.width, grain))
        return grains.repeat(grain)[: op.width]

    def _sliced(self, op: Op, rank: int, given: Callable[[Op], Op], piece_of: _Piece) -> Op:
        """A rank's part of an op. `given(x)` has just the features that it needs of an input."""
        made = self._made[op][rank]
        if not isinstance(op, ops.Linear):
            return _sliced(op, made, given)
        if not (inputs := self._inputs(op, rank)):
            assert op.residual  # the other runs of an EXL2 matrix
            return given(op.residual)
        new = op.with_inputs(given)
        edges = tuple(np.flatnonzero(np.diff(made, prepend=False, append=False)).tolist())
        return replace(
            new,
            matrix=piece_of(op.matrix, op.experts, edges, inputs),
            bias=None if op.bias is None else op.bias[made],
            residual=None if isinstance(new.residual, ops.Constant) else new.residual,
            blocks=int(made[:: grain_of(op)].sum()) if op.blocks > 1 else 1,
        )

    def _is_gathered(self, op: Op, wanted: Mask) -> bool:
        askers = wanted.any(1)
        match op:
            case Total():
                return True
            case ops.Embed(table, "tokens") if not isinstance(table.coding, RowTrellisCoding):
                return bool(askers.sum() > 1 or (askers != self._own(op).any(1)).any())
            case ops.Embed() | ops.InputRows() | ops.Constant() | ops.Router():
                return False
            case ops.Attention() | ops.LinearAttention():
                return bool((wanted & ~self._own(op)).any())
        if (askers & (np.array(self._cuts.shares[op]) == 0)).any():
            return True
        if op in self._scores:
            return bool(askers.sum() > 1)
        is_work = isinstance(op, ops.Linear | ops.Elementwise | ops.Combine)
        return is_work and self._cuts.is_divisible(op) and self._is_repeated(op, wanted)

    def _is_repeated(self, op: Op, wanted: Mask) -> bool:
        """Whether ranks would repeat too much of an op.

        An all-gather costs GPUs more than to repeat shared heads, or the grain at each edge.
        """
        spared = 0
        if self._cuts.is_among_gpus(self._cuts.shares[op]):
            spared = wanted.size if op in self._shared else (len(wanted) - 1) * grain_of(op)
        return bool(wanted.sum() - spared > _MOST_REPEATED * wanted.any(0).sum())

    def _edges(self, op: Op) -> Edges:
        if isinstance(op, Total):
            has_piece = [rank in self._sums.holders[op.x] for rank in range(len(self._gpus))]
        elif isinstance(op, ops.Embed):
            has_piece = [start < stop for start, stop in pairwise(self._table_edges(op))]
        else:
            return self._cuts.edges(op)
        return tuple(accumulate((op.width if each else 0 for each in has_piece), initial=0))

    def _table_edges(self, op: ops.Embed) -> Edges:
        """Edges among an embedding table's rows: it is cut by its tokens, as the head is."""
        return edges_for(op.table.shape[0], MATRIX_ROWS, self._cuts.shares[op])

    def _own(self, op: Op) -> Mask:
        own = np.zeros((len(self._gpus), op.width), bool)
        for mask, (start, stop) in zip(own, pairwise(self._edges(op)), strict=True):
            mask[slice(stop - start) if isinstance(op, _ADDED) else slice(start, stop)] = True
        return own


def _shared_heads(order: Sequence[Op]) -> set[Op]:
    """The ops, back to a matmul, that make features which a `Gather` takes several times."""
    shared: set[Op] = set()
    for op in reversed(order):
        match op:
            case ops.Gather(x, sources, None) if np.bincount(sources)[: x.width].max() > 1:
                shared.add(x)
        if op in shared and not isinstance(op, ops.Linear):
            shared.update(op.inputs)
    return shared


def _sum_of_pieces(all_gather: AllGather) -> Op:
    """The sum of pieces that each have all features. Of an embedding's, all but one are zeros."""
    pieces = (np.arange(*pair) for pair in pairwise(all_gather.edges))
    return reduce(add, (_picked(all_gather, piece) for piece in pieces if len(piece)))


def _needs(op: Op, made: Mask, x: Op) -> Mask:
    """The features of its input x that these of the op depend on."""
    match op:
        case _ if heads := heads_of(op):
            return made[:: op.width // heads].repeat(x.width // heads)
        case _ if isinstance(x, ops.Router) or isinstance(op, ops.Router):
            return np.ones(x.width, bool)
        case ops.Linear() if x is op.x:
            return np.ones(x.width, bool)
        case ops.Columns(_, start, stop):
            return np.pad(made, (start, x.width - stop))
        case ops.Concat(first, _):
            return made[: x.width] if x is first else made[-x.width :]
        case ops.Gather(_, sources):
            mask = np.zeros(x.width + 1, bool)
            mask[sources[..., made]] = True
            mask[0] |= not mask[:-1].any()  # even zeros need an input, for its rows
            return mask[:-1]
    return made


def _picked(op: Op, features: NDArray[np.intp]) -> Op:
    """The op for these features of another. They are in ascending order."""
    start, stop = int(features[0]), int(features[-1]) + 1
    if isinstance(op, ops.Constant) and len(features) < op.width:
        return ops.Constant(op.values[features])
    return columns(op, start, stop) if stop - start == len(features) else ops.Gather(op, features)


def _sliced(op: Op, made: Mask, given: Callable[[Op], Op]) -> Op:
    """The op, which is no matmul, for the features in `made`."""
    match op:
        case ops.Columns(x) | Total(x):
            return given(x)
        case ops.Concat(first, second) if not all(_needs(op, made, x).any() for x in op.inputs):
            return given(first if _needs(op, made, first).any() else second)
    new = op.with_inputs(given) if op.inputs else op
    match new:
        case ops.Gather() if isinstance(op, ops.Gather):
            places = np.flatnonzero(_needs(op, made, op.x))
            return replace(new, sources=places.searchsorted(op.sources[..., made]))
        case _ if made.all():
            return new
        case ops.Constant(values):
            return ops.Constant(values[made])
        case ops.ExpertLookup(_, table):
            return replace(new, table=table.compress(made, 1))
        case ops.Attention(sinks=sinks) if sinks is not None:
            return replace(new, sinks=sinks[made[:: new.value_size]])
        case ops.LinearAttention():
            return replace(new, heads=int(made[:: grain_of(op)].sum()))
    return new


def _piece(matrix: StoredMatrix, experts: int, edges: Edges, inputs: range) -> StoredMatrix:
    """These inputs of the rows of each expert's matrix from each even edge to the next."""
    height = matrix.shape[0] // experts
    if edges == (0, height) and len(inputs) == matrix.shape[1]:
        return matrix
    runs = list(map(range, edges[::2], edges[1::2]))
    count = sum(map(len, runs))

    def of_expert(first: int) -> list[StoredMatrix]:
        if len(runs) * MATRIX_ROWS <= max(count, MATRIX_ROWS):
            own = (range(first + run.start, first + run.stop) for run in runs)
            return [submatrix(matrix, rows, inputs) for rows in own]
        whole = submatrix(matrix, range(first, first + height), inputs)  # too many to read apart
        return [picked_rows(whole, np.concatenate(runs))]

    @cache
    def pieces() -> StoredMatrix:
        """The cut matrix, made when needed: planning cuts thousands of experts many times over."""
        firsts = range(0, matrix.shape[0], height)
        return stack([piece for first in firsts for piece in of_expert(first)])

    if any(span.is_scattered for span in matrix.spans):  # a load reads ahead and releases by spans
        return pieces()
    shape = experts * count, len(inputs)
    return StoredMatrix(shape, matrix.coding, lambda a, b: pieces().read(a, b), matrix.spans)
