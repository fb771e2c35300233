"""Buffer allocation: a graph's many results share a few buffers, by their lifetimes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Op


def assign_buffers(
    result: Op,
    sort_of: Callable[[Op], tuple[Any, ...]],
    allocate: Callable[..., Any],
    repeat: Callable[[ops.Vector], Any],
) -> dict[Op, Any]:
    """Each op's `[rows, columns]` buffer, held until its last reader has run, in `ops.in_order`.

    An op's sort is what `allocate(*sort)` needs to make its buffer, and ops of one sort reuse
    each other's. `Columns` is a view of its input, and `repeat` makes the buffer of a constant.
    """
    order = ops.in_order(result)
    owners: dict[Op, Op] = {}
    for op in order:
        owners[op] = owners[op.x] if isinstance(op, ops.Columns) else op
    last_reader = {owners[x]: op for op in order for x in op.inputs}
    buffers: dict[Op, Any] = {}
    unused: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for op in order:
        if isinstance(op, ops.Columns):
            buffers[op] = buffers[op.x][:, op.start :]
        elif isinstance(op, ops.Constant):
            buffers[op] = repeat(op.values)
        else:
            spare = unused[sort_of(op)]
            buffers[op] = spare.pop() if spare else allocate(*sort_of(op))
        for owner in dict.fromkeys(owners[x] for x in op.inputs):
            if last_reader[owner] is op and not isinstance(owner, ops.Constant):
                unused[sort_of(owner)].append(buffers[owner])
    return buffers


def buffer_sorts(result: Op, sort_of: Callable[[Op], tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """The sort of each buffer that `assign_buffers` would allocate."""
    sorts = []

    def note(*sort: Any) -> ops.Vector:
        sorts.append(sort)
        return np.empty((0, 0), np.float32)

    assign_buffers(result, sort_of, note, np.atleast_2d)
    return sorts
