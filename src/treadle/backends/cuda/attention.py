"""Launching an attention layer."""

import math
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.batch import Batch, Shape
from treadle.backends.cuda.device import HOPPER, TURING, Device
from treadle.backends.cuda.kernels import attention as kernels
from treadle.backends.cuda.kernels.cache_write import write_heads
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.cuda.kv_cache import decoded, key_and_value_codes, padded
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, pages_for
from treadle.graph import ops

_MAX_SPLITS = 64
_JOINED = 64 * 128  # numbers of all splits together, which must fit in registers
_WRITTEN = 2048  # features of queries that one warp rotates
_WAVES = 2  # a lone token's context is split until there are this many programs a processor


class Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    members: int  # of a group, in one program


def layer_halves(op: ops.Attention) -> int:
    """An attention layer's share of a page."""
    _, values = key_and_value_codes(op)
    return values.end


def _key_parts(op: ops.Attention) -> tuple[int, int]:
    """Two tiles' widths that cover a key, where that takes less padding than one."""
    half = padded(op.head_size) // 2
    rest = padded(max(1, op.head_size - half))
    return (half, rest) if rest < half else (2 * half, 0)


def _widest(op: ops.Attention) -> int:
    return max(_key_parts(op)[0], padded(op.value_size))


def tiling(op: ops.Attention, device: Device, is_single: bool) -> Tiling:
    widest, is_turing = _widest(op), device.capability == TURING
    queries = min(16, 16 * 256 // widest) if is_turing else min(128, 128 * 128 // widest)
    if device.capability > HOPPER:  # its assembler would spill
        queries = min(queries, 64)
    members = max(n for n in range(1, queries + 1) if op.group % n == 0)
    if is_single:  # Triton uses no tensor cores on Turing, so padding costs there
        queries = max(1 if is_turing else 16, next_power_of_2(members))
    # Only Hopper multiplies from shared memory; elsewhere, wide tiles leave few registers for keys.
    key_halves = PAGE * (128 if is_single or device.capability == HOPPER else 64)
    keys = 16 if is_turing else max(16, min(PAGE, key_halves // widest))
    key_width = sum(_key_parts(op))
    spare_bytes = device.shared_bytes - 2 * queries * (key_width + keys)
    buffers = min(2, spare_bytes // (2 * keys * (key_width + padded(op.value_size))))
    # Keys are loaded through the page table, so each buffer of them takes two stages.
    return Tiling(queries, keys, 1 + 2 * max(0, buffers), members)


class Workspace:
    """Scratch memory that all attention layers share."""

    def __init__(self, device: Device, layers: list[ops.Attention], rows: int) -> None:
        programs = _WAVES * device.processors
        record = max((op.group * (padded(op.value_size) + 4) for op in layers), default=0)
        self.partials = device.zeros(programs * record)
        self.arrivals = device.zeros(programs, dtype=torch.int32)
        width = max((op.queries.width for op in layers), default=0)
        self.queries = device.zeros(rows * width, dtype=torch.float16)


class AttentionLayer(NamedTuple):
    op: ops.Attention
    device: Device
    batch: Batch
    workspace: Workspace
    inputs: list[torch.Tensor]  # queries, keys and values
    turns: torch.Tensor
    cache: torch.Tensor
    out: torch.Tensor
    sinks: torch.Tensor | None  # in base 2
    writes: bool  # to the cache, which another layer may have done

    @property
    def _geometry(self) -> dict[str, Any]:
        key, value = key_and_value_codes(self.op)
        return {"KV_HEADS": self.op.kv_heads, "KEY": key, "VALUE": value}

    def write(self, shape: Shape) -> None:
        op, parts, kind = self.op, self.batch.parts, kind_of(self.op)
        members = min(next_power_of_2(op.group), _WRITTEN // padded(op.head_size))
        self.device.launch(
            write_heads,
            (shape.rows, op.kv_heads, cdiv(op.group, members)),
            *(each for x in self.inputs for each in (x, x.stride(0))),
            *(parts["positions"], parts[f"row_pages {kind}"], self.turns, self.workspace.queries),
            *(self.cache, self.cache.stride(0)),
            GROUP=op.group,
            HALF=len(op.rope.frequencies),
            MEMBERS=members,
            WRITES=self.writes,
            num_warps=1,
            **self._geometry,
        )

    def attend(self, shape: Shape) -> None:
        op, device, workspace = self.op, self.device, self.workspace
        parts, kind = self.batch.parts, kind_of(op)
        for name, count in ("single_tasks", shape.single_tasks), ("chunk_tasks", shape.chunk_tasks):
            if not count:
                continue
            is_single = name == "single_tasks"
            queries, keys, stages, members = tiling(op, device, is_single)
            heads, (most, rest) = op.kv_heads * op.group // members, _key_parts(op)
            wanted = _WAVES * device.processors // (count * heads) if is_single else 1
            splits = min(_MAX_SPLITS, _JOINED // _widest(op), 1 << max(wanted, 1).bit_length() - 1)
            device.launch(
                kernels.attend,
                (count, heads, splits),
                *(parts[f"{name} {kind}"], parts[f"pages {kind}"], workspace.queries),
                *(self.cache, self.cache.stride(0), math.log2(math.e) * op.score_scale, self.sinks),
                *(self.out, self.out.stride(0), workspace.partials, workspace.arrivals),
                GROUP=members,
                SHARES=op.group // members,
                MOST=most,
                REST=rest,
                QUERIES=queries,
                KEYS=keys,
                SPLITS=splits,
                WINDOW=op.window,
                CAP=op.cap * math.log2(math.e),
                num_warps=8 if queries * _widest(op) > 64 * 128 or queries > 64 else 4,
                num_stages=stages,
                maxnreg=255 if device.capability > HOPPER else None,  # unasked, ptxas would spill
                **self._geometry,
            )

    def attend_plainly(self, shape: Shape) -> None:
        """Matrix products and a softmax in torch, a sequence and a head at a time."""
        op, size, row = self.op, self.op.head_size, 0
        queries = self.workspace.queries[: shape.rows * op.queries.width].view(
            -1, op.kv_heads, op.group, size
        )
        for segment in self.batch.segments:
            count, end = len(segment.tokens), segment.start + len(segment.tokens)
            passed = first_seen(segment.start, op.window) // PAGE
            pages = self.cache[list(segment.pages[kind_of(op)][passed : pages_for(end)])]
            stored = [decoded(op, codes, pages) for codes in key_and_value_codes(op)]
            seen = torch.arange(passed * PAGE, end, device=self.device.place)
            ages = seen[-count:, None, None] - seen
            unseen = (ages < 0) | (ages >= (op.window or end))
            outputs = self.out[row : row + count, : op.width].view(count, op.kv_heads, -1)
            for head in range(op.kv_heads):
                keys, values = (part[head, : len(seen)].float() for part in stored)
                scores = queries[row : row + count, head].float() @ keys.T * op.score_scale
                scores = (scores / op.cap).tanh() * op.cap if op.cap else scores
                scores = scores.masked_fill(unseen, -math.inf)
                total = scores.logsumexp(-1, keepdim=True)
                if self.sinks is not None:
                    total = total.logaddexp(self.sinks.view(op.kv_heads, -1, 1)[head] * math.log(2))
                mixed = (scores - total).exp() @ values
                outputs[:, head] = mixed.flatten(1) / HALF_UNIT.value
            row += count
