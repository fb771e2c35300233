"""Adding adapters to a graph, so that each row of a step follows its own.

Every row runs through all of them, and a mask that it looks up by its adapter's number zeroes what
the others would add.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from treadle.graph.ops import Constant, Embed, Linear, Op, Vector, in_order, matrix_of, matrix_users
from treadle.graph.passes import rewrite
from treadle.weights import Dense, FloatCoding, StoredMatrix, Wrapped, stack
from treadle.weights.dense import BF16, F16, F32
from treadle.weights.stored import in_memory


@dataclass(frozen=True)
class LowRank:
    """An op like the adapted one, with `down` for its matrix, and then a product with `up`."""

    down: StoredMatrix
    up: StoredMatrix
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.up.shape[1]


# Something that an adapter adds to an op's result.
Change = tuple[Op, LowRank | Vector]


def adapted(logits: Op, adapters: Sequence[Sequence[Change]]) -> Op:
    """The adapters are numbered from 1."""
    products: dict[Op, list[tuple[int, LowRank]]] = defaultdict(list)
    offsets: dict[Op, list[tuple[int, Vector]]] = defaultdict(list)
    for number, changes in enumerate(adapters, 1):
        for op, change in changes:
            if isinstance(change, LowRank):
                products[op].append((number, change))
            else:
                offsets[op].append((number, change))
    head = matrix_users(logits)[-1]

    @cache
    def mask(*runs: tuple[int, int]) -> Op:
        """For runs of features, each an adapter and a length. Ones and zeros survive quantizing."""
        owners = [number for number, length in runs for _ in range(length)]
        table = np.equal.outer(np.arange(1 + len(adapters)), owners)
        return Embed(in_memory(Dense(table.astype(np.float16))), by="adapters")

    def rule(op: Op, old: Op) -> Op:
        if old in products:
            assert isinstance(op, Embed | Linear)
            own = mask(*((number, part.rank) for number, part in products[old]))
            update = _update(op, [part for _, part in products[old]], own)
            # The head stays the last product. Others come first, and can merge with their siblings.
            op = update + op if old is head else op + update
        for number, offset in offsets.get(old, ()):
            op = op + mask((number, op.width)) * offset
        return op

    return rewrite(logits, rule)


def differences(logits: Op, variant: Op) -> list[Change]:
    """What makes a graph into one that differs in its constants, biases and delicate matrices."""
    changes: list[Change] = []

    def offset(op: Op, ours: Vector | None, theirs: Vector | None) -> None:
        if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
            changes.append((op, theirs - ours))

    for op, twin in zip(in_order(logits), in_order(variant), strict=True):
        if isinstance(op, Constant) and isinstance(twin, Constant):
            offset(op, op.values, twin.values)
        elif isinstance(op, Linear) and isinstance(twin, Linear):
            offset(op, op.bias, twin.bias)
            if (
                op.keeps_floats
                and (step := twin.matrix.dequantize() - op.matrix.dequantize()).any()
            ):
                whole = in_memory(Dense(step))
                unit = in_memory(Dense(np.eye(min(step.shape), dtype=np.float32)))
                is_wide = step.shape[0] < step.shape[1]
                changes.append((op, LowRank(whole, unit) if is_wide else LowRank(unit, whole)))
    return changes


def float_coding(matrix: StoredMatrix) -> FloatCoding | None:
    """None for a matrix that is quantized."""
    is_plain = not isinstance(matrix, Wrapped)
    return next((each for each in (F32, F16, BF16) if is_plain and matrix.coding == each), None)


def _update(op: Embed | Linear, parts: Sequence[LowRank], mask: Op) -> Op:
    # As precise as its layer, whose product `down` can then join; and no less than 16 bits.
    coding = float_coding(matrix_of(op)) or BF16
    downs = [(part.down, 1.0) for part in parts]
    if isinstance(op, Embed):
        hidden: Op = replace(op, table=_side_by_side(downs, coding))
    else:
        hidden = Linear(op.x, stack([_side_by_side([d], coding) for d in downs]), keeps_floats=True)
    ups = _side_by_side([(part.up, part.scale) for part in parts], coding)
    return Linear(hidden * mask, ups, keeps_floats=True)


def _side_by_side(parts: Sequence[tuple[StoredMatrix, float]], coding: FloatCoding) -> StoredMatrix:
    """The columns of these matrices, each times its factor."""

    def read(start: int, stop: int) -> Dense:
        scaled = [matrix.read(start, stop).dequantize() * factor for matrix, factor in parts]
        return Dense.rounded(np.hstack(scaled), coding)

    shape = parts[0][0].shape[0], sum(matrix.shape[1] for matrix, _ in parts)
    return StoredMatrix(shape, coding, read, tuple(s for matrix, _ in parts for s in matrix.spans))
