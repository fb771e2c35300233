"""Choosing what each device holds."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from treadle.backends.base import Footprint
from treadle.graph.ops import Op
from treadle.parallel.devices import Device, is_divided
from treadle.parallel.parts import Part, Parts, Placement
from treadle.sizing import Sizing, fixed_bytes

_LEAST_TOKENS = 4096  # that room is kept for, if the cache's size was not given
_LEAST_ROWS = 512  # that the chunk size is lowered to, if it was not given
_ATTEMPTS = 6
_STEPS = 64  # shares are multiples of one in so many, so that like devices get like ones
_OFFLOADED = "embedding", "experts"  # in this order, and before the rest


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
        """A page of several ranks has each one's share of it in turn."""
        names = " ".join(share.device.backend.page_format for share in self.shares)
        cuts = zlib.crc32(json.dumps(self.placement).encode())
        return f"{names} {cuts}" if self.shares[1:] else names


def lay_out(graph: Op, devices: Sequence[Device], sizing: Sizing) -> Layout:
    """The first layout that fits, or else the last that was tried."""
    if not is_divided(sizing.options):
        return Layout([_share(devices[0], graph, sizing)], sizing)
    parts, gpus = Parts(graph), devices[: len(devices) - sizing.options.offload]
    for modest in _ever_smaller(sizing, parts.all, gpus):
        layout = _settled(graph, parts, devices, modest)
        if layout.fits and not any(share.device not in gpus for share in layout.shares):
            break
    return layout


def _share(device: Device, graph: Op, sizing: Sizing) -> Share:
    footprint = device.backend.footprint(graph, sizing.rows, sizing.outputs)
    return Share(device, graph, footprint, sizing.needed_bytes(footprint))


def _costs(parts: Sequence[Part], sizing: Sizing) -> list[int]:
    return [part.estimate.weights + sizing.cache_bytes(part.estimate) for part in parts]


def _ever_smaller(
    sizing: Sizing, parts: Sequence[Part], gpus: Sequence[Device]
) -> Iterator[Sizing]:
    """What was not asked for gives way: first the room for the cache, and then the chunk size."""
    options, room = sizing.options, sum(gpu.free_bytes for gpu in gpus)
    if not (options.cache_size or options.length):
        sizing = replace(sizing, tokens=sizing.length)
        while sizing.tokens > _LEAST_TOKENS:
            if sum(_costs(parts, sizing)) < room:
                yield sizing
            sizing = replace(sizing, tokens=max(_LEAST_TOKENS, sizing.tokens // 4))
    while not options.chunk_size and sizing.rows > _LEAST_ROWS:
        if sum(_costs(parts, sizing)) < room:
            yield sizing
        sizing = replace(sizing, rows=max(_LEAST_ROWS, sizing.rows // 2))
    yield sizing


def _settled(graph: Op, parts: Parts, devices: Sequence[Device], sizing: Sizing) -> Layout:
    """Parts are placed by estimates. A device that turns out too full gets less the next time."""
    costs, options = _costs(parts.all, sizing), sizing.options
    buffers = _share(devices[0], graph, sizing).footprint._replace(weights=0)
    rooms = [max(0, device.free_bytes - fixed_bytes(buffers)) for device in devices]
    rooms = rooms[: len(devices) - options.offload]
    for _ in range(_ATTEMPTS):
        table = _placement(parts.all, costs, rooms, options.tensor_parallel, options.offload)
        # torchrun's processes are there in any case.
        used = np.flatnonzero(table.any(0) | bool(options.tensor_parallel)).tolist()
        placement: Placement = table[:, used].tolist()
        graphs = map(parts.sharding(placement).graph, range(len(used))) if used[1:] else [graph]
        shares = [_share(devices[n], own, sizing) for n, own in zip(used, graphs, strict=True)]
        layout, loads = Layout(shares, sizing, parts.all, placement), costs @ table
        full = [
            (n, s) for n, s in zip(used, shares, strict=True) if s.excess > 0 and n < len(rooms)
        ]
        if not full or (sum(costs) > 1.1 * sum(rooms) and not options.offload):
            break
        for n, share in full:
            rooms[n] = max(0, int(loads[n]) - share.excess)
    return layout


def _placement(
    parts: Sequence[Part],
    costs: Sequence[int],
    rooms: list[int],
    is_parallel: object,
    offloads: bool,
) -> np.ndarray:
    """`[part, device]` shares. Without offloading, what does not fit goes to the last device."""
    table = np.zeros((len(parts), len(rooms) + offloads))
    order = sorted(
        range(len(parts)), key=lambda n: ((*_OFFLOADED, parts[n].role).index(parts[n].role), -n)
    )
    moved: set[int] = set()
    while True:
        kept = [n for n in range(len(parts)) if n not in moved]
        sizes = [costs[n] for n in kept]
        shares, fits = (_side_by_side if is_parallel else _in_turn)(sizes, rooms)
        if fits or not offloads:
            table[kept, : len(rooms)], table[list(moved), -1] = shares, 1
            return table
        moved.add(order[len(moved)])


def _side_by_side(costs: Sequence[int], rooms: Sequence[int]) -> tuple[np.ndarray, bool]:
    weights = np.array(rooms) if any(rooms) else np.ones(len(rooms))
    steps = np.rint(weights / weights.max() * _STEPS)
    shares = steps / steps.sum()
    return np.tile(shares, (len(costs), 1)), bool((shares * sum(costs) <= rooms).all())


def _in_turn(costs: Sequence[int], rooms: Sequence[int]) -> tuple[np.ndarray, bool]:
    shares, device, used = np.zeros((len(costs), len(rooms))), 0, 0
    for index, cost in enumerate(costs):
        while used + cost > rooms[device] and device + 1 < len(rooms):
            device, used = device + 1, 0
        shares[index, device], used = 1, used + cost
    return shares, used <= rooms[device]
