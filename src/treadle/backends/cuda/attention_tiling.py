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
_DRAFT_TOKENS = 8  # in a task, if a tile has room for them
_TOGETHER = 4  # neighbouring query heads that are never parted


class Phase(StrEnum):
    """The sort of task that a launch takes."""

    DECODE = "decode"  # one token
    DRAFTS = "drafts"  # a few
    PREFILL = "prefill"  # as many as fill the largest tile


class AttentionTiling(NamedTuple):
    """What a program of attention takes at a time."""

    members: int  # query heads of a GQA group
    tokens: int
    queries: int  # rows of the tile, which hold each of those heads of each of those tokens
    keys: int
    warps: int
    stages: int  # of the pipeline that prefetches keys and values
    resident: int  # programs that a multiprocessor runs at once
    merged: int  # splits whose results are loaded together
    in_registers: bool  # a token's inputs stay there, as `decode_attention` needs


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


def tiling_for(op: ops.Attention, device: CudaDevice, phase: Phase) -> AttentionTiling:
    """The largest tiles that fit in the registers and the shared memory of this GPU."""
    widest, is_turing = max(key_parts(op)[0], padded(op.value_size)), device.capability == TURING
    queries = min(16, 16 * 256 // widest) if is_turing else min(128, 128 * 128 // widest)
    if device.capability > HOPPER:  # its assembler would spill
        queries = min(queries, 64)
    unpacks_much = widest > 256 and min(op.cache_bits) < 16  # which takes many registers
    if unpacks_much:
        queries = min(queries, 16)
    step = heads_together(op)
    members = max(n for n in range(step, queries + 1, step) if op.group % n == 0)
    tokens = queries // members
    if phase != Phase.PREFILL:
        tokens = 1 if phase == Phase.DECODE else max(1, min(_DRAFT_TOKENS, tokens // 2))
        queries = max(4, next_power_of_2(tokens * members))
    # Only Hopper multiplies from shared memory; elsewhere, wide tiles leave few registers for keys.
    key_halves = PAGE * (128 if phase == Phase.DECODE or device.capability == HOPPER else 64)
    keys = 16 if is_turing else max(16, min(PAGE, key_halves // widest))
    if device.capability > HOPPER and phase == Phase.PREFILL and min(op.cache_bits) < 16:
        keys = 16
    key_width = sum(key_parts(op))
    spare_bytes = device.shared_bytes - 2 * queries * (key_width + keys)
    buffers = min(2, spare_bytes // (2 * keys * (key_width + padded(op.value_size))))
    warps = 8 if queries * widest > 64 * 128 or queries > 64 or unpacks_much else 4
    is_small = queries * padded(op.head_size) <= 2048 and widest <= 256
    has_whole_words = op.head_size % 2 == op.value_size % 2 == 0
    in_registers = phase == Phase.DECODE and is_small and has_whole_words
    # Keys are loaded through the page table, so each buffer of them takes two stages.
    stages = 3 if in_registers else 1 + 2 * max(0, buffers)
    merged = min(8, max(1, _MERGE_NUMBERS * _WARP * warps // (queries * padded(op.value_size))))
    return AttentionTiling(
        members, tokens, queries, keys, warps, stages, 8 // warps, merged, in_registers
    )
