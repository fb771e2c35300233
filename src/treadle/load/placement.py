"""A model's placement: what each device holds, and how much memory that takes."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from treadle.backends.base import Footprint
from treadle.backends.kv_cache import pages_for
from treadle.graph.ops import Op, attention_layers, stateful_layers
from treadle.load.devices import Device
from treadle.options import LEAST_STATES, LoadOptions

Role = Literal["embedding", "block", "experts", "head"]
Placement = Sequence[Sequence[float]]  # for each part, each rank's share

_RESERVE = 100_000_000  # bytes for the tokenizer, the kernels and reading
_CACHE_SHARE = 0.8  # of the memory left, for a cache whose size was not given


class _Demand(NamedTuple):
    """One kind of cache memory: the size of a page or state, and how many are wanted."""

    size: int  # in bytes; 0 if the model has no use for it
    least: int
    useful: int


def fixed_bytes(footprint: Footprint) -> int:
    """The bytes that a device needs besides its KV cache and its recurrent states."""
    return footprint.weights + footprint.working + _RESERVE


@dataclass(frozen=True)
class Sizing:
    """The sizes that memory is planned for, and the pages and states that follow from them."""

    options: LoadOptions
    length: int  # the model's
    window: int
    rows: int  # the most tokens in a step
    tokens: int  # that the cache must hold
    span: int = 1  # the most tokens that attend to each other, and so must be in one step

    @property
    def outputs(self) -> int:
        return min(self.options.max_batch, self.rows)

    def cache_bytes(self, footprint: Footprint) -> int:
        """The bytes of the smallest KV cache, and the fewest states, that will do."""
        return sum(demand.least * demand.size for demand in self._demands(footprint))

    def counts(self, devices: Sequence[tuple[Footprint, int]]) -> list[int]:
        """How many states, windowed pages and full pages fit, given each device's free bytes."""
        each = [
            _shared_out(int((free - fixed_bytes(own)) * _CACHE_SHARE), self._demands(own))
            for own, free in devices
        ]
        return [min(filter(None, counts), default=0) for counts in zip(*each, strict=True)]

    def _demands(self, footprint: Footprint) -> list[_Demand]:
        options, (full, windowed) = self.options, footprint.pages
        sequence, asked = pages_for(options.cache_size or self.length), pages_for(self.tokens)
        useful = asked if options.cache_size else options.max_batch * sequence
        # A window may start and end in mid-page, and a shared page is copied before it is written.
        window = min(sequence, pages_for(self.window + self.rows) + 2)
        most_states = options.states or 4 * options.max_batch
        return [
            _Demand(footprint.state, options.states or LEAST_STATES, most_states),
            _Demand(windowed, window, min(useful, options.max_batch * window)),
            _Demand(full, asked, useful),
        ]


def _shared_out(spare: int, demands: Sequence[_Demand]) -> list[int]:
    """How many to have of each demand. Each in order may take an equal share of what is left."""
    counts = []
    for index, (size, least, useful) in enumerate(demands):
        takers = len([demand for demand in demands[index:] if demand.size])
        counts.append(max(least, min(spare // takers // size, useful)) if size else 0)
        spare -= counts[-1] * size
    return counts


@dataclass(frozen=True)
class Part:
    """A part of a model that can be placed on its own."""

    role: Role
    ops: list[Op]
    estimate: Footprint  # on any device


class Share(NamedTuple):
    """What one device holds: its graph, and the memory that this needs."""

    device: Device
    graph: Op
    footprint: Footprint
    needed_bytes: int
    heads: Sequence[Op] = ()  # a draft head's graphs

    @classmethod
    def of(cls, device: Device, graph: Op, sizing: Sizing, heads: Sequence[Op] = ()) -> Self:
        length = min(sizing.length, sizing.tokens)
        footprint = device.backend.footprint(graph, sizing.rows, sizing.outputs, length, heads)
        return cls(
            device, graph, footprint, fixed_bytes(footprint) + sizing.cache_bytes(footprint), heads
        )

    @property
    def excess(self) -> int:
        return self.needed_bytes - self.device.free_bytes


@dataclass(frozen=True)
class DeviceMap:
    """Where a model goes: a share for each device, of which there is usually one."""

    shares: list[Share]
    sizing: Sizing
    parts: Sequence[Part] = ()  # if it is divided
    placement: Placement = ()

    @property
    def fits(self) -> bool:
        return all(share.excess <= 0 for share in self.shares)

    @property
    def page_format(self) -> str:
        """The name of the way that pages are stored, which session files record.

        A page of several ranks has their shares one after the other, so it depends on the cuts.
        """
        names = " ".join(share.device.backend.page_format for share in self.shares)
        widths = [
            [op.width for op in (*attention_layers(share.graph), *stateful_layers(share.graph))]
            for share in self.shares
        ]
        cuts = zlib.crc32(json.dumps([self.placement, widths]).encode())
        return f"{names} {cuts}" if self.shares[1:] else names
