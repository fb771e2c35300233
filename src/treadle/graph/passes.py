"""Rewrites that keep a graph's result and make it cheaper to run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Columns, Elementwise, Embed, Formula, Linear, Op, in_order, operand
from treadle.graph.unwrap import Unwrapper
from treadle.weights import StoredMatrix, stack
from treadle.weights.stored import row_range

_SUM = ("add", operand(0), operand(1))
_PRODUCT = ("multiply", operand(0), operand(1))


def simplify(logits: Op) -> Op:
    """With plain matrices and whole formulas. It gives only the logits that are wanted."""
    unwrap = Unwrapper()
    return _narrow_to_outputs(_fuse_maps(rewrite(logits, lambda op, _: unwrap(op))))


def optimize(logits: Op) -> Op:
    """The simplified and fused graph. A rank's graph was simplified before it was cut."""
    logits = _fuse_maps(logits) if isinstance(logits, ops.AllGather) else simplify(logits)
    return _merge_siblings(_fuse_into_products(logits))


def map_matrices(result: Op, change: Callable[[StoredMatrix], StoredMatrix]) -> Op:
    once = cache(change)  # a tied matrix stays tied

    def rule(op: Op, _: Op) -> Op:
        if isinstance(op, Embed):
            return replace(op, table=once(op.table))
        return replace(op, matrix=once(op.matrix)) if isinstance(op, Linear) else op

    return rewrite(result, rule)


def with_cache_bits(result: Op, bits: tuple[int, int]) -> Op:
    return rewrite(
        result, lambda op, _: replace(op, cache_bits=bits) if isinstance(op, ops.Attention) else op
    )


def rewrite(result: Op, rule: Callable[[Any, Any], Op]) -> Op:
    """Replace each op by `rule(the op on its new inputs, the op as it was)`."""
    new: dict[Op, Op] = {}
    for op in in_order(result):
        new[op] = rule(op.with_inputs(new.__getitem__) if op.inputs else op, op)
    return new[result]


def gate_of(op: Op) -> tuple[Linear, Linear] | None:
    """The gate and its partner, if this joins two products of one input. They can be one kernel."""
    match op:
        case Elementwise(formula, (Linear() as gate, Linear() as up)) if formula == ops.GATE:
            pass
        case Elementwise(formula, (Elementwise(inner, (Linear() as gate,)), Linear() as up)):
            if (formula, inner) != (_PRODUCT, ops.GATE[1]):
                return None
        case _:
            return None
    return (gate, up) if (gate.x, gate.router) == (up.x, up.router) else None


def _fuse_maps(result: Op) -> Op:
    """A map whose readers all end up in one map becomes a part of its formula."""
    readers = ops.readers(result)
    hosts: dict[Op, Op] = {}
    groups: dict[Op, int] = {}  # of each map that stays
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
            new[op] = Elementwise(
                written_out(op.formula, op, operands), tuple(operands), groups[op]
            )
    return new[result]


def _narrow_to_outputs(logits: Op) -> Op:
    """What follows the last op with a memory feeds no other token, so a prompt can skip it."""
    sources = (
        op for op in in_order(logits) if isinstance(op, Embed | ops.Attention | ops.Stateful)
    )
    every_token = {op for op in in_order(*sources) if not isinstance(op, ops.Constant)}
    narrowed = cache(ops.OutputRows)

    def rule(op: Op, old: Op) -> Op:
        if old in every_token:
            return op
        wide = {new for new, x in zip(op.inputs, old.inputs, strict=True) if x in every_token}
        return op.with_inputs(lambda x: narrowed(x) if x in wide else x)

    return rewrite(logits, rule)


def _is_plain(op: Op) -> bool:
    return isinstance(op, Linear) and not (op.gated or op.residual or op.blocks > 1)


def _stacked(x: Op, parts: Sequence[Linear], gated: bool = False) -> Linear:
    biases = [np.zeros(p.width, np.float32) if p.bias is None else p.bias for p in parts]
    bias = None if all(part.bias is None for part in parts) else np.concatenate(biases)
    # Under a route, each expert's rows stay together.
    experts, router = parts[0].experts, parts[0].router
    pieces = [
        row_range(p.matrix, n * p.width, (n + 1) * p.width) for n in range(experts) for p in parts
    ]
    return Linear(x, stack(pieces), bias, gated=gated, router=router)


def _fuse_into_products(result: Op) -> Op:
    readers = ops.readers(result)

    def rule(op: Op, old: Op) -> Op:
        is_own = [_is_plain(x) and len(readers[x]) == 1 for x in old.inputs]
        match op:
            case _ if (pair := gate_of(op)) and all(is_own):
                if pair[0].matrix.coding == pair[1].matrix.coding:
                    return _stacked(pair[0].x, pair, gated=True)
            case Elementwise(
                formula, (Columns(Linear() as both, 0, half), Columns(other, start, stop))
            ):
                is_whole = other is both and (start, stop) == (half, both.width) == (half, 2 * half)
                if formula == ops.GATE and is_whole and _is_plain(both):
                    return replace(both, gated=True)
            case Elementwise(formula, (residual, Linear() as linear)) if (
                formula == _SUM and is_own[1]
            ):
                return replace(linear, residual=residual)
        return op

    return rewrite(result, rule)


def _merge_siblings(result: Op) -> Op:
    """Products of one input with matrices of one coding become one product."""
    families = defaultdict(list)
    for op in in_order(result):
        if isinstance(op, Linear) and _is_plain(op) and not op.router:
            families[op.x, op.matrix.coding].append(op)
    merged: dict[Op, Op] = {}

    def rule(op: Op, old: Linear) -> Op:
        if not isinstance(op, Linear) or not _is_plain(op) or op.router:
            return op
        family = families[old.x, old.matrix.coding]
        if len(family) == 1:
            return op
        if family[0] not in merged:
            merged[family[0]] = _stacked(op.x, family)
        start = sum(sibling.width for sibling in family[: family.index(old)])
        return Columns(merged[family[0]], start, start + op.width)

    return rewrite(result, rule)
