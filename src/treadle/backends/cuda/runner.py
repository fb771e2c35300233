"""Running a graph's launches: directly for prompts, and as replayed CUDA graphs otherwise."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import packing
from treadle.backends.cuda.attention import layer_halves
from treadle.backends.cuda.batch import LAST_DRAWN, Mailbox, Shape
from treadle.backends.cuda.device import ChunkRows, Device
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.cuda.program import Program
from treadle.backends.kv_cache import BLANK_STATE, PAGE, page_layout, state_layout
from treadle.backends.sampler import SampleSpec
from treadle.graph import ops
from treadle.graph.ops import Op

_UNUSED_DRAW = SampleSpec(vocabulary=1)
_MOST_DRAFT_ROWS, _MOST_GRAPHS = 16, 64
_LONG_STEP = 512  # rows of prompts


class _Ahead(NamedTuple):
    """A step that was launched before anyone asked for it."""

    request: list[Any]
    mailbox: Mailbox


def packed_matrices(graph: Op) -> list[packing.PackedMatrix]:
    return list(dict.fromkeys(map(packing.PackedMatrix.of, ops.matrix_users(graph))))


class Runner:
    def __init__(
        self,
        graph: Op,
        device: Device,
        resources: Resources,
        communicator: Communicator | None = None,
    ) -> None:
        """`graph` has been through the passes."""
        weights = {matrix: matrix.allocate(device) for matrix in packed_matrices(graph)}
        packing.load(list(weights.items()), device, resources.threads)
        # A spare page and a spare state take the writes of the rows that fill up a bucket.
        shapes = zip(resources.pages, page_layout(graph, layer_halves)[1], strict=True)
        self._caches = [
            torch.empty(pages + 1, halves, dtype=torch.half, device=device.place)
            for pages, halves in shapes
        ]
        self.states = device.zeros(resources.states + 1, state_layout(graph)[1])
        self._filler = ScheduledChunk(
            [0], 0, [[pages] for pages in resources.pages], 1, BLANK_STATE, resources.states
        )
        self._program = Program(
            graph, device, resources, weights, self._caches, self.states, communicator
        )
        self._captures = resources.graphs and resources.flash and device.is_gpu
        self._graphs: dict[tuple[Shape, tuple[int, ...]], list[ChunkRows]] = {}
        self._pool = device.graph_pool()  # exchanges take memory, and graphs run one at a time
        self._device, self._is_linked = device, bool(communicator)
        # A step ahead would have no slot to write a recurrent state to, and other ranks no tokens.
        self._runs_ahead = resources.graphs and not self.states.numel() and not communicator
        self._ahead: _Ahead | None = None

    @property
    def caches(self) -> list[torch.Tensor]:
        """Whoever takes this may change what a step launched ahead has read."""
        self._ahead = None
        return self._caches

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        outputs = sum(segment.outputs for segment in batch)
        self._launch(batch, [_UNUSED_DRAW] * outputs).collect(0)
        result: NDArray[Any] = self._program.result[:outputs].cpu().numpy()
        return result.astype("f4") * HALF_UNIT.value if result.dtype == np.float16 else result

    def sample(self, batch: Sequence[ScheduledChunk], samples: Sequence[SampleSpec]) -> list[int]:
        """If decode may go on, its next step is launched before this one's tokens are read.

        When the guess is wrong, that step has only written past the end of its sequences.
        """
        ahead = self._ahead
        is_launched = ahead and ahead.request == _request(batch, samples)
        mailbox = ahead.mailbox if ahead and is_launched else self._launch(batch, samples)
        self._ahead = None
        goes_on = all(sample.next_uniform is not None for sample in samples)
        has_room = all((segment.start + 1) % PAGE for segment in batch)
        if not (self._runs_ahead and _is_decode(batch) and goes_on and has_room):
            return mailbox.collect(len(samples))

        next_draws = [sample._replace(uniform=sample.next_uniform or 0.0) for sample in samples]
        next_mailbox = self._launch(_advanced(batch, [LAST_DRAWN] * len(batch)), next_draws)
        tokens = mailbox.collect(len(samples))
        self._ahead = _Ahead(_request(_advanced(batch, tokens), next_draws), next_mailbox)
        return tokens

    def _launch(self, batch: Sequence[ScheduledChunk], samples: Sequence[SampleSpec]) -> Mailbox:
        self._ahead, program, is_decode = None, self._program, _is_decode(batch)
        bucket = min(next_power_of_2(len(batch)), program.batch.max_outputs)
        program.batch.fillers = fillers = (bucket - len(batch)) * is_decode
        batch, samples = [*batch, *[self._filler] * fillers], [*samples, *[_UNUSED_DRAW] * fillers]
        with self._device.selected():
            shape, mailbox = program.batch.describe(batch, samples)
            # NCCL wants all ranks to capture and replay alike, and their shapes may differ.
            lengths = sorted(len(segment.tokens) for segment in batch) if self._is_linked else ()
            if (key := (shape, tuple(lengths))) in self._graphs:
                for run in self._graphs[key]:
                    run()
            else:
                self._run(program.launches, shape)
                checks_drafts = shape.rows == shape.outputs <= _MOST_DRAFT_ROWS
                recurs = is_decode or (checks_drafts and len(self._graphs) < _MOST_GRAPHS)
                if recurs and self._captures:  # after a run, so that nothing is left to tune
                    self._graphs[key] = self._capture(shape)
            mailbox.send_back(program.batch.drawn)
        return mailbox

    def _capture(self, shape: Shape) -> list[ChunkRows]:
        """A graph for each stretch between exchanges through the host."""
        runs: list[ChunkRows] = []
        program = self._program
        for waits, launches in groupby(program.launches, program.uncapturable.__contains__):
            run = partial(self._run, list(launches), shape)
            runs.append(run if waits else self._device.capture(run, self._pool).replay)
        return runs

    def _run(self, launches: Sequence[Callable[[Shape], None]], shape: Shape) -> None:
        # Among ranks, one wait for a whole long step would look like a hang.
        keeps_pace = self._is_linked and shape.rows - shape.outputs >= _LONG_STEP
        for launch in launches:
            launch(shape)
            if keeps_pace:
                self._device.wait()


def _is_decode(batch: Sequence[ScheduledChunk]) -> bool:
    return all(len(segment.tokens) == segment.outputs == 1 for segment in batch)


def _advanced(batch: Sequence[ScheduledChunk], tokens: Sequence[int]) -> list[ScheduledChunk]:
    pairs = zip(batch, tokens, strict=True)
    return [segment._replace(tokens=[token], start=segment.start + 1) for segment, token in pairs]


def _request(batch: Sequence[ScheduledChunk], samples: Sequence[SampleSpec]) -> list[Any]:
    """A copy of all that decides a step's tokens."""
    # A page that the window has passed changes nothing, but it is rare enough to count as a change.
    segments = [s._replace(tokens=list(s.tokens), pages=list(map(list, s.pages))) for s in batch]
    return [segments, [sample._replace(next_uniform=None) for sample in samples]]
