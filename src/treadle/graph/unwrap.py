"""The pass that writes a `Wrapped` matrix out as ops, so that kernels meet only plain codings."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.maths import columns, rotate
from treadle.graph.ops import Columns, Embed, Gather, Linear, Op, Vector
from treadle.weights import Wrapped
from treadle.weights.trellis import RowTrellisCoding, TrellisCoding


class Unwrapper:
    """Replaces an op with a wrapped matrix by gathers, scalings, rotations and matmuls."""

    def __init__(self) -> None:
        self._gathers: dict[tuple[Op, bytes], Op] = {}  # layers with one input often share an order
        self._rotations: dict[tuple[object, ...], Op] = {}  # and their scales

    def __call__(self, op: Op) -> Op:
        match op:
            case Linear(_, Wrapped() as matrix, bias):
                y = self._matmul(op, matrix)
                if bias is None or not bias.any():
                    return y
                return replace(y, bias=bias) if isinstance(y, Linear) else y + bias
            case Embed(Wrapped() as table):
                return _rows(op, table)
        return op

    def _matmul(self, op: Linear, matrix: Wrapped) -> Op:
        x, router, scales = op.x, op.router, matrix.input_scales
        if isinstance(matrix.parts[0].coding, RowTrellisCoding):
            raise _misplaced("a trellis table in place of a layer")

        def times(y: Op, scales: Vector | None, start: int = 0) -> Op:
            if scales is None:
                return y
            own = scales[..., start : start + y.width]
            return y * (ops.ExpertLookup(router, own) if router and own.ndim > 1 else own)

        if op.blocks > 1:  # only treadle's own format has these, with one part
            assert scales is not None
            rotated = rotate(x * np.tile(scales, op.blocks), matrix.input_rotation)
            return replace(op, x=rotated, matrix=matrix.parts[0])
        differs = any(each is not None and each.ndim > 1 for each in (matrix.order, scales))
        if router and differs and not _is_routed(x):
            x = ops.Dispatch(x, router)
        if not np.array_equal(sources := matrix.sources, np.arange(x.width)):
            gather = Gather(x, sources, router if sources.ndim > 1 else None)
            x = self._gathers.setdefault((x, sources.tobytes()), gather)
        total: Op | None = None
        ends = accumulate(part.shape[1] for part in matrix.parts)
        for part, end in zip(matrix.parts, ends, strict=True):
            start = end - part.shape[1]
            stretch = rotate(times(columns(x, start, end), scales, start), matrix.input_rotation)
            if scales is not None:
                key = x, start, end, scales.tobytes(), matrix.input_rotation
                stretch = self._rotations.setdefault(key, stretch)
            total = Linear(stretch, part, residual=total, router=router)
        assert total
        total = times(rotate(total, matrix.output_rotation), matrix.output_scales)
        return columns(total, 0, op.width)


def _is_routed(x: Op) -> bool:
    """Whether x has a row for each expert. All operands of a formula have the same rows."""
    while isinstance(x, ops.Elementwise | Columns) or (isinstance(x, Gather) and not x.router):
        x = x.inputs[0]
    return isinstance(x, Linear | Gather | ops.Dispatch | ops.ExpertLookup) and x.router is not None


def _rows(op: Embed, table: Wrapped) -> Op:
    part = table.parts[0]
    if table.order is not None or isinstance(part.coding, TrellisCoding):
        raise _misplaced("a quantized layer in place of its embedding table")
    rows = rotate(Embed(part, op.by), table.input_rotation)
    scaled = rows if table.input_scales is None else rows * table.input_scales
    return columns(scaled, 0, table.shape[1])


def _misplaced(what: str) -> TreadleError:
    return TreadleError(f"the model has {what}, which is not supported; use another checkpoint")
