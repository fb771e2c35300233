"""Codings come out of the GPU's layout as NumPy dequantizes them, in every size of group."""

from dataclasses import replace

import pytest
from support import tiny

from treadle.graph import ops
from treadle.measure.synthetic import random_matrix
from treadle.weights import GroupCoding
from treadle.weights.trellis import TrellisCoding

pytest.importorskip("triton")
pytestmark = pytest.mark.exhaustive
RULES = (
    GroupCoding(2, zero=2),
    GroupCoding(5, has_offsets=True),
    GroupCoding(8, has_offsets=True, rule="zero point"),
    GroupCoding(6, zero=32, rule="square", unit=2**-15),
)


def error_of(graph):
    tokens = tiny.some_tokens(3, 48)
    return tiny.error(*(tiny.run_graph(graph, tokens, each) for each in ("cuda", "reference")))


@pytest.mark.parametrize("group", [16, 32, 64, 128])
@pytest.mark.parametrize("coding", RULES, ids=lambda coding: f"{coding.bits} bits, {coding.rule}")
def test_groups_of_any_size_may_end_within_a_k_tile(coding, group):
    matrix = random_matrix(replace(coding, group=group, block=group), 48, 128 + group)
    assert error_of(ops.Embed(matrix)) < 1e-3


@pytest.mark.parametrize("pair_bits", range(2, 17))
def test_a_trellis_of_any_rate(pair_bits):
    x = ops.Embed(random_matrix(RULES[1], 48, 128))
    assert error_of(ops.Linear(x, random_matrix(TrellisCoding(pair_bits, "mul1"), 16, 128))) < 2e-3
