"""Launching an attention layer: RoPE and the cache write, then flash or plain attention."""

import math
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.batch import DeviceBatch
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import HOPPER, TURING, CudaDevice
from treadle.backends.cuda.kernels import attention as kernels
from treadle.backends.cuda.kernels.common import HALF_UNIT, SplitScratch, Strided, strided
from treadle.backends.cuda.kernels.kv_cache import rope_and_cache
from treadle.backends.cuda.kv_cache import cache_layouts, dequantized, padded
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, pages_for
from treadle.graph import ops

_MAX_SPLITS = 64
_MERGED = 64 * 128  # numbers of all splits together, which must fit in registers
_ROPE_FEATURES = 2048  # of the queries that one warp applies RoPE to
_WAVES = 2  # a decode task's keys are split until each multiprocessor has this many programs


class AttentionTiling(NamedTuple):
    """How many queries and keys a program of attention takes at a time."""

    queries: int
    keys: int
    stages: int  # of the pipeline that prefetches keys and values
    members: int  # query heads of a GQA group, in one program


def _key_parts(op: ops.Attention) -> tuple[int, int]:
    """Two tiles' widths that cover a key, where that takes less padding than one."""
    half = padded(op.head_size) // 2
    rest = padded(max(1, op.head_size - half))
    return (half, rest) if rest < half else (2 * half, 0)


def _widest(op: ops.Attention) -> int:
    return max(_key_parts(op)[0], padded(op.value_size))


def tiling(op: ops.Attention, device: CudaDevice, is_decode: bool) -> AttentionTiling:
    """The largest tiles that fit in the registers and the shared memory of this GPU."""
    widest, is_turing = _widest(op), device.capability == TURING
    queries = min(16, 16 * 256 // widest) if is_turing else min(128, 128 * 128 // widest)
    if device.capability > HOPPER:  # its assembler would spill
        queries = min(queries, 64)
    members = max(n for n in range(1, queries + 1) if op.group % n == 0)
    if is_decode:  # Triton uses no tensor cores on Turing, so padding costs there
        queries = max(1 if is_turing else 16, next_power_of_2(members))
    # Only Hopper multiplies from shared memory; elsewhere, wide tiles leave few registers for keys.
    key_halves = PAGE * (128 if is_decode or device.capability == HOPPER else 64)
    keys = 16 if is_turing else max(16, min(PAGE, key_halves // widest))
    key_width = sum(_key_parts(op))
    spare_bytes = device.shared_bytes - 2 * queries * (key_width + keys)
    buffers = min(2, spare_bytes // (2 * keys * (key_width + padded(op.value_size))))
    # Keys are loaded through the page table, so each buffer of them takes two stages.
    return AttentionTiling(queries, keys, 1 + 2 * max(0, buffers), members)


class AttentionWorkspace:
    """Scratch memory that all attention layers share."""

    def __init__(self, device: CudaDevice, layers: list[ops.Attention], rows: int) -> None:
        programs = _WAVES * device.multiprocessors
        record = max((op.group * (padded(op.value_size) + 4) for op in layers), default=0)
        arrivals = device.zeros(programs, dtype=torch.int32)
        self.splits = SplitScratch(device.zeros(programs * record), arrivals)
        width = max((op.queries.width for op in layers), default=0)
        self.queries = device.zeros(rows * width, dtype=torch.float16)


class AttentionLayer(NamedTuple):
    """An attention op with its memory. A step calls `rope_and_cache`, and then one `attend`."""

    op: ops.Attention
    device: CudaDevice
    batch: DeviceBatch
    workspace: AttentionWorkspace
    inputs: list[Strided]  # queries, keys and values
    cos_sin_cache: torch.Tensor
    cache: torch.Tensor  # this layer's share of each page
    out: torch.Tensor
    sinks: torch.Tensor | None  # in base 2
    writes: bool  # to the KV cache, which another layer may have done

    @property
    def _layouts(self) -> dict[str, Any]:
        key, value = cache_layouts(self.op)
        return {"KV_HEADS": self.op.kv_heads, "KEY": key, "VALUE": value}

    def rope_and_cache(self, shape: StepShape) -> None:
        op, arrays = self.op, self.batch.arrays
        members = min(next_power_of_2(op.group), _ROPE_FEATURES // padded(op.head_size))
        self.device.launch(
            rope_and_cache,
            (shape.rows, op.kv_heads, cdiv(op.group, members)),
            *self.inputs,
            arrays["positions"],
            arrays["slots"],
            arrays[f"row_pages {kind_of(op)}"],
            self.cos_sin_cache,
            self.workspace.queries,
            strided(self.cache),
            GROUP=op.group,
            HALF=len(op.rope.frequencies),
            MEMBERS=members,
            WRITES=self.writes,
            num_warps=1,
            **self._layouts,
        )

    def attend(self, shape: StepShape) -> None:
        """Flash attention, with one launch for decode tasks and one for prefill tasks."""
        op, device, arrays, kind = self.op, self.device, self.batch.arrays, kind_of(self.op)
        for phase, tasks in zip(
            ("decode", "prefill"), self.batch.attention.task_counts(shape), strict=True
        ):
            if not tasks:
                continue
            is_decode = phase == "decode"
            queries, keys, stages, members = tiling(op, device, is_decode)
            heads, (most, rest) = op.kv_heads * op.group // members, _key_parts(op)
            wanted = max(1, _WAVES * device.multiprocessors // (tasks * heads)) if is_decode else 1
            splits = min(_MAX_SPLITS, _MERGED // _widest(op), 2 ** int(math.log2(wanted)))
            device.launch(
                kernels.paged_attention,
                (tasks, heads, splits),
                arrays[f"{phase}_tasks {kind}"],
                None if is_decode else arrays["visible_ends"],
                arrays[f"pages {kind}"],
                self.workspace.queries,
                strided(self.cache),
                math.log2(math.e) * op.score_scale,
                self.sinks,
                strided(self.out),
                self.workspace.splits,
                GROUP=members,
                SUBGROUPS=op.group // members,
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
                **self._layouts,
            )

    def attend_plainly(self, shape: StepShape) -> None:
        """Attention by matmuls and a softmax in torch, a sequence and a head at a time."""
        if self.device.is_dry:
            return
        op, row = self.op, 0
        queries = self.workspace.queries[: shape.rows * op.queries.width]
        queries = queries.view(-1, op.kv_heads, op.group, op.head_size)
        for chunk in self.batch.chunks:
            count, end = len(chunk.tokens), chunk.start + len(chunk.tokens)
            passed = first_seen(chunk.start, op.window) // PAGE
            pages = self.cache[list(chunk.pages[kind_of(op)][passed : pages_for(end)])]
            stored = [dequantized(op, layout, pages) for layout in cache_layouts(op)]
            slots = torch.arange(passed * PAGE, end, device=self.device.place)
            visible_ends = self.batch.arrays["visible_ends"][row : row + count, None, None]
            ages = slots[-count:, None, None] - slots
            unseen = (slots >= visible_ends) | (ages >= (op.window or end))
            outputs = self.out[row : row + count, : op.width].view(count, op.kv_heads, -1)
            for head in range(op.kv_heads):
                keys, values = (part[head, : len(slots)].float() for part in stored)
                scores = queries[row : row + count, head].float() @ keys.T * op.score_scale
                scores = (scores / op.cap).tanh() * op.cap if op.cap else scores
                scores = scores.masked_fill(unseen, -math.inf)
                total = scores.logsumexp(-1, keepdim=True)
                if self.sinks is not None:
                    total = total.logaddexp(self.sinks.view(op.kv_heads, -1, 1)[head] * math.log(2))
                mixed = (scores - total).exp() @ values
                outputs[:, head] = mixed.flatten(1) / HALF_UNIT.value
            row += count
