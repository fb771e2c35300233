"""Every lowering of every kernel: run where this processor can, and compiled where it cannot."""

import os
import subprocess
import sys
from collections import defaultdict
from functools import cache

import gguf
import numpy as np
import pytest
from support import tiny
from support.cases import CASES, LARGEST_CODES, MATRICES, SHORTS, matmul

from treadle import LLM, TreadleError
from treadle.backends import Resources, ScheduledChunk
from treadle.backends.cpu import jit, layouts
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.batch import CpuBatch
from treadle.backends.cpu.isa import ISA_VARIABLE, ISAS, chosen_isa, has_spare_adders, runnable_isas
from treadle.backends.cpu.layouts import GroupedPanels
from treadle.backends.cpu.program import CpuProgram
from treadle.graph import ops
from treadle.graph.passes import optimize
from treadle.util.files import CACHE_VARIABLE
from treadle.weights.dense import F8, Dense
from treadle.weights.stored import in_memory
from treadle.weights.trellis import TrellisCoding, codebook

TOKENS = tiny.some_tokens(300, 90)
# Steps of one row, of each small tile and of several jobs, across pages and spans.
CUTS = [1, 2, 5, 7, 11, 22, 63, 64, 65, 255, 257, 258, 259]


# The default run has a case of each layout and op on this processor's best instruction set, and
# one matmul on the others. The exhaustive run has every case on each.
USUAL = {
    *(f"matmul {name}" for name in ("Q4_K", "Q8_0", "IQ4_XS", "F16", "4 bits, rotated by 128")),
    *(f"matmul {coding}" for coding in (F8, TrellisCoding(4, "3inst"))),
    *("rows of Q4_K", "rows of F16", "rotation", "blocks", "join", "row ops", "formulas"),
    *("attention 6/2 x 20", "attention in 4 and 6 bits", "attention with sinks"),
    *("attention, sliding and capped", "experts by softmax", "experts from groups"),
    *("shift", "recurrence 2 x 64 x 64", "recurrence 3 x 10 x 21", "wkv4"),
}
assert USUAL.issubset(CASES)


def selected(isa, cases):
    usual = USUAL if isa == runnable_isas()[0] else {"matmul Q8_0"}
    if isa.name == "avx2":  # its narrow sums, as most users run them
        usual = usual | {"matmul 4 bits, rotated by 128", "matmul Q4_K"}
    return [case for case in cases if case in usual]


def variants(cases):
    return [
        pytest.param(
            isa,
            case,
            id=f"{isa.name} {case}",
            marks=() if case in selected(isa, cases) else pytest.mark.exhaustive,
        )
        for isa in runnable_isas()
        for case in cases
    ]


@cache
def compile_cases(isa, is_exhaustive):
    makers = (
        "work_stealing.lead",
        "work_stealing.follow",
        "repack.move_bits",
        "repack.to_shifted_integers",
    )
    makers += "probabilities.relative_probs", "probabilities.mean_depth", "probabilities.nearest"
    specs = set(map(jit.Spec, makers if is_exhaustive else ()))
    for graph, _ in map(CASES.get, CASES if is_exhaustive else selected(isa, CASES)):
        batch, memory = CpuBatch(Resources([1, 1], 1, 1, 1, 1)), np.zeros((1, 1), np.int32)
        program = CpuProgram(
            optimize(graph), isa, batch, defaultdict(lambda: np.zeros(1)), [memory] * 2, memory
        )
        specs |= {step.spec for step in program.steps}
    return jit.compile_kernels(specs, isa)


@pytest.fixture
def forced_isa(isa, request, monkeypatch):
    is_exhaustive = bool(request.node.get_closest_marker("exhaustive"))
    compile_cases(isa, is_exhaustive)  # together, to start the compilers once
    monkeypatch.setenv(ISA_VARIABLE, isa.name)


@pytest.mark.parametrize(("isa", "case"), variants(CASES))
def test_kernels_match_the_reference_in_any_steps(forced_isa, isa, case):
    check_case(isa, case)


@pytest.mark.skipif(runnable_isas()[0].lanes != 16, reason="only AVX-512 uses Winograd")
def test_matmuls_as_another_maker_of_processors_runs_them(monkeypatch):
    monkeypatch.setattr(layouts, "has_spare_adders", lambda isa: not has_spare_adders(isa))
    check_case(runnable_isas()[0], "matmul 4 bits, rotated by 128")


def check_case(isa, case):
    graph, tolerance = CASES[case]
    if case.startswith("matmul") and (matrix := MATRICES.get(case.removeprefix("matmul "))):
        inputs = layouts.panels_for(matrix.coding, isa).inputs
        graph = matmul(matrix, getattr(inputs, "limit", 127), getattr(inputs, "narrow_sums", None))
    whole = tiny.run_graph(graph, TOKENS, threads=1)
    assert tiny.error(whole, tiny.run_graph(graph, TOKENS, "reference")) < tolerance
    np.testing.assert_array_equal(tiny.run_graph(graph, TOKENS, cuts=CUTS, threads=3), whole)


@pytest.mark.parametrize(("isa", "case"), variants([f"rows of {k.name}" for k in tiny.GGML_TYPES]))
def test_whole_panels_of_blocks_are_repacked_exactly(forced_isa, isa, case):
    kind = gguf.GGMLQuantizationType[case.removeprefix("rows of ")]
    matrix = tiny.random_matrix(kind, 48, 512)
    actual, tolerance = tiny.run_graph(ops.Embed(matrix), list(range(48))), 1e-7
    if kind.name in SHORTS:
        tolerance = np.abs(matrix.dequantize()).max() / 2**14
    np.testing.assert_allclose(actual, matrix.dequantize(), atol=tolerance)


@pytest.mark.parametrize("name", [name for name in ISAS if ISAS[name] not in runnable_isas()])
@pytest.mark.parametrize("is_exhaustive", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_other_instruction_sets_compile(name, is_exhaustive):
    compiled = compile_cases(ISAS[name], is_exhaustive)
    if sys.platform == "linux":
        elf_machine = {"x86_64": 62, "aarch64": 183}[ISAS[name].machine]
        assert {kernel.code[18] for kernel in compiled.values()} == {elf_machine}
    if name == "neon-dot":
        for spec, kernel in compiled.items():
            if "matmul" in spec.maker and isinstance(spec.constants[0], GroupedPanels):
                words = np.frombuffer(kernel.code[: len(kernel.code) // 4 * 4], "<u4")
                sdot, sdot_by_lane = (
                    words & 0xFFE0FC00 == 0x4E809400,
                    words & 0xFFC0F400 == 0x4F80E000,
                )
                assert np.any(sdot | sdot_by_lane)


@pytest.mark.parametrize(
    ("isa", "case"),
    variants([f"matmul {name}" for name in LARGEST_CODES]),
)
def test_the_largest_inputs_saturate_no_sum(forced_isa, isa, case):
    """Rows of one size, with signs in every period that a narrow sum could gather."""
    signs = np.where(np.arange(512) >> np.arange(10)[:, None] & 1, -1, 1).astype("f4")
    graph = ops.Linear(ops.Embed(tiny.stored(signs)), MATRICES[case.removeprefix("matmul ")])
    actual, expected = (tiny.run_graph(graph, range(10), each) for each in ("cpu", "reference"))
    assert tiny.error(actual, expected) < 0.02  # a code of 31 may be off by a half


@pytest.mark.parametrize("size", [1e-6, 1.0, 6e4])
def test_matmuls_in_int16_cannot_overflow(size):
    rows = np.stack([np.ones(96), -np.ones(96), np.eye(96)[5], np.zeros(96)]) * size
    graph = ops.Linear(ops.Embed(tiny.stored(rows.astype("f4"))), tiny.stored(rows.astype("f2")))
    assert (
        tiny.error(*(tiny.run_graph(graph, range(4), each) for each in ("cpu", "reference"))) < 1e-4
    )


@pytest.mark.parametrize("name", ["3inst", "mcg"])
def test_folded_levels_leave_room_in_int16_for_an_input(name):
    levels = np.abs(codebook(name).astype(float)).max() * 2**13
    assert levels + 8 + 127 < 2**15  # rounding to float16 may have taken 8 off


def float8s(codes):
    scales = np.full((len(codes), 1), 0.75, np.float32)
    return in_memory(Dense(np.ascontiguousarray(codes, np.uint8).view(F8.dtype), scales))


def test_fp8_keeps_the_larger_weights_of_a_group_exactly():
    """Each row has every code up to its own largest."""
    codes = np.minimum(np.arange(128), np.arange(127)[:, None])
    matrix = float8s(np.vstack([codes, codes | 128]))
    expected, actual = matrix.dequantize(), tiny.run_graph(ops.Embed(matrix), range(254))
    largest = np.abs(expected).max(1, keepdims=True)
    assert (np.abs(actual - expected) <= largest / 2**11).all()
    assert (actual == expected)[np.abs(expected) >= largest / 2**7].all()


def test_fp8_matmuls_cannot_overflow_and_keep_a_nan():
    matrix = float8s(np.array([[126] * 128, [1] * 127 + [127]]))
    graph = ops.Linear(ops.Embed(tiny.stored(np.ones((1, 128), "f4"))), matrix)
    np.testing.assert_allclose(tiny.run_graph(graph, [0]), [[128 * 448 * 0.75, np.nan]], 2e-4)


def test_a_router_of_nans_may_give_one_expert_every_row():
    scores = np.full((2, 24), np.nan, "f4")
    scores[1] = np.linspace(0, 1, 24)
    router = ops.Router(ops.Embed(tiny.stored(scores)), 16, normalizes=False)
    x, experts = (tiny.stored(np.ones((rows, 40), "f4")) for rows in (2, 24 * 20))
    graph = ops.Combine(ops.Linear(ops.Embed(x), experts, router=router), router)
    result = tiny.run_graph(graph, [0] * 500 + [1])
    assert np.isnan(result[:-1]).all()
    np.testing.assert_array_equal(result[-1:], tiny.run_graph(graph, [1]))


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_matmuls_in_int16_keep_a_weight_that_is_not_finite(weight):
    weights = np.ones((2, 40), np.float16)
    weights[1, 33] = weight
    graph = ops.Linear(ops.Embed(tiny.stored(np.ones((1, 40), "f4"))), tiny.stored(weights))
    assert np.isfinite(tiny.run_graph(graph, [0])).tolist() == [[True, False]]


def test_a_router_with_nan_scores_overruns_no_scratch_memory():
    x, scores = (ops.Embed(tiny.stored(np.full((1, 32), n, "f4"))) for n in (1, np.nan))
    router = ops.Router(scores, 4, True)
    experts = ops.Linear(x, tiny.stored(np.ones((32 * 32, 32), "f4")), router=router)
    backend = CpuBackend(ops.Combine(experts, router), Resources([0, 0], 512, 512, 512, 1))
    program = backend._model.program
    assert np.isnan(backend.step([ScheduledChunk([0] * 512, 0, [], 512)])).all()
    [routing] = program._routings.values()
    most_rows = routing.jobs[:, 2].max()
    assert most_rows * layouts.SUM_VECTORS * chosen_isa().lanes <= program.scratch_words
    backend.close()


def test_an_instruction_set_that_the_processor_lacks_is_refused(tiny_folder, monkeypatch):
    lacking = next(name for name in ISAS if ISAS[name] not in runnable_isas())
    monkeypatch.setenv(ISA_VARIABLE, lacking)
    with pytest.raises(TreadleError, match="runs only"):
        LLM(tiny_folder, device="cpu")


GENERATE = """
llm = treadle.LLM(sys.argv[1], device="cpu")
result = llm.generate([1, 2], max_tokens=5).tokens
"""
ONE_OP = """
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.graph.ops import InputRows
backend = backend_for("cpu")(InputRows(3), Resources([0, 0], 1, 1, 1, 1))
result = backend.step([ScheduledChunk([0], 0, [], 1, input_rows=[[1, 2, 3]])])
"""


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(ONE_OP, id="op"),
        pytest.param(GENERATE, id="model", marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernel_cache_survives_a_race_and_damage(work, tiny_folder, tmp_path):
    script = f"import sys, treadle{work}print(result, {{'numba', 'torch'}} & set(sys.modules))"

    def start():
        environment = os.environ | {CACHE_VARIABLE: str(tmp_path)}
        command = [sys.executable, "-c", script, tiny_folder]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    first, second = [process.communicate()[0] for process in (start(), start())]
    victim = next((tmp_path / "cpu").glob("formulas*"))
    content = victim.read_bytes()
    victim.write_bytes(content[:-500] + bytes(500))
    assert first == second == start().communicate()[0]
    assert first.endswith("] set()\n")
    assert victim.read_bytes()[-500:] != bytes(500)
