"""The passes that keep a graph's result and make it cheaper to run, such as operator fusion."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.maths import columns, rotate
from treadle.graph.ops import (
    Columns,
    Elementwise,
    Embed,
    Formula,
    Gather,
    Linear,
    Op,
    Vector,
    in_order,
    operand,
)
from treadle.weights import StoredMatrix, Wrapped, stack
from treadle.weights.stored import row_range
from treadle.weights.trellis import RowTrellisCoding, TrellisCoding

# From an op on its new inputs, and the op as it was, to what replaces it.
Rule = Callable[[Any, Any], Op]
# From matrices, and how many experts each is a stack of, to one matrix with all their rows.
_Join = Callable[[tuple[StoredMatrix, ...], int], StoredMatrix]

_SUM = ("add", operand(0), operand(1))
_TIMES = ("multiply", operand(0), operand(1))


def rewritten(rule: Rule, *results: Op) -> dict[Op, Op]:
    """What the rule makes of each op that the results depend on."""
    new: dict[Op, Op] = {}
    for op in in_order(*results):
        new[op] = rule(op.with_inputs(new.__getitem__) if op.inputs else op, op)
    return new


def simplified(result: Op) -> dict[Op, Op]:
    """For each op, the one that computes or has absorbed it in the simplified graph.

    That graph has plain matrices and whole formulas, and gives only the rows that are wanted.
    """
    unwrap = _Unwrapper()
    unwrapped = rewritten(lambda op, _: unwrap(op), result)
    fused = _fuse_elementwise(unwrapped[result])
    narrowed = _narrow_to_outputs(fused[unwrapped[result]])
    return {op: narrowed[fused[new]] for op, new in unwrapped.items()}


def simplify(result: Op) -> Op:
    return simplified(result)[result]


def optimize(result: Op) -> Op:
    """The simplified and fused graph."""
    return optimize_all(result)[0]


def optimize_all(*results: Op) -> list[Op]:
    """Each graph simplified and fused. Matrices that several have in common stay so."""
    join, graphs = cache(_joined), []
    for result in results:
        is_sharded = isinstance(result, ops.AllGather)  # and so it was simplified before that
        simple = _fuse_elementwise(result)[result] if is_sharded else simplify(result)
        graphs.append(_merge_siblings(_fuse_into_matmuls(simple, join), join))
    return graphs


def changing_matrices(change: Callable[[StoredMatrix], StoredMatrix]) -> Rule:
    """The rule that replaces each matrix by `change(matrix)`. A tied matrix stays tied."""
    once = cache(change)

    def rule(op: Op, _: Op) -> Op:
        if isinstance(op, Embed):
            return replace(op, table=once(op.table))
        return replace(op, matrix=once(op.matrix)) if isinstance(op, Linear) else op

    return rule


def map_matrices(result: Op, change: Callable[[StoredMatrix], StoredMatrix]) -> Op:
    return rewritten(changing_matrices(change), result)[result]


def gate_of(op: Op) -> tuple[Linear, Linear] | None:
    """The gate and up projections, if this op is their SwiGLU. They can be one kernel."""
    match op:
        case Elementwise(ops.GATE, (Linear() as gate, Linear() as up)):
            pass
        case Elementwise(formula, (Elementwise(inner, (Linear() as gate,)), Linear() as up)):
            if (formula, inner) != (_TIMES, ops.GATE[1]):
                return None
        case _:
            return None
    return (gate, up) if (gate.x, gate.router) == (up.x, up.router) else None


def _fuse_elementwise(result: Op) -> dict[Op, Op]:
    """Make each elementwise op whose readers all end up in one a part of its formula."""
    readers = ops.readers(result)
    hosts: dict[Op, Op] = {}  # the op that absorbs each, or itself
    groups: dict[Op, int] = {}  # of each elementwise op that stays
    for op in reversed(readers):
        host, *others = {hosts[reader] for reader in readers[op]} or {op}
        if isinstance(op, Elementwise) and host in groups and not others and not gate_of(op):
            group = groups[host] or op.group
            if op.group in (0, group):
                hosts[op], groups[host] = host, group
                continue
        hosts[op] = op
        if isinstance(op, Elementwise):
            groups[op] = op.group

    new: dict[Op, Op] = {}

    def written_out(formula: Formula, op: Elementwise, operands: dict[Op, int]) -> Formula:
        match formula:
            case "number", _:
                return formula
            case "operand", index:
                if isinstance(x := op.operands[index], Elementwise) and hosts[x] is not x:
                    return written_out(x.formula, x, operands)
                return operand(operands.setdefault(new[x], len(operands)))
        return formula[0], *(written_out(part, op, operands) for part in formula[1:])

    for op in readers:
        if not isinstance(op, Elementwise):
            new[op] = op.with_inputs(new.__getitem__)
        elif hosts[op] is op:
            operands: dict[Op, int] = {}
            formula = written_out(op.formula, op, operands)
            new[op] = Elementwise(formula, tuple(operands), groups[op])
    return {op: new[host] for op, host in hosts.items()}


def _narrow_to_outputs(result: Op) -> dict[Op, Op]:
    """Run what follows the last op that mixes rows only for the wanted rows.

    It feeds no other token, so prefill can skip it. Ops that read the batch have all its rows.
    """
    mixes_rows = ops.PreviousRow | ops.Attention | ops.EncoderAttention | ops.Stateful
    reads_batch = Embed | ops.InputRows | mixes_rows
    sources = (op for op in in_order(result) if isinstance(op, reads_batch))
    every_token = {op for op in in_order(*sources) if not isinstance(op, ops.Constant)}
    narrowed = cache(ops.OutputRows)

    def rule(op: Op, old: Op) -> Op:
        if old in every_token:
            return op
        wide = {new for new, x in zip(op.inputs, old.inputs, strict=True) if x in every_token}
        return op.with_inputs(lambda x: narrowed(x) if x in wide else x)

    return rewritten(rule, result)


def _is_plain(op: Op) -> bool:
    return isinstance(op, Linear) and not (op.gated or op.residual or op.blocks > 1)


def _joined(matrices: tuple[StoredMatrix, ...], experts: int) -> StoredMatrix:
    """The rows of all these matrices, with each expert's together."""
    sized = [(matrix, matrix.shape[0] // experts) for matrix in matrices]
    return stack([row_range(m, n * h, (n + 1) * h) for n in range(experts) for m, h in sized])


def _stacked(x: Op, parts: Sequence[Linear], join: _Join, gated: bool = False) -> Linear:
    biases = [np.zeros(p.width, np.float32) if p.bias is None else p.bias for p in parts]
    bias = None if all(part.bias is None for part in parts) else np.concatenate(biases)
    matrix = join(tuple(part.matrix for part in parts), parts[0].experts)
    return Linear(x, matrix, bias, gated=gated, router=parts[0].router)


def _fuse_into_matmuls(result: Op, join: _Join) -> Op:
    """Fuse gates and residual sums into the matmuls that only they read."""
    readers = ops.readers(result)

    def rule(op: Op, old: Op) -> Op:
        is_own = [_is_plain(x) and len(readers[x]) == 1 for x in old.inputs]
        match op:
            case _ if (pair := gate_of(op)) and all(is_own):
                if pair[0].matrix.coding == pair[1].matrix.coding:
                    return _stacked(pair[0].x, pair, join, gated=True)
            case Elementwise(ops.GATE, (Columns(Linear() as both, 0, half), Columns() as up)):
                is_rest = up.x is both and (up.start, up.stop) == (half, both.width)
                if is_rest and up.width == half and _is_plain(both):
                    return replace(both, gated=True)
            case Elementwise(formula, (other, Linear() as own)) if formula == _SUM and is_own[1]:
                return replace(own, residual=other)
            case Elementwise(formula, (Linear() as own, other)) if formula == _SUM and is_own[0]:
                if not isinstance(other, ops.Constant | ops.ExpertLookup):  # those are biases
                    return replace(own, residual=other)
        return op

    return rewritten(rule, result)[result]


def _merge_siblings(result: Op, join: _Join) -> Op:
    """Make one matmul of those with one input and one coding, as for Q, K and V."""
    by_input = defaultdict(list)
    for op in in_order(result):
        if isinstance(op, Linear) and _is_plain(op) and not op.router:
            by_input[op.x, op.matrix.coding].append(op)
    siblings_of = {op: own for own in by_input.values() if len(own) > 1 for op in own}
    merged: dict[Op, Op] = {}

    def rule(op: Linear, old: Linear) -> Op:
        if not (siblings := siblings_of.get(old)):
            return op
        if siblings[0] not in merged:
            merged[siblings[0]] = _stacked(op.x, siblings, join)
        start = sum(sibling.width for sibling in siblings[: siblings.index(old)])
        return Columns(merged[siblings[0]], start, start + op.width)

    return rewritten(rule, result)[result]


class _Unwrapper:
    """Writes an op with a `Wrapped` matrix out as ops, so that kernels meet only plain codings."""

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
                return _unwrapped_table(op, table)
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


def _unwrapped_table(op: Embed, table: Wrapped) -> Op:
    part = table.parts[0]
    if table.order is not None or isinstance(part.coding, TrellisCoding):
        raise _misplaced("a quantized layer in place of its embedding table")
    rows = rotate(Embed(part, op.by), table.input_rotation)
    scaled = rows if table.input_scales is None else rows * table.input_scales
    return columns(scaled, 0, table.shape[1])


def _misplaced(what: str) -> TreadleError:
    return TreadleError(f"the model has {what}, which is not supported; use another checkpoint")
