"""What back ends share in running a draft head's graphs on the model's weights and pages."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.backends.base import DeviceBackend, Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.kv_cache import PAGE_KINDS
from treadle.graph.ops import Attention, Op, attention_layers

DRAFT_ROWS = 16  # the most in a head's step, which has one for each sequence


def head_resources(resources: Resources) -> Resources:
    """The sizes of a head's step."""
    rows = min(DRAFT_ROWS, resources.outputs)
    return replace(resources, rows=rows, outputs=rows)


def warm_up_head(backend: DeviceBackend, graphs: int) -> None:
    """Run each of a head's graphs on a new back end, whose first pages are still free.

    A first step touches new memory, and on a GPU compiles kernels. No reply should wait for that,
    or fail by it.
    """
    for graph in range(graphs):
        backend.step_head(graph, [ScheduledChunk([0], 0, [[0] for _ in PAGE_KINDS], 1)])


def head_shares(head: Op, shares: Mapping[Op, slice]) -> dict[Op, slice]:
    """Each of a head's layers' share of a page: that of the model's last layer of its name."""
    named = {op.name: share for op, share in shares.items() if isinstance(op, Attention)}
    return {layer: named[layer.name] for layer in attention_layers(head)}
