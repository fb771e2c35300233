"""Attention without a KV cache, and exact GELU, on the CPU."""

from itertools import product

import numpy as np
import pytest
import torch
from support import tiny
from support.breadth import by_default
from support.encoder_attention import ENCODER_CASES, run_texts

from treadle.backends.cpu.isa import ISA_VARIABLE, runnable_isas
from treadle.graph import maths, ops

LENGTHS = [1, 33, 2, 129, 7, 550, 128]  # across tiles, blocks, spans and tasks
BEST, *OTHERS = (isa.name for isa in runnable_isas())
VARIANTS = [*product([BEST], ENCODER_CASES), *product(OTHERS, list(ENCODER_CASES)[:2])]


@pytest.mark.parametrize(("isa", "case"), by_default(VARIANTS, *VARIANTS[:3]))
def test_it_matches_the_reference_with_the_same_bits_in_any_batch(isa, case, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    graph = ENCODER_CASES[case]
    together = run_texts(graph, LENGTHS, threads=3)
    assert tiny.error(together, run_texts(graph, LENGTHS, "reference")) < 2e-3
    np.testing.assert_array_equal(run_texts(graph, LENGTHS, together=False, threads=1), together)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_exact_gelu_is_that_of_torch(device):
    x = np.append(np.linspace(-12, 12, 4092), [-1e30, -1e4, 1e4, 1e30]).astype("f4").reshape(64, 64)
    actual = tiny.run_graph(maths.exact_gelu(ops.Embed(tiny.stored(x))), list(range(64)), device)
    expected = torch.nn.functional.gelu(torch.tensor(x).double())
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-6)
