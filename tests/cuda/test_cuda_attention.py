"""Attention on a GPU: how its work is split, and what is folded into its launch."""

import random
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pytest
from support import tiny
from support.cases import attention, floats, rows

from treadle.backends import PAGE, Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import first_seen, kind_of, pages_for
from treadle.graph import maths, ops
from treadle.graph.passes import optimize
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")
import torch

from treadle.backends.cuda import attention_tuning
from treadle.backends.cuda.attention_tasks import (
    AttentionPlanner,
    busy_programs,
    list_name,
    phases_for,
)
from treadle.backends.cuda.buckets import shape_of
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import FusionPlan
from treadle.backends.cuda.kernels.splits import Split

H100 = CudaDevice("H100", 90, 132, 227 << 10, torch.device("meta"))
FLOAT16 = 2e-3
SMALL = attention(2, 1, 16)


def exhaustive(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **keywords)


@pytest.fixture(autouse=True)
def empty_autotune_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


def batch_of(chunks):
    """Chunks given as (cached, new) tokens, each on pages of its own, in reverse order."""
    batch, used = [], 0
    for cached, new in chunks:
        pages = range(used, used := used + pages_for(cached + new))[::-1]
        batch.append(ScheduledChunk(tiny.some_tokens(new, 90), cached, [pages] * 2, new))
    return batch


@pytest.mark.parametrize("chunks", [[(32768, 5)], [(32768, 1)] + [(9, 1)] * 31, [(32768, 100)]])
def test_a_long_sequence_fills_the_gpu_whatever_it_runs_with(chunks):
    short_ones = 8 * (len(chunks) - 1)
    assert busy_programs(attention(32, 8, 128), H100, chunks) - short_ones >= 128


@pytest.mark.parametrize("seed", range(40))
def test_splits_cover_each_tokens_keys_once_within_the_grid_and_the_scratch(seed):
    rng = random.Random(seed)
    op = attention(*rng.choice([(32, 8, 16), (7, 1, 16), (3, 3, 256), (40, 40, 16)]))
    op = replace(op, window=rng.choice([0, 0, 9, 1000]))
    longest, kind = rng.choice([1, 1, 4, 12, 200]), kind_of(op)
    chunks = [
        (int(40000 * rng.random() ** 4), rng.choice([1, rng.randint(1, longest)]))
        for _ in range(rng.choice([1, 2, 5, 16, 60]))
    ]
    resources = Resources([0, 0], 50000, total := sum(new for _, new in chunks), total, 1)
    planner, batch = AttentionPlanner([op], H100, resources), batch_of(chunks)
    arrays = planner.arrays(batch, shape := shape_of(batch, resources))
    assert all(len(arrays[name]) <= size for name, size in planner.sizes.items())

    slots = [slot for cached, new in chunks for slot in range(cached, cached + new)]
    covered = []
    for phase in phases_for(shape):
        cells = arrays[list_name(kind, phase)].reshape(-1, len(Split._fields))
        splits = sorted(Split(*each) for each in cells.tolist() if any(each))
        places = [each.partial + each.number for each in splits if each.siblings > 1]
        assert len(set(places)) == len(places)
        assert max(places, default=0) < planner.capacities[kind, phase].splits
        for (row, tokens, slot), [*parts] in groupby(splits, lambda split: split[:3]):
            covered += range(row, row + tokens)
            assert slots[row : row + tokens] == list(range(slot, slot + tokens))
            assert [(n, len(parts)) for n in range(len(parts))] == [p[7:9] for p in parts]
            assert parts[0].begin == first_seen(slot, op.window) and parts[-1].end >= slot + tokens
            for before, after in pairwise(parts):
                assert before.begin < before.end == after.begin <= after.chunk_start
                assert after.begin % PAGE == 0
    assert sorted(covered) == list(range(total))


@pytest.mark.parametrize(
    ("op", "chunks"),
    [
        (SMALL, [(6 * PAGE, 1), (0, 1), (PAGE - 1, 1)]),
        (replace(SMALL, sinks=floats(2) * 3, window=300, cap=2.0), [(500, 1)]),
        (replace(SMALL, window=330), [(7 * PAGE - 5, 11), (3, 1)]),
        exhaustive(replace(SMALL, sinks=floats(2) * 3), [(1030, 70), (330, 1)]),
        exhaustive(replace(SMALL, cache_bits=(8, 4)), [(400, 1), (5, 1)]),
        exhaustive(replace(SMALL, cache_bits=(6, 8)), [(400, 3)]),
        exhaustive(replace(SMALL, writes=False), [(400, 1)]),
        exhaustive(replace(SMALL, writes=False, cache_bits=(4, 8)), [(400, 1)]),
        exhaustive(attention(3, 1, 20, 15), [(330, 1)]),
    ],
    ids=lambda value: "" if isinstance(value, ops.Op) else str(value),
)
def test_split_tasks_give_what_plain_attention_does(op, chunks):
    """The second step finds the counters as the first left them, and reads what that wrote."""
    batch, kind = batch_of(chunks), kind_of(op)
    pages = max(batch[-1].pages[0]) + 1
    ends = [(chunk, chunk.start + len(chunk.tokens)) for chunk in batch]
    following = [ScheduledChunk([1], end, chunk.pages, 1) for chunk, end in ends if end % PAGE]
    results = []
    for flash in True, False:
        backend = backend_for("cuda")(op, Resources([pages] * 2, 1200, 128, 128, 1, flash=flash))
        rng = np.random.default_rng(0)
        contents = np.stack([backend.random_page(kind, rng) for _ in range(pages)])
        backend.write_pages(kind, range(pages), contents)
        results.append(np.concatenate([backend.step(step).copy() for step in (batch, following)]))
    for ours, plain in zip(*results, strict=True):
        assert tiny.error(ours, plain) < 2 * FLOAT16


@pytest.mark.parametrize(
    ("op", "cuts", "index"),
    [
        (replace(SMALL, window=100), [], 2),
        *(exhaustive(replace(SMALL, cache_bits=(16, 8)), [199], index) for index in (1, 2, 3)),
    ],
    ids=["prefill", "decode 1", "decode 2", "decode 3"],
)
def test_another_tiling_may_win_and_is_right(monkeypatch, op, cuts, index):
    """The tuner has only this candidate, which it runs on its own pages before the step."""
    fastest, winners = CudaDevice._fastest, []

    def only_one(device, work, configs, *rest):
        names = list(configs)
        name = names[index] if ("decode" in work) == bool(cuts) else names[0]
        winners.append(names.index(fastest(device, work, {name: configs[name]}, *rest)))
        return name

    monkeypatch.setattr(CudaDevice, "_fastest", only_one)
    monkeypatch.setattr(attention_tuning, "_PROMPT_TOKENS", 70)
    tokens = tiny.some_tokens(200, 90)
    ours, expected = (tiny.run_graph(op, tokens, on, cuts) for on in ("cuda", "reference"))
    assert index in winners
    assert max(map(tiny.error, ours, expected)) < (0.02 if cuts else FLOAT16)


def with_formulas(size, rotation=0, **manner):
    """Norms of queries and keys, scaled values, and a gate and a rotation of the result."""
    op = replace(attention(4, 1, size), **manner)
    queries = maths.rms_norm(op.queries, 1e-5, size) * floats(4 * size)
    keys = maths.rms_norm(maths.rotate(op.keys, size & -size), 1e-5, size & -size)
    mixed = replace(op, queries=queries, keys=keys, values=op.values * floats(size, seed=1))
    return maths.rotate(mixed * maths.sigmoid(rows(4 * size, 7)), rotation or size & -size)


def shared_cache():
    keys = maths.rms_norm(SMALL.keys, 1e-5, 16)
    first = replace(SMALL, keys=keys)
    return replace(first, queries=first * floats(32))


@pytest.mark.parametrize("flash", [True, exhaustive(False)])
@pytest.mark.parametrize(
    ("graph", "tolerance"),
    [
        pytest.param(with_formulas(16, rotation=32), FLOAT16, id="two heads rotated"),
        exhaustive(with_formulas(24), FLOAT16, id="odd size"),
        exhaustive(with_formulas(32, cache_bits=(8, 8)), 0.03, id="quantized"),
        exhaustive(shared_cache(), FLOAT16, id="shared cache"),
    ],
)
def test_formulas_around_attention_share_its_launch(graph, tolerance, flash):
    graph = ops.TokenShift(graph)  # or the result's formula would take only the rows of outputs
    kernels = FusionPlan(optimize(graph)).kernels
    assert all(fused.anchors for kernel in kernels for fused in kernel)
    tokens, options = tiny.some_tokens(70, 90), {"cuts": [65, 66, 69]}
    ours = tiny.run_graph(graph, tokens, "cuda", flash=flash, **options)
    expected = tiny.run_graph(graph, tokens, "reference")
    assert max(map(tiny.error, ours[1:], expected[1:])) < tolerance


def test_a_formula_that_spans_heads_has_a_launch_of_its_own():
    op = replace(SMALL, queries=maths.rms_norm(SMALL.queries, 1e-5))
    graph, tokens = maths.rms_norm(replace(op, keys=op.queries, values=op.queries), 1e-5), [1, 2]
    kernels = FusionPlan(optimize(graph)).kernels
    assert sum(not fused.anchors for kernel in kernels for fused in kernel) == 2
    results = [tiny.run_graph(graph, tokens, device) for device in ("cuda", "reference")]
    assert tiny.error(*results) < FLOAT16
