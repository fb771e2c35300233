"""Functions of each token's row, to write models with. `Op` has the operators + - * itself."""

from functools import partial

from treadle.graph.ops import Map, Op, Vector, apply, operand

exp = partial(apply, "exp")
rsqrt = partial(apply, "rsqrt")
sigmoid = partial(apply, "sigmoid")
silu = partial(apply, "silu")
square = partial(apply, "square")
tanh = partial(apply, "tanh")
maximum = partial(apply, "maximum")


def mean(x: Op, group: int = 0) -> Op:
    """In place of each feature, the mean of its group of neighbours, or of the whole row."""
    return Map(("mean", operand(0)), (x,), group or x.width)


def rotate(x: Op, group: int) -> Op:
    """Each group of features times the Hadamard matrix. A group of 0 leaves x as it is."""
    return Map(("rotate", operand(0)), (x,), group) if group else x


def lerp(start: Op, end: Op, share: Op | Vector) -> Op:
    return start + (end - start) * share


def rms_norm(x: Op, epsilon: float, group: int = 0) -> Op:
    return x * rsqrt(mean(square(x), group) + epsilon)


def standardize(x: Op, epsilon: float, group: int = 0) -> Op:
    """To a mean of zero and a variance of one."""
    return rms_norm(x - mean(x, group), epsilon, group)
