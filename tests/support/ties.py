"""Tokens for which no router has a near tie, so that a mixture can be judged in every row.

Rounding may tip a close choice between experts. That is no fault, but it changes the token's row
and all that attend to it by as much as a fault would.
"""

from unittest.mock import patch

import numpy as np

from support import tiny
from treadle.backends.reference import experts
from treadle.graph import ops

_TRIALS = 64


def near_ties(graph, tokens, margin):
    """Which tokens get other experts if scores move by `margin` of their standard deviation."""
    is_close, choose = np.zeros(len(tokens), bool), experts.choose

    def watched(router, scores):
        def chosen(scores):
            return np.sort(choose(router, scores)[:, : router.top_k])

        signs = np.random.default_rng(0).choice([-1, 1], (_TRIALS, 1, router.experts))
        moved = scores + signs * margin * scores.std(-1, keepdims=True)
        others = chosen(moved.reshape(-1, router.experts)).reshape(_TRIALS, len(tokens), -1)
        is_close[(others != chosen(scores)).any((0, 2))] = True
        return choose(router, scores)

    with patch.object(experts, "choose", watched):
        tiny.run_graph(graph, tokens, "reference")
    return is_close


def without_ties(graph, tokens, margin):
    """The tokens, with others picked for any that has a near tie. A dense model keeps them all."""
    if not any(isinstance(op, ops.Router) for op in ops.in_order(graph)):
        return tokens
    rng, tokens = np.random.default_rng(0), np.array(tokens)
    # A row depends only on earlier tokens, so they settle from the first to the last.
    for _ in range(20 * len(tokens)):
        if not (is_close := near_ties(graph, tokens.tolist(), margin)).any():
            return tokens.tolist()
        tokens[is_close] = rng.integers(graph.width, size=is_close.sum())
    raise RuntimeError(f"no tokens were found whose experts are clear by {margin}")
