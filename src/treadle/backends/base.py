"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Resources:
    pages: int
    length: int  # the most tokens in a sequence
    rows: int  # the most tokens in a step
    threads: int


class Footprint(NamedTuple):
    """Bytes of memory."""

    weights: int
    page: int
    row: int  # for each token of a step


class Backend(ABC):
    # Names the way that a page stores keys and values. Change it when that changes.
    page_format: ClassVar[str]
    cache: NDArray[Any]  # one row a page

    def __init__(self, logits: Op, resources: Resources) -> None:
        """Load the graph's weights."""
        self.resources = resources
        self.vocabulary = logits.width

    @staticmethod
    @abstractmethod
    def footprint(logits: Op) -> Footprint:
        """What the graph would take, worked out without loading it."""

    @abstractmethod
    def step(self, batch: Sequence[Segment]) -> NDArray[np.float32]:
        """Add the tokens to the cache. The logits, a row an output, last until the next step."""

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
