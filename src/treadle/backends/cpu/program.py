"""Lowering a graph to the step table: which kernel runs on which memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.buffers import assign_buffers, op_by_op
from treadle.backends.communicator import Communicator
from treadle.backends.cpu.attention import (
    SCRATCH_WORDS,
    attention_steps,
    encoder_attention_step,
    encoder_scratch_words,
    layer_words,
)
from treadle.backends.cpu.batch import CpuBatch, RowCounts
from treadle.backends.cpu.isa import Isa, has_spare_adders
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import (
    COLS,
    JOB_CELLS,
    KNOWN_WORDS,
    MAX_KNOWN,
    RUN,
    SUM_VECTORS,
    WKV_FEATURES,
    GroupInputs,
    Inputs,
    Panels,
    RowRecords,
    TrellisPanels,
    panels_for,
)
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.packing import CpuMatrix, Words
from treadle.backends.cpu.shared_memory import ALL_GATHER, SharedMemoryCommunicator
from treadle.backends.cpu.thread_pool import Argument, Step, Streams
from treadle.backends.kv_cache import kind_of, page_layout, state_layout, writes_cache
from treadle.backends.packing import round_up
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.spaces import spaces

Buffer = NDArray[Any]  # `[rows, words]`
_SPARE_ROWS = 1  # for vectors that run past the last row


def packed_matrix(op: ops.Embed | ops.Linear, isa: Isa) -> CpuMatrix:
    """An op's matrix, with the layout that it has on this instruction set."""
    if isinstance(op, ops.Embed):
        return CpuMatrix(op.table, panels_for(op.table.coding, isa))
    parts = 2 if op.gated else 1
    return CpuMatrix(op.matrix, panels_for(op.matrix.coding, isa), parts, op.stacked)


def _matmul_layout(op: ops.Linear, isa: Isa) -> Panels | TrellisPanels:
    layout = panels_for(op.matrix.coding, isa)
    assert not isinstance(layout, RowRecords)
    return layout


def _table(arrays: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    """Any number of arrays as one argument. The table does not keep them alive."""
    return np.array([(array.ctypes.data, array.strides[0] // 4) for array in arrays], np.int64)


def _row_words(width: int, form: Inputs | None) -> int:
    """The words from row to row of a buffer of floats, or of a matmul's inputs in this form."""
    words = round_up(width, RUN) // form.group * form.words if form else width
    # An odd number of cache lines keeps rows out of each other's cache sets, and takes any overrun.
    return round_up(words, 64) + 80


def _only_rotates(formula: ops.Formula, group: int, form: Inputs | None) -> bool:
    """Whether a formula's last function rotates the form's groups, and no other takes a group."""

    def is_plain(part: ops.Formula) -> bool:
        is_leaf = part[0] in ("operand", "number")
        return is_leaf or (part[0] not in ("mean", "rotate") and all(map(is_plain, part[1:])))

    fits = isinstance(form, GroupInputs) and form.group == group
    return fits and formula[0] == "rotate" and is_plain(formula[1])


def _repeated(row: ops.Vector) -> NDArray[np.float32]:
    """The buffer of a constant: every row is the same memory."""
    memory = np.zeros(_row_words(len(row), None) + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :]
    aligned[: len(row)] = row
    return np.broadcast_to(aligned, (2, len(aligned)))


class _Routing(NamedTuple):
    """What a router's steps leave for those of its experts."""

    jobs: NDArray[np.int64]
    places: NDArray[np.int64]  # the row of each token's each choice
    row_tokens: NDArray[np.int64]
    row_experts: NDArray[np.int64]


class CpuProgram:
    """The steps that compute a graph, with the buffers that they work in."""

    def __init__(
        self,
        result: Op,
        isa: Isa,
        batch: CpuBatch,
        weights: Mapping[CpuMatrix, Words],
        caches: Sequence[NDArray[np.int32]],
        states: NDArray[np.float32],
        communicator: Communicator | None = None,
        shares: Mapping[Op, slice] | None = None,
    ) -> None:
        """`shares` has each layer's part of a page, if the pages are laid out for another graph."""
        self.steps: list[Step] = []
        self.pauses: list[tuple[int, Callable[[], None]]] = []  # Python's work before a step
        self._communicator = communicator
        self.scratch_words = SCRATCH_WORDS
        self._isa, self._batch, self._weights, self._caches = isa, batch, weights, caches
        self._shares = shares or page_layout(result, layer_words)[0]
        self._workspaces: dict[tuple[Any, ...], NDArray[np.int32]] = {}
        self._spaces = spaces(result)
        self._routings: dict[Op, _Routing] = {}
        self._states = {op: states[:, start:] for op, start in state_layout(result)[0].items()}
        self._forms = {
            op: _matmul_layout(user, isa).inputs for op, user in ops.matmul_inputs(result).items()
        }
        most = batch.resources.rows, batch.resources.outputs
        self._values = assign_buffers(
            op_by_op(result),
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
        self.steps.append(self._counts(op).each_row(Spec(maker, constants), arguments))

    def _lower(self, op: Op) -> None:
        """Add an op's steps."""
        values, out = self._values, self._values[op]
        match op:
            case ops.Embed():
                matrix = packed_matrix(op, self._isa)
                table = {"weights": self._weights[matrix], "panel_words": matrix.panel_words}
                ids, maker = getattr(self._batch, op.by), "trellis.embed"
                if not isinstance(matrix.layout, RowRecords):
                    maker = "rows.embed"
                    table |= {"first": op.first, "count": op.table.shape[0]}
                self._each_row(op, maker, matrix.layout, ids=ids, **table, out=out, width=op.width)
            case ops.InputRows():  # not in its own buffer, which earlier steps may use
                self._batch.input_rows = allocate(out.shape, np.float32)[:, : op.width]
                self._copy(op, self._batch.input_rows, op.width, out)
            case ops.PreviousRow(x, first):
                given = {"row_chunks": self._batch.row_chunks, "first": values[first]}
                self._each_row(op, "rows.previous", **given, x=values[x], out=out, width=op.width)
            case ops.Elementwise():
                operands, form = [values[x] for x in op.operands], self._forms.get(op)
                sizes = {"width": op.width, "group": op.group or op.width}
                self._formula(op, op.formula, operands, form, **sizes, out=out)
            case ops.Linear(blocks=blocks) if blocks > 1:
                self._block_diagonal(op)
            case ops.Linear():
                self._linear(op)
            case ops.Concat(first, second):  # in order, as each may run over
                self._copy(op, values[first], first.width, out)
                self._copy(op, values[second], second.width, out[:, first.width :])
            case ops.Attention():
                cache = self._caches[kind_of(op)][:, self._shares[op]]
                writes = writes_cache(op, self._shares)
                write, *attend = attention_steps(
                    op, self._isa, self._batch, values, cache, writes, self._workspace
                )
                self.steps += [write, *attend] if op.attends else [write]
            case ops.EncoderAttention():
                self.steps.append(encoder_attention_step(op, self._batch, values))
                self.scratch_words = max(self.scratch_words, encoder_scratch_words(op))
            case ops.Stateful():
                self._stateful(op)
            case ops.OutputRows(x):
                self._select(op, self._batch.output_rows, values[x], op.width, out)
            case ops.Gather(x, sources, router):
                experts = self._routings[router].row_experts if router else None
                tables = {
                    "sources": np.ascontiguousarray(sources, np.int32),
                    "row_experts": experts,
                }
                sizes = {"x_width": x.width, "width": op.width}
                self._each_row(op, "rows.gather", **tables, **sizes, x=values[x], out=out)
            case ops.Router():
                self._route(op)
            case ops.Dispatch(x, router):
                self._select(op, self._routings[router].row_tokens, values[x], op.width, out)
            case ops.ExpertLookup(router, rows):
                padded = np.pad(rows, ((0, 0), (0, RUN)))
                self._select(op, self._routings[router].row_experts, padded, op.width, out)
            case ops.Combine(x, router):
                tables = {"places": self._routings[router].places, "choices": values[router]}
                sizes = {"top_k": router.top_k, "width": op.width}
                self._each_row(op, "experts.combine", **tables, **sizes, x=values[x], out=out)
            case ops.AllGather():
                self._all_gather(op)
            case ops.Columns() | ops.Constant():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _select(
        self, op: Op, sources: NDArray[np.int64], x: Buffer, width: int, out: Buffer
    ) -> None:
        """Copy to each of the op's rows the row of x that `sources` names."""
        self._each_row(op, "rows.select", sources=sources, x=x, width=width, out=out)

    def _copy(self, op: Op, x: Buffer, width: int, out: Buffer, form: Inputs | None = None) -> None:
        """Copy as many rows as the op has, as floats or in the form that a matmul reads."""
        self._formula(op, ops.IDENTITY, [x], form, width=width, group=width, out=out)

    def _formula(
        self, op: Op, formula: ops.Formula, operands: list[Buffer], form: Inputs | None, **rest: Any
    ) -> None:
        constants = formula, len(operands), form
        maker = "rotated_inputs" if _only_rotates(formula, rest["group"], form) else "elementwise"
        self._each_row(op, f"formulas.{maker}", *constants, operands=_table(operands), **rest)
        words = MAX_KNOWN * KNOWN_WORDS + rest["width"] + 2 * RUN
        self.scratch_words = max(self.scratch_words, words)

    def _all_gather(self, op: ops.AllGather) -> None:
        """A step through shared memory, or else a pause in which Python does the work."""
        communicator, counts, out = self._communicator, self._counts(op), self._values[op]
        piece = self._values[op.piece][:, : op.piece.width] if op.piece else out[:, :0]
        places = self._routings[op.router].places if op.router else None
        if isinstance(communicator, SharedMemoryCommunicator):
            arguments = communicator.arguments(op, counts.rows, piece, out, places)
            return self.steps.append(Step(ALL_GATHER, counts.any, 1, arguments))

        def all_gather() -> None:
            assert communicator
            for rows in communicator.rounds(op, counts.rows.item()):
                order = rows if places is None else places[rows]
                width = op.width if op.receives else 0
                result = np.empty((rows.stop - rows.start, width), np.float32)
                communicator.all_gather(op, piece[order], result)
                out[order, :width] = result

        self.pauses.append((len(self.steps), all_gather))

    def _route(self, op: ops.Router) -> None:
        """Choose each token's top-k experts, and sort the rows that this makes by expert."""
        sizes = {"experts": op.experts, "top_k": op.top_k}
        rules = {"groups": op.groups, "top_k_groups": op.top_k_groups, "normalizes": op.normalizes}
        bias = None if op.bias is None else np.pad(op.bias, (0, RUN))
        memory = {"x": self._values[op.scores], "bias": bias, "out": self._values[op]}
        self._each_row(op, "experts.choose", op.takes_softmax, **memory, **sizes, **rules)

        jobs = np.zeros((op.experts, JOB_CELLS), np.int64)
        tables = allocate((3, len(self._batch.tokens) * op.top_k), np.int64)
        self._routings[op] = routing = _Routing(jobs, *tables)
        counts = self._batch.counts(self._spaces[op]._replace(router=op))
        arguments = {"rows": counts.rows, "choices": self._values[op], **sizes, **routing._asdict()}
        self.steps.append(Step(Spec("experts.sort"), counts.any, 1, arguments))

    def _stateful(self, op: ops.Stateful) -> None:
        batch, operands = self._batch, _table(self._values[x] for x in op.inputs)
        memory = {"states": self._states[op], "out": self._values[op]}
        arguments: dict[str, Argument] = {
            "chunks": batch.chunk_rows,
            "snapshots": batch.snapshots,
            "operands": operands,
            **memory,
        }
        if isinstance(op, ops.TokenShift):
            arguments |= {"row_chunks": batch.row_chunks, "width": op.width}
            return self._each_row(op, "scans.token_shift", **arguments)
        if isinstance(op, ops.LinearAttention):
            constants = op.key_size, op.value_size, op.delta_a is not None, op.reads_first
            spec, items = Spec("scans.linear_attention", constants), op.heads
        else:
            spec, items = Spec("scans.wkv4"), -(-op.width // WKV_FEATURES)
            arguments["width"] = op.width
        self.steps.append(Step(spec, batch.chunk_count, items, arguments | {"parts": items}))

    def _linear(self, op: ops.Linear) -> None:
        matrix, form = packed_matrix(op, self._isa), _matmul_layout(op, self._isa).inputs
        depth = round_up(op.x.width, RUN)
        prepared: Buffer = self._values[op.x]
        if op.x not in self._forms:
            prepared = self._workspace("inputs", len(prepared), _row_words(op.x.width, form))
            self._copy(op.x, self._values[op.x], op.x.width, prepared, form)
        if op.router and not self._spaces[op.x].router:  # rounded once, and then handed out
            used = depth // form.group * form.words
            copies = self._workspace("dispatched", len(self._values[op]), prepared.shape[1])
            self._select(op, self._routings[op.router].row_tokens, prepared, used, copies)
            prepared = copies
        self._matmul(op, self._weights[matrix], depth, prepared, self._values[op])

    def _block_diagonal(self, op: ops.Linear) -> None:
        """A matmul for each matrix of a stack, in order, as the results of each may run over."""
        matrix, form = packed_matrix(op, self._isa), _matmul_layout(op, self._isa).inputs
        depth, x = matrix.stored.shape[1], self._values[op.x]
        prepared = self._workspace("inputs", len(x), _row_words(depth, form))
        for index in range(op.blocks):
            self._copy(op, x[:, index * depth :], depth, prepared, form)
            weights = self._weights[matrix][index * matrix.panels * matrix.panel_words :]
            out = self._values[op][:, index * matrix.part_rows :]
            self._matmul(op, weights, round_up(depth, RUN), prepared, out)

    def _matmul(self, op: ops.Linear, weights: Words, depth: int, x: Buffer, out: Buffer) -> None:
        """Two steps, for one row and for several. A batch gives items to only one of them."""
        matrix, counts = packed_matrix(op, self._isa), self._counts(op)
        layout = _matmul_layout(op, self._isa)
        arguments: dict[str, Argument] = {
            "jobs": self._routings[op.router].jobs if op.router else counts.jobs,
            "weights": weights,
            "panel_words": matrix.panel_words,
            "depth": depth,
            "x": x,
            "out": out,
        }
        if isinstance(layout, TrellisPanels):  # a rotation follows, so nothing is fused
            arguments["columns"] = matrix.panels
            most, uses_winograd = self._isa.registers // 8, has_spare_adders(self._isa)
            for count, rows in ((counts.one, 1), (counts.several, most)):
                spec = Spec("trellis.matmul", (layout, rows, uses_winograd and rows > 1))
                self.steps.append(Step(spec, count, matrix.panels, arguments))
            return
        columns = matrix.panels // COLS
        arguments |= {
            "columns": columns,
            "bias": None if op.bias is None else matrix.padded(op.bias),
            "gated": op.gated,
            "residual": self._values[op.residual] if op.residual else None,
        }
        # A router's experts are not known in time.
        streams = None if op.router else Streams(weights, columns, matrix.panel_words)
        for count, is_one_row in ((counts.one, True), (counts.several, False)):
            spec = Spec("matmul.matmul", (layout, is_one_row))
            self.steps.append(Step(spec, count, columns, arguments, streams))
            streams = None
        # An expert may get every row: a router that is given NaN makes one choice over and over.
        self.scratch_words = max(self.scratch_words, len(out) * SUM_VECTORS * layout.lanes)
