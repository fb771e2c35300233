"""Which of a graph's products are quantized, and which of them go together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.graph import ops
from treadle.graph.ops import Linear, Op
from treadle.graph.passes import gate_of
from treadle.graph.spaces import spaces
from treadle.quantize.blocks import Stage
from treadle.weights import StoredMatrix, Weights
from treadle.weights.rounding import group_for

Unit = tuple[Linear, ...]  # products that get the same number of bits


@dataclass(frozen=True, eq=False)
class Family:
    """The products of one input. They share its Hessian, its scales and its rotation."""

    number: int
    stage: Stage
    units: list[Unit]
    router: ops.Router | None  # if each expert has inputs of its own
    is_head: bool
    is_tied: bool  # the head is also the embedding

    @property
    def products(self) -> list[Linear]:
        return [op for unit in self.units for op in unit]

    @property
    def x(self) -> Op:
        return self.units[0][0].x

    @property
    def width(self) -> int:
        return self.units[0][0].matrix.shape[1]


def families_of(logits: Op, stages: Sequence[Stage]) -> list[Family]:
    space, (*others, head) = spaces(logits), ops.matrix_users(logits)
    tables = {op.table for op in others if isinstance(op, ops.Embed)}
    families: list[Family] = []
    for stage in stages:
        # With one coding, a gate and its partner run as one kernel.
        gates = {up: gate for gate, up in filter(None, map(gate_of, stage.own))}
        by_input: dict[tuple[Op, int], list[Unit]] = defaultdict(list)
        for op in (op for op in stage.own if isinstance(op, Linear)):
            if not op.keeps_floats and group_for(op.matrix.shape[1]) and op not in gates.values():
                by_input[op.x, op.blocks].append((gates[op], op) if op in gates else (op,))
        for (x, _), units in by_input.items():
            first = units[0][0]
            roles = first is head, first.matrix in tables
            families.append(Family(len(families), stage, units, space[x].router, *roles))
    return families


def names_of(matrix: StoredMatrix, weights: Weights) -> list[str]:
    """Its own name, or those of the experts that it is a stack of."""
    if own := [name for name, each in weights.taken.items() if each is matrix]:
        return own
    spans = set(matrix.spans)
    return [name for name, each in weights.taken.items() if spans.intersection(each.spans)]
