"""The quantized KV cache, on both fast back ends."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from support import tiny
from support.cases import attention, floats

from treadle import LLM
from treadle.backends import PAGE, Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import FULL
from treadle.graph import ops

NEEDS_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
LAYER = attention(2, 1, 64)
TOKENS = list(range(40))
NO_ROPE = ops.Rope(np.ones(0))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_TRITON)])
def device(request):
    return request.param


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def rounding(layer, device):
    ours = tiny.run_graph(layer, TOKENS, device)
    return tiny.error(ours.ravel(), tiny.run_graph(layer, TOKENS, "reference").ravel())


def table(rows):
    return ops.Embed(tiny.stored(rows))


@pytest.mark.parametrize("bits", [(4, 4), (16, 4), *exhaustive((8, 8), (6, 6))], ids=str)
def test_pages_and_errors_are_as_large_as_the_bits_say(device, bits):
    layer = replace(LAYER, cache_bits=bits)
    page_bytes = backend_for(device).footprint(layer, 1, 1, 1).pages[FULL]
    assert 0 < page_bytes / PAGE - 64 * sum(bits) / 8 <= 8
    assert 0.8 < rounding(layer, device) * 2 ** min(bits) < 2.2


def test_one_large_feature_does_not_drown_the_others(device):
    values = floats(90, 64)
    values[:, 5] = 16
    layer = replace(LAYER, values=table(values), cache_bits=(16, 4))
    ours, exact = (tiny.run_graph(layer, TOKENS[:1], on) for on in (device, "reference"))
    # Unrotated, a step of 2 would leave errors of 0.58.
    assert np.std(ours - exact) < 0.2


def test_keys_are_most_exact_for_queries_like_their_own(device):
    signs = np.sign(floats(90, 1)).repeat(64, 1)  # values that round without error
    varied = replace(LAYER, values=table(signs), rope=NO_ROPE, cache_bits=(4, 4))
    alike = replace(varied, queries=table(np.tile(floats(64, seed=9), (90, 2))))
    assert rounding(alike, device) < 0.75 * rounding(varied, device)


def test_a_layer_leaves_a_cache_that_it_shares_as_it_is(device):
    first = replace(LAYER, cache_bits=(4, 4))
    second = replace(first, queries=first)
    whole, cut = (tiny.run_graph(second, TOKENS[:8], device, cuts) for cuts in ([], [3, 4]))
    assert tiny.error(cut, whole) < 2e-3


@pytest.mark.parametrize("bits", [(16, 16), (4, 4), *exhaustive((6, 6))], ids=str)
def test_stale_slots_do_not_matter_and_can_be_erased(device, bits):
    backend = backend_for(device)(replace(LAYER, cache_bits=bits), Resources([2, 0], 64, 9, 9, 2))
    pages = backend.read_pages(FULL, [0, 1])
    pages[0], pages[1].view(np.uint8)[:] = 0, 255  # which makes every float NaN
    backend.write_pages(FULL, [0, 1], pages)

    def step(page, tokens, start):
        return backend.step([ScheduledChunk(tokens, start, [[page]], len(tokens))]).copy()

    results = []
    for page, drafts in enumerate([[], [50, 51, 52, 53]]):
        step(page, [1, 2, 3, *drafts], 0)
        results.append(step(page, [4, 5], 3))
    np.testing.assert_array_equal(*results)
    clean, stale = backend.read_pages(FULL, [0, 1])
    backend.erase(FULL, stale, 5)
    assert clean.tobytes() == stale.tobytes()
    backend.close()


@NEEDS_TRITON
@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [(8, 6), (6, 4)], ids=str)
def test_plain_attention_reads_the_same_codes_as_the_kernel(bits):
    layer = replace(attention(2, 1, 40, 20), cache_bits=bits)
    flash, plain = (tiny.run_graph(layer, TOKENS[:9], "cuda", flash=on) for on in (True, False))
    assert tiny.error(flash, plain) < 2e-3


@NEEDS_TRITON
@pytest.mark.exhaustive
def test_the_first_use_check_allows_for_rounding_but_not_for_a_fault(monkeypatch):
    from treadle.backends.cuda import check, packing
    from treadle.backends.cuda.device import TOLERANCE, current_device

    monkeypatch.setattr(check, "_STEPS", (20, 1))
    given = replace(LAYER, cache_bits=(4, 4)), current_device(), Resources([1, 1], 64, 64, 1, 1)
    assert check.measure_error(*given) < TOLERANCE
    monkeypatch.setattr(packing, "_spans_in_turn", lambda tiles: tiles)
    assert check.measure_error(*given) > TOLERANCE


def test_a_saved_session_resumes_exactly_and_is_recomputed_for_other_bits(tiny_folder, tmp_path):
    path, logits = tmp_path / "session.safetensors", {}
    for bits in ("8,4", 16):
        with LLM(tiny_folder, device="cpu", cache_bits=bits) as llm:
            session = llm.session().feed(tiny.some_tokens(71))
            if not path.exists():
                session.save(path)
            logits[bits] = llm.session(path).feed([7]).logits
            np.testing.assert_array_equal(logits[bits], session.feed([7]).logits)
    assert 0 < tiny.error(logits["8,4"], logits[16]) < 0.3
