"""The ops. Each stands for its own result: one row of `width` float32 numbers a token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeVar, Union, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from treadle.weights import StoredMatrix

Vector = NDArray[np.float32]
Term = Union["Op", Vector, float]
# ("operand", index), ("number", value), or the name of a function and then its arguments.
Formula = tuple[Any, ...]
_Node = TypeVar("_Node")


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """A node of the graph, which stands for its own result.

    Its fields that are ops are its inputs. Ops are immutable, and are compared by identity.
    """

    width: int
    __array_ufunc__ = None  # so that NumPy leaves `vector * op` to the op

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self._width())

    def _width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def inputs(self) -> tuple["Op", ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Op))

    def with_inputs(self, change: Callable[["Op"], "Op"]) -> Self:
        inputs = {name: change(x) for name, x in vars(self).items() if isinstance(x, Op)}
        return replace(self, **inputs)  # type: ignore[type-var]

    def __add__(self, other: Term) -> "Op":
        return apply("add", self, other)

    def __sub__(self, other: Term) -> "Op":
        return apply("subtract", self, other)

    def __mul__(self, other: Term) -> "Op":
        return apply("multiply", self, other)

    def __neg__(self) -> "Op":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding (RoPE).

    Features i and i + half of a head are rotated together, by position * frequencies[i], where
    `half` is how many frequencies there are. Any further features stay as they are: partial rotary.

    Under M-RoPE, an image's token has offsets too: its row and its column. By `axes`, each
    frequency adds neither of them to the position (0), the row (1) or the column (2).
    """

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0
    axes: NDArray[np.intp] | None = None

    def cos_sin(
        self, positions: NDArray[np.int64], offsets: NDArray[np.intp] | None = None
    ) -> NDArray[np.float32]:
        """Cosines and sines, as `[positions, 2, half]`."""
        places = positions[:, None]
        if offsets is not None and self.axes is not None:
            places = places + np.pad(offsets, ((0, 0), (1, 0)))[:, self.axes]
        angles = places * self.frequencies
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) * self.magnitude, "f4")


class Embed(Op):
    """An embedding lookup: the table's row for each token's id, position or LoRA adapter."""

    table: StoredMatrix
    by: Literal["tokens", "positions", "adapters"] = "tokens"
    first: int = 0  # the id of the table's first row; ids that it has no row for give zeros

    def _width(self) -> int:
        return self.table.shape[1]


class InputRows(Op):
    """Rows that come with a step from outside the model, such as an image's. A graph has one.

    A chunk brings a row for each of its tokens, or one for all of them.
    """

    size: int

    def _width(self) -> int:
        return self.size


class PreviousRow(Op):
    """The row of the token before. Unlike `TokenShift`, it keeps no state between steps."""

    x: Op
    first: Op  # gives the row for a chunk's first token


class Constant(Op):
    """The same row for every token."""

    values: Vector

    def _width(self) -> int:
        return len(self.values)


class Elementwise(Op):
    """A formula applied to each feature: a norm, an activation or any other arithmetic.

    The reference back end defines the functions that a formula may name.
    """

    formula: Formula
    operands: tuple[Op, ...]
    group: int = 0  # how many neighbouring features a "mean" or "rotate" spans, if there is one

    @cached_property
    def inputs(self) -> tuple[Op, ...]:
        return self.operands

    def with_inputs(self, change: Callable[[Op], Op]) -> Self:
        return replace(self, operands=tuple(map(change, self.operands)))


def operand(index: int) -> Formula:
    return "operand", index


IDENTITY = operand(0)
GATE = ("multiply", ("silu", operand(0)), operand(1))


def apply(function: str, *terms: Term) -> Op:
    """The elementwise op for one function of ops, vectors and numbers."""
    operands: list[Op] = []
    arguments: list[Formula] = []
    for term in terms:
        if isinstance(term, int | float):
            arguments.append(("number", float(term)))
        else:
            arguments.append(operand(len(operands)))
            operands.append(term if isinstance(term, Op) else Constant(term))
    return Elementwise((function, *arguments), tuple(operands))


class Router(Op):
    """A MoE router: each token's top-k experts, and then their weights, which are their scores.

    An op that takes a router has a row for each of those experts, as has all that follows from it
    up to a `Combine`. The order of these rows is the back end's own.
    """

    scores: Op
    top_k: int
    normalizes: bool  # the weights, to a sum of one
    takes_softmax: bool = True  # of the scores, first
    bias: Vector | None = None  # counts in the choice, but not in the weights
    # Only experts of the top-k groups are chosen. A group scores the sum of its best two.
    groups: int = 1
    top_k_groups: int = 1

    def _width(self) -> int:
        return 2 * self.top_k

    @property
    def experts(self) -> int:
        return self.scores.width


class Dispatch(Op):
    """A token's row, for each of its experts."""

    x: Op
    router: Router


class ExpertLookup(Op):
    """Each expert's own row of a table."""

    router: Router
    table: NDArray[np.float32]

    def _width(self) -> int:
        return int(self.table.shape[1])


class Combine(Op):
    """The weighted sum of each token's experts' rows."""

    x: Op
    router: Router


class Linear(Op):
    """A matmul: x times the matrix, plus the bias.

    Only the passes set `gated` and `residual`. Under a router, the matrix is a stack of experts
    with no bias, and x is dispatched if it has not been.
    """

    x: Op
    matrix: StoredMatrix
    bias: Vector | None = None
    gated: bool = False  # the result is the GATE of the matmul's two halves
    residual: Op | None = None  # added last
    keeps_floats: bool = False  # small, and hurt by rounding, so not to be quantized
    router: Router | None = None
    blocks: int = 1  # of a block-diagonal matrix: each takes its own share of x, with no bias

    def _width(self) -> int:
        return self.matrix.shape[0] // self.experts // (2 if self.gated else 1)

    @property
    def experts(self) -> int:
        return self.router.experts if self.router else 1

    @property
    def stacked(self) -> int:
        return self.experts * self.blocks


class Attention(Op):
    """Grouped-query attention (GQA) with RoPE, over the KV cache.

    It first adds its keys and values to the cache. Layers with the very same keys and values share
    their part of it.
    """

    queries: Op
    keys: Op
    values: Op
    head_size: int
    rope: Rope
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    scale: float = 0  # of the scores; 0 is one over the root of the head size
    cap: float = 0  # that scores approach along tanh; 0 is none
    sinks: Vector | None = None  # for each head, the score of a token whose value is zero
    cache_bits: tuple[int, int] = (16, 16)  # of keys and of values
    is_causal: bool = False  # even in a chunk whose tokens have later visible ends
    # For draft heads. Their layers use the cache of the model's last layer with the same name.
    name: str = ""
    writes: bool = True  # otherwise only the widths of its keys and values count
    attends: bool = True  # otherwise it only fills the cache, and its result is undefined

    def _width(self) -> int:
        return self.kv_heads * self.group * self.value_size

    @property
    def value_size(self) -> int:
        """Of a head's values and results, while `head_size` is that of its queries and keys."""
        return self.values.width // self.kv_heads

    @property
    def score_scale(self) -> float:
        return float(self.scale or self.head_size**-0.5)

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def group(self) -> int:
        """How many query heads share a key and value head."""
        return self.queries.width // self.keys.width


class EncoderAttention(Op):
    """Bidirectional attention within each chunk, which is a whole text or image.

    It has no KV cache. As in `Attention`, several query heads may share a key and value head.
    """

    queries: Op
    keys: Op
    values: Op
    head_size: int
    rope: Rope | Op | None = None  # an op has each row's own cosines, and then its sines
    window: int = 0  # how many rows on either side a query sees; 0 is all
    scale: float = 0  # of the scores; 0 is one over the root of the head size
    reach: Op | None = None  # for each row, how many before it and how many after it it sees

    @property
    def score_scale(self) -> float:
        return float(self.scale or self.head_size**-0.5)

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def rotary_pairs(self) -> int:
        """How many pairs of a head's features RoPE rotates."""
        if isinstance(self.rope, Rope):
            return len(self.rope.frequencies)
        return self.rope.width // 2 if self.rope else 0


class Stateful(Op):
    """An op with a recurrent state: so many floats for each sequence, which start at zero."""

    @property
    def state_size(self) -> int:
        raise NotImplementedError


class TokenShift(Stateful):
    """The row of the token before."""

    x: Op

    @property
    def state_size(self) -> int:
        return self.width


class LinearAttention(Stateful):
    """Linear attention, as in RWKV 5 to 7, Mamba-2 and the gated delta rule.

    Each head keeps a matrix S of keys by values, and for each token

        S = decays * S + outer(delta_b, delta_a @ S) + outer(keys, values)

    The result is `queries @ S`, taken after that or, with `reads_first`, before it.
    """

    queries: Op
    keys: Op
    values: Op
    decays: Op  # from 0 to 1, for each feature of the keys
    heads: int
    delta_a: Op | None = None
    delta_b: Op | None = None
    reads_first: bool = False

    def _width(self) -> int:
        return self.values.width

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads

    @property
    def value_size(self) -> int:
        return self.values.width // self.heads

    @property
    def state_size(self) -> int:
        return self.keys.width * self.value_size


class Wkv4(Stateful):
    """RWKV-4's WKV: for each feature, the mean of its values so far, weighted by exp(key).

    The present token's key is raised by `bonus`. With each token, the keys of those before the last
    change by `decay`. The state is the two sums, both divided by exp(peak), and that peak.
    """

    keys: Op
    values: Op
    decay: Op
    bonus: Op

    @property
    def state_size(self) -> int:
        return 3 * self.width


class Columns(Op):
    """A range of x's features."""

    x: Op
    start: int
    stop: int

    def _width(self) -> int:
        return self.stop - self.start


class After(Columns):
    """A range of x's features, which also brings an op into the graph for its side effect."""

    effect: Op


class Concat(Op):
    """The features of one, and then those of the other."""

    first: Op
    second: Op

    def _width(self) -> int:
        return self.first.width + self.second.width


class Gather(Op):
    """These features of x. The one past its last is zero."""

    x: Op
    sources: NDArray[np.intp]
    router: Router | None = None  # if each expert has a row of sources

    def _width(self) -> int:
        return int(self.sources.shape[-1])


class OutputRows(Op):
    """Only the rows of the tokens whose logits are wanted."""

    x: Op


class AllGather(Op):
    """An all-gather: the ranks' pieces side by side, for the ranks that receive them.

    Every rank's graph has every all-gather, even one that it neither sends to nor receives.
    """

    previous: Op | None  # the all-gather before, which keeps them in one order on all ranks
    piece: Op | None
    router: Router | None  # if there is a row for each expert
    edges: tuple[int, ...]  # of the pieces
    rank: int
    receivers: tuple[int, ...]
    outputs_only: bool  # it has only the rows of the tokens whose logits are wanted

    def _width(self) -> int:
        return self.edges[-1] if self.receives else 1

    @property
    def receives(self) -> bool:
        return self.rank in self.receivers


class AllReduce(AllGather):
    """An all-reduce: the sum of the pieces, for all ranks. A rank's piece has all features or none.

    Only GPUs have these, and they add in 16 bits.
    """

    def _width(self) -> int:
        return int(np.diff(self.edges).max())


def in_order(*results: Op) -> list[Op]:
    """All that the results depend on, each op after its inputs."""
    return depth_first(results, lambda op: op.inputs)


def depth_first(ends: Sequence[_Node], inputs: Callable[[_Node], Sequence[_Node]]) -> list[_Node]:
    """All nodes that the ends depend on, each after its inputs. A deep model cannot recurse."""
    ordered: dict[_Node, None] = {}
    pending = list(reversed(ends))
    while pending:
        waiting = [node for node in inputs(pending[-1]) if node not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def matrix_users(*results: Op) -> list[Embed | Linear]:
    """The ops that have a matrix, in order."""
    return [op for op in in_order(*results) if isinstance(op, Embed | Linear)]


def matrix_of(op: Embed | Linear) -> StoredMatrix:
    return op.table if isinstance(op, Embed) else op.matrix


def matrices(*results: Op) -> list[StoredMatrix]:
    """Each matrix of the graphs once, in order of first use."""
    return list(dict.fromkeys(map(matrix_of, matrix_users(*results))))


def attention_layers(result: Op) -> list[Attention]:
    return [op for op in in_order(result) if isinstance(op, Attention)]


def stateful_layers(result: Op) -> list[Stateful]:
    return [op for op in in_order(result) if isinstance(op, Stateful)]


def all_gathers(result: Op) -> list[AllGather]:
    return [op for op in in_order(result) if isinstance(op, AllGather)]


def readers(result: Op) -> dict[Op, list[Op]]:
    """For each op, in order, those that take it as an input, once for each time that they do."""
    found: dict[Op, list[Op]] = {op: [] for op in in_order(result)}
    for op in found:
        for x in op.inputs:
            found[x].append(op)
    return found


def matmul_inputs(result: Op) -> dict[Op, Linear]:
    """The elementwise ops that only one matmul reads, and can be written in the form it wants."""
    return {
        op: users[0]
        for op, users in readers(result).items()
        if isinstance(op, Elementwise) and len(users) == 1
        if isinstance(users[0], Linear) and users[0].x is op and users[0].blocks == 1
    }
