"""Sharing a few buffers among a graph's many results."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from treadle.graph import ops
from treadle.graph.ops import Op


def assign_buffers(
    result: Op, sort_of: Callable[[Op], tuple[Any, ...]], allocate: Callable[..., Any]
) -> dict[Op, Any]:
    """Each op's `[rows, columns]` buffer, held until its last reader has run, in `ops.in_order`.

    Ops of one sort take turns with what `allocate(*sort)` gives. `Columns` is a view of its input.
    """
    order = ops.in_order(result)
    owners = {op: op.x if isinstance(op, ops.Columns) else op for op in order}
    last_reader = {owners[x]: op for op in order for x in op.inputs.values()}
    buffers: dict[Op, Any] = {}
    unused: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for op in order:
        if isinstance(op, ops.Columns):
            buffers[op] = buffers[op.x][:, op.start :]
        else:
            spare = unused[sort_of(op)]
            buffers[op] = spare.pop() if spare else allocate(*sort_of(op))
        for owner in dict.fromkeys(owners[x] for x in op.inputs.values()):
            if last_reader[owner] is op:
                unused[sort_of(owner)].append(buffers[owner])
    return buffers
