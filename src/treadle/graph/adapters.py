"""The pass that adds LoRA adapters to a model, so that each row of a step follows its own.

Every row runs through all of them, and a mask that it looks up by its adapter's number zeroes what
the others would add.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from treadle.graph.model import Model
from treadle.graph.ops import Constant, Embed, Linear, Op, Vector, in_order, matrix_of
from treadle.weights import Dense, FloatCoding, StoredMatrix, stack
from treadle.weights.dense import BF16
from treadle.weights.stored import in_memory


@dataclass(frozen=True)
class LowRank:
    """A LoRA update: an op like the adapted one with `down` for its matrix, and then `up`."""

    down: StoredMatrix
    up: StoredMatrix
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.up.shape[1]


# Something that an adapter adds to an op's result.
Change = tuple[Op, LowRank | Vector]


def adapted(model: Model, adapters: Sequence[Sequence[Change]]) -> Model:
    """The model with these adapters, which are numbered from 1."""
    low_ranks: dict[Op, list[tuple[int, LowRank]]] = defaultdict(list)
    offsets: dict[Op, list[tuple[int, Vector]]] = defaultdict(list)
    for number, changes in enumerate(adapters, 1):
        for op, change in changes:
            if isinstance(change, LowRank):
                low_ranks[op].append((number, change))
            else:
                offsets[op].append((number, change))

    @cache
    def mask(*runs: tuple[int, int]) -> Op:
        """The mask for runs of features, each given as its adapter's number and its length."""
        owners = [number for number, length in runs for _ in range(length)]
        table = np.equal.outer(np.arange(1 + len(adapters)), owners)
        return Embed(in_memory(Dense(table.astype(np.float16))), by="adapters")

    def rule(op: Op, old: Op) -> Op:
        if old in low_ranks:
            assert isinstance(op, Embed | Linear)
            own = mask(*((number, part.rank) for number, part in low_ranks[old]))
            update = _update(op, [part for _, part in low_ranks[old]], own)
            # The second takes the sum as its residual, which keeps it from merging with its
            # siblings. A merged head would no longer share a tied matrix.
            op = update + op if old is model.head else op + update
        for number, offset in offsets.get(old, ()):
            op = op + mask((number, op.width)) * offset
        return op

    return model.rewrite(rule)


def differences(model: Model, variant: Model) -> list[Change]:
    """The changes that make a model into one with other constants, biases and float matrices."""
    changes: list[Change] = []

    def offset(op: Op, ours: Vector | None, theirs: Vector | None) -> None:
        if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
            changes.append((op, theirs - ours))

    orders = (in_order(*each.outputs.values()) for each in (model, variant))
    for op, twin in zip(*orders, strict=True):
        if isinstance(op, Constant) and isinstance(twin, Constant):
            offset(op, op.values, twin.values)
        elif isinstance(op, Linear) and isinstance(twin, Linear):
            offset(op, op.bias, twin.bias)
            if op.keeps_floats:
                step = twin.matrix.dequantize() - op.matrix.dequantize()
                changes += [(op, _as_low_rank(step))] if step.any() else []
    return changes


def _as_low_rank(values: Vector) -> LowRank:
    """A whole matrix, as itself times the smaller identity."""
    whole = in_memory(Dense(values))
    unit = in_memory(Dense(np.eye(min(values.shape), dtype=np.float32)))
    return LowRank(whole, unit) if values.shape[0] < values.shape[1] else LowRank(unit, whole)


def _update(op: Embed | Linear, parts: Sequence[LowRank], mask: Op) -> Op:
    # As precise as its layer, whose matmul `down` can then join; and no less than 16 bits.
    coding = matrix_of(op).float_coding or BF16
    downs = [(part.down, 1.0) for part in parts]
    if isinstance(op, Embed):
        hidden: Op = replace(op, table=_hstack(downs, coding))
    else:
        hidden = Linear(op.x, stack([_hstack([d], coding) for d in downs]), keeps_floats=True)
    ups = _hstack([(part.up, part.scale) for part in parts], coding)
    return Linear(hidden * mask, ups, keeps_floats=True)


def _hstack(parts: Sequence[tuple[StoredMatrix, float]], coding: FloatCoding) -> StoredMatrix:
    """The columns of these matrices, each times its factor."""

    def read(start: int, stop: int) -> Dense:
        scaled = [matrix.read(start, stop).dequantize() * factor for matrix, factor in parts]
        return Dense.rounded(np.hstack(scaled), coding)

    shape = parts[0][0].shape[0], sum(matrix.shape[1] for matrix, _ in parts)
    return StoredMatrix(shape, coding, read, tuple(s for matrix, _ in parts for s in matrix.spans))
