"""What a scheduled chunk may bring besides tokens: RoPE positions, visible ends and input rows."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import tiny
from support.cases import CASES, floats

from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import pages_for
from treadle.graph import ops
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

LENGTH = 2000
TOKENS = tiny.some_tokens(640, 90)
POSITIONS = tiny.some_tokens(640, LENGTH, seed=1)
# Tokens that all see one another: within a page, across a span, and across many tasks and pages.
IMAGES = [(3, 9), (20, 90), (250, 262), (300, 600), (600, 603)]
# Between them lie single tokens, chunks with a task for each span, and longer chunks.
CUTS = [1, 3, 10, 90, 249, 250, 262, 263, 600, 604]


def visible_ends(count):
    ends = np.arange(1, count + 1)
    for start, stop in IMAGES:
        ends[start:stop] = min(stop, count)
    return ends.tolist()


def run(graph, device, positions, ends, cuts=(), offsets=None):
    count = len(ends)
    pages = list(range(pages_for(count)))[::-1]
    backend = backend_for(device)(graph, Resources([len(pages)] * 2, LENGTH, count, count, 2))
    results = []
    for a, b in pairwise([0, *cuts, count]):
        given = {"rope_positions": positions[a:b], "visible_ends": ends[a:b]}
        if offsets is not None and offsets[a:b].any():
            given |= {"rope_offsets": offsets[a:b], "input_rows": np.zeros((1, 1), "f4")}
        chunk = ScheduledChunk(TOKENS[a:b], a, [pages, pages], b - a, **given)
        results.append(backend.step([chunk]).copy())
    backend.close()
    return np.concatenate(results)


@pytest.mark.parametrize(("device", "tolerance"), [("reference", 2e-4), ("cpu", 5e-3)])
def test_a_model_agrees_with_transformers(tiny_folder, device, tolerance):
    count, ends = 100, visible_ends(100)
    is_seen = torch.arange(count) < torch.tensor(ends)[:, None]
    expected = tiny.llama()(
        torch.tensor([TOKENS[:count]]),
        position_ids=torch.tensor([POSITIONS[:count]]),
        attention_mask=torch.where(is_seen, 0.0, -torch.inf)[None, None],
    ).logits[0]
    graph = LoadPlan(tiny_folder, LoadOptions(device=device)).graph
    actual = run(graph, device, POSITIONS, ends, cuts=[1, 3, 10, 90, 91])
    assert tiny.error(actual, expected.numpy()) < tolerance


@pytest.mark.parametrize("window", [0, 9, 270])
@pytest.mark.parametrize("case", ["attention 6/2 x 20", "attention in 4 and 6 bits"])
def test_the_cpu_matches_the_reference_in_any_steps(case, window):
    layer, tolerance = CASES[case]
    layer, ends = replace(layer, window=window), visible_ends(len(TOKENS))
    whole = run(layer, "cpu", POSITIONS, ends)
    assert tiny.error(whole, run(layer, "reference", POSITIONS, ends)) < 1.5 * tolerance
    np.testing.assert_array_equal(run(layer, "cpu", POSITIONS, ends, CUTS), whole)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_offsets_and_a_causal_layer_beside_another_match_the_reference(device):
    if device == "cuda":
        pytest.importorskip("triton")
    layer, tolerance = CASES["attention 6/2 x 20"]
    axes = np.arange(len(layer.rope.frequencies)) % 3
    layer = replace(layer, rope=replace(layer.rope, axes=axes))
    causal = replace(layer, values=-layer.values, is_causal=True)
    count, cuts = (270, CUTS[:7]) if device == "cpu" else (24, CUTS[:3])
    ends, graph = visible_ends(count), ops.Concat(ops.Concat(layer, causal), ops.InputRows(1))
    sees_ahead = np.array(ends) > np.arange(count) + 1
    offsets = np.random.default_rng(0).integers(40, size=(count, 2)) * sees_ahead[:, None]
    expected = run(graph, "reference", POSITIONS, ends, offsets=offsets)
    assert tiny.error(run(graph, "reference", POSITIONS, ends), expected) > 0.1
    assert tiny.error(run(graph, device, POSITIONS, ends, cuts, offsets), expected) < 3 * tolerance


def test_a_window_counts_back_from_the_slot_and_reaches_on_to_the_visible_end():
    """With equal scores, a token's result is the mean of the values that it sees."""
    same, values = ops.Embed(tiny.stored(np.zeros((90, 2), "f4"))), floats(90, 2)
    layer = ops.Attention(same, same, ops.Embed(tiny.stored(values)), 2, ops.Rope(np.ones(1)), 4)
    ends = visible_ends(30)
    expected = [values[TOKENS[max(0, slot - 3) : end]].mean(0) for slot, end in enumerate(ends)]
    np.testing.assert_allclose(run(layer, "reference", POSITIONS, ends), expected, atol=1e-6)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_learned_position_embeddings_follow_the_rope_positions(device):
    table = floats(LENGTH, 8)
    actual = run(ops.Embed(tiny.stored(table), "positions"), device, POSITIONS, visible_ends(9))
    np.testing.assert_array_equal(actual, table[POSITIONS[:9]])


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_input_rows_are_those_of_their_chunk_or_else_zeros(device):
    table, rows = floats(90, 37), floats(7, 37, seed=1)
    graph = ops.Embed(tiny.stored(table)) + ops.InputRows(37)
    backend = backend_for(device)(graph, Resources([0, 0], 9, 9, 9, 2))
    image, text = (
        ScheduledChunk([1] * 7, 0, [], 3, input_rows=rows),
        ScheduledChunk([2, 3], 0, [], 2),
    )
    of_image, of_text = table[1] + rows[-3:], table[2:4]
    np.testing.assert_array_equal(backend.step([image, text]), np.vstack([of_image, of_text]))
    np.testing.assert_array_equal(backend.step([text, image]), np.vstack([of_text, of_image]))
    backend.close()
