"""Choosing what each device holds."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Footprint
from treadle.graph.ops import Op, attention_layers, stateful_layers
from treadle.load import torchrun
from treadle.load.devices import Device, is_divided
from treadle.load.parts import Part, Parts, Placement
from treadle.load.placement import Sizing, fixed_bytes
from treadle.options import LoadOptions

Table = NDArray[np.float64]  # shares, as `[part, device]`
# From the parts' bytes and the devices' rooms to a table, and whether that fits.
Fill = Callable[[Sequence[int], Sequence[int]], tuple[Table, bool]]

_STEPS = 64  # shares are multiples of one in so many, so that like devices get like ones
_OFFLOADING_ORDER = "embedding", "experts", "block", "head"  # a token reads least of the first


def tensor_parallel_shares(costs: Sequence[int], rooms: Sequence[int]) -> tuple[Table, bool]:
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


_LEAST_TOKENS = 4096  # that room is kept for, if the cache's size was not given
_LEAST_ROWS = 512  # that the chunk size is lowered to, if it was not given
_ATTEMPTS = 6


class Share(NamedTuple):
    """What one device holds."""

    device: Device
    graph: Op
    footprint: Footprint
    needed_bytes: int

    @property
    def excess(self) -> int:
        return self.needed_bytes - self.device.free_bytes


@dataclass(frozen=True)
class Layout:
    shares: list[Share]
    sizing: Sizing
    parts: Sequence[Part] = ()  # if it is divided
    placement: Placement = ()

    @property
    def fits(self) -> bool:
        return all(share.excess <= 0 for share in self.shares)

    @property
    def page_format(self) -> str:
        """A page of several ranks has each one's share of it in turn, wherever they were cut."""
        names = " ".join(share.device.backend.page_format for share in self.shares)
        widths = [
            [op.width for op in (*attention_layers(share.graph), *stateful_layers(share.graph))]
            for share in self.shares
        ]
        cuts = zlib.crc32(json.dumps([self.placement, widths]).encode())
        return f"{names} {cuts}" if self.shares[1:] else names


def lay_out(graph: Op, devices: Sequence[Device], sizing: Sizing) -> Layout:
    """The first layout that fits without offloading, or else the last that was tried."""
    if not is_divided(sizing.options):
        return Layout([_share(devices[0], graph, sizing)], sizing)
    planner = _Planner(graph, devices, sizing.options)
    *roomy, least = _ever_smaller(sizing)
    for layout in map(planner.settled, filter(planner.may_fit, roomy)):
        if layout.fits and all(share.device in planner.gpus for share in layout.shares):
            return layout
    return planner.settled(least)


def _share(device: Device, graph: Op, sizing: Sizing) -> Share:
    length = min(sizing.length, sizing.tokens)
    footprint = device.backend.footprint(graph, sizing.rows, sizing.outputs, length)
    return Share(device, graph, footprint, sizing.needed_bytes(footprint))


def _ever_smaller(sizing: Sizing) -> Iterator[Sizing]:
    """What was not asked for gives way: first the room for the cache, and then the chunk size."""
    options = sizing.options
    if not (options.cache_size or options.length):
        sizing = replace(sizing, tokens=sizing.length)
        while sizing.tokens > _LEAST_TOKENS:
            yield sizing
            sizing = replace(sizing, tokens=max(_LEAST_TOKENS, sizing.tokens // 4))
    while not options.chunk_size and sizing.rows > _LEAST_ROWS:
        yield sizing
        sizing = replace(sizing, rows=max(_LEAST_ROWS, sizing.rows // 2))
    yield sizing


class _Planner:
    """Parts are placed by estimates, since a rank's true size takes making its graph."""

    def __init__(self, graph: Op, devices: Sequence[Device], options: LoadOptions) -> None:
        self._graph, self._parts = graph, Parts(graph)
        self._devices, self._options = devices, options
        self.gpus = devices[:-1] if options.offload else devices  # or processes in their place
        self._free_bytes = sum(gpu.free_bytes for gpu in self.gpus)

    def may_fit(self, sizing: Sizing) -> bool:
        return sum(self._costs(sizing)) < self._free_bytes

    def settled(self, sizing: Sizing) -> Layout:
        """A device that turns out too full gets less the next time."""
        costs, options = self._costs(sizing), self._options
        buffers = _share(self.gpus[0], self._graph, sizing).footprint._replace(weights=0)
        rooms = [max(0, gpu.free_bytes - fixed_bytes(buffers)) for gpu in self.gpus]
        for _ in range(_ATTEMPTS):
            table = self._table(costs, rooms)
            shares, loads = self._shares(table, sizing), costs @ table
            full = [n for n, share in shares.items() if share.excess > 0 and n < len(rooms)]
            if not full or self._is_hopeless(shares, full):
                break
            # Side by side, only the rooms' proportions count, so all must be corrected.
            for n in shares if options.tensor_parallel and not options.offload else full:
                rooms[n] = max(0, int(loads[n]) - shares[n].excess)
        return Layout([*shares.values()], sizing, self._parts.all, table[:, [*shares]].tolist())

    def _is_hopeless(self, shares: dict[int, Share], full: list[int]) -> bool:
        if self._options.offload:
            return False
        if not self._options.tensor_parallel:
            return len(self.gpus) - 1 in full  # it has what the others could not take
        return sum(share.needed_bytes for share in shares.values()) > self._free_bytes

    def _costs(self, sizing: Sizing) -> list[int]:
        estimates = (part.estimate for part in self._parts.all)
        return [each.weights + sizing.cache_bytes(each) for each in estimates]

    def _table(self, costs: Sequence[int], rooms: Sequence[int]) -> Table:
        fill = tensor_parallel_shares if self._options.tensor_parallel else in_turn
        if self._options.offload:
            return offloaded(fill, self._parts.all, costs, rooms)
        return fill(costs, rooms)[0]

    def _shares(self, table: Table, sizing: Sizing) -> dict[int, Share]:
        """By their devices' numbers. One that gets nothing has no rank, except under torchrun."""
        used = np.flatnonzero(table.any(0) | torchrun.is_in_use(self._options)).tolist()
        if len(used) == 1:
            return {used[0]: _share(self._devices[used[0]], self._graph, sizing)}
        sharding = self._parts.sharding(table[:, used].tolist())
        return {
            n: _share(self._devices[n], sharding.graph(rank), sizing) for rank, n in enumerate(used)
        }
