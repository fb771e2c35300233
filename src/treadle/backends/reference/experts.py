"""Mixture of experts (MoE). Here, the rows of a token's experts follow one another."""

import numpy as np
from numpy.typing import NDArray

from treadle.backends.reference.formulas import Floats
from treadle.graph import ops


def choose(op: ops.Router, scores: Floats) -> Floats:
    """The router's choices: for each token, its top-k experts and then their weights."""
    if op.takes_softmax:
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    merits = scores if op.bias is None else scores + op.bias
    if op.groups > 1:
        by_group = merits.reshape(len(merits), op.groups, op.experts // op.groups)
        places = (-np.sort(by_group)[..., -2:].sum(-1)).argsort(kind="stable").argsort()
        merits = np.where(places[..., None] < op.top_k_groups, by_group, -np.inf).reshape(
            merits.shape
        )
    experts = (-merits).argsort(kind="stable")[:, : op.top_k]
    weights = np.take_along_axis(scores, experts, -1)
    if op.normalizes:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return np.hstack([experts, weights]).astype(np.float32)


def row_experts(choices: Floats) -> NDArray[np.intp]:
    """The expert of each dispatched row."""
    return np.hsplit(choices, 2)[0].ravel().astype(np.intp)


def dispatch(router: ops.Router, x: Floats, choices: Floats) -> Floats:
    """A row for each expert of each token, unless x has those already."""
    return x.repeat(router.top_k, 0) if len(x) == len(choices) else x


def matmul(router: ops.Router, x: Floats, stack: Floats, choices: Floats) -> Floats:
    """Each dispatched row times its own expert's matrix in the stack."""
    matrices, experts = stack.reshape(router.experts, -1, stack.shape[1]), row_experts(choices)
    x, y = dispatch(router, x, choices), np.empty((len(experts), matrices.shape[1]), np.float32)
    for expert in np.unique(experts):
        y[experts == expert] = x[experts == expert] @ matrices[expert].T
    return y


def combine(x: Floats, choices: Floats) -> Floats:
    """The sum of each token's experts' rows, under the router's weights."""
    weights = np.hsplit(choices, 2)[1]
    return np.asarray((x.reshape(*weights.shape, x.shape[1]) * weights[..., None]).sum(1))
