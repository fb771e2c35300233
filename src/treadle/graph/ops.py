"""The ops. Each stands for its own result: one row of `width` float32 numbers a token."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from treadle.weights import StoredMatrix

Vector = NDArray[np.float32]


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    width: int

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self._width())

    def _width(self) -> int:
        return next(iter(self.inputs.values())).width

    @cached_property
    def inputs(self) -> dict[str, "Op"]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if isinstance(value, Op)}

    def with_inputs(self, inputs: dict[str, "Op"]) -> Self:
        return replace(self, **inputs)  # type: ignore[type-var]

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)


@dataclass(frozen=True, eq=False)
class Norm:
    """Divide a row by its root mean square, then scale each feature."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Features i and i + half of a head turn together, by position * frequencies[i]."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0

    def turns(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Cosines and sines, as `[positions, 2, half]`."""
        angles = positions[:, None] * self.frequencies
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) * self.magnitude, "f4")


class Embed(Op):
    table: StoredMatrix

    def _width(self) -> int:
        return self.table.shape[1]


class Normalize(Op):
    x: Op
    norm: Norm


class Linear(Op):
    """x times the matrix, plus the bias. Only the fusing passes set the other fields."""

    x: Op
    matrix: StoredMatrix
    bias: Vector | None = None
    norm: Norm | None = None  # applied to x first
    gated: bool = False  # the result is the Gate of the product's two halves
    residual: Op | None = None  # added last

    def _width(self) -> int:
        return self.matrix.shape[0] // (2 if self.gated else 1)


class Attention(Op):
    """Causal grouped-query attention over the cache, to which it adds its keys and values."""

    queries: Op
    keys: Op
    values: Op
    head_size: int
    rope: Rope

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def group(self) -> int:
        """How many query heads share a key and value head."""
        return self.queries.width // self.keys.width


class Gate(Op):
    """silu(gate) * x"""

    gate: Op
    x: Op


class Add(Op):
    left: Op
    right: Op


class Columns(Op):
    x: Op
    start: int
    stop: int

    def _width(self) -> int:
        return self.stop - self.start


class OutputRows(Op):
    """Only the rows of the tokens whose logits are wanted."""

    x: Op


def in_order(*results: Op) -> list[Op]:
    """All that the results depend on, each op after its inputs. A deep model cannot recurse."""
    ordered: dict[Op, None] = {}
    pending = list(reversed(results))
    while pending:
        waiting = [op for op in pending[-1].inputs.values() if op not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def matrix_users(result: Op) -> list[Embed | Linear]:
    return [op for op in in_order(result) if isinstance(op, Embed | Linear)]


def matrices(result: Op) -> list[StoredMatrix]:
    """Each matrix of a graph once, in order of first use."""
    found = (op.table if isinstance(op, Embed) else op.matrix for op in matrix_users(result))
    return list(dict.fromkeys(found))


def on_output_rows(result: Op) -> set[Op]:
    """The ops that have a row only for each token whose logits are wanted."""
    narrow: set[Op] = set()
    for op in in_order(result):
        if isinstance(op, OutputRows) or narrow.intersection(op.inputs.values()):
            narrow.add(op)
    return narrow


def attention_layers(result: Op) -> list[Attention]:
    return [op for op in in_order(result) if isinstance(op, Attention)]
