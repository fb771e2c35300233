"""The real Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import gc
import threading
import weakref
from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import cases, tiny
from support.cases import CASES, attention, floats
from support.families import model_of

from treadle import LLM, Sampling, TreadleError
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.graph import maths, ops
from treadle.graph.passes import optimize
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.runtime import load_backend
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")
import torch

from treadle.backends.cuda import check, matmul, packing
from treadle.backends.cuda.device import CudaDevice, current_device
from treadle.backends.cuda.program import CudaProgram
from treadle.backends.cuda.runner import packed_matrices

EXHAUSTIVE = pytest.mark.exhaustive
FLOAT16 = 2e-3
SEEDED = Sampling(temperature=1, seed=5)
# The other cases are exhaustive. Attention and experts have shorter tests of their own.
DEFAULT_CASES = {
    "matmul Q4_K",
    "matmul F16",
    "matmul TrellisCoding(pair_bits=8, codebook='mul1')",
}
DEFAULT_CASES |= {"rows of Q4_0", "rotation"}
DEFAULT_CASES |= {"blocks", "join", "formulas", "shift", "recurrence 3 x 10 x 21", "wkv4"}


def exhaustive(*values):
    return pytest.param(*values, marks=EXHAUSTIVE)


@pytest.fixture(autouse=True)
def empty_autotune_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


def error_of(graph, count, **options):
    tokens = tiny.some_tokens(count, 90)
    ours = tiny.run_graph(graph, tokens, "cuda", **options)
    return tiny.error(ours, tiny.run_graph(graph, tokens, "reference"))


def load(folder, **options):
    return LLM(folder, **{"device": "cuda", "chunk_size": 64, "length": 200} | options)


@pytest.mark.parametrize(
    "case",
    [*sorted(DEFAULT_CASES), *(exhaustive(name) for name in CASES if name not in DEFAULT_CASES)],
)
def test_kernels_match_the_reference(case):
    if "latent" in case:  # its tiles of keys are so small that one page has several
        error = error_of(CASES[case][0], 70, cuts=[1, 66, 69])
    elif "attention" in case:  # single tokens, whose keys are split, around the edges of pages
        error = error_of(CASES[case][0], 200, cuts=[1, 2, 63, 64, 65, 198, 199])
    else:
        error = error_of(CASES[case][0], 25, cuts=[1, 6])
    # A quantized cache rounds alike on every back end.
    assert error < max(CASES[case][1], FLOAT16 * (10 if case == "row ops" else 1))


def test_a_few_tokens_go_through_their_experts():
    assert error_of(CASES["experts from groups"][0], 3, cuts=[1]) < FLOAT16


@pytest.mark.parametrize("rows", [3, exhaustive(40), exhaustive(130)])
@pytest.mark.parametrize("gated", [exhaustive(False), True])
def test_every_autotune_config_of_a_matmul_is_right(monkeypatch, rows, gated):
    plain = cases.matmul(tiny.random_matrix(tiny.GGML_TYPES[7], 90, 512))
    residual = ops.Embed(tiny.stored(floats(90, 45 if gated else 90)))
    x = maths.rms_norm(plain.x, 1e-5) * floats(512)
    graph = ops.Linear(x, plain.matrix, plain.bias, gated=gated, residual=residual)
    names = []

    def chosen(self, work, configs, *_):
        names.extend(name for name in configs if name not in names)
        return configs[names[index]]

    monkeypatch.setattr(CudaDevice, "autotune", chosen)
    index = 0
    while index < max(1, len(names)):
        assert error_of(graph, rows) < FLOAT16, names[index]
        index += 1
    assert ("cuBLAS" in names) == (rows >= matmul.CUBLAS_ROWS)


@EXHAUSTIVE
@pytest.mark.parametrize(
    "case", ["attention 4/2 x 40 and 24", "attention, sliding and capped", "attention with sinks"]
)
def test_plain_attention_matches_the_reference(case):
    assert error_of(CASES[case][0], 80, cuts=[70, 71], flash=False) < FLOAT16


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        exhaustive({"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        exhaustive({"hidden_size": 72, "intermediate_size": 101, "head_dim": 100}),
    ],
    ids=["tied", "biased", "odd sizes"],
)
def test_llama_matches_transformers(tmp_path, settings):
    model, tokens = tiny.llama(**settings), tiny.some_tokens(70)
    model.save_pretrained(tmp_path)
    ours = tiny.run_graph(
        LoadPlan(tmp_path, LoadOptions()).graph, tokens, "cuda", cuts=[66, 67, 68]
    )
    assert tiny.error(ours, tiny.judged(model, tokens)) < 2 * FLOAT16


def test_activations_may_pass_the_range_of_float16():
    x, weights = ops.Embed(tiny.stored(floats(90, 64))), floats(2, 40, 64).astype(np.float16)
    gate, up = (ops.Linear(x, tiny.stored(each)) for each in (weights[0], 400 * weights[1]))
    hidden = maths.silu(gate) * up
    graph = ops.Linear(hidden, tiny.stored(floats(30, 40).astype(np.float16)))
    assert abs(tiny.run_graph(hidden, tiny.some_tokens(9, 90), "reference")).max() > 65504
    assert error_of(graph, 9, cuts=[7, 8]) < FLOAT16


def test_cublas_keeps_the_precision_of_tiny_results(monkeypatch):
    x = ops.Embed(tiny.stored(floats(90, 128) / 100))
    graph = ops.Linear(x, tiny.stored((floats(90, 128, seed=1) / 1e4).astype(np.float16)))
    monkeypatch.setattr(CudaDevice, "autotune", lambda self, work, configs, *_: configs["cuBLAS"])
    assert error_of(graph, matmul.CUBLAS_ROWS) < FLOAT16


@pytest.mark.parametrize("options", [{}, {"no_graphs": True, "no_flash_attn": True}], ids=str)
@EXHAUSTIVE
def test_a_ragged_batch_generates_as_the_reference_does(tiny_folder, options):
    prompts = [tiny.some_tokens(length, seed=length) for length in (2, 62, 9)]
    with (
        load(tiny_folder, quant="q8", **options) as ours,
        load(tiny_folder, quant="q8", device="reference") as reference,
    ):
        few = Sampling(top_k=4, seed=1)  # under some seeds, rounding moves a sample that is close
        results = [llm.generate(prompts, few, max_tokens=5) for llm in (ours, reference)]
    assert [result.tokens for result in results[0]] == [result.tokens for result in results[1]]


@EXHAUSTIVE
def test_sessions_are_unharmed_by_a_step_launched_in_vain(tiny_folder, tmp_path):
    logits = []
    for device in ("cuda", "reference"):
        with load(tiny_folder, device=device) as llm:
            session = llm.session().feed([1, 2, 3])
            stream = session.stream(SEEDED)
            next(stream), next(stream)
            stream.close()
            twin = session.fork().feed([7])
            session.save(tmp_path / "s.safetensors")
            resumed = llm.session(tmp_path / "s.safetensors")
            logits.append([twin.logits, session.feed([8]).logits, resumed.feed([9]).logits])
    assert tiny.error(*np.array(logits)) < 2 * FLOAT16


def test_closing_drops_every_tensor(tiny_folder, monkeypatch):
    tensors, zeros = [], CudaDevice.zeros

    def watched(*arguments, **keywords):
        tensors.append(weakref.ref(tensor := zeros(*arguments, **keywords)))
        return tensor

    monkeypatch.setattr(CudaDevice, "zeros", watched)
    with load(tiny_folder) as llm:
        session = llm.session().feed([1, 2])
    gc.collect()
    assert session.tokens == [1, 2]
    assert tensors
    assert not any(tensor() is not None for tensor in tensors)


def test_closing_may_collect_another_model_that_was_dropped(tiny_folder):
    closer = threading.Thread(target=load(tiny_folder).close, daemon=True)
    cycle = [load(tiny_folder)]
    cycle.append(cycle)
    del cycle
    closer.start()
    closer.join(100)
    assert not closer.is_alive()


def test_the_cache_is_sized_from_free_memory(tiny_folder, monkeypatch):
    def plan(free):
        monkeypatch.setattr(CudaDevice, "free_memory", lambda self: free)
        return LoadPlan(tiny_folder, LoadOptions(device="cuda"))

    least, page = plan(0).needed_bytes, plan(0).footprint.pages[0]
    assert plan(least + 99 * page).resources.pages == (80, 0)
    with pytest.raises(TreadleError, match=r"needs 0\.7\d GB of memory .* 0\.50 GB is free"):
        load_backend(plan(500_000_000))


def test_the_fastest_config_is_timed_once_and_remembered(monkeypatch):
    runs = []
    configs = {name: lambda _, name=name: runs.append(name) for name in ("slow", "fast")}
    monkeypatch.setattr(CudaDevice, "_time", lambda self, run: run() or (runs[-1] == "slow"))
    for error in (0, 1):
        current_device().autotune("work", configs, 1, lambda *_, error=error: error)(1)
    assert runs == ["slow", "fast", "fast", "fast"]


@EXHAUSTIVE
def test_experts_are_autotuned_once_for_sizes_that_alternate(monkeypatch):
    """12 and 16 tokens come to one power of two of rows."""
    x = ops.Embed(tiny.stored(floats(90, 32)))
    router = ops.Router(ops.Columns(x, 0, 6), 2, True)
    graph = ops.Combine(ops.Linear(x, tiny.stored(floats(6 * 8, 32)), router=router), router)
    tuned = []
    monkeypatch.setattr(matmul.Matmul, "_error", lambda _, config, rows: tuned.append(rows) or 0)
    assert error_of(graph, 56, cuts=accumulate([12, 16, 12])) < FLOAT16
    assert tuned == [32]


def test_each_type_of_float_is_autotuned_apart(monkeypatch):
    """They have other configs, so under one name each would undo the other's, even in a capture."""
    works, x = set(), ops.Embed(tiny.stored(floats(90, 32)))
    monkeypatch.setattr(CudaDevice, "launch", lambda *_, **__: None)
    monkeypatch.setattr(CudaDevice, "autotune", lambda _, work, *rest: works.add(work) or bool)
    for kind in np.float16, np.float32:
        tiny.run_graph(ops.Linear(x, tiny.stored(floats(8, 32).astype(kind))), [1], "cuda")
    assert len(works) == 2


@pytest.fixture
def replays(monkeypatch):
    """Makes a capture keep the launches and their arguments, as a CUDA graph does, and run none."""
    replays, start = [], CudaDevice._start

    def capture(device, run, pool):
        launches = []
        with monkeypatch.context() as patch:
            patch.setattr(
                CudaDevice, "_start", lambda *given: launches.append(partial(start, *given))
            )
            patch.delattr(CudaDevice, "autotune")
            run()
        return MagicMock(replay=lambda: replays.append([launch() for launch in launches]))

    monkeypatch.setattr(CudaDevice, "capture", capture)
    return replays


@EXHAUSTIVE
def test_replayed_steps_give_what_launched_ones_do(tmp_path, replays):
    model_of("lfm2").save_pretrained(tmp_path)
    prompts, results = [tiny.some_tokens(length, seed=length) for length in (1, 2, 3)], []
    for captures in False, True:
        with load(tmp_path) as llm:
            tiny.backend_of(llm)._runner._model.pool = captures or None
            results.append([r.tokens for r in llm.generate(prompts, SEEDED, max_tokens=3)])
    assert replays and results[0] == results[1]


def both_backends(graph, **switches):
    """The CUDA back end, which captures its steps even in the interpreter, and the reference."""
    resources = Resources([4, 4], 300, 128, 128, 1, **switches)
    ours, reference = (backend_for(device)(graph, resources) for device in ("cuda", "reference"))
    ours._runner._model.pool = resources.flash or None
    return ours, reference


def spanned(start, count, pages, span):
    """A chunk at scattered positions, whose tokens see to the end of their span of slots."""
    slots, rng = start + np.arange(count), np.random.default_rng(start)
    return ScheduledChunk(
        rng.integers(90, size=count).tolist(),
        start,
        [pages] * 2,
        count,
        rope_positions=rng.integers(300, size=count).tolist(),
        visible_ends=np.minimum((slots // span + 1) * span, start + count).tolist(),
    )


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize(
    ("manner", "tolerance"),
    [
        ({}, FLOAT16),
        exhaustive({"window": 9}, FLOAT16),
        ({"cache_bits": (16, 8)}, 0.02),
        exhaustive({"cache_bits": (8, 6)}, 0.05),
    ],
    ids=["plain", "sliding", "quantized values", "quantized"],
)
def test_positions_and_visible_ends_are_apart_from_slots(manner, tolerance, flash, replays):
    """A task has 32 tokens here, so the first span reaches past its task and its page."""
    learned = ops.Embed(tiny.stored(floats(300, 64) / 10), "positions")
    graph = replace(attention(4, 1, 16), **manner) + learned
    ours, reference = both_backends(graph, flash=flash)
    for batch in (
        [spanned(0, 70, [2, 0], 67), spanned(0, 3, [1], 1)],
        [spanned(70, 3, [2, 0], 1)],
        [spanned(73, 3, [2, 0], 5)],
        [spanned(76, 1, [2, 0], 1), spanned(3, 1, [1], 1)],
        [spanned(77, 1, [2, 0], 1), spanned(4, 1, [1], 1)],
    ):
        for row, expected in zip(ours.step(batch), reference.step(batch), strict=True):
            assert tiny.error(row, expected) < tolerance
    assert len(replays) == (2 if flash else 0)


def test_input_rows_are_new_in_each_replay_and_zero_for_a_chunk_with_none(replays):
    table, given = floats(9, 70), floats(9, 70, seed=1)
    ours, _ = both_backends(ops.Embed(tiny.stored(table)) + ops.InputRows(70))
    for step, has_rows in enumerate([(True, False), (False, True), (False, False)]):
        ids = [step, step + 1], [step + 5]
        batch = [
            ScheduledChunk(own, 0, [], len(own), input_rows=given[own] if has else None)
            for own, has in zip(ids, has_rows, strict=True)
        ]
        expected = [table[own] + given[own] * has for own, has in zip(ids, has_rows, strict=True)]
        np.testing.assert_array_equal(ours.step(batch), np.concatenate(expected))
    assert len(replays) == 2


def test_a_step_too_large_for_32_bit_offsets_is_refused():
    graph = maths.exp(ops.Embed(tiny.random_matrix(tiny.GGML_TYPES[0], 1, 1 << 17)))
    shapes_only = CudaDevice("H100", 90, 132, 227 << 10, torch.device("meta"))
    weights = {matrix: matrix.allocate(shapes_only) for matrix in packed_matrices(graph)}
    with pytest.raises(TreadleError, match="lower --chunk-size"):
        CudaProgram(graph, shapes_only, Resources([0, 0], 64, 1 << 14, 1, 1), weights, [], None)


def test_a_size_whose_tilings_all_disagree_is_refused(monkeypatch):
    fused = matmul.Matmul._fused
    monkeypatch.setattr(
        matmul.Matmul,
        "_fused",
        lambda self, tiling, rows: fused(self, tiling, rows - (tiling.tile.tokens == 32)),
    )
    graph = CASES["matmul Q4_0"][0]
    assert error_of(graph, 12) < FLOAT16
    with pytest.raises(TreadleError, match=r"tokens=32.* is off by .* --device cpu"):
        error_of(graph, 20)


@EXHAUSTIVE
def test_the_first_use_check_passes_every_sort_of_op(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_STEPS", (5, 1))
    model_of(
        "qwen3_next", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    ).save_pretrained(tmp_path)
    errors, require = [], CudaDevice.require_close
    monkeypatch.setattr(
        CudaDevice, "require_close", lambda *given: errors.append(given[1]) or require(*given)
    )
    graph = optimize(LoadPlan(tmp_path, LoadOptions(quant="q8")).graph)
    check.check_kernels(graph, current_device(), Resources([1, 1], 64, 64, 1, 1))
    for sort in ("experts", "LinearAttention", "TokenShift", "Gather", "formula", "attention"):
        assert any(sort in name for name in errors), sort


def test_the_first_use_check_remembers_a_pass_and_refuses_a_mismatch(tmp_path, monkeypatch):
    tiny.llama(num_hidden_layers=1, mlp_bias=True).save_pretrained(tmp_path)
    resources = Resources([1, 1], 64, 64, 1, 1)
    q8, q4 = (optimize(LoadPlan(tmp_path, LoadOptions(quant=q)).graph) for q in ("q8", "q4"))
    monkeypatch.setattr(check, "_STEPS", (20, 1))
    check.check_kernels(q8, current_device(), resources)

    words = packing._words
    monkeypatch.setattr(packing, "_words", lambda *fields, **run: words(*fields, **run) ^ 4)
    check.check_kernels(q8, current_device(), resources)
    for _ in range(2):
        with pytest.raises(TreadleError, match=r"is off by .* --device cpu"):
            check.check_kernels(q4, current_device(), resources)
