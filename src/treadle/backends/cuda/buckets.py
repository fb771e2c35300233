"""The few shapes that steps are padded to, so that each can be compiled and captured beforehand."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from treadle.backends.base import Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.packing import round_up

_FEWEST_OUTPUTS = 16  # in a step with prompts; fewer would read the head's weights no faster


class StepShape(NamedTuple):
    """All that a step's launches depend on. Its numbers are upper bounds, padding included."""

    rows: int
    outputs: int
    is_decode: bool  # each chunk has one token, and wants its logits

    @property
    def chunks(self) -> int:
        return self.outputs

    @property
    def longest(self) -> int:
        """The most tokens in a chunk."""
        return 1 if self.is_decode else self.rows


def shape_of(batch: Sequence[ScheduledChunk], resources: Resources) -> StepShape:
    """The smallest shape that holds a batch."""
    if all(len(chunk.tokens) == chunk.outputs == 1 for chunk in batch):
        return _decode_shape(len(batch), resources)
    outputs = max(len(batch), sum(chunk.outputs for chunk in batch))
    return _mixed_shape(sum(len(chunk.tokens) for chunk in batch), outputs, resources)


def all_shapes(resources: Resources) -> list[StepShape]:
    """Every shape that a step may have, the largest first."""
    rows = {_padded_rows(count) for count in range(1, resources.rows + 1)}
    outputs = {_padded_rows(count) for count in range(1, resources.outputs + 1)}
    shapes = {_mixed_shape(*counts, resources) for counts in product(rows, outputs)}
    return sorted(shapes | {_decode_shape(count, resources) for count in outputs}, reverse=True)


def _decode_shape(sequences: int, resources: Resources) -> StepShape:
    rows = min(_padded_rows(sequences), resources.outputs, resources.rows)
    return StepShape(rows, rows, is_decode=True)


def _mixed_shape(rows: int, outputs: int, resources: Resources) -> StepShape:
    rows, padded = min(_padded_rows(max(2, rows)), resources.rows), _FEWEST_OUTPUTS
    while padded < outputs:
        padded *= 4
    return StepShape(rows, min(padded, rows, resources.outputs), is_decode=False)


def _padded_rows(rows: int) -> int:
    """Whole tiles of a matmul, whose padding would be multiplied in any case."""
    if rows <= 64:
        return 1 << (rows - 1).bit_length()
    return round_up(rows, 64 if rows < 256 else 128)
