"""The attention of `--no-flash-attn`: matmuls and a softmax in torch, to debug the kernels by."""

import math

import torch

from treadle.backends.cuda.attention_launches import AttentionKernels
from treadle.backends.cuda.batch import DeviceBatch
from treadle.backends.cuda.kv_cache import cache_layouts, dequantized
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, pages_for, rotation_blocks
from treadle.weights.wrapped import hadamard


def attend_plainly(layer: AttentionKernels, batch: DeviceBatch, out: torch.Tensor) -> None:
    """Attend a sequence and a head at a time, after `rope_and_cache`."""
    op, device, memory = layer.op, layer.device, layer.memory
    if device.is_dry:
        return
    queries = memory.queries[: batch.counts.rows * op.queries.width]
    queries, row = queries.view(-1, op.kv_heads, op.group, op.head_size), 0
    block = rotation_blocks(op)[1]
    unrotation = device.upload(hadamard(block))
    for chunk in batch.chunks:
        count, end = len(chunk.tokens), chunk.start + len(chunk.tokens)
        passed = first_seen(chunk.start, op.window) // PAGE
        pages = memory.cache.data[list(chunk.pages[kind_of(op)][passed : pages_for(end)])]
        stored = [dequantized(op, layout, pages) for layout in cache_layouts(op)]
        slots = torch.arange(passed * PAGE, end, device=device.place)
        visible_ends = memory.visible_ends[row : row + count, None, None]
        ages = slots[-count:, None, None] - slots
        unseen = (slots >= visible_ends) | (ages >= (op.window or end))
        outputs = out[row : row + count].view(count, op.kv_heads, -1)
        for head in range(op.kv_heads):
            keys, values = (part[head, : len(slots)].float() for part in stored)
            scores = queries[row : row + count, head].float() @ keys.T * op.score_scale
            scores = (scores / op.cap).tanh() * op.cap if op.cap else scores
            scores = scores.masked_fill(unseen, -math.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if memory.sinks is not None:
                total = total.logaddexp(memory.sinks.view(op.kv_heads, -1, 1)[head] * math.log(2))
            mixed = (scores - total).exp() @ values
            outputs[:, head] = (mixed.view(count, -1, block) @ unrotation).flatten(1)
        row += count
