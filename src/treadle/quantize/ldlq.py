"""Hessians, and rounding under them.

A layer's Hessian H is the mean outer product of its inputs with themselves, so an error e in a row
of weights adds `e @ H @ e` to the mean square error of that output.
"""

from collections.abc import Callable

import numpy as np

from treadle.weights.wrapped import Floats, rotated

_RUN = 128
_PANEL = 256  # columns factored at once


def rotated_hessian(hessian: Floats, scales: Floats, size: int) -> Floats:
    """That of the inputs `rotated(x * scales, size)`. Scales past its width are for zeros."""
    result = np.pad(hessian, (0, len(scales) - len(hessian)))
    for start in range(0, len(result), size):
        rows = result[start : start + size]
        across = rotated(rows * scales * scales[start : start + size, None], size)
        rows[:] = rotated(across.T, size).T
    return result


def cholesky(hessian: Floats) -> Floats:
    """The lower factor of a damped Hessian. NumPy's own would work on copies in float64."""
    factor = np.zeros_like(hessian)
    for start in range(0, len(hessian), _PANEL):
        own, known = slice(start, start + _PANEL), factor[start:, :start]
        panel = hessian[start:, own] - known @ known[:_PANEL].T
        corner = np.linalg.cholesky(panel[:_PANEL])
        factor[start:, own] = panel @ np.linalg.inv(corner).T
        factor[own, own] = corner
    return factor


def feedback(factor: Floats, block: int = 1) -> Floats:
    """From a Cholesky factor, the L of `H = L D L.T` with identity blocks along its diagonal."""
    if block == 1:
        return factor / factor.diagonal()
    columns = [
        factor[:, at : at + block] @ np.linalg.inv(factor[at : at + block, at : at + block])
        for at in range(0, len(factor), block)
    ]
    return np.hstack(columns)


def round_with_feedback(
    weights: Floats, lower: Floats, block: int, nearest: Callable[[Floats, int], Floats]
) -> Floats:
    """Round `[in, out]` weights, a block of inputs at a time, from the last to the first.

    `nearest(wanted, first input)` rounds a block. What is wanted of it makes up for the errors so
    far, through `lower`, which is from `feedback` for the same block. The errors before a run of
    inputs reach it in one product.
    """
    errors = np.zeros_like(weights)
    for first in reversed(range(0, len(weights), _RUN)):
        end = min(first + _RUN, len(weights))
        run = weights[first:end] + lower[end:, first:end].T @ errors[end:]
        for start in reversed(range(first, end, block)):
            own, later = slice(start, start + block), slice(start + block, end)
            wanted = run[start - first :][:block] + lower[later, own].T @ errors[later]
            errors[own] = weights[own] - nearest(wanted, start)
    return weights - errors
