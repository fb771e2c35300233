"""The inputs of linear attention, as formulas that its kernels compute for one head.

Models repeat heads and gates to the width of the state, and normalize the keys. As launches of
their own, those ops would take longer than the recurrence.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.backends.cuda.kernels.formula import Formula
from treadle.backends.cuda.kernels.head_inputs import Head, Kind
from treadle.backends.cuda.kv_cache import padded
from treadle.graph import ops
from treadle.graph.ops import Elementwise, Op


class Pieces(NamedTuple):
    """What the heads read of an op's rows, which are cut into pieces of one kind."""

    op: Op
    kind: Kind
    indices: tuple[int, ...]  # each head's piece


class HeadInputs:
    """A layer's `head`, which has the formulas, and their `operands`.

    The formulas do the work of the ops in `absorbed`.
    """

    def __init__(self, layer: ops.LinearAttention, is_inlined: Callable[[Op], bool]) -> None:
        self._is_inlined = is_inlined
        self._sizes = {"scalar": 1, "key vector": layer.key_size, "value vector": layer.value_size}
        self.operands: dict[Pieces, int] = {}
        self.absorbed: set[Op] = set()

        def formula(x: Op, kind: Kind = "key vector") -> Formula:
            return self._formula(Pieces(x, kind, tuple(range(layer.heads))))

        self.head = Head(
            layer.key_size,
            layer.value_size,
            padded(layer.key_size),
            layer.reads_first,
            queries=formula(layer.queries),
            keys=formula(layer.keys),
            values=formula(layer.values, "value vector"),
            decays=formula(layer.decays),
            delta_a=formula(layer.delta_a) if layer.delta_a else None,
            delta_b=formula(layer.delta_b) if layer.delta_b else None,
            kinds=tuple(operand.kind for operand in self.operands),
        )

    def _formula(self, pieces: Pieces) -> Formula:
        op = pieces.op
        if source := self._gathered(pieces):
            self.absorbed.add(op)
            return self._formula(source)
        if isinstance(op, Elementwise) and self._can_compute(op, pieces):
            self.absorbed.add(op)
            operands = [self._formula(pieces._replace(op=x)) for x in op.operands]
            return Formula.of(op, operands)
        return Formula("operand", (), self.operands.setdefault(pieces, len(self.operands)))

    def _can_compute(self, op: Elementwise, pieces: Pieces) -> bool:
        """A program has all of a head's keys, but only some of its values."""
        has_group = pieces.kind == "key vector" and op.group == self._sizes["key vector"]
        lookups = [x for x in op.operands if self._is_inlined(x) and not isinstance(x, Elementwise)]
        can_read = all(self._gathered(pieces._replace(op=x)) for x in lookups)
        return self._is_inlined(op) and (has_group or not op.group) and can_read

    def _gathered(self, pieces: Pieces) -> Pieces | None:
        """The pieces of a gather's input, if it only moves whole ones or repeats single numbers."""
        op, size = pieces.op, self._sizes[pieces.kind]
        if not isinstance(op, ops.Gather) or op.router or op.sources.max() >= op.x.width:
            return None
        sources = op.sources[np.array(pieces.indices)[:, None] * size + np.arange(size)]
        firsts = sources[:, :1]
        if (sources == firsts).all():
            return Pieces(op.x, "scalar", tuple(firsts.ravel().tolist()))
        if (sources == firsts // size * size + np.arange(size)).all():
            return Pieces(op.x, pieces.kind, tuple((firsts.ravel() // size).tolist()))
        return None


def absorbed_by(
    layer: ops.LinearAttention, readers: Mapping[Op, Sequence[Op]], inlined: Container[Op]
) -> set[Op]:
    """The ops that the layer can compute itself, of those that nothing else needs in memory."""
    in_memory: set[Op] = set()

    def is_inlined(op: Op) -> bool:
        return op not in in_memory if isinstance(op, Elementwise) else op in inlined

    while True:
        inputs = HeadInputs(layer, is_inlined)
        inside = inputs.absorbed | {layer}
        needed = {operand.op for operand in inputs.operands}
        needed |= {op for op in inputs.absorbed if not inside.issuperset(readers[op])}
        needed |= {op.x for op in needed if isinstance(op, ops.Gather)}
        if in_memory.issuperset(needed):
            return inputs.absorbed
        in_memory |= needed
