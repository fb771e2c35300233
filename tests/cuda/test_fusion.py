"""Ops that share a launch give what the reference gives for each by itself."""

import random

import numpy as np
import pytest
from support import cases, tiny
from support.cases import floats

from treadle.graph import maths, ops
from treadle.graph.passes import optimize
from treadle.measure.synthetic import random_matrix
from treadle.weights.rounding import rotated_coding
from treadle.weights.trellis import TrellisCoding

pytest.importorskip("triton")
from treadle.backends.cuda import device
from treadle.backends.cuda.fusion import FusionPlan

FLOAT16 = 2e-3
CODINGS = rotated_coding(4, 128), rotated_coding(5, 64), TrellisCoding(8, "mul1")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def error_of(graph, count):
    tokens = tiny.some_tokens(count, 90)
    return tiny.error(*(tiny.run_graph(graph, tokens, each) for each in ("cuda", "reference")))


def rotated_mlp():
    """As in EXL3: two matrices with inputs of their own, whose results are rotated and combined."""
    x = cases.rows(640, 1)
    gate, up = (
        ops.Linear(maths.rotate(x * floats(640, seed=n), 128), random_matrix(coding, 128, 640))
        for n, coding in enumerate(CODINGS[:2])
    )
    return maths.rotate(maths.silu(maths.rotate(gate, 128)) * maths.rotate(up, 128), 128)


def residual_and_norm():
    """Both the sum and its norm are wanted, and the row is no power of two."""
    total = cases.rows(192, 2) + ops.Linear(cases.rows(640, 1), random_matrix(CODINGS[0], 192, 640))
    return ops.Concat(total, maths.rotate(maths.rms_norm(total, 1e-5) * floats(192), 64))


def side_by_side():
    x = cases.rows(256, 1)
    first, second = (ops.Linear(x, random_matrix(CODINGS[n], 70 + 60 * n, 256)) for n in (0, 1))
    return ops.Concat(maths.tanh(first), second)


@pytest.mark.parametrize(
    ("graph", "rows", "capability"),
    [
        (rotated_mlp, 1, 90),
        (side_by_side, 2, 75),
        *(
            exhaustive(graph, rows, capability)
            for graph in (rotated_mlp, residual_and_norm, side_by_side)
            for rows, capability in [(3, 90), (11, 90), (130, 90), (6, 75)]
        ),
    ],
)
def test_every_config_of_fused_matmuls_is_right(monkeypatch, graph, rows, capability):
    kernels = FusionPlan(optimize(graph())).kernels
    assert sum(isinstance(kernel[0].members[0], ops.Linear) for kernel in kernels) == 1
    monkeypatch.setattr(device, "HOPPER", capability)  # which the interpreter stands in for
    index, names = 0, [""]

    def chosen(self, work, configs, *_):
        names[:] = configs
        return configs[names[index]]

    monkeypatch.setattr(device.CudaDevice, "autotune", chosen)
    while index < len(names):
        assert error_of(graph(), rows) < FLOAT16, names[index]
        index += 1


def random_graph(seed):
    """Ops on any earlier ones, so that results are shared, skipped and read out of order."""
    rng, made = random.Random(seed), [cases.rows(128, seed), cases.rows(128, seed + 1)]
    for step in range(14):
        x, y = made[-rng.randint(1, min(4, len(made)))], rng.choice(made)
        choices = [
            ops.Linear(x, random_matrix(rng.choice(CODINGS[:2]), 128, 128), floats(128, seed=step)),
            ops.Linear(x, random_matrix(rng.choice(CODINGS[:2]), 128, 128)) + y,
            maths.tanh(x) * floats(128, seed=step) + y,
            maths.rms_norm(x, 1e-3, rng.choice([16, 128])),
            maths.rotate(x, rng.choice([32, 128])),
            ops.Gather(x, np.random.default_rng(step).integers(129, size=128)),
            ops.Columns(ops.Concat(x, y), 64, 192),
            ops.TokenShift(x) + y,
        ]
        made.append(rng.choice(choices))
    return sum(made[-5:-1], made[-1])


@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 12))])
def test_random_graphs_match_the_reference(monkeypatch, seed):
    monkeypatch.setattr(
        device.CudaDevice,
        "autotune",
        lambda _, work, configs, *rest: random.Random(f"{seed} {work}").choice([*configs.values()]),
    )
    assert error_of(random_graph(seed), 3) < 2 * FLOAT16
