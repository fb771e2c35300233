"""How the kernels of linear attention compute a head's inputs, as tiles with a row a token."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, row_of
from treadle.backends.cuda.kernels.formula import Formula, constant, nth, value_of

Kind = Literal["scalar", "key vector", "value vector"]  # what an operand has for each head


@dataclass(frozen=True)
class Head:
    """The constants of a layer: the sizes of a head, and a formula for each of the op's inputs."""

    key_size: int
    value_size: int
    padded_keys: int  # the width of a tile
    reads_first: bool
    queries: Formula
    keys: Formula
    values: Formula
    decays: Formula
    delta_a: Formula | None
    delta_b: Formula | None
    kinds: tuple[Kind, ...]  # of the operands

    @property
    def summary_rows(self) -> int:
        """The rows of a block's summary for each token."""
        return 2 if self.delta_a else 1


class HeadOperand(NamedTuple):
    """Rows that are cut into pieces, of which each head reads one."""

    x: Any  # a `Strided`
    pieces: Any  # each head's, or None if they are in the order of the heads


@triton.jit
def pieces_of(operands, head):
    """The piece of each operand that a head reads."""
    return [head if each.pieces is None else tl.load(each.pieces + head) for each in operands]


@triton.jit
def read_operands(operands, pieces, row, value, HEAD: tl.constexpr):
    """A tile of each operand, for a column of rows. The compiler drops those that go unused."""
    key, tiles = tl.arange(0, HEAD.padded_keys)[None, :], ()
    for n in tl.static_range(len(pieces)):
        start = row_of(operands[n].x, row)
        if nth(HEAD.kinds, n) == "scalar":
            tile = read(start + pieces[n], True)
        elif nth(HEAD.kinds, n) == "key vector":
            tile = read(start + pieces[n] * HEAD.key_size + key, key < HEAD.key_size)
        else:
            tile = read(start + pieces[n] * HEAD.value_size + value, value < HEAD.value_size)
        tiles = tiles + (tile,)
    return tiles


@triton.jit
def _is_key(tiles, HEAD: tl.constexpr):
    key = tl.arange(0, HEAD.padded_keys)[None, :]
    return tl.broadcast_to(key < HEAD.key_size, tiles[0].shape[0], key.shape[1])


@triton.jit
def _key_vectors(FORMULA: tl.constexpr, tiles, HEAD: tl.constexpr):
    is_key = _is_key(tiles, HEAD)
    return tl.where(is_key, value_of(FORMULA, tiles, is_key), 0.0)


@triton.jit
def queries_and_keys(tiles, HEAD: tl.constexpr):
    queries = _key_vectors(constant(HEAD.queries), tiles, HEAD)
    return queries, _key_vectors(constant(HEAD.keys), tiles, HEAD)


@triton.jit
def deltas(tiles, HEAD: tl.constexpr):
    delta_a = _key_vectors(constant(HEAD.delta_a), tiles, HEAD)
    return delta_a, _key_vectors(constant(HEAD.delta_b), tiles, HEAD)


@triton.jit
def decays(tiles, HEAD: tl.constexpr):
    """One column wide if a head's keys all decay alike."""
    is_key = _is_key(tiles, HEAD)
    tile = value_of(constant(HEAD.decays), tiles, is_key)
    if tile.shape[1] > 1:
        tile = tl.where(is_key, tile, 1.0)
    return tile


@triton.jit
def values(tiles, value, HEAD: tl.constexpr):
    is_value = value < HEAD.value_size
    return tl.where(is_value, value_of(constant(HEAD.values), tiles, is_value), 0.0)


@triton.jit
def state_cells(head, value, HEAD: tl.constexpr):
    """Where a `[keys, values]` tile lies in a state, and which of its cells are real."""
    key = tl.arange(0, HEAD.padded_keys)[:, None]
    cells = (head * HEAD.key_size + key) * HEAD.value_size + value
    return cells, (key < HEAD.key_size) & (value < HEAD.value_size)
