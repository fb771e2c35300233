"""The steps of an attention layer."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.batch import CpuBatch, TaskList
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import RUN, CacheCoding, EncoderTask, HeadLayout, encoder_scratch
from treadle.backends.cpu.thread_pool import Argument, Step
from treadle.backends.kv_cache import rotation_blocks
from treadle.backends.packing import round_up
from treadle.graph.ops import Attention, EncoderAttention, Op, Rope

SCRATCH_WORDS = 8192
_NO_WINDOW = (1 << 31) - 1
_LOG2_E = math.log2(math.e)  # the kernels' scores are in base 2


def head_layout(layer: Attention) -> HeadLayout:
    sizes = round_up(layer.head_size, RUN), round_up(layer.value_size, RUN)
    return HeadLayout(*map(CacheCoding, sizes, layer.cache_bits, rotation_blocks(layer)))


def layer_words(layer: Attention) -> int:
    """An attention layer's share of a page."""
    return layer.kv_heads * head_layout(layer).words


def attention_steps(
    op: Attention,
    isa: Isa,
    batch: CpuBatch,
    values: Mapping[Op, NDArray[Any]],
    cache: NDArray[np.int32],
    writes: bool,
    workspace: Callable[[str, int, int], NDArray[np.int32]],
) -> Iterator[Step]:
    """Apply RoPE and write the KV cache, attend to it, and merge the partial results."""
    layout, work = head_layout(op), batch.attention(op)
    counts, heads = batch.every_token, op.kv_heads
    query_words = len(values[op]) * op.group * layout.query_words
    partial_words = work.max_partials * op.group * layout.partial_words
    queries = workspace("queries", heads, round_up(query_words, 32))
    partials = {
        "partials": workspace("partials", heads, partial_words),
        "partial_starts": work.partial_starts,
    }
    shared: dict[str, Argument] = {
        "cache": cache,
        "queries": queries,
        "head_size": op.head_size,
        "group": op.group,
    }

    writing: dict[str, Argument] = {
        "rows": counts.rows,
        "row_groups": counts.row_groups,
        "positions": batch.positions,
        "slots": batch.slots,
        "row_pages": work.row_pages,
        "cos_sin": batch.cos_sin(op.rope),
        "score_scale": _LOG2_E * op.score_scale,
        "half": len(op.rope.frequencies),
        "value_size": op.value_size,
        "writes": writes,
        "q": values[op.queries],
        "k": values[op.keys],
        "v": values[op.values],
    }
    yield Step(
        Spec("cache_write.write_heads", (layout,)), counts.row_groups, heads, shared | writing
    )

    even_share = math.ceil(op.group / math.ceil(op.group / isa.tile.rows))
    for tasks, rows in ((work.single_tasks, even_share), (work.chunk_tasks, isa.tile.rows)):
        spec = Spec("attention.attend", (layout, rows, op.cap > 0))
        listed: dict[str, Argument] = {
            "tasks": tasks.table,
            "task_count": tasks.count,
            "page_tables": work.page_tables,
            "visible_ends": work.visible_ends,
            "kv_heads": heads,
            "window": op.window or _NO_WINDOW,
            "cap": op.cap * _LOG2_E,
        }
        yield Step(spec, tasks.count, heads, shared | partials | listed)

    sinks = None if op.sinks is None else op.sinks * np.float32(_LOG2_E)
    sizes = {"value_size": op.value_size, "group": op.group, "kv_heads": heads}
    finishing: dict[str, Argument] = {"sinks": sinks, "out": values[op], **sizes, **partials}
    yield counts.each_row(Spec("attention.finish", (layout,)), finishing)


def encoder_scratch_words(op: EncoderAttention) -> int:
    return encoder_scratch(round_up(op.head_size, RUN))[-1]


def encoder_attention_step(
    op: EncoderAttention, batch: CpuBatch, values: Mapping[Op, NDArray[Any]]
) -> Step:
    """The one step of an encoder's attention."""
    tasks = batch.encoder_tasks or TaskList(batch.resources.rows, EncoderTask._fields)
    batch.encoder_tasks = tasks
    angles: dict[str, Argument] = {"cos_sin": None, "positions": None}
    if isinstance(op.rope, Rope):
        angles = {"cos_sin": batch.cos_sin(op.rope), "positions": batch.positions}
    elif op.rope:
        angles["cos_sin"] = values[op.rope]
    arguments: dict[str, Argument] = {
        "tasks": tasks.table,
        "heads": op.heads,
        "group": op.heads // op.kv_heads,
        "head_size": op.head_size,
        "score_scale": _LOG2_E * op.score_scale,
        "q": values[op.queries],
        "k": values[op.keys],
        "v": values[op.values],
        "half": op.rotary_pairs,
        "window": op.window or _NO_WINDOW,
        "reach": values[op.reach] if op.reach else None,
        "out": values[op],
    }
    constants = round_up(op.head_size, RUN), op.rotary_pairs > 0, bool(op.window or op.reach)
    spec = Spec("encoder_attention.attend", constants)
    return Step(spec, tasks.count, op.heads, arguments | angles)
