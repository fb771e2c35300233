"""Filling devices with a model's parts, by estimates of their sizes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.load.parts import Part

Table = NDArray[np.float64]  # shares, as `[part, device]`
# From the parts' bytes and the devices' rooms to a table, and whether that fits.
Fill = Callable[[Sequence[int], Sequence[int]], tuple[Table, bool]]

_STEPS = 64  # shares are multiples of one in so many, so that like devices get like ones
_OFFLOADING_ORDER = "embedding", "experts", "block", "head"  # a token reads least of the first


def side_by_side(costs: Sequence[int], rooms: Sequence[int]) -> tuple[Table, bool]:
    weights = np.array(rooms) if any(rooms) else np.ones(len(rooms))
    steps = np.rint(weights / weights.max() * _STEPS)
    shares = steps / steps.sum()
    return np.tile(shares, (len(costs), 1)), bool((shares * sum(costs) <= rooms).all())


def in_turn(costs: Sequence[int], rooms: Sequence[int]) -> tuple[Table, bool]:
    """What does not fit goes to the last device."""
    table, device, used = np.zeros((len(costs), len(rooms))), 0, 0
    for index, cost in enumerate(costs):
        while used + cost > rooms[device] and device + 1 < len(rooms):
            device, used = device + 1, 0
        table[index, device], used = 1, used + cost
    return table, used <= rooms[device]


def offloaded(
    fill: Fill, parts: Sequence[Part], costs: Sequence[int], rooms: Sequence[int]
) -> Table:
    """With one more device, which takes parts until the rest fits. The last layers go first."""
    table = np.zeros((len(parts), len(rooms) + 1))
    kept = list(range(len(parts)))
    for part in sorted(kept, key=lambda n: (_OFFLOADING_ORDER.index(parts[n].role), -n)):
        shares, fits = fill([costs[n] for n in kept], rooms)
        if fits:
            table[kept, :-1] = shares
            break
        kept.remove(part)
        table[part, -1] = 1
    return table
