"""Scheduling for encoders, whose tokens see a whole text, and so all run in one step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.backends.batch import ScheduledChunk
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence


@dataclass(eq=False)
class EncoderSequence(TokenSequence):
    """An encoder's text, or pair of texts.

    Only positions tell an encoder the order of its tokens. If the first token's row is all that is
    wanted, they are run last to first, so that most of the last layer runs for that one alone.
    """

    is_reversed: bool = False
    second_start: int | None = None  # the position from which tokens are of type 1

    def chunk(self, *arguments: Any) -> ScheduledChunk:
        chunk = super().chunk(*arguments)
        order = -1 if self.is_reversed else 1
        positions, types = range(len(self.tokens))[::order], None
        if self.second_start is not None:
            types = (np.array(positions)[:, None] >= self.second_start).astype(np.float32)
        tokens = chunk.tokens[::order]
        return chunk._replace(tokens=tokens, rope_positions=positions, input_rows=types)


class EncoderScheduler(Scheduler):
    """Packs whole sequences into steps, oldest first. They need no memory between steps."""

    def schedule(self) -> dict[TokenSequence, int]:
        scheduled: dict[TokenSequence, int] = {}
        room = self._token_budget
        for sequence in self.active:
            if scheduled and sequence.uncached > room:  # a long one has a step to itself
                break
            scheduled[sequence], sequence.seeks_prefix = sequence.uncached, False
            room -= sequence.uncached
        return scheduled

    def finish(self, sequence: TokenSequence) -> None:
        self.forget(sequence)
