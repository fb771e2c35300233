"""Sharing a few buffers among a graph's many results."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.spaces import spaces


def assign_buffers(
    result: Op,
    sort_of: Callable[[Op], tuple[Any, ...]],
    allocate: Callable[..., Any],
    repeat: Callable[[ops.Vector], Any],
) -> dict[Op, Any]:
    """Each op's `[rows, columns]` buffer, held until its last reader has run, in `ops.in_order`.

    Ops of one sort take turns with what `allocate(*sort)` gives. `Columns` is a view of its input.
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


def buffer_floats(result: Op, rows: int, outputs: int) -> int:
    """How many floats the buffers take, for this many rows and outputs."""
    space, sizes = spaces(result), []

    def count(width: int, height: int) -> ops.Vector:
        sizes.append(width * height)
        return np.empty((0, 0), np.float32)

    assign_buffers(
        result, lambda op: (op.width, space[op].rows(rows, outputs)), count, np.atleast_2d
    )
    return sum(sizes)
