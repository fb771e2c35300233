"""An attention layer's share of a page of the KV cache. `kernels/kv_cache.py` has the layout."""

from collections.abc import Iterator
from typing import Any

import torch
from triton import next_power_of_2

from treadle.backends.cuda.kernels.kv_cache import CacheLayout
from treadle.backends.kv_cache import PAGE, rotation_blocks
from treadle.backends.packing import planes, round_up
from treadle.graph.ops import Attention


def padded(size: int) -> int:
    """A size, padded to a width that tensor cores take."""
    return int(max(16, next_power_of_2(size)))


def cache_layouts(op: Attention) -> Iterator[CacheLayout]:
    """The layout of a layer's keys, and then that of its values."""
    start, entries, sizes = 0, op.kv_heads * PAGE, (op.head_size, op.value_size)
    for size, bits, rotation in zip(sizes, op.cache_bits, rotation_blocks(op), strict=True):
        stored = size if bits == 16 else round_up(size, 16)
        row = stored * bits // 16
        scales_at = start + entries * row
        end = scales_at if bits == 16 else scales_at + 2 * entries
        yield CacheLayout(size, padded(size), stored, bits, rotation, row, start, scales_at, end)
        start = end


def layer_halves(op: Attention) -> int:
    """The size of an attention layer's share of a page, in float16s."""
    _, values = cache_layouts(op)
    return values.end


def rows_and_scales(op: Attention, layout: CacheLayout, shares: Any) -> tuple[Any, Any]:
    """Views of the layer's shares of some pages, each `[page, head, token, float16]`."""
    shape = len(shares), op.kv_heads, PAGE
    return (
        shares[:, layout.start : layout.scales_at].reshape(*shape, layout.row),
        shares[:, layout.scales_at : layout.end].reshape(*shape, 0 if layout.bits == 16 else 2),
    )


def dequantized(op: Attention, layout: CacheLayout, shares: torch.Tensor) -> Any:
    """Keys or values as `[head, slot, feature]`, still under any Hadamard rotation."""
    parts = rows_and_scales(op, layout, shares)
    rows, scales = (part.movedim(0, 1).flatten(1, 2) for part in parts)
    if layout.bits == 16:
        return rows
    levels: Any = -1
    below = 0
    for width in planes(layout.bits):
        plane = rows[..., layout.stored * below // 16 :][..., : layout.stored * width // 16]
        shifts = torch.arange(0, 16, width, dtype=torch.int16, device=rows.device)[:, None]
        fields = plane.view(torch.int16).unflatten(2, (-1, 1, 2)) >> shifts & (1 << width) - 1
        levels += fields.flatten(2).half() * 2.0 ** (below + 1 - layout.bits)
        below += width
    return levels[..., : layout.size] * scales.view(torch.float32)
