"""Turning a graph into steps: which kernel runs on which memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.buffers import assign_buffers
from treadle.backends.communicator import Communicator
from treadle.backends.cpu.attention import SCRATCH_WORDS, attention_steps, layer_words
from treadle.backends.cpu.batch import Batch, RowCounts, each_row
from treadle.backends.cpu.isa import Isa, TileShape, has_spare_adders
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import (
    FADING_BLOCK,
    JOB_CELLS,
    KNOWN_WORDS,
    MAX_KNOWN,
    RUN,
    STREAMS,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Inputs,
    Panels,
    RowRecords,
    TrellisPanels,
    panels_for,
)
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.packing import PackedMatrix, Words
from treadle.backends.cpu.shared_memory import EXCHANGE, SharedMemoryCommunicator
from treadle.backends.cpu.thread_pool import Argument, Step, Streams, strided
from treadle.backends.kv_cache import kind_of, page_layout, state_layout, writes_cache
from treadle.backends.packing import round_up
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.spaces import spaces

_SPARE_ROWS = 8  # tiles run past the last row


def packed_matrix(op: ops.Embed | ops.Linear, isa: Isa) -> PackedMatrix:
    if isinstance(op, ops.Embed):
        return PackedMatrix(op.table, panels_for(op.table.coding, isa))
    return PackedMatrix(op.matrix, panels_for(op.matrix.coding, isa), 1 + op.gated, op.stacked)


def _product_layout(op: ops.Linear, isa: Isa) -> Panels | TrellisPanels:
    layout = panels_for(op.matrix.coding, isa)
    assert not isinstance(layout, RowRecords)
    return layout


def _table(arrays: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    """Any number of arrays as one argument. The table does not keep them alive."""
    return np.array([(array.ctypes.data, array.strides[0] // 4) for array in arrays], np.int64)


def _row_words(width: int, form: Inputs | None) -> int:
    words = round_up(width, RUN) // form.group * form.words if form else width
    # An odd number of cache lines keeps rows out of each other's cache sets, and takes any overrun.
    return round_up(words, STREAMS * 16) + 80


def _repeated(row: ops.Vector) -> NDArray[np.float32]:
    memory = np.zeros(_row_words(len(row), None) + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :]
    aligned[: len(row)] = row
    return np.broadcast_to(aligned, (2, len(aligned)))


class _Routing(NamedTuple):
    """What a route's steps leave for those of its experts."""

    jobs: NDArray[np.int64]
    places: NDArray[np.int64]  # the row of each token's each choice
    row_tokens: NDArray[np.int64]
    row_experts: NDArray[np.int64]


class Program:
    def __init__(
        self,
        result: Op,
        isa: Isa,
        batch: Batch,
        weights: Mapping[PackedMatrix, Words],
        caches: Sequence[NDArray[np.int32]],
        states: NDArray[np.float32],
        communicator: Communicator | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self.pauses: list[tuple[int, Callable[[], None]]] = []  # Python's work before a step
        self._link = communicator
        self.scratch_words = SCRATCH_WORDS
        self._isa, self._batch, self._weights, self._caches = isa, batch, weights, caches
        self._shares = page_layout(result, layer_words)[0]
        self._workspaces: dict[tuple[Any, ...], NDArray[np.int32]] = {}
        self._spaces = spaces(result)
        self._routings: dict[Op, _Routing] = {}
        self._states = {op: states[:, start:] for op, start in state_layout(result)[0].items()}
        self._forms = {
            op: _product_layout(product, isa).inputs
            for op, product in ops.matmul_inputs(result).items()
        }
        most = batch.resources.rows, batch.resources.outputs
        self._values = assign_buffers(
            result,
            lambda op: (_row_words(op.width, self._forms.get(op)), self._spaces[op].rows(*most)),
            self._buffer,
            _repeated,
        )
        for op in ops.in_order(result):
            self._lower(op)
        self.result: NDArray[np.float32] = self._values[result][:, : result.width]

    def _counts(self, op: Op) -> RowCounts:
        return self._batch.counts(self._spaces[op])

    def _buffer(self, words: int, rows: int) -> NDArray[np.float32]:
        return allocate((rows + _SPARE_ROWS, words), np.float32, huge=True)

    def _workspace(self, use: str, *shape: int) -> NDArray[np.int32]:
        """Memory that lives only between the steps of one op."""
        if (use, shape) not in self._workspaces:
            self._workspaces[use, shape] = allocate(shape, np.int32, huge=True)
        return self._workspaces[use, shape]

    def _each_row(self, op: Op, maker: str, *constants: Any, **arguments: Any) -> None:
        self.steps.append(each_row(self._counts(op), Spec(maker, constants), arguments))

    def _lower(self, op: Op) -> None:
        values = self._values
        out = {**strided(out=values[op]), "width": op.width}
        match op:
            case ops.Embed():
                matrix = packed_matrix(op, self._isa)
                table = {"weights": self._weights[matrix], "panel_words": matrix.panel_words}
                tokens, maker = getattr(self._batch, op.by), "trellis.embed"
                if not isinstance(matrix.layout, RowRecords):
                    maker = "rows.embed"
                    table |= {"first": op.first, "count": op.table.shape[0]}
                self._each_row(op, maker, matrix.layout, tokens=tokens, **table, **out)
            case ops.Elementwise():
                self._map(op, op, self._forms.get(op), values[op])
            case ops.Linear(blocks=blocks) if blocks > 1:
                self._blocks(op)
            case ops.Linear():
                self._linear(op)
            case ops.Concat(first, second):  # in order, as each may run over
                self._map(op, ops.Elementwise(ops.IDENTITY, (first,)), None, values[op])
                self._map(
                    op, ops.Elementwise(ops.IDENTITY, (second,)), None, values[op][:, first.width :]
                )
            case ops.Attention():
                self._attention(op)
            case ops.Stateful():
                self._stateful(op)
            case ops.OutputRows(x):
                self._select(op, self._batch.output_rows, values[x], values[op], op.width)
            case ops.Gather(x, sources, router):
                tables: dict[str, Argument] = {
                    "sources": np.ascontiguousarray(sources, np.int32),
                    "x_width": x.width,
                }
                experts = self._routings[router].row_experts if router else None
                self._each_row(
                    op, "rows.gather", **tables, row_experts=experts, **strided(x=values[x]), **out
                )
            case ops.Router():
                self._route(op)
            case ops.Dispatch(x, router):
                self._select(op, self._routings[router].row_tokens, values[x], values[op], op.width)
            case ops.ExpertLookup(router, rows):
                padded = np.pad(rows, ((0, 0), (0, RUN)))
                self._select(op, self._routings[router].row_experts, padded, values[op], op.width)
            case ops.Combine(x, router):
                tables = {"places": self._routings[router].places, "chosen": router.top_k}
                inputs = strided(x=values[x], choices=values[router])
                self._each_row(op, "experts.combine", **tables, **inputs, **out)
            case ops.AllGather():
                self._exchange(op)
            case ops.Columns() | ops.Constant():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _select(
        self, op: Op, sources: NDArray[np.int64], x: NDArray[Any], out: NDArray[Any], width: int
    ) -> None:
        self._each_row(op, "rows.select", sources=sources, width=width, **strided(x=x, out=out))

    def _exchange(self, op: ops.AllGather) -> None:
        communicator, counts, out = self._link, self._counts(op), self._values[op]
        piece = self._values[op.piece][:, : op.piece.width] if op.piece else out[:, :0]
        places = self._routings[op.router].places if op.router else None
        if isinstance(communicator, SharedMemoryCommunicator):
            arguments = communicator.arguments(op, counts.rows, piece, out, places)
            return self.steps.append(Step(EXCHANGE, counts.any, 1, arguments))

        def all_gather() -> None:
            assert communicator
            for rows in communicator.rounds(op, counts.rows.item()):
                order = rows if places is None else places[rows]
                result = np.empty((rows.stop - rows.start, op.width * op.receives), np.float32)
                communicator.all_gather(op, piece[order], result)
                out[order, : result.shape[1]] = result

        self.pauses.append((len(self.steps), all_gather))

    def _route(self, op: ops.Router) -> None:
        sizes = {"experts": op.experts, "chosen": op.top_k}
        self._each_row(
            op,
            "experts.choose",
            op.takes_softmax,
            bias=None if op.bias is None else np.pad(op.bias, (0, RUN)),
            groups=op.groups,
            top_k_groups=op.top_k_groups,
            normalizes=op.normalizes,
            **sizes,
            **strided(x=self._values[op.scores], out=self._values[op]),
        )
        tables = allocate((3, len(self._batch.tokens) * op.top_k), np.int64)
        self._routings[op] = routing = _Routing(
            np.zeros((op.experts, JOB_CELLS), np.int64), *tables
        )
        counts = self._batch.counts(self._spaces[op]._replace(router=op))
        arguments = {
            "rows": counts.rows,
            **sizes,
            **routing._asdict(),
            **strided(choices=self._values[op]),
        }
        self.steps.append(Step(Spec("experts.sort"), counts.any, 1, arguments))

    def _map(self, user: Op, op: ops.Elementwise, form: Inputs | None, out: NDArray[Any]) -> None:
        constants = op.formula, len(op.operands), form
        sizes = {"width": op.width, "group": op.group or op.width}
        operands = _table(self._values[x] for x in op.operands)
        arguments = {"operands": operands, **sizes, **strided(out=out)}
        self._each_row(user, "formulas.map_rows", *constants, **arguments)
        self.scratch_words = max(self.scratch_words, MAX_KNOWN * KNOWN_WORDS + op.width + 2 * RUN)

    def _stateful(self, op: ops.Stateful) -> None:
        batch, operands = self._batch, _table(self._values[x] for x in op.inputs)
        memory = strided(states=self._states[op], out=self._values[op])
        arguments: dict[str, Argument] = {"runs": batch.runs, "operands": operands, **memory}
        if isinstance(op, ops.TokenShift):
            row_runs = batch.row_runs
            return self._each_row(op, "scans.shift", row_runs=row_runs, width=op.width, **arguments)
        if isinstance(op, ops.LinearAttention):
            constants = op.key_size, op.value_size, op.delta_a is not None, op.reads_first
            spec, items = Spec("scans.recur", constants), op.heads
        else:
            spec, items = Spec("scans.wkv4"), -(-op.width // FADING_BLOCK)
            arguments["width"] = op.width
        self.steps.append(Step(spec, batch.run_count, items, arguments | {"parts": items}))

    def _linear(self, op: ops.Linear) -> None:
        matrix = packed_matrix(op, self._isa)
        layout, depth = _product_layout(op, self._isa), round_up(op.x.width, RUN)
        prepared: NDArray[Any] = self._values[op.x]
        if op.x not in self._forms:
            words = _row_words(op.x.width, layout.inputs)
            prepared = self._workspace("inputs", len(self._values[op.x]), words)
            self._map(op.x, ops.Elementwise(ops.IDENTITY, (op.x,)), layout.inputs, prepared)
        if op.router and not self._spaces[op.x].router:  # rounded once, and then handed out
            used = depth // layout.inputs.group * layout.inputs.words
            copies = self._workspace("dispatched", len(self._values[op]), prepared.shape[1])
            self._select(op, self._routings[op.router].row_tokens, prepared, copies, used)
            prepared = copies
        self._product(op, self._weights[matrix], depth, prepared, self._values[op])

    def _blocks(self, op: ops.Linear) -> None:
        """In order, as each block's results may run over."""
        matrix, form = packed_matrix(op, self._isa), _product_layout(op, self._isa).inputs
        depth, x = matrix.stored.shape[1], self._values[op.x]
        prepared = self._workspace("inputs", len(x), _row_words(depth, form))
        for index in range(op.blocks):
            share = ops.Columns(op.x, index * depth, (index + 1) * depth)
            self._values[share] = x[:, share.start :]
            self._map(op, ops.Elementwise(ops.IDENTITY, (share,)), form, prepared)
            weights = self._weights[matrix][index * matrix.panels * matrix.panel_words :]
            out = self._values[op][:, index * matrix.part_rows :]
            self._product(op, weights, round_up(depth, RUN), prepared, out)

    def _product(
        self, op: ops.Linear, weights: Words, depth: int, x: NDArray[Any], out: NDArray[Any]
    ) -> None:
        matrix, counts = packed_matrix(op, self._isa), self._counts(op)
        layout = _product_layout(op, self._isa)
        arguments: dict[str, Argument] = {
            "jobs": self._routings[op.router].jobs if op.router else counts.jobs,
            "weights": weights,
            "panel_words": matrix.panel_words,
            "depth": depth,
            **strided(x=x, out=out),
        }
        if isinstance(layout, TrellisPanels):  # a rotation follows, so nothing is fused
            most, trades = 2 + self._isa.registers // 16, has_spare_adders(self._isa)
            for count, rows in ((counts.one, 1), (counts.few, most), (counts.many, most)):
                spec = Spec("trellis.product", (layout, rows, trades and rows > 1))
                work: dict[str, Argument] = {"columns": matrix.panels}
                self.steps.append(Step(spec, count, matrix.panels, arguments | work))
            return
        arguments |= {
            "bias": None if op.bias is None else matrix.padded(op.bias),
            "gated": op.gated,
            **strided(residual=self._values[op.residual] if op.residual else None),
        }
        # A route's experts are not known in time.
        streams = None if op.router else Streams(weights, matrix.panels // 2, matrix.panel_words)
        rarely_scales = isinstance(layout, DensePanels | Float8Panels)
        large = self._isa.tile if rarely_scales else self._isa.scaled_tile
        few, many = (TileShape(4, 2), False), (large, True)
        if isinstance(layout, GroupedPanels) and layout.unpacks_freely and self._isa.lanes == 16:
            many = few
        kernels = (counts.one, (TileShape(1, 2), False)), (counts.few, few), (counts.many, many)
        for count, (tile, many_rows) in kernels:
            spec = Spec("matmul.product", (layout, tile, many_rows))
            columns = matrix.panels // tile.cols
            sizes: dict[str, Argument] = {"columns": columns}
            self.steps.append(Step(spec, count, columns, arguments | sizes, streams))
            streams = None
        # Expanded weights take a byte each, and at most half as much again for their terms.
        self.scratch_words = max(self.scratch_words, depth * large.cols * layout.lanes * 3 // 8)

    def _attention(self, op: ops.Attention) -> None:
        cache = self._caches[kind_of(op)][:, self._shares[op]]
        memory = self._values, cache, writes_cache(op, self._shares), self._workspace
        self.steps += attention_steps(op, self._isa, self._batch, *memory)
