"""All-gathers through a file that the ranks of one machine all map."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.communicator import Communicator
from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import LINE
from treadle.backends.cpu.thread_pool import Argument, single_call, yielder
from treadle.graph.ops import AllGather

ALL_GATHER = Spec("all_gather.all_gather")
_LEAST_SLOT_WORDS = 1 << 19  # containers have little memory to share


class SharedMemoryCommunicator(Communicator):
    """A communicator for CPU ranks, whose all-gathers are steps of the table like any other."""

    def __init__(self, path: Path, ranks: int, widest: int) -> None:
        """Map the file. No rank may all-gather until all have come this far."""
        counter_bytes, self.round_words = 8 * LINE * (ranks + 1), max(widest, _LEAST_SLOT_WORDS)
        path.touch()
        with path.open("r+b") as file:
            # Written out, so that a full disk is an error now and no crash later.
            size = file.write(bytes(counter_bytes + 8 * self.round_words))
            file.flush()
            memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        self._counters = memory[:counter_bytes].view(np.int64)
        self._buffers = memory[counter_bytes:]
        self._call, self._ranks = single_call(ALL_GATHER, chosen_isa()), ranks

    def arguments(
        self,
        op: AllGather,
        rows: NDArray[np.int64],
        piece: NDArray[Any] | None,
        result: NDArray[Any],
        places: NDArray[np.int64] | None = None,
    ) -> dict[str, Argument]:
        """The arguments of the kernel. `places` has the row of each token's each expert, if any."""
        return {
            "rows": rows,
            "places": places,
            "piece": piece,
            "out": result if op.receives else None,
            "start": op.edges[op.rank],
            "stop": op.edges[op.rank + 1],
            "width": op.edges[-1],
            "counters": self._counters,
            "rank": op.rank,
            "ranks": self._ranks,
            "buffers": self._buffers,
            "buffer_words": self.round_words,
            "yielder": yielder(),
        }

    def all_gather(self, op: AllGather, piece: NDArray[Any], result: NDArray[Any]) -> None:
        self._call(self._buffers, **self.arguments(op, np.array([len(piece)]), piece, result))

    def abort(self) -> None:
        self._counters[self._ranks * LINE] = 1
