"""The tiles of the attention kernels, for a layer's sizes and a GPU's limits."""

import math
from enum import StrEnum
from typing import NamedTuple

from triton import next_power_of_2

from treadle.backends.cuda.device import HOPPER, TURING, CudaDevice
from treadle.backends.cuda.kernels.rope import RopeTile
from treadle.backends.cuda.kv_cache import padded
from treadle.backends.kv_cache import PAGE
from treadle.graph import ops

_WARP = 32  # threads
_ROPE_NUMBERS = 32  # of the queries, for each thread
_MERGE_NUMBERS = 64  # of the splits' results, for each thread
_MOST_MERGED = 16
_DECODE_NUMBERS = 2048  # the most, of the queries in a program of `decode_attention`
_DRAFT_TOKENS = 8  # in a task, if a tile has room for them
_TOGETHER = 4  # neighbouring query heads that are never parted


class Phase(StrEnum):
    """The sort of task that a launch takes."""

    DECODE = "decode"  # one token
    DRAFTS = "drafts"  # a few
    PREFILL = "prefill"  # as many as fill the largest tile


class AttentionTiling(NamedTuple):
    """An autotune config of attention: what a program takes at a time."""

    members: int  # query heads of a GQA group
    tokens: int
    queries: int  # rows of the tile, which hold each of those heads of each of those tokens
    keys: int
    warps: int
    ahead: int  # further tiles of keys and values that are on their way
    in_registers: bool = False  # a token's inputs stay there, in `decode_attention`

    @property
    def resident(self) -> int:
        """How many programs a multiprocessor has registers for."""
        return 8 // self.warps


def key_parts(op: ops.Attention | ops.EncoderAttention) -> tuple[int, int]:
    """Two tiles' widths that cover a key, where that takes less padding than one."""
    half = padded(op.head_size) // 2
    rest = padded(max(1, op.head_size - half))
    return (half, rest) if rest < half else (2 * half, 0)


def heads_together(op: ops.Attention) -> int:
    """How many neighbouring query heads are in one program, on any GPU and in any phase."""
    return math.gcd(op.group, _TOGETHER)


def rope_tile(op: ops.Attention, tokens: int, warps: int) -> RopeTile:
    """As many of these tokens' queries as fit in the registers."""
    heads = max(1, _ROPE_NUMBERS * _WARP * warps // padded(op.head_size))
    tokens = min(tokens, heads)
    return RopeTile(tokens, min(next_power_of_2(op.group), heads // tokens))


def merged_at_once(op: ops.Attention, tiling: AttentionTiling) -> int:
    """How many splits' results fit in the registers together."""
    numbers = tiling.queries * padded(op.value_size)
    return min(_MOST_MERGED, max(1, _MERGE_NUMBERS * _WARP * tiling.warps // numbers))


def tilings_for(op: ops.Attention, device: CudaDevice, phase: Phase) -> list[AttentionTiling]:
    """The autotune configs, the likeliest first. All have the same members and tokens."""
    usual, widest = _largest_tiles(op, device, phase), _widest(op)
    has_room = device.capability == HOPPER and widest <= 128  # for two pages of keys at a time
    if phase == Phase.PREFILL and has_room and op.cache_bits == (16, 16):
        return [usual, usual._replace(ahead=3), usual._replace(keys=2 * PAGE, ahead=1)]
    is_small = usual.queries * padded(op.head_size) <= _DECODE_NUMBERS and widest <= 256
    has_whole_words = op.head_size % 2 == op.value_size % 2 == 0
    if phase != Phase.DECODE or not (is_small and has_whole_words):
        return [usual]
    fused = usual._replace(ahead=2, in_registers=True)
    wide = fused._replace(queries=max(8, fused.queries), keys=2 * PAGE, warps=8, ahead=1)
    return [fused, fused._replace(ahead=0), *[wide] * has_room, usual]


def _widest(op: ops.Attention) -> int:
    return max(key_parts(op)[0], padded(op.value_size))


def _largest_tiles(op: ops.Attention, device: CudaDevice, phase: Phase) -> AttentionTiling:
    """Those that fit in the registers and the shared memory of this GPU."""
    widest, most = _widest(op), _most_queries(op, device)
    step = heads_together(op)
    members = max(n for n in range(step, most + 1, step) if op.group % n == 0)
    tokens, queries = most // members, most
    if phase != Phase.PREFILL:
        tokens = 1 if phase == Phase.DECODE else max(1, min(_DRAFT_TOKENS, tokens // 2))
        queries = max(4, next_power_of_2(tokens * members))  # a row for each warp
    keys, key_width = _most_keys(op, device, phase), sum(key_parts(op))
    spare_bytes = device.shared_bytes - 2 * queries * (key_width + keys)
    ahead = max(0, min(2, spare_bytes // (2 * keys * (key_width + padded(op.value_size)))))
    is_large = queries * widest > 64 * 128 or queries > 64 or _unpacks_much(op)
    return AttentionTiling(members, tokens, queries, keys, 8 if is_large else 4, ahead)


def _unpacks_much(op: ops.Attention) -> bool:
    """Whether dequantizing the least tile of keys takes a large part of the registers."""
    return _widest(op) > 256 and min(op.cache_bits) < 16


def _most_queries(op: ops.Attention, device: CudaDevice) -> int:
    if device.capability == TURING:  # where Triton uses no tensor cores
        return min(16, 16 * 256 // _widest(op))
    most = 64 if device.capability > HOPPER else 128  # a later GPU's assembler would spill
    return min(16 if _unpacks_much(op) else most, 128 * 128 // _widest(op))


def _most_keys(op: ops.Attention, device: CudaDevice, phase: Phase) -> int:
    would_spill = device.capability > HOPPER and phase == Phase.PREFILL and min(op.cache_bits) < 16
    if device.capability == TURING or would_spill:
        return 16
    # Only Hopper multiplies from shared memory; elsewhere, wide tiles leave few registers for keys.
    halves = PAGE * (128 if phase == Phase.DECODE or device.capability == HOPPER else 64)
    return max(16, min(PAGE, halves // _widest(op)))
