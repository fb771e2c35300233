"""Fitting a file's groups of inputs, which may have any lengths, to the sizes that kernels take."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.formats.quant.bit_streams import fields
from treadle.formats.quant.stream_blocks import joined
from treadle.weights import GroupCoding, Grouped, Matrix

Indices = NDArray[np.intp]
NO_INPUT = 2**31 - 1


@dataclass(frozen=True)
class EvenGroups:
    size: int
    owners: Indices  # for each even group, the file's group that it is a part of
    sources: Indices  # for each place in them, its input, or NO_INPUT where a group is filled up

    @classmethod
    def of(cls, lengths: Indices, inputs: Indices) -> "EvenGroups":
        """`inputs` are those of the first group, then those of the second, and so on."""
        # A place costs about 4 bits, and a group about 24.
        size = min((128, 64, 32), key=lambda n: int((-(-lengths // n)).sum()) * (4 * n + 24))
        counts = -(-lengths // size)
        filling = counts * size - lengths
        sources = np.full(counts.sum() * size, NO_INPUT)
        sources[np.arange(len(inputs)) + (filling.cumsum() - filling).repeat(lengths)] = inputs
        return cls(size, np.arange(len(lengths)).repeat(counts), sources)

    @cached_property
    def is_in_order(self) -> bool:
        return bool((self.sources == np.arange(len(self.sources))).all())

    def matrix(
        self,
        coding: GroupCoding,
        streams: NDArray[Any],
        halves: NDArray[Any] | None,
        numbers: NDArray[Any] | None,
    ) -> Matrix:
        """From each row's stream of codes, and any scales and bytes for the file's groups."""
        halves, numbers = (x if x is None else x[:, self.owners] for x in (halves, numbers))
        if self.is_in_order:
            return joined(coding, streams, halves, numbers)
        # Filling meets only zeros, so it may be any code.
        codes = fields(streams, coding.bits).take(self.sources, 1, mode="clip")
        return Grouped(
            coding,
            codes,
            None if halves is None else halves[..., None],
            None if numbers is None else numbers[..., None, None],
        )
