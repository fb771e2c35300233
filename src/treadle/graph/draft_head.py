"""Draft heads: small networks that predict the next tokens from a model's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.maths import columns
from treadle.graph.model import Model
from treadle.graph.ops import After, Concat, InputRows, Op, PreviousRow
from treadle.graph.passes import rewritten
from treadle.weights import StoredMatrix, Wrapped
from treadle.weights.stored import first_rows

# A shortlist is this share of the vocabulary, from id 0.
_SHORTLIST_SHARE, _LEAST_SHORTLIST, _SHORTLIST_GRAIN = 0.25, 32_768, 1024


@dataclass(frozen=True)
class DraftHead:
    """What a draft head's definition returns.

    `network` takes a token and, as its `InputRows`, the features of the token before. Its outputs
    are "logits" for the next token, and "hidden", which stands in for the features in a chain of
    drafts. The true features are its output "features", for which `InputRows` are the `taps`.
    """

    network: Model
    taps: Sequence[Op]  # of the model, side by side
    token_ids: NDArray[np.intp] | None = None  # of its logits, if it has a vocabulary of its own
    common_tokens_first: bool = True  # in the vocabulary, as byte-level BPE numbers them

    @property
    def own_layer(self) -> ops.Attention | None:
        """The layer with keys and values of its own. A head without one reads the model's."""
        return next((op for op in ops.attention_layers(self.network.logits) if op.writes), None)

    @property
    def image_width(self) -> int:
        """The width of the model's own `InputRows`, which the features follow in its step's."""
        return sum(op.width for op in ops.in_order(*self.taps) if isinstance(op, InputRows))

    @property
    def shortlist(self) -> int:
        """How many tokens, from id 0, its quicker step scores. 0 if it has no such step."""
        if self.token_ids is not None or not self.common_tokens_first:
            return 0
        width = self.network.head.width
        size = max(_LEAST_SHORTLIST, int(width * _SHORTLIST_SHARE))
        size -= size % _SHORTLIST_GRAIN
        return size if 4 * size <= 3 * width else 0

    def step_graph(self, model: Model) -> Op:
        """The model's step: its logits, with the features beside them.

        It also writes the head's keys and values. Those depend only on the tokens so far, so they
        lie in the model's own pages, and are shared, evicted and saved with them.
        """
        features = _fed(self.network.outputs["features"], reduce(Concat, self.taps))
        result: Op = Concat(model.logits, features)
        if not (layer := self.own_layer):
            return result
        rows = InputRows(self.image_width + features.width)
        if self.image_width:
            result = _fed(result, columns(rows, 0, self.image_width))
        _, features = result.inputs
        previous = PreviousRow(features, columns(rows, self.image_width, rows.width))
        cache_write = replace(layer, queries=layer.keys, attends=False)
        return After(result, 0, result.width, _fed(cache_write, previous))

    def draft_graphs(self) -> list[Op]:
        """The head's step, with "hidden" beside its logits; and then any that scores a shortlist.

        A large output matrix takes most of a head's time.
        """
        whole, head = self.network.select("logits", "hidden")[0], self.network.head
        if not self.shortlist:
            return [whole]
        shortlist = ops.Linear(head.x, _first_rows(head.matrix, self.shortlist))
        return [whole, Concat(shortlist, self.network.outputs["hidden"])]


def _fed(result: Op, rows: Op) -> Op:
    """The result, with these rows in place of its `InputRows`."""
    return rewritten(lambda op, _: rows if isinstance(op, InputRows) else op, result)[result]


def _first_rows(matrix: StoredMatrix, count: int) -> StoredMatrix:
    if not isinstance(matrix, Wrapped):
        return first_rows(matrix, count)
    parts = [first_rows(part, count) for part in matrix.parts]
    return replace(matrix, shape=(count, matrix.shape[1]), parts=parts)
