"""An attention layer's share of a page, as `kernels/cache_codes.py` describes it."""

from collections.abc import Iterator
from typing import Any

import torch
from triton import next_power_of_2

from treadle.backends.cuda.kernels.kv_cache import Codes
from treadle.backends.kv_cache import PAGE, rotation_blocks
from treadle.backends.packing import planes, round_up
from treadle.graph.ops import Attention


def padded(size: int) -> int:
    """To a width that tensor cores take."""
    return int(max(16, next_power_of_2(size)))


def key_and_value_codes(op: Attention) -> Iterator[Codes]:
    start, slots, sizes = 0, op.kv_heads * PAGE, (op.head_size, op.value_size)
    for size, bits, rotation in zip(sizes, op.cache_bits, rotation_blocks(op), strict=True):
        stored = size if bits == 16 else round_up(size, 16)
        row = stored * bits // 16
        scales_at = start + slots * row
        end = scales_at + 2 * slots * (bits < 16)
        yield Codes(size, padded(size), stored, bits, rotation, row, start, scales_at, end)
        start = end


def rows_and_scales(op: Attention, codes: Codes, shares: Any) -> tuple[Any, Any]:
    """Views of the layer's shares of some pages, each `[page, head, token, float16]`."""
    shape = len(shares), op.kv_heads, PAGE
    return (
        shares[:, codes.start : codes.scales_at].reshape(*shape, codes.row),
        shares[:, codes.scales_at : codes.end].reshape(*shape, 2 * (codes.bits < 16)),
    )


def decoded(op: Attention, codes: Codes, shares: torch.Tensor) -> torch.Tensor:
    """Keys or values, still rotated, as `[head, position, feature]`."""
    rows, scales = (part.movedim(0, 1).flatten(1, 2) for part in rows_and_scales(op, codes, shares))
    features: torch.Tensor = rows
    if codes.bits < 16:
        levels: Any = -1
        below = 0
        for width in planes(codes.bits):
            plane = rows[..., codes.stored * below // 16 :][..., : codes.stored * width // 16]
            shifts = torch.arange(0, 16, width, dtype=torch.int16, device=rows.device)[:, None]
            fields = plane.view(torch.int16).unflatten(2, (-1, 1, 2)) >> shifts & (1 << width) - 1
            levels += fields.flatten(2).half() * 2.0 ** (below + 1 - codes.bits)
            below += width
        features = levels[..., : codes.size] * scales.view(torch.float32)
    return features
