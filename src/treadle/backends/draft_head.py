"""What back ends share in running a draft head's graphs on the model's weights and pages."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.backends.base import Resources
from treadle.graph.ops import Attention, Op, attention_layers

DRAFT_ROWS = 16  # the most in a head's step, which has one for each sequence


def head_resources(resources: Resources) -> Resources:
    """The sizes of a head's step."""
    rows = min(DRAFT_ROWS, resources.outputs)
    return replace(resources, rows=rows, outputs=rows)


def head_shares(head: Op, shares: Mapping[Op, slice]) -> dict[Op, slice]:
    """Each of a head's layers' share of a page: that of the model's last layer of its name."""
    named = {op.name: share for op, share in shares.items() if isinstance(op, Attention)}
    return {layer: named[layer.name] for layer in attention_layers(head)}
