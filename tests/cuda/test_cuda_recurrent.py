"""The kernels with a recurrent state, and the router, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from support import tiny
from support.cases import floats, rows

from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.reference.backend import ReferenceBackend
from treadle.graph import maths, ops
from treadle.graph.passes import optimize

pytest.importorskip("triton")

from treadle.backends.cuda import moe
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import FusionPlan

EXHAUSTIVE = pytest.mark.exhaustive
TF32, FLOAT32 = 3e-3, 1e-5  # of the worst row
RESOURCES = Resources([0, 0], 512, 256, 256, 1, 12)


def exhaustive(*values):
    return pytest.param(*values, marks=EXHAUSTIVE)


def unit(x, size):
    return maths.rms_norm(x, 1e-9, size) * size**-0.5


def gated_delta(heads=2, size=16, value_size=8):
    """As Qwen3.5 writes it. Two heads share their queries and keys."""
    owners = np.arange(heads) // 2
    queries, keys = (
        maths.pick_groups(unit(rows(heads // 2 * size, seed), size), size, owners)
        for seed in (1, 2)
    )
    rates = maths.sigmoid(rows(heads, 3) + 4)
    decays = maths.exp(maths.softplus(rows(heads, 4)) * -np.geomspace(1e-3, 60, heads, dtype="f4"))
    values = rows(heads * value_size, 5) * maths.repeat(rates, value_size)
    delta_b = keys * maths.repeat(-decays * rates, size)
    return ops.LinearAttention(
        queries, keys, values, maths.repeat(decays, size), heads, keys, delta_b
    )


def diagonal(decays, heads=1, value_size=8, has_delta=True):
    """As in RWKV-7, or without the delta rule as in RWKV-6."""
    queries, keys, removed, rates = (rows(decays.shape[1], seed) for seed in range(4))
    inputs = queries, keys, rows(heads * value_size, 5), ops.Embed(tiny.stored(decays))
    removed = unit(removed, decays.shape[1] // heads)
    delta = (removed, -removed * maths.sigmoid(rates)) * has_delta
    return ops.LinearAttention(*inputs, heads, *delta, reads_first=not has_delta)


def any_decays(width):
    """From exactly 0 to exactly 1."""
    return np.exp(-np.exp(8 * floats(90, width) - 4).clip(0, 200)).astype(np.float32)


def convolution(taps, width=80):
    """A last shift makes it run on all rows, as it does in a model, and not only on outputs."""
    x = total = rows(width, 1)
    for tap in range(1, taps):
        x = ops.TokenShift(x)
        total = total + x * floats(width, seed=tap)
    return ops.TokenShift(maths.rms_norm(maths.silu(total), 1e-5, 20))


def chunk(count, state, next_state, tokens=None, **rest):
    tokens = tokens or tiny.some_tokens(count, 90, seed=count)
    return ScheduledChunk(tokens, 0, [[], []], count, state, next_state, **rest)


def errors(graph, *batches):
    """Of each step's results, and of each state that it writes. All states start out random."""
    ours, reference = backend_for("cuda")(graph, RESOURCES), ReferenceBackend(graph, RESOURCES)
    for slot in range(1, RESOURCES.states):
        state = floats(len(ours.read_state(slot)), seed=slot)
        ours.write_state(slot, state), reference.write_state(slot, state)
    for batch in batches:
        yield tiny.error(ours.step(batch), reference.step(batch))
        for slot in range(1, RESOURCES.states):
            yield tiny.error(ours.read_state(slot), reference.read_state(slot))


def choose(monkeypatch, kind, index=0):
    """Make autotuning take that config of this kind where there is one. Gives their names."""
    names = []

    def autotune(self, work, configs, *_):
        own = [name for name in configs if name.startswith(kind)]
        names.extend(name for name in own if name not in names)
        return configs[own[index % len(own)] if own else next(iter(configs))]

    monkeypatch.setattr(CudaDevice, "autotune", autotune)
    return names


# A decode token, prompts that start anywhere in a block, and drafts with their snapshots.
MIXED = [chunk(1, 1, 2), chunk(35, 3, 4), chunk(3, 5, 6, snapshots=[7, 8]), chunk(32, 1, 9)]


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param(gated_delta(), id="gated delta"),
        pytest.param(diagonal(any_decays(10)), id="any decays"),
        pytest.param(diagonal(any_decays(32), 2, 20, False), id="reads first", marks=EXHAUSTIVE),
        pytest.param(
            replace(gated_delta(), queries=maths.rotate(rows(32, 1), 16)),
            id="rotated",
            marks=EXHAUSTIVE,
        ),
        pytest.param(diagonal(np.zeros((90, 16), "f4")), id="no memory", marks=EXHAUSTIVE),
        pytest.param(
            replace(gated_delta(), delta_a=None, delta_b=None), id="Mamba", marks=EXHAUSTIVE
        ),
    ],
)
def test_the_chunked_delta_rule_matches_the_reference_in_a_mixed_batch(graph, monkeypatch):
    names = choose(monkeypatch, "BlockTiling")
    assert max(errors(graph, MIXED)) < TF32
    assert names


def normed(layer):
    """A last shift makes the norm run on all rows, as in a model."""
    gated = maths.rms_norm(layer, 1e-5, layer.value_size) * maths.silu(rows(layer.width, 6))
    return ops.TokenShift(gated)


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("kind", "batch"),
    [("BlockTiling", MIXED), ("ScanTiling", [chunk(1, n, n + 5) for n in (1, 2, 3)])],
)
def test_every_autotune_config_of_linear_attention_is_right(kind, batch, monkeypatch):
    index, names = 0, [None]
    while index < len(names):
        names = choose(monkeypatch, kind, index)
        assert max(errors(normed(diagonal(any_decays(128), 2, 72)), batch)) < TF32, names[index]
        index += 1
    assert len(names) > 1


@EXHAUSTIVE
def test_the_chunked_delta_rule_keeps_its_digits_when_a_token_repeats(monkeypatch):
    choose(monkeypatch, "BlockTiling", -1)
    assert max(errors(gated_delta(), [chunk(64, 1, 2, [7] * 64)])) < 2 * TF32


@EXHAUSTIVE
def test_long_drafts_keep_their_snapshots_and_float32(monkeypatch):
    choose(monkeypatch, "BlockTiling")
    assert max(errors(gated_delta(), [chunk(33, 1, 2, snapshots=range(3, 12))])) < FLOAT32


@pytest.mark.parametrize("taps", [4, exhaustive(2)])
def test_a_convolution_sees_into_its_state_from_chunks_of_any_length(taps):
    short = [chunk(2, 2, 10), chunk(1, 4, 11)]
    assert max(errors(convolution(taps), MIXED, short)) < FLOAT32


def launched(graph):
    """The first op of each launch, but for the embeddings that stand for inputs."""
    firsts = (kernel[0].members[0] for kernel in FusionPlan(optimize(graph)).kernels)
    return [type(op).__name__ for op in firsts if not isinstance(op, ops.Embed | ops.Constant)]


def test_a_layer_and_all_that_only_it_reads_take_one_launch():
    assert launched(normed(gated_delta())) == ["LinearAttention", "TokenShift"]
    assert launched(convolution(4)) == ["TokenShift", "TokenShift"]
    assert launched(ops.TokenShift(mixture())) == ["Router", "Elementwise", "Combine", "TokenShift"]


def test_inputs_that_a_head_cannot_compute_or_that_others_read_stay_in_memory():
    layer = gated_delta()
    shuffled = ops.Gather(rows(32, 1), np.arange(32) * 5 % 32) * 2
    values = maths.rms_norm(rows(16, 2), 1e-5, 8)
    graph = ops.TokenShift(ops.Concat(replace(layer, queries=shuffled, values=values), layer.keys))
    assert max(errors(graph, [chunk(2, 1, 2)])) < FLOAT32


def mixture():
    x, router = rows(40, 1), ops.Router(rows(6, 2), 2, True)
    scaled = ops.Dispatch(x, router) * ops.ExpertLookup(router, floats(6, 40))
    return maths.rms_norm(x + ops.Combine(scaled, router), 1e-5)


@pytest.mark.parametrize(
    "limits",
    [{}, {"_MOST_SCORES": 32}, exhaustive({"_MOST_SCORES": 32, "_MOST_SORTED": 1})],
    ids=["one program", "several", "two launches"],
)
def test_tiles_of_any_size_cover_each_experts_rows_once(limits, monkeypatch):
    """The second step has fewer rows, and must not find the tiles of the first."""
    for name, limit in limits.items():
        monkeypatch.setattr(moe, name, limit)
    scores = rows(6, 2) + np.float32([9, 0, 0, -9, 0, 0])  # one is always chosen, and one never
    router = ops.Router(scores, 2, True)
    matmul = ops.Linear(rows(16, 1), tiny.stored(floats(6 * 8, 16)), router=router)
    graph = ops.Combine(matmul, router)
    ours, reference = backend_for("cuda")(graph, RESOURCES), ReferenceBackend(graph, RESOURCES)
    for count in 13, 7, 1:
        batch = [chunk(count, 0, 0)]
        assert tiny.error(ours.step(batch), reference.step(batch)) < TF32
