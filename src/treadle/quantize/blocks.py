"""Running a graph a part at a time, so that only that part's weights are in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Resources, ScheduledChunk
from treadle.backends.kv_cache import BLANK_STATE, pages_for
from treadle.backends.reference.backend import ReferenceBackend
from treadle.graph import ops
from treadle.graph.blocks import blocks_of
from treadle.graph.ops import Op
from treadle.quantize.gpu import Factor, Gpu, held
from treadle.weights.wrapped import Floats

Tokens = NDArray[np.int64]  # [windows, length]
Values = dict[Op, Floats]

_TABLE_ROWS = 4096  # read at once


@dataclass(frozen=True)
class Stage:
    given: list[Op]  # all earlier ops that this stage or a later one reads
    own: list[Op]
    kept: list[Op]  # what the next stage is given, or the logits
    head: Op | None = None  # in the last

    def keep(self, values: Values) -> Values:
        return {op: values[op] for op in self.kept if op in values}


def stages_of(logits: Op) -> list[Stage]:
    """The first is given the embeddings."""
    *blocks, last = (
        [op for op in block if not isinstance(op, ops.Embed)] for block in blocks_of(logits)
    )
    readers = ops.readers(logits)
    given: list[Op] = [op for op in readers if isinstance(op, ops.Embed)]
    stages, done = [], set(given)
    for own in blocks:
        done.update(own)
        kept = [each for each in (*given, *own) if not done.issuperset(readers[each])]
        stages.append(Stage(given, own, kept))
        given = kept
    return [*stages, Stage(given, last, [logits], ops.matrix_users(logits)[-1])]


def embedded(op: Op, tokens: Tokens) -> Floats:
    assert isinstance(op, ops.Embed)
    rows = tokens if op.by == "tokens" else np.indices(tokens.shape)[1]
    values = np.empty((*tokens.shape, op.width), np.float32)
    for start in range(0, op.table.shape[0], _TABLE_ROWS):
        stop = min(start + _TABLE_ROWS, op.table.shape[0])
        if (inside := (start <= rows) & (rows < stop)).any():
            values[inside] = op.table.read(start, stop).dequantize()[rows[inside] - start]
    return values


class _Given(Op):
    size: int

    def _width(self) -> int:
        return self.size


class LoadedStage(ReferenceBackend):
    """Runs whole sequences of up to `length` tokens."""

    def __init__(self, stage: Stage, length: int, gpu: Gpu = None) -> None:
        self._stage, self._pages = stage, range(pages_for(length))
        self._twins: dict[Op, Op] = {op: _Given(op.width) for op in stage.given}
        for op in stage.own:
            self._twins[op] = op.with_inputs(self._twins.__getitem__)
        resources = Resources([len(self._pages)] * 2, length, length, length, threads=1, states=2)
        super().__init__(ops.Elementwise(ops.IDENTITY, tuple(self._twins.values())), resources)
        products = (op for op in stage.own if isinstance(op, ops.Linear) and op.blocks == 1)
        for matrix in dict.fromkeys(op.matrix for op in products):
            self._matrices[matrix] = cast(Floats, Factor(held(self._matrices[matrix], gpu)))

    def run(
        self,
        given: Values,
        noises: Mapping[Op, Callable[[Values], Floats]] = {},
        until: Op | None = None,
    ) -> Values:
        """The value of each op before `until`. A noise is a function of the values so far."""
        count = max(map(len, given.values()))
        segment = ScheduledChunk([0] * count, 0, [self._pages] * 2, count, BLANK_STATE, 1)
        self.states[1] = 0
        values, twins = dict(given), {self._twins[op]: value for op, value in given.items()}
        for op in self._stage.own:
            if op is until:
                break
            value = self._evaluate(self._twins[op], twins, segment)
            values[op] = value + noises[op](values) if op in noises else value
            twins[self._twins[op]] = values[op]
        return values
