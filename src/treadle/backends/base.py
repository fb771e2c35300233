"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.communicator import Link
from treadle.backends.packing import round_up
from treadle.backends.sampler import Draw, draw_token
from treadle.graph.ops import Attention, Op, attention_layers, stateful_layers
from treadle.util import machine

PAGE = 64  # tokens in a page of the cache
# Layers that see a whole sequence and layers that see a window have pages of their own kinds.
KINDS = FULL, WINDOWED = 0, 1
GONE = -1  # in place of a page that the window has passed
BLANK = 0  # the slot of the recurrent state that every sequence starts from

# A quantized cache holds signed codes, and a scale for each token of a head. Its largest feature
# is scaled to 1 - 2 ** (bits - 1), less any of TRIALS multiples of TRIAL_STEP.
TRIALS, TRIAL_STEP = 8, 0.32
# The trial with the least squared error wins. A key's error along the sum of its own queries counts
# this many times more, because the later queries of a head point much the same way.
QUERY_WEIGHT = 32.0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def first_seen(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


def kind_of(layer: Attention) -> int:
    return WINDOWED if layer.window else FULL


def window_of(graph: Op) -> int:
    """All of a model's sliding layers have the same."""
    [window] = {layer.window for layer in attention_layers(graph) if layer.window} or {0}
    return window


def rotation_blocks(layer: Attention) -> tuple[int, int]:
    """How many features of a key, and of a value, a Hadamard matrix mixes before rounding."""
    sizes = zip((layer.head_size, layer.value_size), layer.cache_bits, strict=True)
    keys, values = (size & -size if bits < 16 else 1 for size, bits in sizes)
    return keys, values


def page_layout(
    graph: Op, size_of: Callable[[Attention], int]
) -> tuple[dict[Op, slice], list[int]]:
    """Each attention layer's share of a page of its kind, and the size of each kind."""
    sizes = [0 for _ in KINDS]
    shares: dict[Op, slice] = {}
    known: dict[tuple[Any, ...], slice] = {}
    for layer in attention_layers(graph):
        kind = kind_of(layer)
        if (content := (layer.keys, layer.values, layer.rope, kind)) not in known:
            known[content] = slice(sizes[kind], sizes[kind] + size_of(layer))
            sizes[kind] += size_of(layer)
        shares[layer] = known[content]
    return shares, sizes


def writes_cache(layer: Attention, shares: Mapping[Op, slice]) -> bool:
    """Of the layers with one share, only the first does, as rounding depends on its queries."""
    return layer is next(other for other, share in shares.items() if share is shares[layer])


def state_layout(graph: Op) -> tuple[dict[Op, int], int]:
    """Where each op's floats start in a recurrent state, on a cache line, and the size of all."""
    layers = stateful_layers(graph)
    *starts, size = accumulate((round_up(op.state_size, 16) for op in layers), initial=0)
    return dict(zip(layers, starts, strict=True)), size


class Segment(NamedTuple):
    """One sequence's share of a step: a chunk of its prompt, or the token that it last drew."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[Sequence[int]]  # for each kind, the sequence's through the last token
    outputs: int  # how many of the last tokens want logits
    # The slots of its recurrent state. A step only reads the one, so it can be repeated or dropped.
    state: int = BLANK
    next_state: int = BLANK
    adapter: int = 0  # the number of its LoRA adapter; 0 is none


class Run(NamedTuple):
    """A segment, as the kernels with a state see it."""

    first_row: int
    end_row: int
    state: int
    next_state: int


class Rows(NamedTuple):
    """A batch laid flat, as kernels want it."""

    tokens: list[int]
    positions: list[int]
    adapters: list[int]
    output_rows: list[int]
    row_runs: list[int]  # each row's index in `runs`
    runs: list[Run]

    @classmethod
    def of(cls, batch: Sequence[Segment]) -> "Rows":
        rows = cls([], [], [], [], [], [])
        for tokens, start, _, outputs, *states, adapter in batch:
            first, end = len(rows.tokens), len(rows.tokens) + len(tokens)
            rows.row_runs.extend([len(rows.runs)] * len(tokens))
            rows.runs.append(Run(first, end, *states))
            rows.tokens.extend(tokens)
            rows.positions.extend(range(start, start + len(tokens)))
            rows.adapters.extend([adapter] * len(tokens))
            rows.output_rows.extend(range(end - outputs, end))
        return rows


class PageTables(NamedTuple):
    """A batch's pages of one kind."""

    row_pages: list[int]  # the page that each row's key and value go to
    pages: list[int]
    starts: list[int]  # where each segment's table would start, had the window passed none of it

    @classmethod
    def of(cls, batch: Sequence[Segment], kind: int, window: int) -> "PageTables":
        tables = cls([], [], [])
        for tokens, start, by_kind, *_ in batch:
            pages, passed = by_kind[kind], first_seen(start, window) // PAGE
            tables.row_pages.extend(pages[n // PAGE] for n in range(start, start + len(tokens)))
            tables.starts.append(len(tables.pages) - passed)
            tables.pages.extend(pages[passed : pages_for(start + len(tokens))])
        return tables


@dataclass(frozen=True)
class Resources:
    pages: Sequence[int]  # of each kind
    length: int  # the most tokens in a sequence
    rows: int  # the most tokens in a step
    outputs: int  # the most sequences in a step, and rows of logits from it
    threads: int
    states: int = 1  # slots, the blank one included
    gpu: int | None = None  # its index, unless it is the current one
    # For debugging a GPU.
    graphs: bool = True
    flash: bool = True


class Footprint(NamedTuple):
    """Bytes of memory."""

    weights: int
    pages: Sequence[int]  # one of each kind
    state: int
    working: int


class Backend(ABC):
    """Runs a model, on one device or several."""

    # One row for each page of each kind and for each state, if they are in the host's memory.
    caches: list[NDArray[Any]]
    states: NDArray[np.float32]

    def __init__(self, logits: Op, resources: Resources) -> None:
        self.resources = resources
        self.check_in: Callable[[], None] = lambda: None  # in a long step, which it may cut short
        self.vocabulary, self.window = logits.width, window_of(logits)

    @abstractmethod
    def step(self, batch: Sequence[Segment]) -> NDArray[np.float32]:
        """Add the tokens to the cache. The logits, a row an output, last until the next step."""

    def draw(self, batch: Sequence[Segment], draws: Sequence[Draw]) -> list[int]:
        """A step that gives a token for each output."""
        return list(map(draw_token, self.step(batch), draws))

    @abstractmethod
    def random_page(self, kind: int, rng: "np.random.Generator") -> NDArray[Any]:
        """Plausible keys and values, to time long contexts without computing them."""

    @abstractmethod
    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        """Zero all but the first tokens in a page's content. The rest is other sequences' keys."""

    def read_pages(self, kind: int, pages: Sequence[int]) -> NDArray[Any]:
        return self.caches[kind][list(pages)]

    def write_pages(self, kind: int, pages: Sequence[int], content: NDArray[Any]) -> None:
        self.caches[kind][list(pages)] = content

    def copy_page(self, kind: int, source: int, target: int) -> None:
        self.caches[kind][target] = self.caches[kind][source]

    def read_state(self, slot: int) -> NDArray[np.float32]:
        return np.array(self.states[slot])

    def write_state(self, slot: int, content: NDArray[np.float32]) -> None:
        self.states[slot] = content

    @property
    def is_intact(self) -> bool:
        """Any thread may ask."""
        return True

    def close(self) -> None:  # noqa: B027
        """Stop any threads. Memory goes with the last reference to the back end."""


class DeviceBackend(Backend):
    # Names the way that a page stores keys and values. Change it when that changes.
    page_format: ClassVar[str]
    default_rows: ClassVar[int] = 512
    is_gpu: ClassVar[bool] = False

    def __init__(self, logits: Op, resources: Resources, link: Link | None = None) -> None:
        """Load the graph's weights. A graph with exchanges needs a link."""
        super().__init__(logits, resources)

    @staticmethod
    @abstractmethod
    def footprint(logits: Op, rows: int, outputs: int, length: int) -> Footprint:
        """What the graph would take, worked out without loading it."""

    @staticmethod
    def free_memory(gpu: int | None = None) -> int:
        return machine.free_memory()

    @staticmethod
    def gpu_count() -> int:
        return 0

    @staticmethod
    @abstractmethod
    def facts() -> dict[str, Any]:
        """The processor, and the kernels chosen for it."""

    @classmethod
    def read_bandwidth(cls, threads: int) -> float:
        """Measure how many bytes a second the device's memory delivers."""
        from treadle.backends.cpu.bandwidth import read_bandwidth

        return read_bandwidth(threads, min(1 << 30, machine.free_memory() // 2))
