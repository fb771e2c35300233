"""A tile's patches, and what a tower's encoder is given with each: its pixels and its place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.graph.tower import Rows, Tile

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Patches:
    """A tile's patches in the encoder's order: window by window, and in those token by token.

    So the patches that are merged into a token lie together, as do those that attend to each other.
    """

    tile: Tile
    size: int  # of a patch's side, in pixels
    merge: int  # a token's side, in patches
    window: int = 0  # a window's side, in tokens; 0 is the whole tile

    @property
    def grid(self) -> tuple[int, int]:
        """How many patches the tile has down and across. Any pixels left over are dropped."""
        return self.tile.shape[0] // self.size, self.tile.shape[1] // self.size

    @cached_property
    def token_windows(self) -> Indices:
        """The number of each token's window, with the tokens in reading order."""
        down, across = (count // self.merge for count in self.grid)
        rows, columns = np.indices((down, across)) // (self.window or max(down, across))
        return np.ravel(rows * across + columns)

    @cached_property
    def token_order(self) -> Indices:
        """The tokens in the encoder's order, by their numbers in reading order."""
        return np.argsort(self.token_windows, kind="stable")

    @cached_property
    def places(self) -> tuple[Indices, Indices]:
        """Each patch's row, and its column."""
        corners = np.array(np.divmod(self.token_order, self.grid[1] // self.merge)) * self.merge
        within = np.indices((self.merge, self.merge)).reshape(2, 1, -1)
        rows, columns = (corners[..., None] + within).reshape(2, -1)
        return rows, columns


class PatchInput(NamedTuple):
    """Some columns of the encoder's `InputRows`."""

    width: int
    values: Callable[[Patches], NDArray[Any]]


def pixels(size: int, channels_last: bool) -> PatchInput:
    """Each patch's pixels, from 0 to 255: the red ones first, unless the channels come last."""

    def values(patches: Patches) -> Tile:
        (down, across), (rows, columns) = patches.grid, patches.places
        whole = patches.tile[: down * size, : across * size].reshape(down, size, across, size, 3)
        own = whole[rows, :, columns]
        return (own if channels_last else np.moveaxis(own, 3, 1)).reshape(len(own), -1)

    return PatchInput(3 * size**2, values)


def grid_positions(table: Rows) -> PatchInput:
    """Position embeddings from a `[rows, columns, width]` table that is stretched over the tile."""

    def values(patches: Patches) -> Rows:
        down, across = patches.grid
        stretched = _stretched(_stretched(table, down).swapaxes(0, 1), across).swapaxes(0, 1)
        return stretched[patches.places]

    return PatchInput(table.shape[-1], values)


def _stretched(table: Rows, count: int) -> Rows:
    """So many rows, interpolated linearly from the table's first to its last."""
    if count == len(table):
        return table
    places = np.linspace(0, len(table) - 1, count)
    below, shares = places.astype(np.intp), (places % 1).astype(np.float32)[:, None, None]
    above = np.minimum(below + 1, len(table) - 1)
    return np.asarray(table[below] * (1 - shares) + table[above] * shares)


def axial_positions(by_row: Rows, by_column: Rows) -> PatchInput:
    """Position embeddings that are the sum of one for the row and one for the column."""

    def values(patches: Patches) -> Rows:
        rows, columns = patches.places
        return by_row[rows] + by_column[columns]

    return PatchInput(by_row.shape[1], values)


def axial_rope(by_row: NDArray[np.float64], by_column: NDArray[np.float64]) -> PatchInput:
    """The cosines and sines of 2-D RoPE, with these frequencies for the row and for the column."""

    def values(patches: Patches) -> NDArray[np.float64]:
        angles = np.hstack(list(map(np.outer, patches.places, (by_row, by_column))))
        return np.hstack([np.cos(angles), np.sin(angles)])

    return PatchInput(2 * (len(by_row) + len(by_column)), values)


def _window_reach(patches: Patches) -> Indices:
    windows = np.sort(patches.token_windows).repeat(patches.merge**2)
    first, end = np.searchsorted(windows, windows), np.searchsorted(windows, windows, "right")
    own = np.arange(len(windows))
    return np.stack([own - first, end - 1 - own], 1)


# How many patches before each, and how many after it, lie in its window.
WINDOW_REACH = PatchInput(2, _window_reach)
