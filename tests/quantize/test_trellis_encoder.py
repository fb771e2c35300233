import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import breadth

from treadle import TreadleError, read_matrix
from treadle.backends.cpu.isa import ISA_VARIABLE, ISAS, runnable_isas
from treadle.quantize import trellis
from treadle.quantize.trellis import encode_trellis, packed, ring_finder
from treadle.weights.trellis import Trellis, TrellisCoding, codebook

IDENTITY = np.eye(128, dtype=np.float32)


@pytest.fixture(scope="module")
def vectors(shared):
    return load_file(shared / "vectors/exl3/viterbi_mul1.safetensors")


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def searched(weights, bits, device="cpu", threads=1):
    with ring_finder(bits, len(weights), device, threads) as find:
        rings = Trellis(TrellisCoding(2 * bits, "mul1"), find(weights))
    return codebook("mul1")[rings.states()].astype(np.float32)


def square_error(actual, expected):
    return np.square(actual - expected).sum() / np.square(expected).sum()


@pytest.mark.parametrize("bits", breadth([3, 4], [2, 6]))
def test_the_search_meets_the_vectors(vectors, bits):
    words = packed(vectors[f"k{bits}.states"], bits)
    np.testing.assert_array_equal(words.view(np.int16), vectors[f"k{bits}.trellis"])
    wanted = vectors["input"]
    theirs = square_error(vectors[f"k{bits}.values"], wanted)
    assert square_error(searched(wanted, bits), wanted) < 1.03 * theirs


def test_the_search_finds_a_ring_that_fits_exactly(vectors):
    exact = vectors["k3.values"].astype(np.float32)
    np.testing.assert_array_equal(searched(exact, 3), exact)


def test_costs_do_not_overflow_on_weights_beyond_the_codebook():
    found = searched(np.repeat(np.float32([[1e9], [-1e9]]), 256, 1), 8)
    assert found[0].mean() > 2.5 > -2.5 > found[1].mean()


@pytest.mark.exhaustive
@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_rings_depend_on_neither_instruction_set_nor_threads(isa, monkeypatch):
    if ISAS[isa] not in runnable_isas():
        pytest.skip(f"this processor lacks {isa}")
    expected = searched(gaussian(9, 256), 2)
    monkeypatch.setenv(ISA_VARIABLE, isa)
    np.testing.assert_array_equal(searched(gaussian(9, 256), 2, threads=3), expected)


@pytest.mark.exhaustive
def test_the_gpu_search_meets_the_vectors(vectors, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("treadle.quantize.trellis_cuda._NODES_AT_ONCE", 8192)  # fewer operations
    wanted, theirs = vectors["input"][:2], vectors["k2.values"][:2]
    assert square_error(searched(wanted, 2, "cuda"), wanted) < 1.03 * square_error(theirs, wanted)


@pytest.mark.exhaustive
def test_the_gpu_search_compiles_without_spills():
    pytest.importorskip("triton")
    script = """
import pathlib, tempfile, torch, triton
from cuda_assembly import AbsentDriver, Compiler, describe
from treadle.quantize.trellis_cuda import launch_search
triton.runtime.driver.set_active(AbsentDriver(75))
device = Compiler(75)
for bits in 3, 6:
    launch_search(device, bits, 32, device.zeros(1, 256, dtype=torch.int32))
with tempfile.TemporaryDirectory() as folder:
    reports = [describe(*each, pathlib.Path(folder)) for each in device.compiled.values()]
assert [report["spilled"] for report in reports] == [0, 0], reports
"""
    environment, here = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=here, check=True)


def test_a_layer_is_padded_and_reads_back(tmp_path, monkeypatch):
    monkeypatch.setattr(trellis, "_SLAB", 128)
    weights = 0.02 * gaussian(200, 150) * np.exp(gaussian(200, 1, seed=1) + gaussian(150, seed=2))
    weights[7] = weights[:, 9] = 0
    tensors, dequantized = encode_trellis(weights, np.eye(150, dtype=np.float32), 3)
    assert {name: (each.dtype.name, each.shape) for name, each in tensors.items()} == {
        ".trellis": ("int16", (16, 16, 48)),
        ".suh": ("float16", (256,)),
        ".svh": ("float16", (256,)),
        ".mul1": ("int32", ()),
    }
    save_file({f"layer{name}": each for name, each in tensors.items()}, tmp_path / "l.safetensors")
    read = read_matrix(tmp_path / "l.safetensors", "layer").dequantize()
    np.testing.assert_allclose(read[:200, :150], dequantized, atol=1e-5)
    assert square_error(dequantized, weights) < 1.2 * 4**-3
    assert not dequantized[7].any()


def test_errors_go_where_the_inputs_are_weak():
    weights, x = gaussian(128, 128), gaussian(500, 32, seed=1) @ gaussian(32, 128, seed=2)
    blind, informed = (
        square_error(x @ encode_trellis(weights, hessian, 4).dequantized.T, x @ weights.T)
        for hessian in (IDENTITY, x.T @ x)
    )
    assert 4**-4 < blind < 1.25 * 4**-4
    assert informed < blind / 3


@pytest.mark.parametrize(
    ("weights", "hessian"),
    [
        (IDENTITY, IDENTITY),
        (np.ones_like(IDENTITY), 0 * IDENTITY),
        (1e-6 * gaussian(128, 128), 1e20 * IDENTITY),
        (gaussian(128, 128), np.diag(np.float32([1e12] + [1] * 127))),
    ],
    ids=["sparse", "never used", "tiny", "a huge input"],
)
def test_odd_layers_are_encoded_as_well(weights, hessian):
    assert square_error(encode_trellis(weights, hessian, 4).dequantized, weights) < 0.02


def test_zeros_stay_zeros():
    assert not encode_trellis(0 * IDENTITY, IDENTITY, 4).dequantized.any()


def test_refusals():
    with pytest.raises(TreadleError, match="whole number from 1 to 8"):
        encode_trellis(IDENTITY, IDENTITY, 3.5)
    with pytest.raises(TreadleError, match="not finite"):
        encode_trellis(IDENTITY, np.full_like(IDENTITY, np.nan), 4)
