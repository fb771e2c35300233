"""Placing a model on several devices: tensor parallelism, layer splits and offloading.

All three give each device a share of each part of the model. A device's room is the bytes that it
has for parts, and a part's cost is the bytes of its weights and its KV cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Footprint
from treadle.backends.kv_cache import PAGE, kind_of
from treadle.graph import ops
from treadle.graph.model import Model, ops_by_block
from treadle.graph.ops import Op
from treadle.graph.passes import simplified
from treadle.graph.sharding import Sharding
from treadle.graph.spaces import spaces
from treadle.load import torchrun
from treadle.load.devices import Device
from treadle.load.placement import DeviceMap, Part, Placement, Role, Share, Sizing, fixed_bytes
from treadle.options import LoadOptions

Table = NDArray[np.float64]  # shares, as `[part, device]`
# From the parts' bytes and the devices' rooms to a table, and whether that fits.
Fill = Callable[[Sequence[int], Sequence[int]], tuple[Table, bool]]

_STEPS = 64  # shares are multiples of one in so many, so that like devices get like ones
_LEAST_TOKENS = 4096  # that room is kept for, if the cache's size was not given
_LEAST_ROWS = 512  # that the chunk size is lowered to, if it was not given
_ATTEMPTS = 6
_OFFLOADING_ORDER = "embedding", "experts", "block", "head"  # a token reads least of the first


class Parts:
    """A model cut into the parts that can be placed on their own. A tied table is the head's."""

    def __init__(self, model: Model) -> None:
        new = simplified(model.logits)
        self._graph, space = new[model.logits], spaces(new[model.logits])
        by_block = ops_by_block([new[end] for end in model.blocks], self._graph)
        tables = [op for op in space if isinstance(op, ops.Embed) and op.by == "tokens"]
        *blocks, last = ([op for op in block if op not in tables] for block in by_block)
        head_matrices = {op.matrix for op in last if isinstance(op, ops.Linear)}
        tied = [op for op in tables if op.table in head_matrices]

        parts = [_part("embedding", [op for op in tables if op not in tied])]
        for block in blocks:
            routed = [op for op in block if space[op].router or isinstance(op, ops.Combine)]
            others = [op for op in block if op not in routed]
            parts += _part("block", others), _part("experts", routed)
        self.all = [part for part in (*parts, _part("head", [*last, *tied])) if part.ops]

    def sharding(self, placement: Placement, gpus: Sequence[bool]) -> Sharding:
        """What makes each rank's graph under a placement. `gpus` says which ranks are GPUs."""
        pairs = zip(self.all, placement, strict=True)
        by_op = {op: tuple(shares) for part, shares in pairs for op in part.ops}
        return Sharding(self._graph, by_op, gpus)


def _part(role: Role, own: list[Op]) -> Part:
    matrices = {ops.matrix_of(op) for op in own if isinstance(op, ops.Embed | ops.Linear)}
    pages = [0, 0]
    for op in own:
        if isinstance(op, ops.Attention):
            bits = op.keys.width * op.cache_bits[0] + op.values.width * op.cache_bits[1]
            pages[kind_of(op)] += PAGE * bits // 8
    state = sum(4 * op.state_size for op in own if isinstance(op, ops.Stateful))
    return Part(role, own, Footprint(sum(matrix.nbytes for matrix in matrices), pages, state, 0))


def tensor_parallel_shares(costs: Sequence[int], rooms: Sequence[int]) -> tuple[Table, bool]:
    """Every part divided among all devices, in proportion to their rooms."""
    sizes = np.array(rooms) if any(rooms) else np.ones(len(rooms))
    steps = np.rint(sizes / sizes.max() * _STEPS)
    shares = steps / steps.sum()
    return np.tile(shares, (len(costs), 1)), bool((shares * sum(costs) <= rooms).all())


def layer_split_shares(costs: Sequence[int], rooms: Sequence[int]) -> tuple[Table, bool]:
    """Whole parts, filling one device after the other. The last takes what is left."""
    table, device, used = np.zeros((len(costs), len(rooms))), 0, 0
    for index, cost in enumerate(costs):
        while used + cost > rooms[device] and device + 1 < len(rooms):
            device, used = device + 1, 0
        table[index, device], used = 1, used + cost
    return table, used <= rooms[device]


def offloaded_shares(
    fill: Fill, parts: Sequence[Part], costs: Sequence[int], rooms: Sequence[int]
) -> Table:
    """Shares with one more device, the CPU, which takes parts until the rest fits.

    Of each kind of part, the last layers go first.
    """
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


def place_divided(model: Model, devices: Sequence[Device], sizing: Sizing) -> DeviceMap:
    """The first layout that fits without offloading, or else the last that was tried."""
    planner = _Planner(model, devices, sizing.options)
    *roomy, least = _ever_smaller(sizing)
    for device_map in map(planner.settled, filter(planner.may_fit, roomy)):
        if device_map.fits and all(share.device in planner.gpus for share in device_map.shares):
            return device_map
    return planner.settled(least)


def _ever_smaller(sizing: Sizing) -> Iterator[Sizing]:
    """Sizings to try. What was not asked for shrinks: the KV cache, and then the chunk size."""
    options = sizing.options
    if not (options.cache_size or options.length):
        sizing = replace(sizing, tokens=sizing.length)
        while sizing.tokens > _LEAST_TOKENS:
            yield sizing
            sizing = replace(sizing, tokens=max(_LEAST_TOKENS, sizing.tokens // 4))
    least_rows = max(_LEAST_ROWS, sizing.span)
    while not options.chunk_size and sizing.rows > least_rows:
        yield sizing
        sizing = replace(sizing, rows=max(least_rows, sizing.rows // 2))
    yield sizing


class _Planner:
    """Places parts by their estimated sizes, since a rank's true size takes making its graph."""

    def __init__(self, model: Model, devices: Sequence[Device], options: LoadOptions) -> None:
        self._graph, self._parts = model.logits, Parts(model)
        self._devices, self._options = devices, options
        self.gpus = devices[:-1] if options.offload else devices  # or processes in their place
        self._free_bytes = sum(gpu.free_bytes for gpu in self.gpus)

    def may_fit(self, sizing: Sizing) -> bool:
        return sum(self._costs(sizing)) < self._free_bytes

    def settled(self, sizing: Sizing) -> DeviceMap:
        """The layout for a sizing. A device that turns out too full gets less the next time."""
        costs, options = self._costs(sizing), self._options
        buffers = Share.of(self.gpus[0], self._graph, sizing).footprint._replace(weights=0)
        rooms = [max(0, gpu.free_bytes - fixed_bytes(buffers)) for gpu in self.gpus]
        for _ in range(_ATTEMPTS):
            table = self._table(costs, rooms)
            shares, loads = self._shares(table, sizing), costs @ table
            full = [n for n, share in shares.items() if share.excess > 0 and n < len(rooms)]
            if not full or self._is_hopeless(shares, full):
                break
            # Under tensor parallelism, only the rooms' proportions count, so all are corrected.
            for n in shares if options.tensor_parallel and not options.offload else full:
                rooms[n] = max(0, int(loads[n]) - shares[n].excess)
        return DeviceMap([*shares.values()], sizing, self._parts.all, table[:, [*shares]].tolist())

    def _is_hopeless(self, shares: dict[int, Share], full: list[int]) -> bool:
        if self._options.offload:
            return False
        if not self._options.tensor_parallel:
            return len(self.gpus) - 1 in full  # it has what the others could not take
        return sum(share.needed_bytes for share in shares.values()) > self._free_bytes

    def _costs(self, sizing: Sizing) -> list[int]:
        return [p.estimate.weights + sizing.cache_bytes(p.estimate) for p in self._parts.all]

    def _table(self, costs: Sequence[int], rooms: Sequence[int]) -> Table:
        fill = tensor_parallel_shares if self._options.tensor_parallel else layer_split_shares
        if self._options.offload:
            return offloaded_shares(fill, self._parts.all, costs, rooms)
        return fill(costs, rooms)[0]

    def _shares(self, table: Table, sizing: Sizing) -> dict[int, Share]:
        """Each device's share, by its number. An idle one has no rank, except under torchrun."""
        used = np.flatnonzero(table.any(0) | torchrun.is_in_use(self._options)).tolist()
        if len(used) == 1:
            return {used[0]: Share.of(self._devices[used[0]], self._graph, sizing)}
        gpus = [self._devices[n].backend.is_gpu for n in used]
        sharding = self._parts.sharding(table[:, used].tolist(), gpus)
        graphs = {n: sharding.graph(rank) for rank, n in enumerate(used)}
        return {n: Share.of(self._devices[n], graph, sizing) for n, graph in graphs.items()}
