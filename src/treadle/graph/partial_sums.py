"""Row parallelism: the matmuls that GPUs cut by their inputs, and where their sums are added up.

Such a matmul gives each rank a partial sum of all its outputs. Ops that are linear in it, such as
a rotation or the mixing of experts, run on the partial sums. So one all-reduce serves a block, and
adds up numbers of the size that they have in the residual stream.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from treadle.graph import ops
from treadle.graph.cuts import Cuts, Edges, Shares
from treadle.graph.ops import Elementwise, Formula, Linear, Op, operand
from treadle.graph.passes import rewritten


class Total(Op):
    """The sum of the ranks' partial sums."""

    x: Op


class PartialSums:
    """The pass that finds a graph's partial sums, and ends each in a `Total`.

    `holders` has the ranks that compute each op that is a partial sum, and `input_edges` the cuts
    of the matmuls that start them. All ops of the new `result` are added to `cuts`.
    """

    def __init__(self, result: Op, shares: Mapping[Op, Shares], cuts: Cuts) -> None:
        self.holders: dict[Op, set[int]] = {}
        self.input_edges: dict[Op, Edges] = {}
        self._cuts = cuts
        self._totals: dict[Op, Op] = {}
        readers = ops.readers(result)

        def rule(op: Op, old: Op) -> Op:
            if old is result or not (partial := self._as_partial(op, shares[old])):
                return self._on_totals(op, shares[old])
            # An all-reduce overwrites the partial sum, so that can have no other reader.
            return partial if len(set(readers[old])) == 1 else self._total(partial)

        self.result = rewritten(rule, result)[result]

    def _as_partial(self, op: Op, shares: Shares) -> Op | None:
        """The op for one rank's partial sum of this one, if it has such."""
        holders = set().union(*(self.holders.get(x, ()) for x in op.inputs))
        match op:
            case Linear(x, bias=None, residual=None, keeps_floats=True) if x in self.holders:
                pass  # an adapter's second matrix, which is small enough for each rank to hold
            case Linear(residual=residual) if not residual or residual in self.holders:
                if not (edges := self._cuts.cut_by_inputs(op, shares)):
                    return None
                own = {rank for rank, (start, stop) in enumerate(pairwise(edges)) if start < stop}
                op = op if op.bias is None else replace(op, bias=op.bias / np.float32(len(own)))
                self.input_edges[op], holders = edges, holders | own
            case Elementwise(formula) if holders and self._is_linear(formula, op):
                op = replace(op, formula=self._with_biases_shared(formula, op, len(holders)))
            case ops.Combine() | ops.Columns() if holders:
                pass
            case _:
                return None
        self.holders[op] = holders
        self._cuts.add(op, shares, may_divide=False)
        return op

    def _on_totals(self, op: Op, shares: Shares) -> Op:
        """An op that needs whole numbers. A formula's one linear term is still a partial sum."""
        if any(x in self.holders for x in op.inputs):
            terms = set(self._terms(op.formula, op)) if isinstance(op, Elementwise) else set()
            if isinstance(op, Elementwise) and len(terms) == 1:
                op = self._with_term_apart(op, terms.pop(), shares)
            op = op.with_inputs(self._total)
        # Each rank has a total whole, and dividing what follows would only call for an all-gather.
        is_whole = isinstance(op, Elementwise) and any(map(_is_total, op.inputs))
        self._cuts.add(op, shares, may_divide=not is_whole)
        return op

    def _total(self, x: Op) -> Op:
        """The whole numbers of x, whether it is a partial sum or not."""
        if x in self.holders and x not in self._totals:
            # Columns are only a view, so the all-reduce runs on what they are taken from.
            total = x.with_inputs(self._total) if isinstance(x, ops.Columns) else Total(x)
            self._cuts.add(total, self._cuts.shares[x], may_divide=False)
            self._totals[x] = total
        return self._totals.get(x, x)

    def _with_term_apart(self, op: Elementwise, term: Formula, shares: Shares) -> Elementwise:
        """The op with a partial sum in place of this linear term of its formula."""
        if term[0] == "operand":
            return op
        partial = self._as_partial(_elementwise(term, op.operands, op.group), shares)
        assert partial
        rest = _replaced(op.formula, term, operand(len(op.operands)))
        return _elementwise(rest, (*op.operands, partial), op.group)

    def _terms(self, formula: Formula, op: Elementwise) -> Iterator[Formula]:
        """The largest parts of a formula that are linear in partial sums."""
        if self._is_linear(formula, op):
            yield formula
        else:
            for argument in _arguments(formula):
                yield from self._terms(argument, op)

    def _is_linear(self, formula: Formula, op: Elementwise) -> bool:
        """Whether a formula is linear in partial sums, but for any biases."""
        if formula[0] == "operand":
            return op.operands[formula[1]] in self.holders
        others = [each for each in _arguments(formula) if not self._is_linear(each, op)]
        match formula[0], others:
            case "rotate" | "add" | "subtract", []:
                return True
            case "add" | "subtract", [("operand", index)]:  # and never the residual stream
                return isinstance(op.operands[index], ops.Constant | ops.ExpertLookup)
            case "multiply", [factor]:
                return not any(self._terms(factor, op))
        return False

    def _with_biases_shared(self, formula: Formula, op: Elementwise, ranks: int) -> Formula:
        """A linear formula in which each of so many ranks adds its share of each bias."""

        def shared(argument: Formula) -> Formula:
            if self._is_linear(argument, op):
                return self._with_biases_shared(argument, op, ranks)
            is_factor = formula[0] == "multiply"
            return argument if is_factor else ("multiply", argument, ("number", 1 / ranks))

        return _mapped(shared, formula)


def _is_total(op: Op) -> bool:
    return isinstance(op.x if isinstance(op, ops.Columns) else op, Total)


def _arguments(formula: Formula) -> Formula:
    return () if formula[0] in ("operand", "number") else formula[1:]


def _mapped(change: Callable[[Formula], Formula], formula: Formula) -> Formula:
    return (formula[0], *map(change, formula[1:])) if _arguments(formula) else formula


def _replaced(formula: Formula, old: Formula, new: Formula) -> Formula:
    return new if formula == old else _mapped(lambda each: _replaced(each, old, new), formula)


def _elementwise(formula: Formula, operands: tuple[Op, ...], group: int) -> Elementwise:
    """The op for a formula, with only the operands that it names, and a group if it needs one."""
    used: dict[Op, int] = {}
    functions = set()

    def renumbered(part: Formula) -> Formula:
        functions.add(part[0])
        if part[0] == "operand":
            return operand(used.setdefault(operands[part[1]], len(used)))
        return _mapped(renumbered, part)

    formula = renumbered(formula)
    return Elementwise(formula, tuple(used), group if functions & {"mean", "rotate"} else 0)
