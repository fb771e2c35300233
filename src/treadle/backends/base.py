"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import machine
from treadle.backends.drawing import Draw, draw_token
from treadle.backends.packing import round_up
from treadle.graph.ops import Op, stateful_layers

PAGE = 64  # tokens in a page of the cache
BLANK = 0  # the slot of the recurrent state that every sequence starts from


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def state_layout(graph: Op) -> tuple[dict[Op, int], int]:
    """Where each op's floats start in a recurrent state, on a cache line, and the size of all."""
    layers = stateful_layers(graph)
    *starts, size = accumulate((round_up(op.state_size, 16) for op in layers), initial=0)
    return dict(zip(layers, starts, strict=True)), size


class Segment(NamedTuple):
    """One sequence's share of a step: a chunk of its prompt, or the token that it last drew."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[int]  # of the whole sequence, through the last token
    outputs: int  # how many of the last tokens want logits
    # The slots of its recurrent state. A step only reads the one, so it can be repeated or dropped.
    state: int = BLANK
    next_state: int = BLANK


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
    row_pages: list[int]  # the page that each row's key and value go to
    output_rows: list[int]
    page_tables: list[int]
    row_runs: list[int]  # each row's index in `runs`
    runs: list[Run]
    first_pages: list[int]  # where each segment's page table starts

    @classmethod
    def of(cls, batch: Sequence[Segment]) -> "Rows":
        rows = cls([], [], [], [], [], [], [], [])
        for tokens, start, pages, outputs, *states in batch:
            positions, first = range(start, start + len(tokens)), len(rows.tokens)
            rows.row_runs.extend([len(rows.runs)] * len(tokens))
            rows.runs.append(Run(first, first + len(tokens), *states))
            rows.first_pages.append(len(rows.page_tables))
            rows.tokens.extend(tokens)
            rows.positions.extend(positions)
            rows.row_pages.extend(pages[position // PAGE] for position in positions if pages)
            rows.output_rows.extend(range(len(rows.tokens) - outputs, len(rows.tokens)))
            rows.page_tables.extend(pages)
        return rows


@dataclass(frozen=True)
class Resources:
    pages: int
    length: int  # the most tokens in a sequence
    rows: int  # the most tokens in a step
    outputs: int  # the most sequences in a step, and rows of logits from it
    threads: int
    states: int = 1  # slots, the blank one included
    # For debugging a GPU.
    graphs: bool = True
    flash: bool = True


class Footprint(NamedTuple):
    """Bytes of memory."""

    weights: int
    page: int
    state: int
    working: int


class Backend(ABC):
    # Names the way that a page stores keys and values. Change it when that changes.
    page_format: ClassVar[str]
    default_rows: ClassVar[int] = 512
    # One row for each page and for each state, if they are in the host's memory.
    cache: NDArray[Any]
    states: NDArray[np.float32]

    def __init__(self, logits: Op, resources: Resources) -> None:
        """Load the graph's weights."""
        self.resources = resources
        self.vocabulary = logits.width

    @staticmethod
    @abstractmethod
    def footprint(logits: Op, rows: int, outputs: int) -> Footprint:
        """What the graph would take, worked out without loading it."""

    @staticmethod
    def free_memory() -> int:
        return machine.free_memory()

    @staticmethod
    @abstractmethod
    def facts() -> dict[str, Any]:
        """The processor, and the kernels chosen for it."""

    @classmethod
    def read_bandwidth(cls, threads: int) -> float:
        """Measure how many bytes a second the device's memory delivers."""
        from treadle.backends.cpu.bandwidth import read_bandwidth

        return read_bandwidth(threads, min(1 << 30, machine.free_memory() // 2))

    @abstractmethod
    def step(self, batch: Sequence[Segment]) -> NDArray[np.float32]:
        """Add the tokens to the cache. The logits, a row an output, last until the next step."""

    def draw(self, batch: Sequence[Segment], draws: Sequence[Draw]) -> list[int]:
        """A step that gives a token for each output."""
        return list(map(draw_token, self.step(batch), draws))

    @abstractmethod
    def random_page(self, rng: np.random.Generator) -> NDArray[Any]:
        """Plausible keys and values, to time long contexts without computing them."""

    def read_pages(self, pages: Sequence[int]) -> NDArray[Any]:
        return self.cache[list(pages)]

    def write_pages(self, pages: Sequence[int], content: NDArray[Any]) -> None:
        self.cache[list(pages)] = content

    def copy_page(self, source: int, target: int) -> None:
        self.cache[target] = self.cache[source]

    def read_state(self, slot: int) -> NDArray[np.float32]:
        return np.array(self.states[slot])

    def write_state(self, slot: int, content: NDArray[np.float32]) -> None:
        self.states[slot] = content

    def close(self) -> None:  # noqa: B027
        """Stop any threads. Memory goes with the last reference to the back end."""
