"""What the lowerings of ops share."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from treadle.backends.cpu.batch import RowCounts
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import Argument, Step


def strided(**arrays: NDArray[Any] | None) -> dict[str, Argument]:
    """Each array as two arguments: where it starts, and how many words apart its rows are."""
    strides = {f"{n}_stride": 0 if a is None else a.strides[0] // 4 for n, a in arrays.items()}
    return {**arrays, **strides}


def each_row(counts: RowCounts, spec: Spec, arguments: Mapping[str, Argument]) -> Step:
    """The step of a kernel that works row by row."""
    return Step(spec, counts.row_items, 1, {"rows": counts.rows, **arguments})
