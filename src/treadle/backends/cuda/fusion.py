"""Kernel fusion: which of a graph's ops share a launch.

A launch costs microseconds however little it does, and a decode step has hundreds. So formulas run
in the epilogue of the op that they follow, rows and columns are gathered by the formulas that read
them, and matmuls that do not depend on each other run side by side.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import torch

from treadle.backends.buffers import Access
from treadle.backends.cuda.attention_tiling import heads_together
from treadle.backends.cuda.head_inputs import absorbed_by
from treadle.backends.cuda.packing import CudaMatrix
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.passes import rewritten
from treadle.graph.spaces import spaces

# Ops that only say where to find numbers that are in memory already.
Lookup = ops.OutputRows | ops.Dispatch | ops.ExpertLookup | ops.Gather | ops.InputRows
_MOST_MATMULS = 7  # in a launch, as RWKV-7 has side by side; each adds its code to the kernel
_MOST_FORMULAS = 16
_SPAN = 256
_LEAST_HEAD = 16  # features, for attention to take formulas with groups
_WIDEST_GROUP = 16384  # in a matmul's epilogue


class Cast(ops.Elementwise):
    """A copy in a buffer of this type, as a matmul wants its input."""

    dtype: torch.dtype = torch.float


@dataclass(eq=False)
class Fused:
    """Ops that one program computes a tile of: some that are not elementwise, and then formulas.

    Matmuls come several at a time if a formula combines their results, and so do the token shifts
    of a convolution.
    """

    anchors: list[Op]
    epilogue: list[ops.Elementwise] = field(default_factory=list)

    @property
    def members(self) -> list[Op]:
        return [*self.anchors, *self.epilogue]

    @property
    def group(self) -> int:
        """How many neighbouring features its formulas need together, or 0."""
        return max((op.group for op in self.epilogue), default=0)

    @property
    def span(self) -> int:
        """The features of a row for one program, in a kernel that is free to choose."""
        return _SPAN if fits(self.group, _SPAN) else self.group


class FusionPlan:
    """A graph's `kernels`, in an order in which they can run. A kernel is one or more `Fused`.

    `result` is the graph as the plan has rewritten it. Of its ops, those that are `inlined` are
    computed by their readers, and only those that are `stored` have buffers.
    """

    def __init__(self, result: Op) -> None:
        self.result = result = _with_copies(result)
        self.spaces, readers = spaces(result), ops.readers(result)
        self.inlined = {op for op in readers if isinstance(op, Lookup) or _is_prologue(op, readers)}
        for op in readers:
            if isinstance(op, ops.LinearAttention):
                self.inlined |= absorbed_by(op, readers, self.inlined)
        self._homes: dict[Op, Fused] = {}
        self._levels: dict[Op, int] = {}  # how many kernels must run in turn to give each op
        for op in readers:
            self._place(op)
        self.kernels = self._in_order(self._side_by_side())
        self.stored = {result} | {x for kernel in self.kernels for x in self._reads(kernel)}

    @property
    def accesses(self) -> list[Access]:
        return [
            Access(self._reads(kernel), [op for op in _members(kernel) if op in self.stored])
            for kernel in self.kernels
        ]

    def _reads(self, kernel: list[Fused]) -> list[Op]:
        """The ops of other kernels whose buffers this one reads."""
        members = _members(kernel)
        return [x for op in members for x in self._inputs(op) if x not in members]

    def _inputs(self, op: Op) -> Iterator[Op]:
        for x in op.inputs:
            yield from self._inputs(x) if x in self.inlined else [x]

    def _place(self, op: Op) -> None:
        """Put a formula with the last of its operands to be ready, if it can be; else apart."""
        level = max((self._levels[x] for x in op.inputs), default=0)
        if op in self.inlined:
            self._levels[op] = level
            return
        last = [x for x in op.inputs if self._levels[x] == level]
        alone = Fused([], [op]) if isinstance(op, ops.Elementwise) else Fused([op])
        if isinstance(op, ops.Elementwise | ops.TokenShift) and self.inlined.isdisjoint(last):
            joined = _joined([*dict.fromkeys(self._homes[x] for x in last), alone])
            if self._can_run(joined):
                self._levels[op] = level
                self._homes |= dict.fromkeys(joined.members, joined)
                return
        self._levels[op] = level if isinstance(op, ops.Columns | ops.Constant) else level + 1
        self._homes[op] = alone

    def _can_run(self, fused: Fused) -> bool:
        """Whether one program can compute a tile of all these ops."""
        groups, members = [op.group for op in fused.epilogue], fused.members
        if len({(op.width, self.spaces[op]) for op in members}) > 1 or len(groups) > _MOST_FORMULAS:
            return False
        match fused.anchors:
            case [] | [ops.Combine()]:
                return all(fits(group, fused.group) for group in groups)
            case [ops.TokenShift(x), *_] if x not in members:
                pairs = pairwise(fused.anchors)
                is_chain = all(isinstance(b, ops.TokenShift) and b.x is a for a, b in pairs)
                return is_chain and all(fits(group, fused.group) for group in groups)
            case [ops.LinearAttention() as recurrence]:
                is_in_head = fits(fused.group, recurrence.value_size)
                return is_in_head and all(fits(group, fused.group) for group in groups)
            case [ops.Attention() as layer]:
                size, span = layer.value_size, max(fused.group, layer.value_size)
                is_in_tile = span == size or fits(span, size * heads_together(layer))
                is_whole = all(fits(group, fused.group) and fits(group, span) for group in groups)
                return not fused.group or (size >= _LEAST_HEAD and is_in_tile and is_whole)
            case [ops.Linear() as first, *others]:
                if first.blocks > 1:
                    return not (others or fused.group)
                kinds = {self._kind(Fused([op])) for op in fused.anchors}
                is_plain = not any(isinstance(op, ops.Linear) and op.gated for op in fused.anchors)
                can_pair = not others or (is_plain and len(kinds) == 1)
                is_narrow = fused.group <= _WIDEST_GROUP and len(others) < _MOST_MATMULS
                return can_pair and is_narrow and all(fits(group, first.width) for group in groups)
        return False

    def _kind(self, fused: Fused) -> Hashable:
        """What those that can share a launch have in common."""
        match first := fused.members[0]:
            case ops.Linear():
                is_routed = self.spaces[first.x].router is not None
                dtype = CudaMatrix.of(first).input_type
                return self._levels[first], self.spaces[first], is_routed, dtype
            case ops.Elementwise():
                return self._levels[first], self.spaces[first], first.width
        return first

    def _side_by_side(self) -> list[list[Fused]]:
        """Ops of one level cannot depend on each other, so those of one kind may share a kernel."""
        kernels: dict[Hashable, list[list[Fused]]] = defaultdict(list)
        for fused in dict.fromkeys(self._homes.values()):
            alike = kernels[self._kind(fused)]
            last = alike[-1] if alike else []
            if last and fused.anchors and len(_joined([*last, fused]).anchors) <= _MOST_MATMULS:
                last.append(fused)
            elif last and not fused.anchors and self._can_run(_joined([*last, fused])):
                last[0] = _joined([*last, fused])
            else:
                alike.append([fused])
        return [kernel for alike in kernels.values() for kernel in alike]

    def _in_order(self, kernels: list[list[Fused]]) -> list[list[Fused]]:
        """Each kernel after those that it reads and as late as it can be, so buffers are few."""
        homes = {op: index for index, kernel in enumerate(kernels) for op in _members(kernel)}
        order = ops.depth_first(
            [homes[self.result]], lambda index: [homes[x] for x in self._reads(kernels[index])]
        )
        return [kernels[index] for index in order]


def fits(group: int, span: int) -> bool:
    """Whether a tile whose rows are `span` features holds whole groups, in a way it can sum."""
    return group in (0, span) or (group.bit_count() == 1 and span % group == 0)


def _is_prologue(op: Op, readers: dict[Op, list[Op]]) -> bool:
    """Whether this is a formula that only attention reads, which computes it on the way in."""
    if not isinstance(op, ops.Elementwise) or not readers[op]:
        return False
    for layer in readers[op]:
        if not isinstance(layer, ops.Attention):
            return False
        sizes = layer.head_size, layer.head_size, layer.value_size
        for x, size in zip((layer.queries, layer.keys, layer.values), sizes, strict=True):
            if x is op and op.group and not (size >= _LEAST_HEAD and fits(op.group, size)):
                return False
    return True


def _members(kernel: Iterable[Fused]) -> list[Op]:
    return [op for fused in kernel for op in fused.members]


def _joined(parts: list[Fused]) -> Fused:
    anchors = [op for part in parts for op in part.anchors]
    return Fused(anchors, [op for part in parts for op in part.epilogue])


def _with_copies(result: Op) -> Op:
    """The graph with formulas for residual sums, and for the copies that kernels need."""

    @cache
    def copy(x: Op, dtype: torch.dtype) -> Op:
        return Cast(ops.IDENTITY, (x,), dtype=dtype)

    def in_memory(x: Op) -> Op:
        return copy(x, torch.float) if isinstance(x, Lookup) else x

    def rule(op: Op, _: Op) -> Op:
        if isinstance(op, ops.Linear):
            matmul = replace(op, x=copy(op.x, CudaMatrix.of(op).input_type), residual=None)
            return matmul + op.residual if op.residual else matmul
        if isinstance(op, ops.AllReduce) and op.piece:  # it then runs in place, on this copy
            return replace(op, piece=Cast(ops.IDENTITY, (op.piece,), dtype=torch.half))
        is_formula = isinstance(op, ops.Elementwise)
        return op if is_formula or not op.inputs else op.with_inputs(in_memory)

    return in_memory(rewritten(rule, result)[result])
