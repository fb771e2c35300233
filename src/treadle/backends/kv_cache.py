"""The layout of the paged KV cache and of recurrent state, which all back ends share."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from treadle.backends.packing import round_up
from treadle.graph.ops import Attention, Op, attention_layers, stateful_layers

PAGE = 64  # tokens in a page of the cache
# Layers that see a whole sequence and layers that see a window have pages of their own kinds.
PAGE_KINDS = FULL, WINDOWED = 0, 1
NO_PAGE = -1  # in place of a page that the window has passed
BLANK_STATE = 0  # the number of the recurrent state that every sequence starts from

# A quantized cache holds signed codes, and a scale for each token of a head. Its largest feature
# is scaled to 1 - 2 ** (bits - 1), less any of TRIALS multiples of TRIAL_STEP.
TRIALS, TRIAL_STEP = 8, 0.32
# The trial with the least squared error wins. A key's error along the sum of its own queries counts
# this many times more, because the later queries of a head point much the same way.
QUERY_WEIGHT = 32.0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def first_seen(slot: int, window: int) -> int:
    """The first slot that the token in this slot attends to. A window of 0 is none."""
    return max(0, slot + 1 - window) if window else 0


def kind_of(layer: Attention) -> int:
    """The kind of page that a layer keeps its keys and values in."""
    return WINDOWED if layer.window else FULL


def window_of(graph: Op) -> int:
    """The length of a model's sliding window, or 0. All its sliding layers have the same."""
    [window] = {layer.window for layer in attention_layers(graph) if layer.window} or {0}
    return window


def rotation_blocks(layer: Attention) -> tuple[int, int]:
    """How many features of a key, and of a value, a Hadamard matrix mixes before rounding."""
    sizes = zip((layer.head_size, layer.value_size), layer.cache_bits, strict=True)
    keys, values = (size & -size if bits < 16 else 1 for size, bits in sizes)
    return keys, values


def page_layout(
    graph: Op, size_of: Callable[[Attention], int]
) -> tuple[dict[Op, slice], list[int]]:
    """Each attention layer's share of a page of its kind, and the size of each kind."""
    sizes = [0 for _ in PAGE_KINDS]
    shares: dict[Op, slice] = {}
    known: dict[tuple[Any, ...], slice] = {}
    for layer in attention_layers(graph):
        kind = kind_of(layer)
        if (content := (layer.keys, layer.values, layer.rope, kind)) not in known:
            known[content] = slice(sizes[kind], sizes[kind] + size_of(layer))
            sizes[kind] += size_of(layer)
        shares[layer] = known[content]
    return shares, sizes


def writes_cache(layer: Attention, shares: Mapping[Op, slice]) -> bool:
    """Whether a layer writes its keys and values.

    Of the layers with one share, only the first does, as rounding depends on its queries.
    """
    first = next(other for other, share in shares.items() if share is shares[layer])
    return layer.writes and layer is first


def state_layout(graph: Op) -> tuple[dict[Op, int], int]:
    """Where each op's floats start in a recurrent state, on a cache line, and the size of all."""
    layers = stateful_layers(graph)
    *starts, size = accumulate((round_up(op.state_size, 16) for op in layers), initial=0)
    return dict(zip(layers, starts, strict=True)), size
