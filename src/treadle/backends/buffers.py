"""Buffer allocation: a graph's many results share a few buffers, by their lifetimes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Op


class Access(NamedTuple):
    """The ops whose buffers one kernel reads, and those whose buffers it writes."""

    reads: Sequence[Op]
    writes: Sequence[Op]


def op_by_op(result: Op) -> list[Access]:
    """The accesses of a graph in which each op is a kernel, in `ops.in_order`."""
    return [Access(op.inputs, [op]) for op in ops.in_order(result)]


def assign_buffers(
    accesses: Sequence[Access],
    sort_of: Callable[[Op], tuple[Any, ...]],
    allocate: Callable[..., Any],
    repeat: Callable[[ops.Vector], Any],
) -> dict[Op, Any]:
    """Each written op's `[rows, columns]` buffer, which is held until its last reader has run.

    An op's sort is what `allocate(*sort)` needs to make its buffer, and ops of one sort reuse
    each other's. `Columns` is a view of its input, an all-reduce overwrites its piece, and `repeat`
    makes the buffer of a constant.
    """
    owners: dict[Op, Op] = {}
    for op in (op for access in accesses for op in access.writes):
        if isinstance(op, ops.AllReduce) and op.piece:
            owners[op] = op.piece
        else:
            owners[op] = owners[op.x] if isinstance(op, ops.Columns) else op
    last_reader = {owners[x]: access for access in accesses for x in access.reads}
    buffers: dict[Op, Any] = {}
    unused: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for access in accesses:
        for op in access.writes:
            if isinstance(op, ops.Columns):
                buffers[op] = buffers[op.x][:, op.start :]
            elif owners[op] is not op:
                buffers[op] = buffers[owners[op]]
            elif isinstance(op, ops.Constant):
                buffers[op] = repeat(op.values)
            else:
                spare = unused[sort_of(op)]
                buffers[op] = spare.pop() if spare else allocate(*sort_of(op))
        for owner in dict.fromkeys(owners[x] for x in access.reads):
            if last_reader[owner] is access and not isinstance(owner, ops.Constant):
                unused[sort_of(owner)].append(buffers[owner])
    return buffers


def buffer_sorts(
    accesses: Sequence[Access], sort_of: Callable[[Op], tuple[Any, ...]]
) -> list[tuple[Any, ...]]:
    """The sort of each buffer that `assign_buffers` would allocate."""
    sorts = []

    def note(*sort: Any) -> ops.Vector:
        sorts.append(sort)
        return np.empty((0, 0), np.float32)

    assign_buffers(accesses, sort_of, note, np.atleast_2d)
    return sorts
