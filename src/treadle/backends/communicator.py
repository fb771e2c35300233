"""The interface through which one rank's back end all-gathers with those of the others.

Only a `TorchCommunicator` has an all-reduce of its own. With another, ranks gather and then add.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from treadle.graph.ops import AllGather


class Communicator(ABC):
    """One rank's end of the all-gathers."""

    round_words: int  # the most floats in one call of `all_gather`

    def rounds(self, op: AllGather, rows: int) -> Iterator[slice]:
        """Ranges of rows, each small enough for one call of `all_gather`."""
        at_once = self.round_words // op.edges[-1]
        return (slice(first, min(first + at_once, rows)) for first in range(0, rows, at_once))

    @abstractmethod
    def all_gather(self, op: AllGather, piece: NDArray[Any], result: NDArray[Any]) -> None:
        """Send this rank's piece, and receive all pieces side by side.

        Both are float32 rows in the order of the tokens, with no columns if they are unused.
        """

    @abstractmethod
    def abort(self) -> None:
        """Stop waiting for the others, for good. Any thread may call this."""

    def close(self) -> None:  # noqa: B027
        """Release its resources, after the back end that used it has closed."""
