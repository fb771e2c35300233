"""The interface between the engine and a back end. It knows no back end."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.batch import ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.backends.edits import Edit
from treadle.backends.kv_cache import window_of
from treadle.graph.ops import Op
from treadle.util import machine

# The most sequences that generate in a step. Only an encoder's step has more outputs.
MAX_BATCH = 1024


@dataclass(frozen=True)
class Resources:
    """The sizes that a back end allocates for, and the hardware that it may use."""

    pages: Sequence[int]  # of each kind
    length: int  # the most tokens in a sequence
    rows: int  # the most tokens in a step
    outputs: int  # the most sequences in a step, and rows of logits from it
    threads: int
    states: int = 1  # recurrent states, the blank one included
    gpu: int | None = None  # its index, unless it is the current one
    # For debugging a GPU.
    graphs: bool = True
    flash: bool = True


class Footprint(NamedTuple):
    """The bytes of memory that a model takes on one device."""

    weights: int
    pages: Sequence[int]  # one of each kind
    state: int
    working: int


class SampleSpec(NamedTuple):
    """How to sample one token. After the edits, the filters run in the order of the fields."""

    vocabulary: int  # logits past this are padding
    inverse_temperature: float = 0  # 1 / temperature; 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    late_inverse_temperature: float = 1  # for the tokens that are left
    uniform: float = 0  # the random number, below 1
    edits: Sequence[Edit] = ()
    alternatives: int | None = None  # how many, if log-probabilities are wanted

    @property
    def key(self) -> int:
        """The uniform as 32 bits, which are hashed with each token's id."""
        return int(self.uniform * 2**32)


UNUSED_SPEC = SampleSpec(vocabulary=1)  # for an output whose token nobody reads
MAX_ALTERNATIVES = 100


class ScoredToken(NamedTuple):
    """A sampled token with log-probabilities, which are those of the logits before any edit."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]  # the likeliest tokens first


# What a step gives for one output: its token, or its logits if the host is to sample.
Outcome = int | ScoredToken | NDArray[np.float32]
Outcomes = Sequence[Outcome] | NDArray[np.float32]


class Backend(ABC):
    """A model runner, on one device or several. It holds the weights and the KV cache."""

    # One row for each page of each kind and for each state, if they are in the host's memory.
    caches: list[NDArray[Any]]
    states: NDArray[np.float32]
    runs_ahead = False  # whether it makes use of `following`
    has_sampler = False  # on its device, so that logits need not come to the host

    def __init__(self, logits: Op, resources: Resources) -> None:
        self.resources = resources
        self.check_in: Callable[[], None] = lambda: None  # called in a long step; may raise
        # The step that is likely to follow the next `sample`, which may then launch it early.
        self.following: Sequence[ScheduledChunk] = ()
        self.window = window_of(logits)

    @abstractmethod
    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        """One forward pass, which adds the batch's tokens to the KV cache.

        The logits, a row for each output, last until the next step.
        """

    def sample(
        self, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec | None]
    ) -> Outcomes:
        """A step that samples each output by its spec, if the back end `has_sampler`.

        Any other output gives its logits.
        """
        return self.step(batch)

    @property
    def is_ahead(self) -> bool:
        """Whether it has launched the step that was last said to be `following`."""
        return False

    def warmup(self) -> None:  # noqa: B027
        """Do now whatever the first step of any size would. It changes no page and no state."""

    @abstractmethod
    def random_page(self, kind: int, rng: "np.random.Generator") -> NDArray[Any]:
        """Plausible keys and values, to time long sequences without computing them."""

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
        """Whether it can still run steps. Any thread may ask."""
        return True

    def close(self) -> None:  # noqa: B027
        """Stop any threads. Memory goes with the last reference to the back end."""


class DeviceBackend(Backend):
    """A back end on one device, which `backend_for` finds by the name of the device."""

    # Names the way that a page stores keys and values. Change it when that changes.
    page_format: ClassVar[str]
    default_rows: ClassVar[int] = 512
    is_gpu: ClassVar[bool] = False

    def __init__(
        self,
        logits: Op,
        resources: Resources,
        communicator: Communicator | None = None,
        heads: Sequence[Op] = (),
    ) -> None:
        """Load the graph's weights. A graph with all-gathers needs a communicator.

        `heads` are a draft head's graphs, which share the model's matrices and pages.
        """
        super().__init__(logits, resources)

    def step_in_pieces(
        self, batch: Sequence[ScheduledChunk]
    ) -> Generator[None, None, NDArray[np.float32]]:
        """A step that yields before each small piece of its work, and returns the logits."""
        yield
        return self.step(batch)

    @abstractmethod
    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        """A step of the one of `heads` that has this index, with one token in each chunk."""

    @abstractmethod
    def last_columns(self, outputs: int, count: int) -> NDArray[np.float32]:
        """The last columns of the last step's result, even if that step gave only tokens."""

    @staticmethod
    @abstractmethod
    def footprint(
        logits: Op, rows: int, outputs: int, length: int, heads: Sequence[Op] = ()
    ) -> Footprint:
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
        """Measure how many bytes a second the device's memory delivers; by default, to NumPy."""
        data = np.ones(min(1 << 28, machine.free_memory() // 2), np.uint8)
        return data.nbytes / min(timeit.repeat(data.max, number=1, repeat=3))
