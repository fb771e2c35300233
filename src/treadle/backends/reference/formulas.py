"""The functions that an elementwise op's formula is made of."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.graph.ops import Formula
from treadle.weights.wrapped import rotated

Floats = NDArray[np.float32]


def _sigmoid(x: Floats) -> Any:
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def _exact_gelu(x: Floats) -> Any:
    """x times the normal distribution function. NumPy has no erf, so a fine table stands in."""
    return x * np.interp(x, *_normal_distribution()).astype(np.float32)


@cache
def _normal_distribution() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    grid = np.linspace(-16, 16, 1 << 16)
    return grid, np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in grid])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "square": np.square,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": lambda x: np.exp(np.minimum(x, 69)),  # short of infinity
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(0, x),
    "silu": lambda x: x * _sigmoid(x),
    "exact_gelu": _exact_gelu,
}


def evaluate(formula: Formula, operands: Sequence[Floats], group: int = 0) -> Floats:
    """The value of a formula. Its means and rotations are over groups of this many features."""

    def value(part: Formula) -> Any:
        match part:
            case "operand", index:
                return operands[index]
            case "number", number:
                return number
            case "mean", inner:
                x = value(inner)
                return x.reshape(len(x), x.shape[1] // group, group).mean(-1).repeat(group, -1)
            case "rotate", inner:
                return rotated(value(inner), group)
        return _FUNCTIONS[part[0]](*map(value, part[1:]))

    return np.asarray(value(formula), np.float32)
