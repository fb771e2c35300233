"""The reference back end: the graph as written, one sequence at a time, in float32."""

import platform
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import DeviceBackend, Footprint, Resources
from treadle.backends.batch import FlatBatch, ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.backends.draft_head import head_shares
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, page_layout, state_layout
from treadle.backends.reference import experts, recurrences
from treadle.backends.reference.formulas import Floats, evaluate
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.spaces import RowSpace
from treadle.weights.stored import whole_of


class ReferenceBackend(DeviceBackend):
    """The definition of each op, in NumPy, which the other back ends are tested against."""

    page_format = "reference-1"

    def __init__(
        self,
        logits: Op,
        resources: Resources,
        communicator: Communicator | None = None,
        heads: Sequence[Op] = (),
    ) -> None:
        super().__init__(logits, resources)
        self._ops, self._communicator = ops.in_order(logits), communicator
        self._head_ops = [ops.in_order(head) for head in heads]
        matrices = ops.matrices(logits, *heads)
        held = {matrix: matrix.dequantize() for matrix in matrices if whole_of(matrix) is matrix}
        self.matrices = {matrix: held[whole_of(matrix)][: matrix.shape[0]] for matrix in matrices}
        self._shares, sizes = page_layout(logits, _token_floats)
        for head in heads:
            self._shares |= head_shares(head, self._shares)
        shapes = zip(resources.pages, sizes, strict=True)
        self.caches = [np.zeros((pages, PAGE, size), np.float32) for pages, size in shapes]
        self._state_starts, size = state_layout(logits)
        self.states = np.zeros((resources.states, size), np.float32)

    @staticmethod
    def footprint(
        logits: Op, rows: int, outputs: int, length: int, heads: Sequence[Op] = ()
    ) -> Footprint:
        weights = sum(matrix.size for matrix in set(map(whole_of, ops.matrices(logits, *heads))))
        row = sum(op.width for op in ops.in_order(logits))
        pages = [4 * PAGE * size for size in page_layout(logits, _token_floats)[1]]
        return Footprint(4 * weights, pages, 4 * state_layout(logits)[1], 4 * rows * row)

    @staticmethod
    def facts() -> dict[str, Any]:
        return {"processor": platform.machine(), "kernels": f"NumPy {np.__version__}"}

    def random_page(self, kind: int, rng: np.random.Generator) -> Floats:
        return rng.standard_normal(self.caches[kind].shape[1:], np.float32)

    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        page[kept:] = 0

    def step(self, batch: Sequence[ScheduledChunk]) -> Floats:
        self._result = self._run(self._ops, batch)
        return self._result

    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> Floats:
        return self._run(self._head_ops[graph], batch)

    def last_columns(self, outputs: int, count: int) -> Floats:
        return self._result[:outputs, -count:]

    def _run(self, order: Sequence[Op], batch: Sequence[ScheduledChunk]) -> Floats:
        wanted = []
        for chunk in batch:
            self.states[chunk.next_state] = self.states[chunk.state]
            values: dict[Op, Floats] = {}
            for op in order:
                values[op] = self.run_op(op, values, chunk)
            logits = values[order[-1]]
            wanted.append(logits[len(logits) - chunk.outputs :])
        return np.concatenate(wanted)

    def run_op(self, op: Op, values: dict[Op, Floats], chunk: ScheduledChunk) -> Floats:
        """One op's rows for a chunk, given those of its inputs in `values`."""
        match op:
            case ops.Embed(table, by, first_id):
                places = np.array(getattr(FlatBatch.of([chunk]), by)) - first_id
                is_there = (places >= 0) & (places < table.shape[0])
                return np.where(is_there[:, None], self.matrices[table][places * is_there], 0)
            case ops.InputRows(size):
                given = np.float32(0) if chunk.input_rows is None else chunk.input_rows
                return np.broadcast_to(given, (len(chunk.tokens), size))
            case ops.PreviousRow(x, first):
                return np.vstack([values[first][:1], values[x][:-1]])
            case ops.Linear(x, matrix, blocks=blocks) if blocks > 1:
                pairs = zip(
                    np.hsplit(values[x], blocks),
                    np.split(self.matrices[matrix], blocks),
                    strict=True,
                )
                return np.hstack([share @ block.T for share, block in pairs])
            case ops.Concat(first, second):
                return np.hstack([values[first], values[second]])
            case ops.Constant(row):
                return row[None]
            case ops.Elementwise(formula, operands, group):
                return evaluate(formula, [values[x] for x in operands], group)
            case ops.Linear(x, matrix, bias, gated, residual, router=router):
                weights = self.matrices[matrix]
                y = (
                    experts.matmul(router, values[x], weights, values[router])
                    if router
                    else values[x] @ weights.T
                )
                y = y if bias is None else y + bias
                y = evaluate(ops.GATE, np.split(y, 2, -1)) if gated else y
                return y + values[residual] if residual else y
            case ops.Attention(queries, keys, mixed):
                cache = self.caches[kind_of(op)][..., self._shares[op]]
                return _attend(op, values[queries], values[keys], values[mixed], cache, chunk)
            case ops.EncoderAttention():
                return _attend_both_ways(op, values, chunk)
            case ops.Stateful():
                states = self.states[:, self._state_starts[op] :][:, : op.state_size]
                count = len(chunk.tokens)
                inputs = [np.broadcast_to(values[x], (count, x.width)) for x in op.inputs]
                snapshots = [states[state] for state in chunk.snapshots]
                return recurrences.scan(op, states[chunk.next_state], inputs, snapshots)
            case ops.Columns(x, start, stop):
                return values[x][:, start:stop]
            case ops.Gather(x, sources, router):
                own = sources[experts.row_experts(values[router])] if router else sources[None]
                return np.take_along_axis(np.pad(values[x], ((0, 0), (0, 1))), own, 1)
            case ops.Router(scores):
                return experts.choose(op, values[scores])
            case ops.Dispatch(x, router):
                return experts.dispatch(router, values[x], values[router])
            case ops.ExpertLookup(router, table):
                return table[experts.row_experts(values[router])]
            case ops.Combine(x, router):
                return experts.combine(values[x], values[router])
            case ops.OutputRows(x):
                return values[x][len(chunk.tokens) - chunk.outputs :]
            case ops.AllGather(_, piece, router, outputs_only=outputs_only):
                rows = RowSpace(outputs_only, router).rows(len(chunk.tokens), chunk.outputs)
                return self._all_gather(op, values[piece] if piece else np.empty((rows, 0), "f4"))
        raise NotImplementedError(type(op))

    def _all_gather(self, op: ops.AllGather, piece: Floats) -> Floats:
        """All ranks' pieces, or their sum.

        The others must use this back end too, as it takes chunks singly.
        """
        assert self._communicator
        result = np.zeros((len(piece), op.edges[-1] if op.receives else 0), np.float32)
        for rows in self._communicator.rounds(op, len(piece)):
            self._communicator.all_gather(op, np.ascontiguousarray(piece[rows]), result[rows])
        if isinstance(op, ops.AllReduce):
            result = np.sum(np.hsplit(result, op.edges[-1] // op.width), 0)
        return result


def _token_floats(layer: ops.Attention) -> int:
    return layer.keys.width + layer.values.width


def _rope(x: Floats, size: int, cos_sin: Floats) -> Floats:
    """Rows as `[row, head, feature]`, each head rotated by its row's `[2, half]` angles."""
    (cos, sin), half = cos_sin.transpose(1, 0, 2)[:, :, None], cos_sin.shape[2]
    low, high, rest = np.split(x.reshape(len(x), -1, size), [half, 2 * half], -1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1)


def _attend_both_ways(
    op: ops.EncoderAttention, values: dict[Op, Floats], chunk: ScheduledChunk
) -> Floats:
    count, size = len(chunk.tokens), op.head_size
    cos_sin = np.empty((count, 2, 0), np.float32)
    if isinstance(op.rope, ops.Rope):
        cos_sin = op.rope.cos_sin(np.array(FlatBatch.of([chunk]).positions))
    elif op.rope:
        cos_sin = values[op.rope].reshape(count, 2, -1)
    q, k = (_rope(values[x], size, cos_sin) for x in (op.queries, op.keys))
    q, k, v = (  # each [kv head, query head of its group, row, feature]
        x.reshape(count, op.kv_heads, -1, size).transpose(1, 2, 0, 3)
        for x in (q, k, values[op.values])
    )

    scores = q @ k.swapaxes(-1, -2) * op.score_scale
    ahead = np.arange(count) - np.arange(count)[:, None]  # of each key, from each query
    if op.window:
        scores[..., abs(ahead) > op.window] = -np.inf
    if op.reach:
        before, after = np.hsplit(values[op.reach], 2)
        scores[..., (-ahead > before) | (ahead > after)] = -np.inf
    probs = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Floats = probs @ v / probs.sum(-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(count, -1)


def _attend(
    op: ops.Attention, q: Floats, k: Floats, v: Floats, cache: Floats, chunk: ScheduledChunk
) -> Floats:
    """Apply RoPE, add the chunk's keys and values to the KV cache, and attend to it."""
    count, size, flat = len(q), op.head_size, FlatBatch.of([chunk])
    seen = np.arange(first_seen(chunk.start, op.window), chunk.start + count)
    cos_sin = op.rope.cos_sin(np.array(flat.positions), chunk.rope_offsets)
    rope = partial(_rope, size=size, cos_sin=cos_sin)
    pages, offsets = np.array(chunk.pages[kind_of(op)])[seen // PAGE], seen % PAGE
    if op.writes:
        cache[pages[-count:], offsets[-count:]] = np.hstack([rope(k).reshape(count, -1), v])
    keys, values = (  # each [kv head, 1, slot, feature]
        part.reshape(len(seen), op.kv_heads, 1, -1).transpose(1, 2, 0, 3)
        for part in np.hsplit(cache[pages, offsets], [op.keys.width])
    )
    queries = rope(q).reshape(count, op.kv_heads, op.group, size).transpose(1, 2, 0, 3)

    scores = queries @ keys.swapaxes(-1, -2) * op.score_scale
    scores = np.tanh(scores / op.cap) * op.cap if op.cap else scores
    starts = np.array([first_seen(slot, op.window) for slot in flat.slots])
    ends = np.array(flat.slots) + 1 if op.is_causal else np.array(flat.visible_ends)
    scores[..., (seen < starts[:, None]) | (seen >= ends[:, None])] = -np.inf
    top = scores.max(-1, keepdims=True)
    probs = np.exp(scores - top)
    sunk = 0 if op.sinks is None else np.exp(op.sinks.reshape(op.kv_heads, -1, 1, 1) - top)
    mixed: Floats = probs @ values / (probs.sum(-1, keepdims=True) + sunk)
    return mixed.transpose(2, 0, 1, 3).reshape(count, -1)
