"""Runs the graph as written, one sequence at a time, in float32."""

import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import PAGE, Backend, Footprint, Resources, Segment
from treadle.graph import ops
from treadle.graph.ops import Op

Floats = NDArray[np.float32]


class ReferenceBackend(Backend):
    page_format = "reference-1"

    def __init__(self, logits: Op, resources: Resources) -> None:
        super().__init__(logits, resources)
        self._ops = ops.in_order(logits)
        self._matrices = {matrix: matrix.dequantize() for matrix in ops.matrices(logits)}
        self.cache = np.zeros((resources.pages, PAGE, _token_floats(logits)), np.float32)
        layers = ops.attention_layers(logits)
        edges = np.cumsum([2 * layer.keys.width for layer in layers])
        self._layer_caches = dict(zip(layers, np.split(self.cache, edges, -1), strict=False))

    @staticmethod
    def footprint(logits: Op, rows: int, outputs: int) -> Footprint:
        weights = sum(matrix.size for matrix in ops.matrices(logits))
        row = sum(op.width for op in ops.in_order(logits))
        return Footprint(4 * weights, 4 * PAGE * _token_floats(logits), 4 * rows * row)

    @staticmethod
    def facts() -> dict[str, Any]:
        return {"processor": platform.machine(), "kernels": f"NumPy {np.__version__}"}

    def random_page(self, rng: np.random.Generator) -> Floats:
        return rng.standard_normal(self.cache.shape[1:], np.float32)

    def step(self, batch: Sequence[Segment]) -> Floats:
        wanted = []
        for segment in batch:
            values: dict[Op, Floats] = {}
            for op in self._ops:
                values[op] = self._evaluate(op, values, segment)
            logits = values[self._ops[-1]]
            wanted.append(logits[len(logits) - segment.outputs :])
        return np.concatenate(wanted)

    def _evaluate(self, op: Op, values: dict[Op, Floats], segment: Segment) -> Floats:
        match op:
            case ops.Embed(table):
                return self._matrices[table][list(segment.tokens)]
            case ops.Normalize(x, norm):
                return _normalize(values[x], norm)
            case ops.Linear(x, matrix, bias, norm, gated, residual):
                y = (_normalize(values[x], norm) if norm else values[x]) @ self._matrices[matrix].T
                y = y if bias is None else y + bias
                y = _gate(*np.split(y, 2, -1)) if gated else y
                return y + values[residual] if residual else y
            case ops.Attention(queries, keys, mixed):
                cache = self._layer_caches[op]
                return _attend(op, values[queries], values[keys], values[mixed], cache, segment)
            case ops.Gate(gate, x):
                return _gate(values[gate], values[x])
            case ops.Add(left, right):
                return values[left] + values[right]
            case ops.Columns(x, start, stop):
                return values[x][:, start:stop]
            case ops.OutputRows(x):
                return values[x][len(segment.tokens) - segment.outputs :]
        raise NotImplementedError(type(op))


def _token_floats(logits: Op) -> int:
    return sum(2 * layer.keys.width for layer in ops.attention_layers(logits))


def _normalize(x: Floats, norm: ops.Norm) -> Floats:
    normed: Floats = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * norm.weight
    return normed


def _gate(gate: Floats, x: Floats) -> Floats:
    sigmoid: Floats = np.exp(-np.logaddexp(0, -gate))
    return gate * sigmoid * x


def _attend(
    op: ops.Attention, q: Floats, k: Floats, v: Floats, cache: Floats, segment: Segment
) -> Floats:
    count, size = len(q), op.head_size
    seen = np.arange(segment.start + count)
    positions = seen[segment.start :]
    cos, sin = op.rope.turns(positions).transpose(1, 0, 2)[:, :, None]

    def rotate(x: Floats) -> Floats:
        low, high = np.split(x.reshape(count, -1, size), 2, -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    pages, offsets = np.array(segment.pages)[seen // PAGE], seen % PAGE
    cache[pages[positions], offsets[positions]] = np.hstack([rotate(k).reshape(count, -1), v])
    stored = cache[pages, offsets].reshape(len(seen), 2, op.kv_heads, 1, size)
    keys, values = stored.transpose(1, 2, 3, 0, 4)  # each [kv head, 1, position, size]
    queries = rotate(q).reshape(count, op.kv_heads, op.group, size).transpose(1, 2, 0, 3)

    scores = queries @ keys.swapaxes(-1, -2) / size**0.5
    scores[..., seen > positions[:, None]] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Floats = weights @ values / weights.sum(-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(count, -1)
