"""Slicing an op: computing only some of its features, and what that needs of its inputs.

A choice of features is a mask. Each feature is still computed as in the whole op, to the bit.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.maths import columns
from treadle.graph.ops import Op
from treadle.weights import StoredMatrix, stack
from treadle.weights.stored import row_range
from treadle.weights.trellis import TrellisCoding

Mask = NDArray[np.bool_]

MATRIX_ROWS, _TRELLIS_ROWS = 16, 128


def heads_of(op: Op) -> int:
    """How many independent parts it has, each with its own share of every input; or 0."""
    match op:
        case ops.Attention():
            return op.kv_heads
        case ops.LinearAttention():
            return op.heads
        case ops.Linear(blocks=blocks) if blocks > 1:
            return blocks
    return 0


def grain_of(op: Op) -> int:
    """An op's grain: how many neighbouring features can only be computed together."""
    match op:
        case _ if heads := heads_of(op):
            return op.width // heads
        case ops.Linear():
            return _TRELLIS_ROWS if isinstance(op.matrix.coding, TrellisCoding) else MATRIX_ROWS
        case ops.Elementwise():
            return op.group or 1
        case ops.Router() | ops.Embed() | ops.InputRows():
            return op.width
    return 1


def widened(op: Op, wanted: Mask) -> Mask:
    """The wanted features, with all that share a grain with them."""
    grain = grain_of(op)
    if grain == 1:
        return wanted
    return np.logical_or.reduceat(wanted, np.arange(0, op.width, grain)).repeat(grain)[: op.width]


def needs(op: Op, made: Mask, x: Op) -> Mask:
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


def picked(op: Op, features: NDArray[np.intp]) -> Op:
    """The op for these features of another. They are in ascending order."""
    start, stop = int(features[0]), int(features[-1]) + 1
    if isinstance(op, ops.Constant) and len(features) < op.width:
        return ops.Constant(op.values[features])
    return columns(op, start, stop) if stop - start == len(features) else ops.Gather(op, features)


class Slicer:
    """Makes the op that computes only some of another's features."""

    def __init__(self) -> None:
        self.rows = cache(_rows)  # a tied matrix stays tied

    def __call__(self, op: Op, made: Mask, given: Callable[[Op], Op]) -> Op:
        """The op for the features in `made`. `given(x)` has just those needed of an input."""
        match op:
            case ops.Columns(x):
                return given(x)
            case ops.Concat(first, second) if not all(needs(op, made, x).any() for x in op.inputs):
                return given(first if needs(op, made, first).any() else second)
        new = op.with_inputs(given) if op.inputs else op
        match new:
            case ops.Gather() if isinstance(op, ops.Gather):
                places = np.flatnonzero(needs(op, made, op.x))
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
            case ops.Linear(_, matrix, bias):
                edges = np.flatnonzero(np.diff(made, prepend=False, append=False)).tolist()
                return replace(
                    new,
                    matrix=self.rows(matrix, new.experts, *edges),
                    bias=None if bias is None else bias[made],
                    blocks=int(made[:: grain_of(op)].sum()) if new.blocks > 1 else 1,
                )
        return new


def _rows(matrix: StoredMatrix, experts: int, *edges: int) -> StoredMatrix:
    """The rows of each expert's matrix from each even edge to the next."""
    height = matrix.shape[0] // experts
    if edges == (0, height):
        return matrix
    runs = list(zip(edges[::2], edges[1::2], strict=True))

    @cache
    def pieces() -> StoredMatrix:
        """Only once it is read, as planning cuts thousands of experts many times over."""
        firsts = range(0, matrix.shape[0], height)
        return stack([row_range(matrix, at + a, at + b) for at in firsts for a, b in runs])

    shape = experts * sum(stop - start for start, stop in runs), matrix.shape[1]
    return StoredMatrix(shape, matrix.coding, lambda a, b: pieces().read(a, b), matrix.spans)
