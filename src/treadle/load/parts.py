"""The parts of a model that can be placed on their own, and each rank's graph under a placement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from treadle.backends.base import Footprint
from treadle.backends.kv_cache import PAGE, kind_of
from treadle.graph import ops
from treadle.graph.blocks import blocks_of
from treadle.graph.ops import Op
from treadle.graph.passes import simplify
from treadle.graph.sharding import Sharding
from treadle.graph.spaces import spaces

Role = Literal["embedding", "block", "experts", "head"]
Placement = Sequence[Sequence[float]]  # for each part, each rank's share


@dataclass(frozen=True)
class Part:
    role: Role
    ops: list[Op]
    estimate: Footprint  # on any device


class Parts:
    def __init__(self, graph: Op) -> None:
        self._graph = graph = simplify(graph)
        space, head = spaces(graph), ops.matrix_users(graph)[-1]
        tables = [op for op in space if isinstance(op, ops.Embed) and op.by == "tokens"]
        tied = [op for op in tables if isinstance(head, ops.Linear) and op.table is head.matrix]
        *blocks, last = ([op for op in block if op not in tables] for block in blocks_of(graph))

        parts = [_part("embedding", [op for op in tables if op not in tied])]
        for block in blocks:
            routed = [op for op in block if space[op].router or isinstance(op, ops.Combine)]
            parts += (
                _part("block", [op for op in block if op not in routed]),
                _part("experts", routed),
            )
        self.all = [part for part in (*parts, _part("head", [*last, *tied])) if part.ops]

    def sharding(self, placement: Placement) -> Sharding:
        pairs = zip(self.all, placement, strict=True)
        return Sharding(
            self._graph, {op: tuple(shares) for part, shares in pairs for op in part.ops}
        )


def _part(role: Role, own: list[Op]) -> Part:
    matrices = {ops.matrix_of(op) for op in own if isinstance(op, ops.Embed | ops.Linear)}
    pages = [0, 0]
    for op in own:
        if isinstance(op, ops.Attention):
            bits = op.keys.width * op.cache_bits[0] + op.values.width * op.cache_bits[1]
            pages[kind_of(op)] += PAGE * bits // 8
    state = sum(4 * op.state_size for op in own if isinstance(op, ops.Stateful))
    return Part(role, own, Footprint(sum(matrix.nbytes for matrix in matrices), pages, state, 0))
