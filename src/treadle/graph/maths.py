"""Functions of each token's row, to write models with. `Op` has the operators + - * itself."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.graph.ops import Columns, Elementwise, Gather, Op, Vector, apply, operand

exact_gelu = partial(apply, "exact_gelu")
exp = partial(apply, "exp")
rsqrt = partial(apply, "rsqrt")
sigmoid = partial(apply, "sigmoid")
silu = partial(apply, "silu")
softplus = partial(apply, "softplus")
square = partial(apply, "square")
tanh = partial(apply, "tanh")
minimum = partial(apply, "minimum")
maximum = partial(apply, "maximum")


def mean(x: Op, group: int = 0) -> Op:
    """In place of each feature, the mean of its group of neighbours, or of the whole row."""
    return Elementwise(("mean", operand(0)), (x,), group or x.width)


def rotate(x: Op, group: int) -> Op:
    """Each group of features times the Hadamard matrix. A group of 0 leaves x as it is."""
    return Elementwise(("rotate", operand(0)), (x,), group) if group else x


def columns(x: Op, start: int, stop: int) -> Op:
    return x if stop - start == x.width else Columns(x, start, stop)


def pick_groups(x: Op, size: int, groups: NDArray[np.intp]) -> Op:
    """These groups of `size` features, in this order."""
    sources = (groups[:, None] * size + np.arange(size)).ravel()
    return x if np.array_equal(sources, np.arange(x.width)) else Gather(x, sources)


def repeat(x: Op, count: int) -> Op:
    """Each feature `count` times."""
    return Gather(x, np.arange(x.width).repeat(count))


def gelu(x: Op) -> Op:
    """GELU, in its approximation by tanh."""
    slope = math.sqrt(8 / math.pi)
    return x * sigmoid(x * (square(x) * (0.044715 * slope) + slope))


def soft_cap(x: Op, cap: float) -> Op:
    return tanh(x * (1 / cap)) * cap


def lerp(start: Op, end: Op, share: Op | Vector) -> Op:
    return start + (end - start) * share


def rms_norm(x: Op, epsilon: float, group: int = 0) -> Op:
    """RMSNorm without its weight, over each group of features or the whole row."""
    return x * rsqrt(mean(square(x), group) + epsilon)


def standardize(x: Op, epsilon: float, group: int = 0) -> Op:
    """LayerNorm without its weight and bias: a mean of zero and a variance of one."""
    return rms_norm(x - mean(x, group), epsilon, group)
