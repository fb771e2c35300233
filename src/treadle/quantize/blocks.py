"""A model as the quantizer sees it: blocks to run one by one, and the sets of linears in each.

Only one block's weights are in memory at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Resources, ScheduledChunk
from treadle.backends.kv_cache import BLANK_STATE, pages_for
from treadle.backends.reference.backend import ReferenceBackend
from treadle.graph import ops
from treadle.graph.model import Model, ops_by_block
from treadle.graph.ops import Linear, Op, Router
from treadle.graph.passes import gate_of
from treadle.graph.spaces import spaces
from treadle.quantize.gpu import Factor, Gpu, held
from treadle.weights import StoredMatrix, Weights
from treadle.weights.rounding import group_for
from treadle.weights.wrapped import Floats

Tokens = NDArray[np.int64]  # [windows, length]
Values = dict[Op, Floats]
Unit = tuple[Linear, ...]  # linears that get the same number of bits
Noises = dict[Op, Callable[[Values], Floats]]  # what to add to an op, given the values so far

_SLAB_ROWS = 2048


@dataclass(frozen=True)
class Block:
    """The ops of one residual block, and the values that pass into and out of it."""

    given: list[Op]  # all earlier ops that this block or a later one reads
    own: list[Op]
    kept: list[Op]  # what the next block is given, or the logits
    is_last: bool = False  # it is the final norm and the head

    @property
    def linears(self) -> list[Linear]:
        return [op for op in self.own if isinstance(op, Linear)]

    def keep(self, values: Values) -> Values:
        return {op: values[op] for op in self.kept if op in values}


def blocks_of(model: Model) -> list[Block]:
    """A model's blocks, and then its head as one more. The first is given the embeddings."""
    readers = ops.readers(model.logits)
    given: list[Op] = [op for op in readers if isinstance(op, ops.Embed)]
    blocks, done = [], set(given)
    for block in ops_by_block(model.blocks, model.logits):
        own = [op for op in block if op not in done]
        done.update(own)
        is_last = model.logits in own
        kept = [each for each in (*given, *own) if not done.issuperset(readers[each])]
        blocks.append(Block(given, own, [model.logits] if is_last else kept, is_last))
        given = kept
    return blocks


def slabs(matrix: StoredMatrix, first: int = 0, end: int = 0) -> Iterator[Floats]:
    """A matrix's rows as floats, a few thousand at a time."""
    end = end or matrix.shape[0]
    for start in range(first, end, _SLAB_ROWS):
        yield matrix.read(start, min(start + _SLAB_ROWS, end)).dequantize()


def embedded(op: Op, tokens: Tokens) -> Floats:
    """An embedding's rows for these tokens. Its table is read a piece at a time."""
    assert isinstance(op, ops.Embed)
    rows = tokens if op.by == "tokens" else np.indices(tokens.shape)[1]
    values = np.empty((*tokens.shape, op.width), np.float32)
    for start in range(0, op.table.shape[0], _SLAB_ROWS):
        stop = min(start + _SLAB_ROWS, op.table.shape[0])
        if (inside := (start <= rows) & (rows < stop)).any():
            values[inside] = op.table.read(start, stop).dequantize()[rows[inside] - start]
    return values


class LoadedBlock:
    """A block with its weights in the reference back end, for sequences up to `length` tokens."""

    def __init__(self, block: Block, length: int, gpu: Gpu = None) -> None:
        self._block, self._pages = block, range(pages_for(length))
        # Copies of its ops, which start from stand-ins for the earlier blocks' results.
        self._twins: dict[Op, Op] = {op: ops.InputRows(op.width) for op in block.given}
        for op in block.own:
            self._twins[op] = op.with_inputs(self._twins.__getitem__)
        resources = Resources([len(self._pages)] * 2, length, length, length, threads=1, states=2)
        graph = ops.Elementwise(ops.IDENTITY, tuple(self._twins.values()))
        self._backend = ReferenceBackend(graph, resources)
        matrices = self._backend.matrices
        for matrix in dict.fromkeys(op.matrix for op in block.linears if op.blocks == 1):
            matrices[matrix] = cast(Floats, Factor(held(matrices[matrix], gpu)))

    def run(self, given: Values, noises: Noises, until: Op | None = None) -> Values:
        """The value of each op before `until`."""
        count = max(map(len, given.values()))
        chunk = ScheduledChunk([0] * count, 0, [self._pages] * 2, count, BLANK_STATE, 1)
        self._backend.states[1] = 0
        values, twins = dict(given), {self._twins[op]: value for op, value in given.items()}
        for op in self._block.own:
            if op is until:
                break
            value = self._backend.run_op(self._twins[op], twins, chunk)
            values[op] = value + noises[op](values) if op in noises else value
            twins[self._twins[op]] = values[op]
        return values


@dataclass(frozen=True, eq=False)
class LinearSet:
    """The linears of one input, as Q, K and V are. They share its Hessian, scales and rotation."""

    number: int
    block: Block
    x: Op
    width: int  # of their matrices
    units: list[Unit]
    router: Router | None  # if each expert has inputs of its own
    head: Unit | None  # if the head is among them
    is_tied: bool  # the head is also the embedding

    @property
    def ops(self) -> list[Linear]:
        return [op for unit in self.units for op in unit]


def linear_sets_of(model: Model, blocks: Sequence[Block]) -> list[LinearSet]:
    """All linears that can be quantized, in sets that are numbered in the graph's order."""
    space = spaces(model.logits)
    sets: list[LinearSet] = []
    for block in blocks:
        # With one coding, a gate and its partner run as one kernel.
        gates = {up: gate for gate, up in filter(None, map(gate_of, block.own))}
        by_input: dict[tuple[Op, int], list[Unit]] = defaultdict(list)
        for op in block.linears:
            if not op.keeps_floats and group_for(op.matrix.shape[1]) and op not in gates.values():
                by_input[op.x, op.blocks].append((gates[op], op) if op in gates else (op,))
        for (x, _), units in by_input.items():
            head = next((unit for unit in units if model.head in unit), None)
            is_tied = bool(head) and model.head.matrix is model.embedding.table
            width, router = units[0][0].matrix.shape[1], space[x].router
            sets.append(LinearSet(len(sets), block, x, width, units, router, head, is_tied))
    return sets


def names_of(matrix: StoredMatrix, weights: Weights) -> list[str]:
    """A matrix's name, or those of the experts that it is a stack of."""
    if own := [name for name, each in weights.taken.items() if each is matrix]:
        return own
    spans = set(matrix.spans)
    return [name for name, each in weights.taken.items() if spans.intersection(each.spans)]
