"""Rewrites that keep a graph's result and make it cheaper to run."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from treadle.graph.ops import (
    Add,
    Columns,
    Embed,
    Gate,
    Linear,
    Normalize,
    Op,
    OutputRows,
    attention_layers,
    in_order,
)
from treadle.weights import StoredMatrix, stack


def optimize(logits: Op) -> Op:
    """The fused graph. Its result has a row only for each token whose logits are wanted."""
    for apply in (_narrow_to_outputs, _fuse_gates, _fuse_residuals, _merge_siblings, _fuse_norms):
        logits = apply(logits)
    return logits


def map_matrices(result: Op, change: Callable[[StoredMatrix], StoredMatrix]) -> Op:
    once = cache(change)  # a tied matrix stays tied

    def rule(op: Op, _: Op) -> Op:
        if isinstance(op, Embed):
            return Embed(once(op.table))
        return replace(op, matrix=once(op.matrix)) if isinstance(op, Linear) else op

    return _rewrite(result, rule)


def _rewrite(result: Op, rule: Callable[[Any, Any], Op]) -> Op:
    """Replace each op by `rule(the op on its new inputs, the op as it was)`."""
    new: dict[Op, Op] = {}
    for op in in_order(result):
        new[op] = rule(op.with_inputs({name: new[x] for name, x in op.inputs.items()}), op)
    return new[result]


def _use_counts(result: Op) -> Counter[Op]:
    return Counter(x for op in in_order(result) for x in op.inputs.values())


def _narrow_to_outputs(logits: Op) -> Op:
    """What follows the last attention feeds no other token, so most of a prompt can skip it."""
    embeddings = [op for op in in_order(logits) if isinstance(op, Embed)]
    every_token = set(in_order(*embeddings, *attention_layers(logits)))
    narrowed = cache(OutputRows)

    def rule(op: Op, old: Op) -> Op:
        if old in every_token:
            return op
        wide = [name for name, x in old.inputs.items() if x in every_token]
        return op.with_inputs({name: narrowed(op.inputs[name]) for name in wide})

    return _rewrite(logits, rule)


def _is_plain(op: Op) -> bool:
    return isinstance(op, Linear) and not (op.gated or op.residual or op.norm)


def _stacked(x: Op, parts: Sequence[Linear], gated: bool = False) -> Linear:
    biases = [np.zeros(p.width, np.float32) if p.bias is None else p.bias for p in parts]
    bias = None if all(part.bias is None for part in parts) else np.concatenate(biases)
    return Linear(x, stack([part.matrix for part in parts]), bias, gated=gated)


def _fuse_gates(result: Op) -> Op:
    uses = _use_counts(result)

    def rule(op: Op, old: Op) -> Op:
        match op:
            case Gate(Linear() as gate, Linear() as up) if (
                gate.x is up.x
                and gate.matrix.coding == up.matrix.coding
                and all(_is_plain(x) and uses[x] == 1 for x in old.inputs.values())
            ):
                return _stacked(gate.x, [gate, up], gated=True)
        return op

    return _rewrite(result, rule)


def _fuse_residuals(result: Op) -> Op:
    uses = _use_counts(result)

    def rule(op: Op, old: Add) -> Op:
        match op:
            case Add(residual, Linear() as linear) if _is_plain(linear) and uses[old.right] == 1:
                return replace(linear, residual=residual)
        return op

    return _rewrite(result, rule)


def _merge_siblings(result: Op) -> Op:
    """Products of one input with matrices of one coding become one product."""
    families = defaultdict(list)
    for op in in_order(result):
        if isinstance(op, Linear) and _is_plain(op):
            families[op.x, op.matrix.coding].append(op)
    merged: dict[Op, Op] = {}

    def rule(op: Op, old: Linear) -> Op:
        if not isinstance(op, Linear) or not _is_plain(op):
            return op
        family = families[old.x, old.matrix.coding]
        if len(family) == 1:
            return op
        if family[0] not in merged:
            merged[family[0]] = _stacked(op.x, family)
        start = sum(sibling.width for sibling in family[: family.index(old)])
        return Columns(merged[family[0]], start, start + op.width)

    return _rewrite(result, rule)


def _fuse_norms(result: Op) -> Op:
    def rule(op: Op, _: Op) -> Op:
        match op:
            case Linear(Normalize(x, norm)):
                return replace(op, x=x, norm=norm)
        return op

    return _rewrite(result, rule)
