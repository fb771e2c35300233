"""Writing out what a wrapped matrix does as ops, so that kernels meet only plain codings."""

from itertools import accumulate

import numpy as np

from treadle.errors import TreadleError
from treadle.graph.maths import rotate
from treadle.graph.ops import Columns, Embed, Gather, Linear, Op
from treadle.weights import Wrapped
from treadle.weights.trellis import RowTrellisCoding, TrellisCoding


class Unwrapper:
    def __init__(self) -> None:
        self._gathers: dict[tuple[Op, bytes], Op] = {}  # layers with one input often share an order

    def __call__(self, op: Op) -> Op:
        match op:
            case Linear(x, Wrapped() as matrix, bias):
                product = self._product(x, matrix)
                return product if bias is None or not bias.any() else product + bias
            case Embed(Wrapped() as table, by_position):
                return _rows(table, by_position)
        return op

    def _product(self, x: Op, matrix: Wrapped) -> Op:
        if isinstance(matrix.parts[0].coding, RowTrellisCoding):
            raise _misplaced("a trellis table in place of a layer")
        if not np.array_equal(sources := matrix.sources, np.arange(x.width)):
            x = self._gathers.setdefault((x, sources.tobytes()), Gather(x, sources))
        total: Op | None = None
        ends = accumulate(part.shape[1] for part in matrix.parts)
        for part, end in zip(matrix.parts, ends, strict=True):
            start = end - part.shape[1]
            stretch = _columns(x, start, end)
            if matrix.input_scales is not None:
                stretch = stretch * matrix.input_scales[start:end]
            total = Linear(rotate(stretch, matrix.input_rotation), part, residual=total)
        assert total
        total = rotate(total, matrix.output_rotation)
        if matrix.output_scales is not None:
            total = total * matrix.output_scales
        return _columns(total, 0, matrix.shape[0])


def _rows(table: Wrapped, by_position: bool) -> Op:
    part = table.parts[0]
    if table.order is not None or isinstance(part.coding, TrellisCoding):
        raise _misplaced("a quantized layer in place of its embedding table")
    rows = rotate(Embed(part, by_position), table.input_rotation)
    scaled = rows if table.input_scales is None else rows * table.input_scales
    return _columns(scaled, 0, table.shape[1])


def _columns(x: Op, start: int, stop: int) -> Op:
    return x if stop - start == x.width else Columns(x, start, stop)


def _misplaced(what: str) -> TreadleError:
    return TreadleError(f"the model has {what}, which is not supported; use another checkpoint")
