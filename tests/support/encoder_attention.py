"""Small graphs of an encoder's attention, and a way to run them on texts of several lengths."""

from dataclasses import replace

import numpy as np

from support import tiny
from support.cases import attention, floats
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.graph import maths, ops


def plain(heads, kv_heads, size):
    return ops.EncoderAttention(*attention(heads, kv_heads, size).inputs, size)


def with_rope(heads, kv_heads, size, **fields):
    return replace(plain(heads, kv_heads, size), rope=attention(1, 1, size).rope, **fields)


_GIVEN = ops.InputRows(22)  # ten cosines, ten sines, and a reach in each direction
ENCODER_CASES = {
    "3/3 x 32": maths.exact_gelu(plain(3, 3, 32) * 9),
    "4/2 x 20, with RoPE and a window": with_rope(4, 2, 20, window=9, scale=0.4),
    "2/2 x 20, with angles and a reach": replace(
        plain(2, 2, 20), rope=ops.Columns(_GIVEN, 0, 20), reach=ops.Columns(_GIVEN, 20, 22)
    ),
    "2/2 x 72, sharp": with_rope(2, 2, 72, scale=1),
    "3/1 x 256, with a wide window": with_rope(3, 1, 256, window=150),
}


def run_texts(graph, lengths, device="cpu", together=True, threads=2):
    """Every row's result, for seeded texts of these lengths: in one step, or each in its own."""
    chunks = []
    for length in lengths:
        angles = floats(length, 10, seed=length)
        reach = np.random.default_rng(length).integers(40, size=(length, 2))
        given = np.hstack([np.cos(angles), np.sin(angles), reach], dtype=np.float32)
        tokens = tiny.some_tokens(length, 90, seed=length)
        chunks.append(ScheduledChunk(tokens, 0, ((), ()), length, input_rows=given))
    rows = sum(lengths)
    backend = backend_for(device)(graph, Resources((0, 0), max(lengths), rows, rows, threads))
    steps = [chunks] if together else [[chunk] for chunk in chunks]
    results = np.concatenate([backend.step(step).copy() for step in steps])
    backend.close()
    return results
