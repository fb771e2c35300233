"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import machine
from treadle.backends.drawing import Draw, draw_token
from treadle.graph.ops import Op

PAGE = 64  # tokens in a page of the cache


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Segment(NamedTuple):
    """One sequence's share of a step: a chunk of its prompt, or the token that it last drew."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[int]  # of the whole sequence, through the last token
    outputs: int  # how many of the last tokens want logits


class Rows(NamedTuple):
    """A batch laid flat, as kernels want it."""

    tokens: list[int]
    positions: list[int]
    row_pages: list[int]  # the page that each row's key and value go to
    output_rows: list[int]
    page_tables: list[int]
    # For each segment, where its rows and its page table start.
    first_rows: list[int]
    first_pages: list[int]

    @classmethod
    def of(cls, batch: Sequence[Segment]) -> "Rows":
        rows = cls([], [], [], [], [], [], [])
        for tokens, start, pages, outputs in batch:
            positions = range(start, start + len(tokens))
            rows.first_rows.append(len(rows.tokens))
            rows.first_pages.append(len(rows.page_tables))
            rows.tokens.extend(tokens)
            rows.positions.extend(positions)
            rows.row_pages.extend(pages[position // PAGE] for position in positions)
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
    # For debugging a GPU.
    graphs: bool = True
    flash: bool = True


class Footprint(NamedTuple):
    """Bytes of memory."""

    weights: int
    page: int
    working: int


class Backend(ABC):
    # Names the way that a page stores keys and values. Change it when that changes.
    page_format: ClassVar[str]
    default_rows: ClassVar[int] = 512
    cache: NDArray[Any]  # one row a page, if it is in the host's memory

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

    def close(self) -> None:  # noqa: B027
        """Stop any threads. Memory goes with the last reference to the back end."""
