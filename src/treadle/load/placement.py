"""How much memory a device needs, and how many pages and states the rest of it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.base import Footprint
from treadle.backends.kv_cache import pages_for
from treadle.options import LEAST_STATES, LoadOptions

_RESERVE = 100_000_000  # bytes for the tokenizer, the kernels and reading
_CACHE_SHARE = 0.8  # of the memory left, for a cache whose size was not given


class _Demand(NamedTuple):
    size: int  # in bytes; 0 if the model has no use for it
    least: int
    useful: int


def fixed_bytes(footprint: Footprint) -> int:
    return footprint.weights + footprint.working + _RESERVE


@dataclass(frozen=True)
class Sizing:
    options: LoadOptions
    length: int  # the model's
    window: int
    rows: int
    tokens: int  # that the cache must hold

    @property
    def outputs(self) -> int:
        return min(self.options.max_batch, self.rows)

    def cache_bytes(self, footprint: Footprint) -> int:
        """At the least."""
        return sum(demand.least * demand.size for demand in self._demands(footprint))

    def needed_bytes(self, footprint: Footprint) -> int:
        return fixed_bytes(footprint) + self.cache_bytes(footprint)

    def counts(self, devices: Sequence[tuple[Footprint, int]]) -> list[int]:
        """States, pages of a window and full pages, given each device's free bytes."""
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
        states = options.states or LEAST_STATES, options.states or 4 * options.max_batch
        return [
            _Demand(footprint.state, *states),
            _Demand(windowed, window, min(useful, options.max_batch * window)),
            _Demand(full, asked, useful),
        ]


def _shared_out(spare: int, demands: Sequence[_Demand]) -> list[int]:
    """How many of each. One after the other, they may take an equal share of what is left."""
    counts = []
    for index, (size, least, useful) in enumerate(demands):
        takers = sum(demand.size > 0 for demand in demands[index:])
        counts.append(max(least, min(spare // takers // size, useful)) if size else 0)
        spare -= counts[-1] * size
    return counts
